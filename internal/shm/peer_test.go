//go:build linux

package shm

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
)

const (
	mockQPN   = 7
	allAccess = rdma.LocalWrite | rdma.RemoteAccess
)

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

// mockPeer plays the other end of a real device's link, by hand.
type mockPeer struct {
	device *Device
	pd     device.PD
	cq     device.CQ
	ended  chan error // why each of the device's QPs failed

	port   uint16
	socket *socket
	lanes  *[2]lane
	out    producer
}

func newMockPeer(t testing.TB) *mockPeer {
	p := &mockPeer{ended: make(chan error, 16)}
	p.device = must(Open(device.Config{Logger: slog.New(slog.DiscardHandler), OnEvent: func(e rdma.Event) {
		if e.Kind.EndsQP() {
			p.ended <- e.Err
		}
	}})).(*Device)
	p.pd, p.cq = must(p.device.NewPD()), must(p.device.NewCQ(64, nil))
	claim, port, err := claimPort(spaceDevice, 0)
	check(err)
	p.port, p.socket = port, must(dialSocket(spaceDevice, p.device.port))
	check(p.socket.SetDeadline(time.Now().Add(2 * time.Minute)))
	t.Cleanup(func() { check(errors.Join(p.socket.Close(), claim.Close(), p.device.Close())) })
	return p
}

// hello makes the link, and returns once the device has it.
func (p *mockPeer) hello(t testing.TB) *mockPeer {
	fd, memory, err := newShared("mock", linkMemorySize, true)
	check(err)
	defer closeFile(fd)
	t.Cleanup(func() { unmap(memory) })
	p.lanes = lanesIn(memory)
	p.out.lane = &p.lanes[0]
	p.lanes[1].doorbell.Store(ringNever) // keeps doorbells off the socket
	check(p.socket.send(message{kind: messageHello, port: p.port}, fd))
	_, alarm, err := p.socket.receive()
	check(err)
	closeFile(alarm)
	return p
}

func (p *mockPeer) newQP(service rdma.QPType) device.QP {
	qp := must(p.pd.NewQP(device.QPConfig{QPCaps: rdma.QPCaps{Type: service, MaxSends: 8, MaxRecvs: 8}, SendCQ: p.cq, RecvCQ: p.cq}))
	for attr := qp.Attr(); attr.State < rdma.StateRTS; attr = qp.Attr() {
		attr.Path.Peer, attr.PeerQPN, attr.Timeout = netip.AddrPortFrom(loopback, p.port), mockQPN, rdma.Forever
		attr.State++
		check(qp.Modify(attr))
	}
	return qp
}

func (p *mockPeer) alloc(t testing.TB, access rdma.Access) (key uint32, buf []byte) {
	mr, buf, err := p.pd.Alloc(4096, access)
	check(err)
	t.Cleanup(func() { check(mr.Close()) })
	key, _ = mr.Keys()
	return key, buf
}

func (p *mockPeer) drive() {
	p.device.Lock()
	defer p.device.Unlock()
	p.device.progress(true)
}

// askPermit reads a byte, and returns the answer.
func (p *mockPeer) askPermit(qp device.QP, key uint32) answer {
	p.out.reserve(1)
	*p.out.seal(0) = header{kind: frameRC, op: rdma.OpRead, flags: flagWantPermit, size: 1, to: qp.Number(), from: mockQPN, psn: uint32(p.out.published), length: 1, key: key}
	p.out.publish()
	p.drive()
	_, a, _ := p.out.retire(receipt(p.out.receipt.Load()))
	return a
}

func (p *mockPeer) wantHangUp(t *testing.T) {
	t.Helper()
	for {
		if _, fd, err := p.socket.receive(); hasHungUp(err) {
			return
		} else if closeFile(fd); err != nil {
			t.Fatalf("the device did not hang up: %v", err)
		}
	}
}

