package transport

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/test/testenv"
)

var standardMode = Config{Mode: rdma.ModeStandard}

func wantFailure(t *testing.T, c rdma.Completion, status rdma.Status, words ...string) {
	t.Helper()
	if c.Status != status {
		t.Fatalf("got %v (%v); want %v", c.Status, c.Err, status)
	}
	for _, word := range words {
		if !strings.Contains(c.Err.Error(), word) {
			t.Errorf("%q lacks %q", c.Err, word)
		}
	}
}

func TestSilenceFailsWhenDocumented(t *testing.T) {
	const timeout, retries = 70 * time.Millisecond, 3
	inEachMode(t, func(t *testing.T, config Config) {
		for _, workedOnce := range []bool{false, true} {
			n := newNetwork(t, 1)
			a, b := n.connect(config, 64, func(attr *rdma.QPAttr) { attr.Timeout, attr.Retries = timeout, retries })
			words := []string{"nothing ever came from 192.0.2.2:4791", "tries over", "UDP blocked"}
			if workedOnce {
				a.writeAll(b)
				words = []string{"192.0.2.2:4791 answered before", "silent"}
			}
			n.loss = 1
			n.runFor(time.Second)
			start := n.now
			a.startWrite(b)
			a.post(rdma.SendWR{ID: 7, Op: rdma.OpSend})
			first := n.await(a.sends)
			wantFailure(t, first, rdma.StatusRetryExceeded, words...)
			if took := n.now.Sub(start); took != (retries+1)*timeout || a.InForce().Timeout != timeout {
				t.Errorf("failed after %v, with the timeout %v", took, a.InForce().Timeout)
			}
			flushed := n.await(a.sends)
			if flushed.ID != 7 || flushed.Status != rdma.StatusFlushed || !errors.Is(flushed.Err, rdma.ErrUnreachable) {
				t.Errorf("the next request gave %+v", flushed)
			}
		}
	})
}

func TestLateReceive(t *testing.T) {
	inEachMode(t, func(t *testing.T, config Config) {
		n := newNetwork(t, 1)
		a, b := n.connect(config, 64, nil)
		a.post(rdma.SendWR{Op: rdma.OpSend})
		if n.runFor(time.Minute); a.sends.Ready() {
			t.Fatal("a Send completed with no receive posted")
		}
		b.postRecv(1, nil)
		if c := n.await(a.sends); c.Err != nil || !b.recvs.Ready() {
			t.Fatalf("the Send gave %v", c.Err)
		}

		a, _ = n.connect(config, 64, func(attr *rdma.QPAttr) { attr.RNRRetries = 2 })
		a.post(rdma.SendWR{Op: rdma.OpSend})
		wantFailure(t, n.await(a.sends), rdma.StatusRNRRetryExceeded, "no buffer posted in 3 tries")
	})
}

func TestRefusalSurvivesLoss(t *testing.T) {
	inEachMode(t, func(t *testing.T, config Config) {
		for seed := range uint64(30) {
			n := newNetwork(t, seed)
			a, b := n.connect(config, 8192, nil)
			n.loss = 0.3
			before := string(b.mem)
			a.post(rdma.SendWR{Op: rdma.OpWrite, Spans: a.span(0, 8192), RKey: b.key, RAddr: 1})
			wantFailure(t, n.await(a.sends), rdma.StatusRemoteAccess, "refused access at 0x1")
			if string(b.mem) != before || b.InForce().State != rdma.StateError {
				t.Fatalf("seed %d: memory changed, or the responder is in %v", seed, b.InForce().State)
			}
		}
	})
}

func TestRegionClosedDuringRead(t *testing.T) {
	inEachMode(t, func(t *testing.T, config Config) {
		n := newNetwork(t, 1)
		a, b := n.connect(config, 8<<20, nil)
		source := b.host.Keys.Register(1, b.mem, 0, allAccess)
		a.post(rdma.SendWR{Op: rdma.OpRead, Spans: a.span(0, len(a.mem)), RKey: source.Key()})
		n.runUntil(func() bool { return a.host.Counters[BytesReceived] > 100_000 })
		if err := b.host.Keys.Remove(source); err != nil {
			t.Fatal(err)
		}
		wantFailure(t, n.await(a.sends), rdma.StatusRemoteAccess)
	})
}

