package secure

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/test/testenv"
)

var (
	addrA = netip.MustParseAddrPort("10.0.0.1:4791")
	addrB = netip.MustParseAddrPort("10.0.0.2:4791")
	aToB  = Path{Local: addrA.Addr(), Remote: addrB}
	bToA  = Path{Local: addrB.Addr(), Remote: addrA}

	toQP      = Route{QPN: 0x090007}
	toService = Route{QPN: 1, ByService: true, Service: 0x01061d2f}
)

const slotA, slotB = 4, 8

// pair is a sender, a, and a receiver, b, in virtual time.
type pair struct {
	t       testing.TB
	now     rdma.Time
	random  *rand.ChaCha8
	a, b    *Tunnel // b is nil for a device without a key
	seenAs  Path    // a's datagrams, at b
	network func(datagram []byte) [][]byte
	sent    [][]byte // every datagram so far
	got     []string
}

func newPair(t testing.TB) *pair {
	p := &pair{t: t, random: seeded(1), seenAs: bToA}
	p.a, p.b = NewTunnel(testKey(1), p.random, slotA), NewTunnel(testKey(1), p.random, slotB)
	return p
}

func (p *pair) carry(datagram []byte) [][]byte {
	p.sent = append(p.sent, bytes.Clone(datagram))
	if p.network == nil {
		return [][]byte{datagram}
	}
	return p.network(datagram)
}

func (p *pair) toB(datagram []byte) {
	for _, d := range p.carry(datagram) {
		if p.b == nil {
			p.toA(RefuseUnkeyed(d))
		} else if inner := p.b.HandlePacket(p.now, p.seenAs, bytes.Clone(d)); inner != nil {
			p.got = append(p.got, string(inner))
		}
	}
}

func (p *pair) toA(datagram []byte) {
	if datagram[5] != slotA {
		p.sent = append(p.sent, datagram)
		return // steered to another member
	}
	for _, d := range p.carry(datagram) {
		p.a.HandlePacket(p.now, aToB, bytes.Clone(d))
	}
}

func (p *pair) settle() {
	for busy := true; busy; {
		d, _, ok := p.a.PollTransmit(nil)
		if busy = ok; ok {
			p.toB(d)
		} else if p.b != nil {
			if d, _, busy = p.b.PollTransmit(nil); busy {
				p.toA(d)
			}
		}
	}
}

func (p *pair) post(route Route, text string) {
	p.t.Helper()
	d, err := p.a.Seal(p.now, nil, aToB, route, []byte(text))
	if must(p.t, err); d != nil {
		p.toB(d)
	}
}

func (p *pair) send(route Route, text string) {
	p.t.Helper()
	p.post(route, text)
	p.settle()
}

func (p *pair) wait(d time.Duration) {
	for end := p.now.Add(d); p.now < end; p.settle() {
		p.now = min(end, p.a.NextDeadline(), p.b.NextDeadline())
		p.a.HandleTimeout(p.now)
		p.b.HandleTimeout(p.now)
	}
}

func (p *pair) expect(want ...string) {
	p.t.Helper()
	if !slices.Equal(p.got, want) {
		p.t.Fatalf("got %q, want %q\na: %+v", p.got, want, p.a.Counters())
	}
	p.got = nil
}

func (p *pair) expectFailure(want error) {
	p.t.Helper()
	if f, _ := p.a.PollFailure(); !errors.Is(f.Err, want) || (want != nil && (f.Remote != addrB || f.Route != toService)) {
		p.t.Fatalf("got %+v, want %v", f, want)
	}
}

func (p *pair) expectEmpty() {
	p.t.Helper()
	for _, t := range []*Tunnel{p.a, p.b} {
		held := len(t.senders) + len(t.awaiting) + len(t.starting) + len(t.flushing) + t.queued + len(t.receivers) + len(t.welcomed) +
			len(t.senderSeats.peers) + len(t.receiverSeats.peers) + len(t.unprovenSeats.peers)
		if held != 0 || t.NextDeadline() != rdma.Never {
			p.t.Errorf("an idle tunnel holds %d things, with a deadline at %d", held, t.NextDeadline())
		}
	}
}

