package transport

import (
	"cmp"
	"container/heap"
	"encoding/binary"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/secure"
	"github.com/farwire/farwire/internal/soft/core"
	"github.com/farwire/farwire/internal/soft/memory"
	"github.com/farwire/farwire/internal/soft/queues"
)

// faults are what the network does to each packet, as probabilities. A stall
// holds up every host, which then finds many packets and timers due at once.
type faults struct{ loss, duplicate, reorder, damage, stall float64 }

type packet struct {
	at    rdma.Time
	order int
	meta  Meta
	data  []byte
	path  int
}

type packetHeap []*packet

func (h packetHeap) Len() int      { return len(h) }
func (h packetHeap) Swap(i, j int) { h[i], h[j] = h[j], h[i] }
func (h packetHeap) Less(i, j int) bool {
	return cmp.Or(cmp.Compare(h[i].at, h[j].at), h[i].order-h[j].order) < 0
}
func (h *packetHeap) Push(x any) { *h = append(*h, x.(*packet)) }
func (h *packetHeap) Pop() any {
	p := (*h)[len(*h)-1]
	*h = (*h)[:len(*h)-1]
	return p
}

// network steps engines in virtual time over a seeded, faulty link.
type network struct {
	t      testing.TB
	random *rand.Rand
	now    rdma.Time
	hosts  []*host
	flying packetHeap
	sent   int
	buf    []byte

	faults
	delay time.Duration
	ipMTU int
	// tap sees each packet as it leaves, may change it, and drops it by returning false.
	tap func(p *packet) bool
}

type host struct {
	*Engine
	net    *network
	addr   netip.AddrPort
	events []rdma.Event
	paused bool
	missed []*packet
	syncs  []func(error) // that the test has yet to finish
}

// testStart is far from zero, as a real clock is, so that an unset time looks overdue.
const testStart = rdma.Time(time.Hour)

func newNetwork(t testing.TB, seed uint64) *network {
	return &network{
		t: t, random: rand.New(rand.NewPCG(seed, 0)), now: testStart, buf: make([]byte, 65507), delay: 10 * time.Microsecond, ipMTU: 9000,
	}
}

func (n *network) randomBytes(size int) []byte {
	b := make([]byte, size+8)
	for i := 0; i < size; i += 8 {
		binary.LittleEndian.PutUint64(b[i:], n.random.Uint64())
	}
	return b[:size]
}

func testKey(seed byte) *secure.Key {
	key, err := secure.GenerateKey(rand.NewChaCha8([32]byte{seed}))
	if err != nil {
		panic(err)
	}
	return key
}

var modes = []struct {
	name   string
	config Config
}{
	{"standard", Config{Mode: rdma.ModeStandard}},
	{"extended", Config{Mode: rdma.ModeExtended}},
	{"auto", Config{}},
	{"encrypted", Config{Key: testKey(1)}},
}

func inEachMode(t *testing.T, test func(t *testing.T, config Config)) {
	for _, mode := range modes {
		t.Run(mode.name, func(t *testing.T) { test(t, mode.config) })
	}
}

func (n *network) addHost(config Config) *host {
	h := &host{net: n, addr: netip.AddrPortFrom(netip.AddrFrom4([4]byte{192, 0, 2, byte(len(n.hosts) + 1)}), wire.Port)}
	config.Random, config.Buffer = rand.NewChaCha8([32]byte(n.randomBytes(32))), cmp.Or(config.Buffer, 8<<20)
	config.SourcePorts = []uint16{wire.Port, 5001, 5002, 5003, 5004, 5005, 5006, 5007}
	config.OnEvent = func(e rdma.Event) { h.events = append(h.events, e) }
	config.OnManagement = func(rdma.Time, Meta, []byte) {}
	config.Route = func(_, _ netip.Addr) (netip.Addr, int, error) { return h.addr.Addr(), n.ipMTU, nil }
	config.Gate = h
	h.Engine = New(config)
	n.hosts = append(n.hosts, h)
	return h
}

func (h *host) Enter() rdma.Time { return h.net.now }
func (h *host) Leave()           {}