func TestRegionClosedDuringWrite(t *testing.T) {
	inEachMode(t, func(t *testing.T, config Config) {
		n := newNetwork(t, 1)
		a, b := n.connect(config, 32<<20, nil)
		source := a.host.Keys.Register(1, a.mem, 0, allAccess)
		a.post(rdma.SendWR{Op: rdma.OpWrite, Spans: a.span(0, 8<<20), RKey: b.key})
		a.post(rdma.SendWR{Op: rdma.OpWrite, Spans: []rdma.Span{{Length: len(a.mem), Key: source.Key()}}, RKey: b.key})
		if err := a.host.Keys.Remove(source); err != nil {
			t.Fatal(err)
		}
		if c := n.await(a.sends); c.Err != nil {
			t.Fatal(c.Err)
		}
		wantFailure(t, n.await(a.sends), rdma.StatusLocalProtection, "deregistered")
	})
}

func TestMarksSlowTheSender(t *testing.T) {
	n := newNetwork(t, 1)
	n.delay = 200 * time.Microsecond // so that a Write outlasts a burst of the pacer
	a, b := n.connect(standardMode, 4<<20, func(attr *rdma.QPAttr) { attr.Path.TrafficClass = 26 << 2 })
	start := n.now
	a.writeAll(b)
	unmarked := n.now.Sub(start)
	n.tap = func(p *packet) bool {
		if p.meta.TOS>>2 != 26 {
			t.Fatalf("a packet has the DSCP %d", p.meta.TOS>>2)
		}
		if p.meta.TOS&ecnMask == ecnCapable && p.meta.From.Addr() == a.host.addr.Addr() {
			p.meta.TOS |= ecnCongestion
		}
		return true
	}
	a.writeAll(b)
	start = n.now
	a.writeAll(b)
	if marked := n.now.Sub(start); a.host.Counters[CNPsReceived] == 0 || marked < 4*unmarked {
		t.Fatalf("took %v with marks and %v without; counters: %v", marked, unmarked, n.counters())
	}
}

func TestFlightFitsThePeersBuffer(t *testing.T) {
	const buffer = 425984
	n := newNetwork(t, 1)
	config := Config{Mode: rdma.ModeStandard, Buffer: buffer}
	sender, receiver := n.addHost(config), n.addHost(config)
	var pairs [][2]*end
	for range 200 {
		a, b := sender.newEnd(rdma.RC, 64<<10), receiver.newEnd(rdma.RC, 64<<10)
		a.connectTo(b, nil)
		b.connectTo(a, nil)
		a.startWrite(b)
		pairs = append(pairs, [2]*end{a, b})
	}
	n.tap = func(*packet) bool {
		if held := len(n.flying) * bufferCost(1, 4096); held > 2*buffer {
			t.Fatalf("%d packets are in flight", len(n.flying))
		}
		return true
	}
	for _, pair := range pairs {
		pair[0].finishWrite(pair[1])
	}
	if sender.Counters[Retransmits] != 0 {
		t.Fatal(n.counters())
	}
}

func TestPathThatDropsLargePacketsIsNamed(t *testing.T) {
	n := newNetwork(t, 1)
	a, b := n.connect(standardMode, 8192, nil)
	n.ipMTU = 1500
	a.post(rdma.SendWR{Op: rdma.OpWrite})
	n.await(a.sends)
	a.startWrite(b)
	wantFailure(t, n.await(a.sends), rdma.StatusRetryExceeded, "may not carry the MTU of 4096")
}