func TestBadHellos(t *testing.T) {
	withFile := func(size, seals int) func(*mockPeer) {
		return func(p *mockPeer) {
			fd := must(unix.MemfdCreate("mock", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING))
			defer closeFile(fd)
			check(unix.Ftruncate(fd, int64(size)))
			must(unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals))
			check(p.socket.send(message{kind: messageHello, port: p.port}, fd))
		}
	}
	for name, greet := range map[string]func(*mockPeer){
		"not Farwire": func(p *mockPeer) { must(p.socket.Write([]byte("GET / HTTP/1.1\r\n\r\n"))) },
		"out of turn": func(p *mockPeer) { check(p.socket.send(message{kind: messageDoorbell}, noFile)) },
		"no memory":   func(p *mockPeer) { check(p.socket.send(message{kind: messageHello}, noFile)) },
		"can shrink":  withFile(linkMemorySize, 0),
		"too small":   withFile(linkMemorySize-1, unix.F_SEAL_SHRINK),
		"read only":   withFile(linkMemorySize, unix.F_SEAL_SHRINK|unix.F_SEAL_WRITE),
	} {
		p := newMockPeer(t)
		greet(p)
		if p.wantHangUp(t); p.device.Counters()["links_refused"] != 1 {
			t.Errorf("%s: the counters are %v", name, p.device.Counters())
		}
	}
}

func TestOtherVersionIsNamed(t *testing.T) {
	other := message{kind: messageHello}.encode()
	other[4]++
	p := newMockPeer(t)
	must(p.socket.Write(other[:]))
	if m, _, err := p.socket.receive(); err != nil || m.kind != messageRefuse {
		t.Errorf("the device answered another version with %+v, %v", m, err)
	}

	listener, port, err := claimPort(spaceDatagram, 0)
	check(err)
	defer listener.Close()
	go acceptAll(listener, func(s *socket) {
		must(s.Write(other[:]))
		s.Close()
	})
	_, _, err = p.device.Resolve(context.Background(), device.Addr{IP: loopback, Port: port}, nil)
	if !errors.Is(err, errors.ErrUnsupported) || !strings.Contains(err.Error(), fmt.Sprint("version ", version+1)) {
		t.Errorf("a look-up at another version gave %v", err)
	}
}

func TestWrongKeyGetsNoFile(t *testing.T) {
	p := newMockPeer(t).hello(t)
	key, _ := p.alloc(t, allAccess)
	if a := p.askPermit(p.newQP(rdma.RC), key+1); a != (answer{verdict: verdictAccess}) || p.device.Counters()["regions_granted"] != 0 {
		t.Errorf("the answer is %+v, and the counters are %v", a, p.device.Counters())
	}
}

func TestReadOnlyGrantStaysReadOnly(t *testing.T) {
	p := newMockPeer(t).hello(t)
	key, buf := p.alloc(t, rdma.LocalWrite|rdma.RemoteRead|rdma.RemoteAtomic)
	if a := p.askPermit(p.newQP(rdma.RC), key); rdma.Access(a.rights) != rdma.RemoteRead {
		t.Fatalf("the answer is %+v", a)
	}
	_, fd, err := p.socket.receive()
	check(err)
	defer closeFile(fd)
	view := must(mapShared(fd, len(buf), readOnly))
	defer unmap(view)
	reopened := must(unix.Open(fmt.Sprint("/proc/self/fd/", fd), unix.O_RDWR|unix.O_CLOEXEC, 0))
	defer closeFile(reopened)
	_, mapErr := unix.Mmap(reopened, 0, len(buf), readWrite, unix.MAP_SHARED)
	_, writeErr := unix.Write(reopened, []byte{1})
	for way, err := range map[string]error{
		"mmap": mapErr, "write": writeErr, "mprotect": unix.Mprotect(view, readWrite), "ftruncate": unix.Ftruncate(reopened, 0),
		"fallocate": unix.Fallocate(reopened, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, 1),
	} {
		if err == nil {
			t.Errorf("%s got round the seal", way)
		}
	}
	if buf[0] = 9; view[0] != 9 {
		t.Error("the owner's change is not seen")
	}
}