// later leaves a sync or a fetch for the test to finish.
func (h *host) later(done func(error)) (bool, error) {
	h.syncs = append(h.syncs, done)
	return false, nil
}

func (n *network) flush() {
	for _, h := range n.hosts {
		for h.ReleaseAcks(); !h.paused; {
			t, ok := h.PollTransmit(n.now, n.buf, Offload{MaxSegments: 64})
			if !ok {
				break
			}
			meta := Meta{From: netip.AddrPortFrom(t.From, h.config.SourcePorts[t.SourcePort]), To: t.To, TOS: t.TOS}
			for data := range slices.Chunk(t.Data, t.SegmentSize) {
				n.send(&packet{at: n.now.Add(n.delay), meta: meta, data: slices.Clone(data), path: t.SourcePort})
			}
		}
	}
}

func (n *network) send(p *packet) {
	happens := func(probability float64) bool { return n.random.Float64() < probability }
	if len(p.data)+wire.IPv4Len+wire.UDPLen > n.ipMTU || n.tap != nil && !n.tap(p) || happens(n.loss) {
		return
	}
	if happens(n.duplicate) {
		twin := *p
		twin.data, twin.at = slices.Clone(p.data), p.at.Add(time.Duration(n.random.Int64N(int64(50*n.delay))))
		n.inject(&twin)
	}
	if happens(n.reorder) {
		p.at = p.at.Add(time.Duration(n.random.Int64N(int64(4 * n.delay))))
	}
	if happens(n.damage) {
		if happens(0.2) {
			p.data = p.data[:n.random.IntN(len(p.data))]
		} else {
			p.data[n.random.IntN(len(p.data))] ^= 1 << n.random.IntN(8)
		}
	}
	n.inject(p)
}

func (n *network) inject(p *packet) {
	n.sent++
	p.order = n.sent
	heap.Push(&n.flying, p)
}

// step goes to the next thing that happens, up to limit, and reports whether there was one.
func (n *network) step(limit rdma.Time) bool {
	n.flush()
	next := rdma.Never
	if len(n.flying) > 0 {
		next = n.flying[0].at
	}
	for _, h := range n.hosts {
		if !h.paused {
			next = min(next, h.NextDeadline())
		}
	}
	if next > limit {
		n.now = limit
		return false
	}
	if n.stall > 0 && n.random.Float64() < n.stall {
		next = min(next.Add(time.Microsecond<<n.random.IntN(17)), limit)
	}
	n.now = max(n.now, next)
	for len(n.flying) > 0 && n.flying[0].at <= n.now {
		p := heap.Pop(&n.flying).(*packet)
		for _, h := range n.hosts {
			if h.addr == p.meta.To && h.paused {
				h.missed = append(h.missed, p)
			} else if h.addr == p.meta.To {
				h.HandlePackets(n.now, &p.meta, p.data, max(len(p.data), 1))
			}
		}
	}
	for _, h := range n.hosts {
		if !h.paused {
			if h.HandleTimeout(n.now); h.overdue > 0 {
				n.t.Fatal("a timer was set again for a time that had passed")
			}
		}
	}
	n.flush()
	return true
}

func (h *host) resume() {
	h.paused = false
	for _, p := range h.missed {
		h.net.inject(p)
	}
	h.missed = nil
}

func (n *network) runFor(d time.Duration) {
	for limit := n.now.Add(d); n.step(limit); {
	}
}

func (n *network) runUntil(done func() bool) {
	n.t.Helper()
	for limit := n.now.Add(5 * time.Minute); !done(); {
		if !n.step(limit) && !done() {
			n.t.Fatalf("stuck; counters: %v", n.counters())
		}
	}
}

func (n *network) counters() (all []map[string]uint64) {
	for _, h := range n.hosts {
		counts := h.Counters.ByName()
		for name, count := range counts {
			if count == 0 {
				delete(counts, name)
			}
		}
		all = append(all, counts)
	}
	return all
}

// end is a QP with its queues and one region.
type end struct {
	*QP
	host         *host
	sends, recvs *queues.CQ
	mem          []byte
	key          uint32
	region       *memory.Region
	caps         rdma.QPCaps
}

