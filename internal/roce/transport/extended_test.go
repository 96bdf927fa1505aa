package transport

import (
	"bytes"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"
	"unsafe"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
)

var extendedOnly = Config{Mode: rdma.ModeExtended}

func plainAndEncrypted(t *testing.T, test func(t *testing.T, config Config)) {
	t.Run("plain", func(t *testing.T) { test(t, extendedOnly) })
	t.Run("encrypted", func(t *testing.T) { test(t, Config{Mode: rdma.ModeExtended, Key: testKey(1)}) })
}

func TestNegotiation(t *testing.T) {
	for _, c := range []struct {
		name    string
		a, b    Config
		mode    rdma.Mode
		failure string
	}{
		{name: "both auto", mode: rdma.ModeExtended},
		{name: "auto and extended", b: extendedOnly, mode: rdma.ModeExtended},
		{name: "auto and standard", b: standardMode, mode: rdma.ModeStandard},
		{name: "extended and standard", a: extendedOnly, b: standardMode, failure: "set to standard mode"},
		{name: "wrong key", a: Config{Key: testKey(1)}, b: Config{Key: testKey(2)}, failure: "different key"},
		{name: "peer has no key", a: Config{Key: testKey(1)}, failure: "has no key"},
		{name: "peer needs a key", b: Config{Key: testKey(1)}, failure: "requires a key"},
	} {
		t.Run(c.name, func(t *testing.T) {
			n := newNetwork(t, 1)
			a, b := n.addHost(c.a).newEnd(rdma.RC, 64), n.addHost(c.b).newEnd(rdma.RC, 64)
			a.connectTo(b, nil)
			b.connectTo(a, nil)
			a.startWrite(b)
			done := n.await(a.sends)
			switch {
			case n.now.Sub(testStart) > time.Millisecond:
				t.Fatalf("took %v", n.now.Sub(testStart))
			case c.failure != "":
				wantFailure(t, done, rdma.StatusRetryExceeded, c.failure)
				if bytes.Equal(a.mem, b.mem) || errors.Is(done.Err, rdma.ErrAuth) != strings.Contains(c.name, "key") {
					t.Fatalf("the Write landed, or its error is of the wrong kind: %v", done.Err)
				}
			case done.Err != nil || a.Stats(n.now).Mode != c.mode || b.Stats(n.now).Mode != c.mode:
				t.Fatalf("error %v, modes %v and %v", done.Err, a.Stats(n.now).Mode, b.Stats(n.now).Mode)
			}
		})
	}
}

func TestPeerThatIgnoresHellos(t *testing.T) {
	n := newNetwork(t, 1)
	n.tap = func(p *packet) bool { return !wire.Opcode(p.data[0]).IsExtended() }
	a, b := n.connect(Config{}, 100_000, nil)
	a.writeAll(b)
	if n.runFor(time.Minute); a.Stats(n.now).Mode != rdma.ModeStandard || a.host.NextDeadline() != rdma.Never {
		t.Fatalf("mode %v, deadline %v", a.Stats(n.now).Mode, a.host.NextDeadline())
	}
}

func TestVerifyAwaitsTheLastHello(t *testing.T) {
	for _, silence := range []time.Duration{100 * time.Millisecond, time.Hour} {
		n := newNetwork(t, 1)
		n.tap = func(p *packet) bool { return n.now.Sub(testStart) > silence || !wire.Opcode(p.data[0]).IsExtended() }
		a, b := n.connect(Config{}, 64, nil)
		a.writeAll(b)
		a.post(rdma.SendWR{Op: rdma.OpVerify, Spans: a.span(0, 32), RKey: b.key, RLength: 64})
		if done := n.await(a.sends); n.now.Sub(testStart) > time.Second {
			t.Fatalf("took %v", n.now.Sub(testStart))
		} else if silence == time.Hour {
			wantFailure(t, done, rdma.StatusLocalOperation, "needs extended mode")
		} else if done.Err != nil {
			t.Fatal(done.Err)
		}
	}
}