func TestUnmapReachesAPeerThatWasNotReading(t *testing.T) {
	p := newMockPeer(t).hello(t)
	qp := p.newQP(rdma.RC)
	p.device.Lock()
	check(p.device.links[0].socket.SetWriteBuffer(1)) // the kernel's least, a few messages
	p.device.Unlock()
	var regions []device.MR
	for granted := true; granted; {
		mr, _, err := p.pd.Alloc(1, allAccess)
		check(err)
		key, _ := mr.Keys()
		a := p.askPermit(qp, key)
		if a.verdict != verdictDone {
			t.Fatalf("a request with the socket full was answered with %+v", a)
		}
		regions, granted = append(regions, mr), a.rights != 0
	}
	for _, mr := range regions {
		check(mr.Close())
	}
	for unmaps := 0; unmaps < len(regions)-1; {
		m, fd, err := p.socket.receive()
		check(err)
		if closeFile(fd); m.kind == messageUnmap {
			unmaps++
		}
	}
}

func TestRegionsArePrivateWhenDescriptorsAreShort(t *testing.T) {
	sharedRegions.Add(maxSharedRegions)
	defer sharedRegions.Add(-maxSharedRegions)
	p := newMockPeer(t).hello(t)
	key, buf := p.alloc(t, allAccess)
	buf[0] = 9
	a := p.askPermit(p.newQP(rdma.RC), key)
	if a != (answer{}) || p.lanes[0].slots[0].inline[0] != 9 || p.device.Counters()["regions_not_shared"] != 1 {
		t.Errorf("the answer is %+v, and the counters are %v", a, p.device.Counters())
	}
}

func TestIdleDeviceStopsItsTimer(t *testing.T) {
	p := newMockPeer(t).hello(t)
	for range 2 * pollsToTrust {
		must(p.cq.Poll(nil))
	}
	idle := func() bool {
		p.device.Lock()
		defer p.device.Unlock()
		return p.device.tickAt == rdma.Never && p.lanes[0].doorbell.Load() == ringSocket
	}
	for began := time.Now(); !idle(); time.Sleep(time.Millisecond) {
		if time.Since(began) > 2*time.Minute {
			t.Fatal("the device goes on ticking, or never asks for its doorbell")
		}
	}
}

func TestPeerThatStopsInACopyLosesItsLink(t *testing.T) {
	t.Parallel()
	p := newMockPeer(t).hello(t)
	key, _ := p.alloc(t, allAccess)
	qp := p.newQP(rdma.RC)
	p.newQP(rdma.RC)
	p.askPermit(qp, key)
	p.out.copying.Store(qp.Number())
	check(qp.Close())
	if err := <-p.ended; !strings.Contains(err.Error(), "middle of a copy") {
		t.Errorf("the other QP ended with %v", err)
	}
}

func TestViolationsEndTheLink(t *testing.T) {
	for words, first := range map[string]slot{
		"outside the ring": {header: header{kind: frameRC, size: 100, position: dataSize - 99}},
		"unknown kind":     {header: header{kind: 200}},
		"never sent":       {ack: 5},
		"malformed":        {header: header{kind: frameConnect, size: 3}},
	} {
		p := newMockPeer(t).hello(t)
		p.newQP(rdma.RC)
		p.device.Lock()
		first.stamp = 1
		p.lanes[0].slots[0] = first
		p.device.Unlock()
		p.drive()
		if err := <-p.ended; !errors.Is(err, rdma.ErrUnreachable) || !strings.Contains(err.Error(), words) {
			t.Errorf("the QP ended with %v; want %q", err, words)
		}
		p.wantHangUp(t)
	}
}