func TestTunnelKeepsOrderAndSecrets(t *testing.T) {
	p := newPair(t)
	p.post(toQP, "secret 1")
	p.post(toQP, "secret 2")
	hello, _, _ := p.a.PollTransmit(nil)
	p.toB(hello)
	welcome, _, _ := p.b.PollTransmit(nil)
	p.toA(welcome)
	p.send(toQP, "secret 3") // must not overtake the queue
	p.send(Route{QPN: 1, Slot: slotB}, "secret 4")
	p.expect("secret 1", "secret 2", "secret 3", "secret 4")
	if bytes.Contains(bytes.Join(p.sent, nil), []byte("secret")) || len(welcome) > len(hello) || len(p.sent[2]) != 8+TunnelOverhead {
		t.Errorf("sent %x", p.sent)
	}
	if n := p.a.Counters().Initiated; n != 1 {
		t.Errorf("%d handshakes with one member", n)
	}

	p.sent = nil
	p.send(toService, "request")
	for i, wantSlot := range map[int]uint8{0: 0, 2: slotB} {
		if slot, service, byService := Owner(p.sent[i]); slot != wantSlot || service != toService.Service || !byService {
			t.Errorf("datagram %d is for %d, %x, %v", i, slot, service, byService)
		}
	}
	p.wait(receiverIdle)
	p.expectEmpty()
}

func TestTunnelFailsFastWithTheCause(t *testing.T) {
	for want, change := range map[error]func(*pair){
		ErrWrongKey:     func(p *pair) { p.b = NewTunnel(testKey(2), p.random, slotB) },
		ErrPeerHasNoKey: func(p *pair) { p.b = nil },
	} {
		for _, wasUp := range []bool{false, true} {
			p := newPair(t)
			if wasUp {
				p.send(toService, "before")
				p.expect("before")
			}
			change(p)
			p.send(toService, "request")
			p.expect()
			p.expectFailure(want)
		}
	}

	p := newPair(t)
	p.network = func([]byte) [][]byte { return nil }
	p.send(toService, "request")
	p.wait(handshakeLimit - 1)
	p.expectFailure(nil)
	p.wait(1)
	p.expectFailure(ErrNoAnswer)
}

func TestUnknownVersionIsRefused(t *testing.T) {
	p := newPair(t)
	p.post(toService, "request")
	// Make a's hello one from the future.
	s := p.a.starting[0]
	s.attempt.hello[8]++
	s.attempt.name = digest(s.attempt.hello)
	p.a.awaiting[s.attempt.name] = s
	p.settle()
	p.expectFailure(ErrUnknownVersion)
}

func TestPlainRequestIsRefused(t *testing.T) {
	p := newPair(t)
	p.b.RefusePlain(0, bToA, 0x05abcdef)
	refusal, path, _ := p.b.PollTransmit(nil)
	if id, ok := KeyRequired(refusal); !ok || id != 0x05abcdef || refusal[5] != 5 || path != bToA || RefuseUnkeyed(refusal) != nil {
		t.Errorf("got %x on %v", refusal, path)
	}
}

func TestTunnelRecovers(t *testing.T) {
	for name, upset := range map[string]func(*pair){
		"restart": func(p *pair) { p.b = NewTunnel(testKey(1), p.random, slotB) },
		"NAT":     func(p *pair) { p.seenAs.Remote = netip.MustParseAddrPort("10.0.0.3:9") },
		"lost epochs": func(p *pair) {
			for _, s := range p.a.senders {
				seal(p.t, s.sealer, 1<<epochBits)
				seal(p.t, s.sealer, 2<<epochBits)
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			p := newPair(t)
			p.send(toService, "MAD 1")
			p.send(toQP, "datagram 1")
			upset(p)
			p.post(toService, "MAD 2")
			p.send(toQP, "lost")
			p.send(toQP, "datagram 2")
			p.expect("MAD 1", "datagram 1", "MAD 2", "datagram 2")
		})
	}
}