func TestSwitchInMidTransfer(t *testing.T) {
	for seed := range uint64(20) {
		n := newNetwork(t, seed)
		n.delay, n.faults = time.Millisecond, faults{loss: 0.02, duplicate: 0.02, reorder: 0.02}
		n.tap = func(p *packet) bool {
			return n.now.Sub(testStart) > 20*time.Millisecond || !wire.Opcode(p.data[0]).IsExtended()
		}
		a, b := n.connect(Config{}, sharedArea, nil)
		runFlows(t, n, newFlow(a, b, 200, 4096), newFlow(b, a, 200, 4096))
		if a.std.requester.sent == 0 || a.ext == nil || a.ext.out[requestStream].delivered == 0 {
			t.Fatalf("seed %d did not use both modes", seed)
		}
	}
}

func TestUnknownVersionFailsFast(t *testing.T) {
	n := newNetwork(t, 1)
	n.tap = func(p *packet) bool {
		p.data[3] = 9
		addresslessSeed.Seal(p.data, 0)
		return true
	}
	a, b := n.connect(extendedOnly, 64, nil)
	a.startWrite(b)
	wantFailure(t, n.await(a.sends), rdma.StatusRetryExceeded, "version 9")
}

func TestQPConnectedToItself(t *testing.T) {
	inEachMode(t, func(t *testing.T, config Config) {
		n := newNetwork(t, 1)
		a := n.addHost(config).newEnd(rdma.RC, 20_000)
		a.connectTo(a, nil)
		a.post(rdma.SendWR{Op: rdma.OpRead, Spans: a.span(0, 10_000), RKey: a.key, RAddr: 10_000})
		if c := n.await(a.sends); c.Err != nil || !bytes.Equal(a.mem[:10_000], a.mem[10_000:]) {
			t.Fatal(c.Err)
		}
	})
}

func TestOnlyWhatIsLostIsResent(t *testing.T) {
	n := newNetwork(t, 1)
	n.ipMTU = 1500
	a, b := n.connect(extendedOnly, 16<<20, nil)
	dropped := uint64(0)
	n.tap = func(p *packet) bool {
		p.at = p.at.Add(time.Duration(p.path) * 40 * time.Microsecond) // paths of different lengths
		if len(p.data) > 500 && n.random.IntN(20) == 0 {
			dropped++
			return false
		}
		return true
	}
	a.writeAll(b)
	if stats := a.Stats(n.now); stats.Retransmits > dropped+dropped/10 || stats.Paths != MaxPaths || stats.PacketSize != 1472 {
		t.Fatalf("%d dropped; %+v; %v", dropped, stats, n.counters())
	}
}

func TestBadPathsAreLeft(t *testing.T) {
	for bad := range MaxPaths / 2 {
		for _, slow := range []bool{false, true} {
			n := newNetwork(t, uint64(bad))
			onBad, total, broken := 0, 0, !slow && bad%2 == 0
			n.tap = func(p *packet) bool {
				if total++; !broken || p.path%4 != bad {
					return true
				}
				onBad++
				p.at = p.at.Add(20 * time.Millisecond)
				return slow
			}
			a, b := n.connect(extendedOnly, 8<<20, nil)
			a.writeAll(b)
			broken = true
			for range 3 {
				a.writeAll(b)
			}
			onBad, total = 0, 0
			if a.writeAll(b); onBad > total/20 {
				t.Errorf("paths %d, slow %v: %d of %d packets still take them; %v", bad, slow, onBad, total, n.counters())
			}
		}
	}
}

func TestPacketSizeFollowsThePath(t *testing.T) {
	n := newNetwork(t, 1)
	a, b := n.connect(extendedOnly, 8<<20, nil)
	for _, mtu := range []int{9000, 1500, 1400} {
		n.ipMTU = mtu // the route still says 9000
		for range 4 {
			a.writeAll(b)
		}
		if size := a.Stats(n.now).PacketSize; size > mtu-28 || size <= mtu-28-2*sizePrecision {
			t.Fatalf("packets of %d bytes on a path of %d; %v", size, mtu, n.counters())
		}
	}
}

func TestSmallRequestsShareADatagram(t *testing.T) {
	n := newNetwork(t, 1)
	a, b := n.connect(extendedOnly, 64, nil)
	a.writeAll(b)
	before := a.host.Counters[PacketsSent]
	for range 12 {
		a.post(rdma.SendWR{Op: rdma.OpWrite, Spans: a.span(0, 64), RKey: b.key})
	}
	if n.runUntil(func() bool { return a.sends.Len() == 12 }); a.host.Counters[PacketsSent]-before != 1 {
		t.Fatalf("12 Writes took %d packets", a.host.Counters[PacketsSent]-before)
	}
}