const allAccess = rdma.LocalWrite | rdma.RemoteAccess | rdma.FlushAccess

func (h *host) newEnd(kind rdma.QPType, size int) *end {
	e := &end{host: h, mem: h.net.randomBytes(size)}
	e.sends, e.recvs = queues.NewCQ(1<<16, nil, h.config.OnEvent), queues.NewCQ(1<<16, nil, h.config.OnEvent)
	e.region = h.Keys.Register(1, e.mem, 0, allAccess)
	e.key, e.region.Persist = e.region.Key(), func(_, _ int, done func(error)) (bool, error) { return h.later(done) }
	e.caps = rdma.QPCaps{Type: kind, MaxSends: 1 << 12, MaxRecvs: 1 << 12, MaxSendSpans: 4, MaxRecvSpans: 4, MaxInline: 64}
	var err error
	if e.QP, err = h.NewQP(core.Config{QPCaps: e.caps, Domain: 1, SendCQ: e.sends, RecvCQ: e.recvs}); err != nil {
		h.net.t.Fatal(err)
	}
	return e
}

func (e *end) connectTo(peer *end, adjust func(*rdma.QPAttr)) {
	n, attr := e.host.net, e.InForce()
	attr.Path.Peer, attr.PeerQPN, attr.RecvPSN = peer.host.addr, peer.Number(), peer.InForce().SendPSN
	if adjust != nil {
		adjust(&attr)
	}
	route := e.host.NewRoute(e.host.addr.Addr(), attr.Path.Peer, attr.Path.TrafficClass, n.ipMTU)
	for state := rdma.StateInit; state <= rdma.StateRTS; state++ {
		attr.State = state
		if err := e.Modify(n.now, attr, route); err != nil {
			n.t.Fatal(err)
		}
		attr = e.InForce()
	}
}

func (n *network) connect(config Config, size int, adjust func(*rdma.QPAttr)) (a, b *end) {
	a, b = n.addHost(config).newEnd(rdma.RC, size), n.addHost(config).newEnd(rdma.RC, size)
	a.connectTo(b, adjust)
	b.connectTo(a, adjust)
	return a, b
}

func (e *end) span(offset, length int) []rdma.Span {
	return []rdma.Span{{Addr: uint64(offset), Length: length, Key: e.key}}
}

func (e *end) post(wr rdma.SendWR) {
	t := e.host.net.t
	t.Helper()
	if err := rdma.CheckSend(&wr, &e.caps, &Limits); err != nil {
		t.Fatal(err)
	}
	if _, err := e.PostSend(e.host.net.now, []rdma.SendWR{wr}, false); err != nil {
		t.Fatal(err)
	}
}

func (e *end) postRecv(id uint64, spans []rdma.Span) {
	if _, err := e.QueueReceives([]rdma.RecvWR{{ID: id, Spans: spans}}); err != nil {
		e.host.net.t.Fatal(err)
	}
	e.Replenish(e.host.net.now)
}

func poll(cq *queues.CQ) (c rdma.Completion, ok bool) {
	var out [1]rdma.Completion
	n, _ := cq.Poll(out[:])
	return out[0], n == 1
}

func (n *network) await(cq *queues.CQ) rdma.Completion {
	n.t.Helper()
	n.runUntil(cq.Ready)
	c, _ := poll(cq)
	return c
}

// writeAll copies the whole of e's memory to peer's, with new content, and checks it.
func (e *end) writeAll(peer *end) {
	n := e.host.net
	n.t.Helper()
	e.startWrite(peer)
	e.finishWrite(peer)
}

func (e *end) startWrite(peer *end) {
	copy(e.mem, e.host.net.randomBytes(len(e.mem)))
	e.post(rdma.SendWR{Op: rdma.OpWrite, Spans: e.span(0, len(e.mem)), RKey: peer.key})
}

func (e *end) finishWrite(peer *end) {
	n := e.host.net
	n.t.Helper()
	if c := n.await(e.sends); c.Err != nil {
		n.t.Fatalf("%v; counters: %v", c.Err, n.counters())
	}
	if string(e.mem) != string(peer.mem) {
		n.t.Fatal("the Write completed, but the memories differ")
	}
}