func TestForgedRefusalsLeaveASessionWorking(t *testing.T) {
	p := newPair(t)
	p.send(toQP, "1")
	p.a.HandlePacket(0, aToB, RefuseUnkeyed(p.sent[2]))
	hello, _, _ := p.a.PollTransmit(nil)
	p.send(toQP, "2")
	p.a.HandlePacket(0, aToB, RefuseUnkeyed(hello))
	p.send(toQP, "3")
	p.expect("1", "2", "3")
	if p.a.Counters().Failed != 1 {
		t.Errorf("the refusals were not taken: %+v", p.a.Counters())
	}
}

func TestReplaysDeliverNothing(t *testing.T) {
	p := newPair(t)
	p.send(toService, "once")
	recorded := p.sent
	for _, pause := range []time.Duration{0, 2 * receiverIdle} {
		p.wait(pause)
		for _, d := range recorded {
			p.toB(d)
			p.a.HandlePacket(p.now, aToB, bytes.Clone(d))
			p.settle()
		}
	}
	p.expect("once")
}

func TestTunnelOnAFaultyNetwork(t *testing.T) {
	const packets = 3000
	p, rng := newPair(t), rand.New(rand.NewPCG(testenv.Seed(t), 0))
	held := map[bool][]byte{}
	p.network = func(d []byte) [][]byte {
		switch outward := d[0] == opHello || d[0] == opData; rng.IntN(20) {
		case 0:
			return nil
		case 1:
			return [][]byte{d, d}
		case 2:
			d[rng.IntN(len(d))] ^= 1 << rng.IntN(8)
		case 3:
			return [][]byte{d[:rng.IntN(len(d))]}
		case 4:
			if d, held[outward] = held[outward], d; d == nil {
				return nil
			}
		}
		return [][]byte{d}
	}
	sent := map[string]bool{}
	for i := range packets {
		text := fmt.Sprint("packet ", i)
		sent[text] = true
		p.send(Route{QPN: uint32(rng.IntN(16))<<16 | 2}, text)
		p.wait(time.Millisecond)
		if rng.IntN(1000) == 0 {
			p.b = NewTunnel(testKey(1), p.random, slotB)
		}
	}
	p.wait(2 * receiverIdle)
	for _, text := range p.got {
		if !sent[text] {
			t.Fatalf("%q was never sent, or came twice", text)
		}
		sent[text] = false
	}
	if len(p.got) < packets*2/3 {
		t.Errorf("only %d of %d arrived", len(p.got), packets)
	}
	p.expectFailure(nil) // damage must not pass for a wrong key
	p.expectEmpty()
}

func TestQueuesAreBounded(t *testing.T) {
	for _, c := range []struct{ size, ports, want int }{
		{16, 1, packetsPerSession}, {4096, 1, bytesPerSession / 4096}, {4096, 16, bytesInAll / 4096}, {16, 3 * maxStarting, maxStarting},
	} {
		p, taken := newPair(t), 0
		p.a.senderSeats.perPeer = sessionsInAll
		for i := range 3 * maxStarting {
			path := Path{Remote: netip.AddrPortFrom(addrB.Addr(), uint16(1+i%c.ports))}
			_, err := p.a.Seal(0, nil, path, toQP, make([]byte, c.size))
			if !errors.Is(err, ErrQueueFull) {
				taken++
			}
		}
		if n := p.a.Counters().Initiated; taken != c.want || n > rateBurst {
			t.Errorf("%+v: took %d, with %d handshakes", c, taken, n)
		}
	}
}

