package udp

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/netip"
	"os"
	"os/exec"
	"reflect"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/test/testenv"
)

const memberVariable = "FARWIRE_TEST_MEMBER"

func TestMain(m *testing.M) {
	if addr := os.Getenv(memberVariable); addr != "" {
		echoMember(netip.MustParseAddrPort(addr))
	}
	os.Exit(m.Run())
}

// packet is a BTH, then a slot and a service for testOwner.
func packet(qpn uint32, slot uint8, service uint64) []byte {
	p := make([]byte, bthSize)
	binary.BigEndian.PutUint32(p[4:], qpn)
	return binary.BigEndian.AppendUint64(append(p, slot), service)
}

func toSlot(slot uint8) []byte { return packet(uint32(slot)<<16|7, 0, 0) }

func testOwner(pkt []byte) (uint8, uint64, bool) {
	if len(pkt) < bthSize+9 {
		return 0, 0, false
	}
	service := binary.BigEndian.Uint64(pkt[bthSize+1:])
	return pkt[bthSize], service, service != 0
}

func sharing(addr netip.AddrPort) Config { return Config{Addr: addr, Share: true, Owner: testOwner} }

func needSteering(t *testing.T) { testenv.Native(t, "SO_ATTACH_REUSEPORT_CBPF") }

func slotOf(c Conn) uint8 {
	slot, _ := c.Slot()
	return slot
}

func expect(t *testing.T, c Conn, packets ...[]byte) []Datagram {
	t.Helper()
	got := collect(t, c, len(packets))
	for i, d := range got {
		if !bytes.Equal(d.Data, packets[i]) {
			t.Fatalf("slot %d got %x, want %x", slotOf(c), d.Data, packets[i])
		}
	}
	return got
}

func TestEveryMemberGetsItsOwn(t *testing.T) {
	needSteering(t)
	first := listen(t, sharing(netip.AddrPort{}))
	members := []Conn{first}
	for len(members) < MaxMembers {
		members = append(members, listen(t, sharing(first.LocalAddr())))
	}
	if _, err := Listen(sharing(first.LocalAddr())); !errors.Is(err, ErrPortInUse) || !strings.Contains(err.Error(), "126 devices") {
		t.Errorf("one too many: %v", err)
	}
	peer, to := listen(t, on(Config{}, loopback4)), at(loopback4, first)
	for _, m := range members {
		for _, p := range [][]byte{toSlot(slotOf(m)), toSlot(slotOf(m) + 1), packet(1, slotOf(m), 0), packet(1, slotOf(m)+1, 0)} {
			send(t, peer, Batch{Data: p, To: to, TOS: 0x62})
			if d := expect(t, m, p)[0]; d.From != peer.LocalAddr() || d.To != to || d.TOS != 0x62 {
				t.Fatalf("got %+v", d)
			}
		}
	}
	// The only free slot now has a datagram for its last owner.
	slot := slotOf(first)
	first.Close()
	send(t, peer, Batch{Data: packet(uint32(slot)<<16, 9, 9), To: to})
	send(t, peer, Batch{Data: toSlot(slotOf(members[1])), To: to})
	expect(t, members[1], toSlot(slotOf(members[1])))
	heir := listen(t, sharing(first.LocalAddr()))
	for _, p := range [][]byte{toSlot(slot), packet(1, slot, 0)} {
		send(t, peer, Batch{Data: p, To: to})
		expect(t, heir, p)
	}
}

func TestLinksToDepartedMembersAreClosed(t *testing.T) {
	needSteering(t)
	stayer := listen(t, sharing(netip.AddrPort{}))
	for range 20 {
		guest := listen(t, sharing(stayer.LocalAddr()))
		p := toSlot(slotOf(guest))
		if !stayer.Redeliver(Datagram{Data: p}) {
			t.Fatal("the guest was not found")
		}
		expect(t, guest, p)
		guest.Close()
	}
	// A process that another test forks can keep a link open for a moment.
	if n := len(stayer.(*sharedConn).forwarder.links); n > 3 {
		t.Errorf("%d links are left", n)
	}
}

