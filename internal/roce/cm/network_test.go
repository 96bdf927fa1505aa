package cm

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
)

var service = wire.CMSpaceTCP.Service(7471)

// network joins Managers in virtual time. A message takes 1 ms, plus jitter.
type network struct {
	t      *testing.T
	now    rdma.Time
	random *rand.Rand
	hosts  []*host
	flight []packet
	sent   []wire.CMMessage

	loss, duplication float64
	jitter            time.Duration
	drop              func(*wire.CMMessage) bool
}

type packet struct {
	at   rdma.Time
	from netip.AddrPort
	Transmit
}

// host is a Manager with an application that, unless react is replaced,
// confirms every reply and accepts every request.
type host struct {
	*Manager
	net     *network
	addr    netip.AddrPort
	nextQPN uint32
	react   func(Event)
	history map[*Conn][]EventKind
	conns   []*Conn // in order of their first event
}

func newNetwork(t *testing.T, seed uint64) *network {
	return &network{t: t, random: rand.New(rand.NewPCG(seed, 0))}
}

func (n *network) addHost(config Config) *host {
	number := byte(len(n.hosts) + 1)
	config.Seed, config.GUID = [32]byte{number, byte(n.random.Uint32()), byte(n.random.Uint32())}, uint64(number)
	h := &host{
		Manager: New(config), net: n, history: map[*Conn][]EventKind{},
		addr: netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 0, 0, number}), 4791),
	}
	h.react = h.agree
	n.hosts = append(n.hosts, h)
	return h
}

// pair returns a client, and a server that listens.
func pair(t *testing.T) (n *network, client, server *host) {
	n = newNetwork(t, 1)
	client, server = n.addHost(Config{}), n.addHost(Config{})
	server.listen(0)
	return n, client, server
}

func (h *host) listen(backlog int) *Listener {
	l, err := h.Listen(h.net.now, service, netip.Addr{}, backlog)
	h.net.must(err)
	return l
}

func (h *host) params() Params {
	h.nextQPN++
	return Params{QPN: h.nextQPN, PSN: h.net.random.Uint32() >> 8, MTU: 4096}
}

func (h *host) dialWith(to *host, kind rdma.QPType, local Params) *Conn {
	c, err := h.Dial(h.net.now, Target{Path: Path{h.addr.Addr(), to.addr}, Type: kind, Service: service, SourcePort: 9}, local)
	h.net.must(err)
	return c
}

func (h *host) dial(to *host) *Conn { return h.dialWith(to, rdma.RC, h.params()) }

func (h *host) agree(e Event) {
	switch e.Kind {
	case Requested:
		if c := e.Conn.Listener.Next(); c != nil {
			h.net.must(c.Accept(h.net.now, h.params()))
		}
	case Replied:
		h.net.must(e.Conn.Confirm())
	}
}

func ignore(Event) {}

func (n *network) must(err error) {
	if err != nil {
		n.t.Helper()
		n.t.Fatal(err)
	}
}

func (h *host) drain() {
	for e, ok := h.PollEvent(); ok; e, ok = h.PollEvent() {
		if h.history[e.Conn] == nil {
			h.conns = append(h.conns, e.Conn)
		}
		h.history[e.Conn] = append(h.history[e.Conn], e.Kind)
		h.react(e)
	}
	n := h.net
	for out, ok := h.PollTransmit(); ok; out, ok = h.PollTransmit() {
		var msg wire.CMMessage
		n.must(msg.Parse(out.MAD[:]))
		n.sent = append(n.sent, msg)
		if n.drop != nil && n.drop(&msg) || n.random.Float64() < n.loss {
			continue
		}
		for again := true; again; again = n.random.Float64() < n.duplication {
			delay := time.Millisecond + time.Duration(n.random.Int64N(int64(n.jitter)+1))
			n.flight = append(n.flight, packet{n.now.Add(delay), h.addr, out})
		}
	}
}

// run advances time by d.
func (n *network) run(d time.Duration) {
	for end := n.now.Add(d); ; {
		next := rdma.Never
		for _, h := range n.hosts {
			h.drain()
			next = min(next, h.NextDeadline())
		}
		for _, p := range n.flight {
			next = min(next, p.at)
		}
		if next > end {
			n.now = end
			return
		}
		n.now = max(n.now, next)
		n.step()
	}
}

func (n *network) step() {
	i := slices.IndexFunc(n.flight, func(p packet) bool { return p.at <= n.now })
	for _, h := range n.hosts {
		if i < 0 {
			h.HandleTimeout(n.now)
		} else if p := &n.flight[i]; p.Path.Remote == h.addr {
			h.HandleMAD(n.now, Path{h.addr.Addr(), p.from}, p.MAD[:])
		}
	}
	if i >= 0 {
		n.flight = slices.Delete(n.flight, i, i+1)
	}
}

// dropFirst loses the next count messages of a kind.
func (n *network) dropFirst(kind wire.CMKind, count int) {
	n.drop = func(msg *wire.CMMessage) bool {
		if msg.Kind != kind {
			return false
		}
		count--
		return count >= 0
	}
}

func (n *network) kinds() (kinds []wire.CMKind) {
	for _, msg := range n.sent {
		kinds = append(kinds, msg.Kind)
	}
	return kinds
}

func (h *host) expect(c *Conn, want ...EventKind) {
	h.net.t.Helper()
	if got := h.history[c]; !slices.Equal(got, want) {
		h.net.t.Fatalf("events are %v, want %v; error %v; sent %v", got, want, c.Err, h.net.kinds())
	}
}

// leftovers counts all that a Manager holds besides listeners.
func (m *Manager) leftovers() int {
	count := len(m.byID) + len(m.byRequest) + len(m.byPeerQP) + len(m.timers) + len(m.held) + m.waiting.len() + m.closing*m.closing
	for _, listeners := range m.listeners {
		for _, l := range listeners {
			count += len(l.queue) + l.unanswered*l.unanswered
		}
	}
	return count
}

// expectEmpty lets every timer run out, and checks that nothing remains.
func (n *network) expectEmpty() {
	n.t.Helper()
	n.run(2 * patience)
	for _, h := range n.hosts {
		if h.leftovers() != 0 || h.NextDeadline() != rdma.Never {
			n.t.Fatalf("%v still holds %d things", h.addr, h.leftovers())
		}
	}
}
