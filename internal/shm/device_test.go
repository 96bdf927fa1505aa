//go:build linux

package shm_test

import (
	"bytes"
	"errors"
	"net/netip"
	"os"
	"runtime"
	"sync"
	"testing"

	"github.com/farwire/farwire/test/testenv"
	"github.com/farwire/farwire/verbs"
)

func TestOpenRefusals(t *testing.T) {
	_, err := verbs.Config{KeyFile: "key"}.Open("shm:")
	wantError(t, err, errors.ErrUnsupported, "cannot encrypt")
	for name, words := range map[string]string{"shm:x": `"x"`, "shm:?size=1": `"size"`, "shm:?users=root": `"root"`} {
		_, err := verbs.Config{}.Open(name)
		wantError(t, err, verbs.ErrInvalid, words)
	}
}

func TestAddresses(t *testing.T) {
	a, b := open(t), open(t)
	listener := must(a.Listen("127.0.0.1:0"))
	port := listener.Addr()[len("127.0.0.1"):]
	_, err := b.Listen(port)
	wantError(t, err, verbs.ErrAddrInUse, "network namespace")
	_, err = b.newEnd(verbs.QPConfig{}).qp.Dial(b.ctx, "127.0.0.2"+port, nil)
	wantError(t, err, verbs.ErrRejected, "nothing listens")

	// Nothing is sent: the address is only compared with this host's.
	_, _, err = b.Route(verbs.Path{Peer: netip.MustParseAddrPort("[2001:db8::1]:1")})
	wantError(t, err, verbs.ErrUnreachable, "not an address of this host")

	gone := open(t)
	peer := must(gone.newEnd(verbs.QPConfig{}).qp.Endpoint(netip.Addr{}))
	check(gone.Close())
	e := a.newEnd(verbs.QPConfig{})
	check(e.qp.Connect(peer, nil))
	wantError(t, e.try(verbs.SendWR{}).Err, verbs.ErrUnreachable, "")
}

func TestMissingReceiveHoldsUpOnlyItsQP(t *testing.T) {
	from, to := open(t), open(t)
	starved, late := pair(from, to, verbs.QPConfig{})
	other, prompt := pair(from, to, verbs.QPConfig{})
	const size = 2 << 20 // more than the lane
	data, landing := must(from.pd.Alloc(size, 0)), must(to.pd.Alloc(size, verbs.LocalWrite))
	copy(data.Bytes(), bytes.Repeat([]byte("farwire"), size/7))
	must(starved.qp.PostSend(verbs.SendWR{Local: data.Span(0, size)}))
	for range 100 {
		must(prompt.qp.PostRecv(verbs.RecvWR{}))
		other.do(verbs.SendWR{})
	}
	must(late.qp.PostRecv(verbs.RecvWR{Local: landing.Span(0, size)}))
	check(errors.Join(late.next(late.recvs).Err, starved.next(starved.sends).Err))
	if !bytes.Equal(landing.Bytes(), data.Bytes()) {
		t.Error("the late message is damaged")
	}
}

func TestManyQPsShareALane(t *testing.T) {
	const count, size = 200, 100_000
	from, to := open(t), open(t)
	cq, landing := must(from.NewCQ(count)), must(to.pd.Register(make([]byte, count*size), allRights))
	data, idle := must(from.pd.Alloc(count*size, 0)), must(to.NewCQ(1))
	for i := range data.Bytes() {
		data.Bytes()[i] = byte(i % 251)
	}
	var qps []*verbs.QP
	for range count {
		qps = append(qps, must(from.pd.NewQP(verbs.QPConfig{SendCQ: cq, RecvCQ: cq})))
		connect(qps[len(qps)-1], must(to.pd.NewQP(verbs.QPConfig{SendCQ: idle, RecvCQ: idle})))
	}
	for i, qp := range qps {
		must(qp.PostSend(verbs.SendWR{Op: verbs.OpWrite, Local: data.Span(i*size, size), Remote: landing.Remote().At(uint64(i * size))}))
	}
	for e := (&end{host: from}); len(qps) > 0; qps = qps[1:] {
		check(e.next(cq).Err)
	}
	if !bytes.Equal(landing.Bytes(), data.Bytes()) {
		t.Error("the Writes are damaged")
	}
}

func TestCompletionsHoldTheirPlaceInTheSendQueue(t *testing.T) {
	a, b := pair(open(t), open(t), verbs.QPConfig{MaxSends: 2})
	write := verbs.SendWR{Op: verbs.OpWrite, Inline: []byte{1}, Remote: must(b.pd.Alloc(1, allRights)).Remote()}
	a.untilDirect(write)
	n, err := a.qp.PostSend(write, write, write)
	if wantError(t, err, verbs.ErrQueueFull, "polled"); n != 2 {
		t.Fatalf("%d requests were taken, not 2", n)
	}
	a.next(a.sends)
	must(a.qp.PostSend(write))
}