func TestReplayedHellosDisplaceNoSession(t *testing.T) {
	p := newPair(t)
	p.b.unprovenSeats.perPeer, p.b.receiverSeats.perPeer = 4, 2
	p.send(toQP, "before")
	recorder := NewTunnel(testKey(1), p.random, 0)
	for i := range rateBurst {
		_, _ = recorder.Seal(0, nil, aToB, Route{QPN: 1, ByService: true, Service: uint64(i)}, []byte{0})
		hello, _, _ := recorder.PollTransmit(nil)
		p.toB(hello)
	}
	p.send(toQP, "after")
	p.expect("before", "after")
	if c := p.b.Counters(); len(p.b.receivers) != 1+4 || c.Accepted != rateBurst || c.RateLimited != 1 {
		t.Errorf("%d sessions; %+v", len(p.b.receivers), c)
	}
}

func TestRosterEndsTheLeastRecentlyUsed(t *testing.T) {
	r := roster{lifetime: 100, perPeer: 2, total: 3}
	var seats [5]seat
	var ended []int
	add := func(i int, peer netip.AddrPort) {
		r.add(rdma.Time(i), &seats[i], peer.Addr(), func() { ended = append(ended, i) })
	}
	add(0, addrB)
	add(1, addrA)
	add(2, addrA)
	r.touch(2, &seats[1])
	add(3, addrA) // the peer's limit
	add(4, addrB) // the total
	r.expire(103)
	if !slices.Equal(ended, []int{2, 0, 1, 3}) || r.deadline() != 104 {
		t.Errorf("ended %v; deadline %d", ended, r.deadline())
	}
}

func TestReplayWindowMatchesASet(t *testing.T) {
	rng := rand.New(rand.NewPCG(testenv.Seed(t), 0))
	var w replayWindow
	seen, next := map[uint64]bool{}, 0
	for range 50000 {
		spread := 1 << rng.IntN(13)
		number := uint64(max(0, next+rng.IntN(spread)-spread*7/8))
		want := !seen[number] && int(number) >= next-replayWindowSize
		if w.fresh(number) != want {
			t.Fatalf("%d, with %d next: fresh is %v", number, next, !want)
		}
		if want {
			w.record(number)
			seen[number], next = true, max(next, int(number)+1)
		}
	}
}

func TestTunnelDoesNotAllocate(t *testing.T) {
	if testenv.Race {
		t.Skip("the race detector allocates")
	}
	p, pkt, buf := newPair(t), make([]byte, 280), make([]byte, 0, 512)
	for _, route := range []Route{toQP, toService} {
		p.send(route, "start")
		if n := testing.AllocsPerRun(100, func() {
			d, _ := p.a.Seal(0, buf, aToB, route, pkt)
			if len(p.b.HandlePacket(0, bToA, d)) != len(pkt) || p.a.NextDeadline() == rdma.Never {
				t.Fatal("not delivered")
			}
		}); n != 0 {
			t.Errorf("%v allocations a packet", n)
		}
	}
}

// FuzzTunnel gives one datagram to both ends, which have one session up and
// another starting. The seeds bear their tokens, as the pair is deterministic.
func FuzzTunnel(f *testing.F) {
	prepare := func(t testing.TB) *pair {
		p := newPair(t)
		p.send(toQP, "before")
		p.network = func(d []byte) [][]byte {
			if d[0] == opWelcome {
				return nil
			}
			return [][]byte{d}
		}
		p.send(toService, "waiting")
		p.network = nil
		return p
	}
	for _, d := range prepare(f).sent {
		f.Add(d)
		f.Add(RefuseUnkeyed(d))
	}
	f.Fuzz(func(t *testing.T, datagram []byte) {
		p := prepare(t)
		Owner(datagram)
		KeyRequired(datagram)
		if p.a.HandlePacket(0, aToB, bytes.Clone(datagram)) != nil || p.b.HandlePacket(0, bToA, bytes.Clone(datagram)) != nil {
			t.Fatal("a packet was delivered")
		}
		if answer, _, _ := p.b.PollTransmit(nil); max(len(answer), len(RefuseUnkeyed(datagram))) > len(datagram) {
			t.Fatal("the answer is larger than its cause")
		}
		p.send(toQP, "after")
		if !slices.Contains(p.got, "after") {
			t.Fatal("the session was harmed")
		}
	})
}