func TestMergedSegmentsReachTheirOwners(t *testing.T) {
	needSteering(t)
	a := listen(t, on(sharing(netip.AddrPort{}), loopback4))
	b, peer := listen(t, sharing(a.LocalAddr())), listen(t, on(Config{}, loopback4))
	rng := rand.New(rand.NewPCG(testenv.Seed(t), 0))
	for range 50 {
		var data []byte
		want := map[Conn][][]byte{}
		for i := range 2 + rng.IntN(30) {
			m := []Conn{a, b}[rng.IntN(2)]
			p := toSlot(slotOf(m) + uint8(rng.IntN(2)))
			if rng.IntN(4) == 0 {
				p = packet(1, slotOf(m), 0)
			}
			p[0] = byte(i)
			data, want[m] = append(data, p...), append(want[m], p)
		}
		send(t, peer, Batch{Data: data, SegmentSize: len(toSlot(0)), To: a.LocalAddr(), TOS: 2})
		// The member that gets the datagram must read it for the other's sake.
		order := []Conn{a, b}
		if len(want[b]) > 0 && want[b][0][0] == 0 {
			order = []Conn{b, a}
		}
		for _, m := range order {
			var got [][]byte
			for _, d := range collect(t, m, len(want[m])) {
				if got = append(got, d.Data); d.From != peer.LocalAddr() || d.TOS != 2 {
					t.Fatalf("got %+v", d)
				}
			}
			if slices.SortFunc(got, bytes.Compare); !reflect.DeepEqual(got, want[m]) {
				t.Fatalf("got %x, want %x", got, want[m])
			}
		}
	}
}

func TestServices(t *testing.T) {
	needSteering(t)
	const service = 0x0000000001061d2f
	a := listen(t, on(sharing(netip.AddrPort{}), loopback4))
	peer, request := listen(t, on(Config{}, loopback4)), packet(1, 0, service)
	send(t, peer, Batch{Data: request, To: a.LocalAddr()})
	held := expect(t, a, request)[0]
	b := listen(t, sharing(a.LocalAddr()))
	if a.Redeliver(held) {
		t.Error("passed on an unclaimed service")
	}

	release, err := b.Claim(service)
	if err != nil {
		t.Fatal(err)
	}
	for _, m := range []Conn{a, b} {
		if _, err := m.Claim(service); !errors.Is(err, ErrClaimed) {
			t.Errorf("second claim: %v", err)
		}
	}
	if !a.Redeliver(held) || b.Redeliver(expect(t, b, request)[0]) {
		t.Error("the request did not stop at its owner")
	}
	withSlot := packet(1, slotOf(a), service)
	send(t, peer, Batch{Data: withSlot, To: a.LocalAddr()})
	expect(t, b, withSlot)

	release()
	send(t, peer, Batch{Data: withSlot, To: a.LocalAddr()})
	expect(t, a, withSlot)
	if _, err := a.Claim(service); err != nil {
		t.Errorf("after release: %v", err)
	}
	a.Close()
	if _, err := b.Claim(service); err != nil {
		t.Errorf("after Close: %v", err)
	}
	release()
	if _, err := b.Claim(service); !errors.Is(err, ErrClaimed) {
		t.Errorf("a repeated release ended a later claim: %v", err)
	}
	// What belongs to nobody still reaches a driver, to be counted or answered.
	for _, p := range [][]byte{{1, 2, 3}, toSlot(0), toSlot(1), toSlot(255), packet(1, 254, 0)} {
		send(t, peer, Batch{Data: p, To: b.LocalAddr()})
		expect(t, b, p)
	}
}