func heapInUse() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func TestIdleConnectionsAreCheap(t *testing.T) {
	const count = 2000
	from, to := open(t), open(t)
	files := func() int { return len(must(os.ReadDir("/proc/self/fd"))) }
	heapBefore, filesBefore, goroutinesBefore, mappingsBefore := heapInUse(), files(), runtime.NumGoroutine(), sharedMappings()
	for range count {
		a, b := pair(from, to, verbs.QPConfig{})
		for range 16 {
			must(b.qp.PostRecv(verbs.RecvWR{}))
			must(a.qp.PostRecv(verbs.RecvWR{}))
		}
		a.do(verbs.SendWR{})
		b.do(verbs.SendWR{})
	}
	each := (heapInUse() - heapBefore) / (2 * count)
	t.Logf("each end, with two CQs and 16 receives, takes %d bytes", each)
	if each > 8<<10 {
		t.Errorf("each end takes %d bytes", each)
	}
	if f, g, m := files()-filesBefore, runtime.NumGoroutine()-goroutinesBefore, sharedMappings()-mappingsBefore; max(f, g, m) > 10 {
		t.Errorf("they take %d descriptors, %d goroutines and %d mappings", f, g, m)
	}
}

// pollOne drives both ends from one goroutine until cq yields a completion.
func pollOne(cq, other *verbs.CQ) {
	var out [1]verbs.Completion
	for must(cq.Poll(out[:])) == 0 {
		must(other.Poll(nil))
	}
	check(out[0].Err)
}

// operations returns functions that each do one request, with both devices polled.
func operations(t testing.TB, size int) map[string]func() {
	a, b := pair(open(t), open(t), verbs.QPConfig{})
	local, mapped := must(a.pd.Alloc(size, verbs.LocalWrite)), must(b.pd.Alloc(size, allRights))
	registered := must(b.pd.Register(make([]byte, size), allRights))
	a.untilDirect(verbs.SendWR{Op: verbs.OpRead, Local: local.Span(0, size), Remote: mapped.Remote()})
	do := func(op verbs.Op, remote verbs.Remote) func() {
		return func() {
			must(a.qp.PostSend(verbs.SendWR{Op: op, Local: local.Span(0, size), Remote: remote}))
			pollOne(a.sends, b.recvs)
		}
	}
	send := do(verbs.OpSend, verbs.Remote{})
	return map[string]func(){
		"mapped Write": do(verbs.OpWrite, mapped.Remote()), "mapped Read": do(verbs.OpRead, mapped.Remote()),
		"served Write": do(verbs.OpWrite, registered.Remote()), "served Read": do(verbs.OpRead, registered.Remote()),
		"Send": func() {
			must(b.qp.PostRecv(verbs.RecvWR{Local: registered.Span(0, size)}))
			send()
			pollOne(b.recvs, a.sends)
		},
	}
}

func TestRequestsDoNotAllocate(t *testing.T) {
	if testenv.Race {
		t.Skip("the race detector makes pools allocate")
	}
	for _, size := range []int{64, 100_000} {
		for name, operation := range operations(t, size) {
			if n := testing.AllocsPerRun(1000, operation); n != 0 {
				t.Errorf("a %s of %d bytes allocates %v times", name, size, n)
			}
		}
	}
}

// BenchmarkOneThread gives the cost of both ends without the cache misses between them.
func BenchmarkOneThread(b *testing.B) {
	for name, operation := range operations(b, 64) {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				operation()
			}
		})
	}
}

// BenchmarkPingPong gives a round trip of 64 bytes between two goroutines that poll.
func BenchmarkPingPong(b *testing.B) {
	ping, pong := pair(open(b), open(b), verbs.QPConfig{})
	play := func(e *end, serves bool) {
		buffer := must(e.pd.Alloc(128, verbs.LocalWrite))
		send, recv := verbs.SendWR{Local: buffer.Span(0, 64), Flags: verbs.Unsignaled}, verbs.RecvWR{Local: buffer.Span(64, 64)}
		must(e.qp.PostRecv(recv))
		var out [1]verbs.Completion
		for range b.N {
			if serves {
				must(e.qp.PostSend(send))
			}
			must(e.qp.PostRecv(recv))
			for must(e.recvs.Poll(out[:])) == 0 {
			}
			if !serves {
				must(e.qp.PostSend(send))
			}
		}
	}
	var players sync.WaitGroup
	players.Go(func() { play(pong, false) })
	play(ping, true)
	players.Wait()
	b.ReportMetric(float64(ping.Counters()["doorbells"]), "doorbells")
}