func TestLastByteLandsLast(t *testing.T) {
	n := newNetwork(t, 1)
	n.faults = faults{loss: 0.1, reorder: 0.5}
	a, b := n.connect(extendedOnly, 300_000, nil)
	for range 20 {
		a.startWrite(b)
		last := len(a.mem) - 1
		a.mem[last] = b.mem[last] + 1
		if n.runUntil(func() bool { return b.mem[last] == a.mem[last] }); !bytes.Equal(a.mem, b.mem) {
			t.Fatal("the last byte came before the rest")
		}
		a.finishWrite(b)
	}
}

func TestPausedPeer(t *testing.T) {
	n := newNetwork(t, 1)
	a, b := n.connect(Config{}, 4<<20, nil)
	for _, paused := range []*host{b.host, a.host} {
		a.startWrite(b)
		n.runFor(60 * time.Microsecond)
		paused.paused = true
		n.runFor(12 * time.Second)
		paused.resume()
		a.finishWrite(b)
	}
}

func TestEitherEndMoves(t *testing.T) {
	plainAndEncrypted(t, func(t *testing.T, config Config) {
		n := newNetwork(t, 1)
		n.loss = 0.02
		a, b := n.connect(config, 8<<20, nil)
		for i, mover := range []*host{a.host, b.host, a.host} {
			a.startWrite(b)
			received := b.host.Counters[BytesReceived]
			n.runUntil(func() bool { return b.host.Counters[BytesReceived] > received+1<<20 })
			mover.addr = netip.AddrPortFrom(netip.AddrFrom4([4]byte{198, 51, 100, byte(i + 1)}), wire.Port)
			mover.Reroute(n.now)
			a.finishWrite(b)
		}
		if a.host.Counters[Migrations] != 1 || b.host.Counters[Migrations] != 2 {
			t.Fatal(n.counters())
		}
	})
}

func TestBehindNAT(t *testing.T) {
	plainAndEncrypted(t, func(t *testing.T, config Config) {
		n := newNetwork(t, 1)
		public, shift := netip.MustParseAddr("203.0.113.1"), uint16(10_000)
		a, b := n.connect(config, 2<<20, nil)
		n.tap = func(p *packet) bool {
			if p.meta.From.Addr() == a.host.addr.Addr() {
				p.meta.From = netip.AddrPortFrom(public, p.meta.From.Port()+shift)
				return true
			}
			mapped := p.meta.To == netip.AddrPortFrom(public, wire.Port+shift) && p.path == 0
			p.meta.To = a.host.addr
			return mapped
		}
		for range 2 {
			b.writeAll(a)
			a.writeAll(b)
			n.runFor(time.Second)
			shift += 1000 // the NAT forgets its mappings
		}
	})
}

func TestNothingGoesToAnUnprovedAddress(t *testing.T) {
	n := newNetwork(t, 1)
	a, b := n.connect(extendedOnly, 1<<20, nil)
	a.writeAll(b)
	bystander, toBystander := netip.MustParseAddrPort("203.0.113.9:9"), 0
	n.tap = func(p *packet) bool {
		if p.meta.To.Addr() == bystander.Addr() {
			toBystander = max(toBystander, len(p.data))
		} else if p.meta.To == b.host.addr {
			p.meta.From = bystander
		}
		return true
	}
	a.post(rdma.SendWR{Op: rdma.OpRead, Spans: a.span(0, 1<<20), RKey: b.key})
	if c := n.await(a.sends); c.Err != nil || toBystander == 0 || toBystander > 32 {
		t.Fatalf("error %v; the bystander got a packet of %d bytes", c.Err, toBystander)
	}
}