func TestJoiningAsTheLastMemberLeaves(t *testing.T) {
	needSteering(t)
	last := listen(t, on(sharing(netip.AddrPort{}), loopback4))
	peer, members := listen(t, on(Config{}, loopback4)), make([]Conn, 8)
	var wg sync.WaitGroup
	wg.Go(func() { last.Close() })
	for i := range members {
		wg.Go(func() {
			var err error
			if members[i], err = Listen(sharing(last.LocalAddr())); err != nil {
				t.Error(err)
			} else {
				t.Cleanup(func() { members[i].Close() })
			}
		})
	}
	if wg.Wait(); t.Failed() {
		return
	}
	for _, m := range members {
		send(t, peer, Batch{Data: toSlot(slotOf(m)), To: last.LocalAddr()})
		expect(t, m, toSlot(slotOf(m)))
	}
}

func TestSharingAnUnsharedPort(t *testing.T) {
	t.Parallel()
	_, err := Listen(sharing(listen(t, on(Config{}, loopback4)).LocalAddr()))
	if !errors.Is(err, ErrPortInUse) || !strings.Contains(err.Error(), "another user") {
		t.Errorf("got %v", err)
	}
}

func TestCloseLeavesNoDescriptors(t *testing.T) {
	needSteering(t)
	count := func() int {
		entries, err := os.ReadDir("/proc/self/fd")
		if err != nil {
			t.Fatal(err)
		}
		return len(entries)
	}
	listen(t, Config{}).Close() // starts Go's poller
	before := count()
	a := listen(t, Config{Share: true, Owner: testOwner, SourcePorts: 4})
	b := listen(t, sharing(a.LocalAddr()))
	if p := packet(1, slotOf(b), 0); a.Redeliver(Datagram{Data: p}) {
		expect(t, b, p)
	} else {
		t.Error("not forwarded")
	}
	a.Close()
	b.Close()
	if after := count(); after > before {
		t.Errorf("%d descriptors before, %d after", before, after)
	}
}

func TestSharedReceiveDoesNotAllocate(t *testing.T) {
	needSteering(t)
	if testenv.Race {
		t.Skip("the race detector allocates")
	}
	c := listen(t, on(sharing(netip.AddrPort{}), loopback4))
	checkAllocations(t, c, Batch{Data: bytes.Repeat(toSlot(slotOf(c)), 8), SegmentSize: len(toSlot(0)), To: c.LocalAddr()})
}

// echoMember is the child process. It claims its process ID as a service, and
// returns each packet with its slot as the first byte.
func echoMember(addr netip.AddrPort) {
	c, err := Listen(sharing(addr))
	if err == nil {
		_, err = c.Claim(uint64(os.Getpid()))
	}
	if err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
	fmt.Println(c.LocalAddr().Port(), slotOf(c))
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(0)
	}()
	for {
		c.Park(-1)
		for _, d := range c.Receive() {
			d.Data[0] = slotOf(c)
			_, _ = c.Send(Batch{Data: d.Data, From: d.To.Addr(), To: d.From})
		}
	}
}

type process struct {
	*exec.Cmd
	addr netip.AddrPort
	slot uint8
}

func startMember(t *testing.T, addr netip.AddrPort) process {
	t.Helper()
	p := process{Cmd: exec.Command(os.Args[0])}
	p.Env, p.Stderr = append(os.Environ(), memberVariable+"="+addr.String()), os.Stderr
	_, err1 := p.StdinPipe()
	out, err2 := p.StdoutPipe()
	if err := errors.Join(err1, err2, p.Start()); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(p.kill)
	line, _ := bufio.NewReader(out).ReadString('\n')
	var port uint16
	if _, err := fmt.Sscan(line, &port, &p.slot); err != nil {
		t.Fatalf("the member said %q", line)
	}
	p.addr = netip.AddrPortFrom(addr.Addr(), port)
	return p
}

func (p process) kill() {
	_ = p.Process.Kill()
	_ = p.Wait()
}

