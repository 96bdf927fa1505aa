package transport

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/cc"
	"github.com/farwire/farwire/internal/roce/wire"
)

// migration follows a peer to a new address. Packets are taken from anywhere, but
// nothing except a challenge goes to an address until the peer has proved that it
// receives there.
type migration struct {
	candidate     *candidate // nil if there is none
	proof         uint64
	keepaliveAt   rdma.Time
	challengeOwed bool
	proofOwed     bool
	behindNAT     bool
}

// candidate is an address that the peer may have moved to.
type candidate struct {
	from         netip.Addr
	to           netip.AddrPort
	token        uint64
	challengedAt rdma.Time
}

const (
	minChallengeGap = time.Millisecond
	// keepalivePeriod is shorter than a NAT's memory, and than the default patience.
	keepalivePeriod = 10 * time.Second
)

// checkSource looks at where the peer's newest packet came from.
func (x *extended) checkSource(now rdma.Time, m *Meta, header *wire.ExtHeader) {
	if m.From == x.route.to || header.Path != 0 && m.From.Addr() == x.route.to.Addr() {
		return
	}
	move, known := &x.move, x.route.to
	if move.candidate == nil {
		move.candidate = new(candidate)
	}
	c := move.candidate
	if c.to.Addr() == m.From.Addr() {
		known = c.to
	}
	if to := sourceDevice(m, header, known); to != c.to {
		*c = candidate{to: to, token: x.engine.Random.Uint64()}
	}
	if c.challengedAt == 0 || now.Sub(c.challengedAt) >= max(x.recovery.minRTT, minChallengeGap) {
		c.from, c.challengedAt, move.challengeOwed = m.To.Addr(), now, true
		x.makeReady()
	}
}

func (x *extended) handleTokens(now rdma.Time, f *wire.Frames) {
	move := &x.move
	if f.Has(wire.FrameChallenge) {
		move.proof, move.proofOwed = f.Challenge, true
		x.makeReady()
	}
	c := move.candidate
	if !f.Has(wire.FrameProof) || c == nil || f.Proof != c.token || x.Attrs.State == rdma.StateError {
		return
	}
	x.count(Migrations)
	sameHost := c.to.Addr() == x.route.to.Addr()
	x.route.from, x.route.to = c.from, c.to
	move.candidate, move.challengeOwed = nil, false
	if !sameHost {
		x.restartPath()
	}
	x.noteMove()
	x.announce(now)
}

func (x *extended) noteMove() {
	if x.OnMove != nil {
		x.OnMove(x.route.from, x.route.to)
	}
}

// restartPath forgets what was learnt about the network.
func (x *extended) restartPath() {
	x.size.reset(&x.route)
	clear(x.paths.all)
	r := &x.recovery
	r.rtt, r.minRTT, r.reordering = roundTrip{}, 0, 0
	r.congestion = x.engine.newController(cc.Delay, min(x.size.current, wire.WriteOnlyImm.PacketLen(Limits.MaxMTU)), streamWindow)
	x.makeReady()
}

func (x *extended) scheduleKeepalive(now rdma.Time) {
	if move := &x.move; move.behindNAT {
		move.keepaliveAt = now.Add(keepalivePeriod)
		x.wakeAt(move.keepaliveAt)
	}
}

// checkKeepalive keeps open, or opens again, the way in through our NAT.
func (x *extended) checkKeepalive(now rdma.Time) {
	switch {
	case !x.move.behindNAT || x.peerClosed:
	case now >= x.move.keepaliveAt:
		x.announce(now)
		x.scheduleKeepalive(now)
	default:
		x.wakeAt(x.move.keepaliveAt)
	}
}

// Router returns the source address and IP MTU for reaching a peer, keeping the
// present source if it still serves.
type Router func(source, peer netip.Addr) (netip.Addr, int, error)

// Mobile reports whether a connection may care that this host's addresses change.
func (e *Engine) Mobile() bool { return e.mobile }

// Reroute moves connections whose source address has gone, and tells their peers.
func (e *Engine) Reroute(now rdma.Time) {
	for _, number := range slices.Sorted(maps.Keys(e.qps)) {
		if x := e.qps[number].ext; x != nil {
			x.reroute(now)
		}
	}
}

func (x *extended) reroute(now rdma.Time) {
	if x.Attrs.State == rdma.StateError || x.engine.config.Route == nil {
		return
	}
	from, mtu, err := x.engine.config.Route(x.route.from, x.route.to.Addr())
	moved := from != x.route.from
	if err != nil || !moved && mtu == int(x.route.mtu) {
		return
	}
	x.route.from, x.route.mtu, x.sendErr = from, int32(mtu), nil
	if moved {
		x.restartPath()
		x.noteMove()
	} else {
		x.size.reset(&x.route)
	}
	x.announce(now)
}