func TestEncryptionHidesAndReplayChangesNothing(t *testing.T) {
	n := newNetwork(t, 1)
	var seen []packet
	n.tap = func(p *packet) bool {
		seen = append(seen, packet{meta: p.meta, data: slices.Clone(p.data)})
		return true
	}
	a, b := n.connect(Config{Key: testKey(1)}, 100_000, nil)
	a.writeAll(b)
	secret := slices.Clone(a.mem[5000:5016])
	n.tap = nil
	a.writeAll(b)
	for _, p := range seen {
		if bytes.Contains(p.data, secret) {
			t.Fatal("data crossed in the clear")
		}
		n.inject(&p)
	}
	if n.runFor(time.Second); !bytes.Equal(a.mem, b.mem) || b.host.Counters[Replayed] == 0 {
		t.Fatal(n.counters())
	}
	a.writeAll(b)
}

func TestIncastTakesTurns(t *testing.T) {
	t.Run("fast senders", func(t *testing.T) { testIncast(t, 1e10) })
	t.Run("slow senders", func(t *testing.T) { testIncast(t, 2.5e7) })
}

func testIncast(t *testing.T, senderRate int64) {
	const senders, buffer, receiverRate, span = 16, 425984, 5e8, 300 * time.Millisecond
	n := newNetwork(t, 1)
	config := Config{Mode: rdma.ModeExtended, Buffer: buffer}
	receiver := n.addHost(config)
	// The receiver's socket drops what does not fit.
	var busyUntil rdma.Time
	linkBusyUntil := map[netip.Addr]rdma.Time{}
	dropped := 0
	n.tap = func(p *packet) bool {
		if p.meta.To != receiver.addr {
			return true
		}
		p.at = max(linkBusyUntil[p.meta.From.Addr()], p.at) + rdma.Time(int64(len(p.data))*1e9/senderRate)
		if linkBusyUntil[p.meta.From.Addr()] = p.at; senders*senderRate < receiverRate {
			return true
		}
		if busyUntil.Sub(p.at).Seconds()*receiverRate > buffer {
			dropped += index(n.now.Sub(testStart) > 10*time.Millisecond) // the first flights come unasked
			return false
		}
		busyUntil = max(busyUntil, p.at) + rdma.Time(len(p.data)*(1e9/receiverRate))
		p.at = busyUntil
		return true
	}
	var pairs [][2]*end
	for range senders {
		a, b := n.addHost(config).newEnd(rdma.RC, 256<<10), receiver.newEnd(rdma.RC, 256<<10)
		a.connectTo(b, nil)
		b.connectTo(a, nil)
		for range 200 {
			a.post(rdma.SendWR{Op: rdma.OpWrite, Spans: a.span(0, len(a.mem)), RKey: b.key})
		}
		pairs = append(pairs, [2]*end{a, b})
	}
	n.runFor(span)
	var sum, squares float64
	for _, pair := range pairs {
		got := float64(pair[1].ext.in[requestStream].delivered)
		sum, squares = sum+got, squares+got*got
	}
	goodput, jain := sum/span.Seconds()/float64(min(receiverRate, senders*senderRate)), sum*sum/senders/squares
	if goodput < 0.75 || jain < 0.9 || dropped > n.sent/50 {
		t.Fatalf("goodput %.2f of the ideal, Jain's index %.2f, %d of %d dropped", goodput, jain, dropped, n.sent)
	}
}

func TestResponderThatStallsThroughItsFirstRequests(t *testing.T) {
	n := newNetwork(t, 1)
	a, b := n.connect(Config{Mode: rdma.ModeExtended}, 8, nil)
	n.runUntil(func() bool { return a.ext != nil || b.ext != nil })
	if a.ext == nil {
		a, b = b, a
	}
	b.host.paused = true
	a.post(rdma.SendWR{Op: rdma.OpFetchAdd, Spans: a.span(0, 8), RKey: b.key, SwapAdd: 1})
	n.runFor(time.Second)
	b.host.resume()
	if c := n.await(a.sends); c.Err != nil {
		t.Fatal(c.Err)
	}
}

// An idle QP may take 4 KiB in all. These are size classes of Go's allocator, less its header.
func TestIdleQPsStaySmall(t *testing.T) {
	if qp, x := unsafe.Sizeof(QP{}), unsafe.Sizeof(extended{}); qp > 1152-8 || x > 896-8 {
		t.Errorf("a QP takes %d bytes, and its extended mode %d", qp, x)
	}
}