func (p process) stop(t *testing.T) {
	t.Helper()
	err := p.Process.Signal(unix.SIGSTOP)
	if err == nil {
		_, err = unix.Wait4(p.Process.Pid, nil, unix.WUNTRACED, nil)
	}
	if err != nil {
		t.Fatal(err)
	}
}

// probe reaches a member by QPN, by slot on QP 1, and by service.
func (p process) probe(t *testing.T, peer Conn) {
	t.Helper()
	for _, pkt := range [][]byte{toSlot(p.slot), packet(1, p.slot, 0), packet(1, 0, uint64(p.Process.Pid))} {
		send(t, peer, Batch{Data: pkt, To: netip.AddrPortFrom(loopback4, p.addr.Port())})
		pkt[0] = p.slot
		expect(t, peer, pkt)
	}
}

func TestMembersSurviveKills(t *testing.T) {
	needSteering(t)
	for _, ip := range []netip.Addr{loopback4, netip.IPv4Unspecified()} {
		rng := rand.New(rand.NewPCG(testenv.Seed(t), 0))
		peer := listen(t, on(Config{}, loopback4))
		members := []process{startMember(t, netip.AddrPortFrom(ip, 0))}
		addr := members[0].addr
		for len(members) < 4 {
			members = append(members, startMember(t, addr))
		}
		for round, victim := 0, 0; round < 8; round, victim = round+1, rng.IntN(len(members)) {
			members[victim].kill()
			members[victim] = startMember(t, addr)
			for _, m := range members {
				m.probe(t, peer)
			}
		}
		// A killed member's claim ends with it.
		members[0].kill()
		if _, err := listen(t, sharing(addr)).Claim(uint64(members[0].Process.Pid)); err != nil {
			t.Error(err)
		}
	}
}

func TestStoppedMemberStallsNobody(t *testing.T) {
	needSteering(t)
	peer := listen(t, on(Config{}, loopback4))
	stopped := startMember(t, netip.AddrPortFrom(loopback4, 0))
	live := startMember(t, stopped.addr)
	stopped.stop(t)
	big := append(packet(1, stopped.slot, 0), make([]byte, 60000)...)
	for range 100 { // more than its link holds
		send(t, peer, Batch{Data: big, To: stopped.addr})
		live.probe(t, peer)
	}
	joiner := startMember(t, stopped.addr)
	joiner.probe(t, peer)

	joiner.kill()
	live.kill()
	defer func(old time.Duration) { answerTime = old }(answerTime)
	answerTime = 20 * time.Millisecond
	if _, err := Listen(sharing(stopped.addr)); !errors.Is(err, ErrPortInUse) || !strings.Contains(err.Error(), fmt.Sprint("process ", stopped.Process.Pid)) {
		t.Errorf("with every member stopped: %v", err)
	}
}

func TestAnotherUserCannotJoin(t *testing.T) {
	needSteering(t)
	testenv.Root(t)
	t.Parallel()
	c := listen(t, on(sharing(netip.AddrPort{}), loopback4))
	child := exec.Command("/proc/self/exe") // which needs no access to the build folder
	child.Env = append(os.Environ(), memberVariable+"="+c.LocalAddr().String())
	child.SysProcAttr = &unix.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	if out, err := child.Output(); !strings.Contains(string(out), "another user") {
		t.Errorf("got %q, %v", out, err)
	}
}

func FuzzParseForwarded(f *testing.F) {
	f.Add(appendForwarded(nil, Datagram{From: netip.MustParseAddrPort("[fe80::1%eth0]:1"), To: netip.MustParseAddrPort("10.0.0.1:2"), Data: toSlot(1)}))
	f.Fuzz(func(t *testing.T, message []byte) {
		if d, ok := parseForwarded(message); ok {
			if again, ok := parseForwarded(appendForwarded(nil, d)); !ok || !reflect.DeepEqual(d, again) {
				t.Errorf("%+v became %+v", d, again)
			}
		}
	})
}