func TestUnreliableDeliversWholeMessagesOnly(t *testing.T) {
	const size, count = 10_000, 200
	n := newNetwork(t, testenv.Seed(t))
	n.faults = faults{loss: 0.05, duplicate: 0.05, reorder: 0.05, damage: 0.02}
	a, b := n.addHost(standardMode).newEnd(rdma.UC, size*count), n.addHost(standardMode).newEnd(rdma.UC, size*count)
	a.connectTo(b, nil)
	b.connectTo(a, nil)
	for i := range count {
		b.postRecv(uint64(i), b.span(i*size, size))
	}
	for i := range count {
		a.post(rdma.SendWR{Op: rdma.OpSendImm, Imm: uint32(i), Spans: a.span(i*size, size)})
		n.runFor(time.Millisecond)
	}
	delivered, last := b.recvs.Len(), -1
	for c, ok := poll(b.recvs); ok; c, ok = poll(b.recvs) {
		if int(c.Imm) <= last || string(b.mem[c.ID*size:][:c.Length]) != string(a.mem[c.Imm*size:][:size]) {
			t.Fatalf("message %d, after %d, is repeated or damaged", c.Imm, last)
		}
		last = int(c.Imm)
	}
	if delivered < count/2 || delivered == count || a.sends.Len() != count {
		t.Fatalf("%d of %d were delivered, and %d completed", delivered, count, a.sends.Len())
	}
}

func TestCountingIPIDsAreAccepted(t *testing.T) {
	n := newNetwork(t, 1)
	a, b := n.connect(standardMode, 4<<20, nil)
	id := uint16(65000) // wraps through the IDs of a batch
	n.tap = func(p *packet) bool {
		id++
		wire.NewSeed(p.meta.From, p.meta.To, len(p.data)).Seal(p.data, id)
		return true
	}
	if a.writeAll(b); b.host.Counters[BadICRC] != 0 {
		t.Fatal(n.counters())
	}
}

func TestSteadyStateDoesNotAllocate(t *testing.T) {
	inEachMode(t, func(t *testing.T, config Config) {
		n := newNetwork(t, 1)
		a, b := n.connect(config, 100_000, nil)
		a.writeAll(b)
		n.runFor(time.Second)
		wrs := []rdma.SendWR{
			{Op: rdma.OpWrite, Length: 100_000, Spans: a.span(0, 100_000), RKey: b.key},
			{Op: rdma.OpSend, Length: 64, Spans: a.span(0, 64)},
			{Op: rdma.OpRead, Length: 10_000, Spans: a.span(0, 10_000), RKey: b.key},
			{Op: rdma.OpFetchAdd, Length: 8, Spans: a.span(0, 8), RKey: b.key},
		}
		receives := []rdma.RecvWR{{Spans: b.span(0, 64)}}
		done := make([]rdma.Completion, len(wrs))
		round := func() {
			_, errRecv := b.QueueReceives(receives)
			if _, err := a.PostSend(n.now, wrs, false); err != nil || errRecv != nil {
				t.Fatal(err, errRecv)
			}
			for a.sends.Len() < len(wrs) {
				for _, h := range n.hosts {
					n.now += 10_000
					h.HandleTimeout(n.now)
					h.ReleaseAcks()
					n.carry(h, n.hosts[index(h == a.host)])
				}
			}
			_, _ = a.sends.Poll(done)
			_, _ = b.recvs.Poll(done[:1])
		}
		for range 500 {
			round()
		}
		if allocs := testing.AllocsPerRun(200, round); allocs != 0 || a.Cause() != nil {
			t.Fatalf("%v allocations a round; error %v", allocs, a.Cause())
		}
	})
}

func TestSteadyLongPathToleratesALateAnswer(t *testing.T) {
	n := newNetwork(t, 1)
	n.delay = 15 * time.Millisecond
	a, b := n.connect(standardMode, 64, func(*rdma.QPAttr) {})
	for range 100 {
		a.writeAll(b)
	}
	n.delay += 2 * time.Millisecond
	a.writeAll(b)
	if timeouts := a.host.Counters[Timeouts]; timeouts > 0 {
		t.Errorf("%d timeouts on a path that loses nothing", timeouts)
	}
}
