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
func (qp *QP) checkSource(now rdma.Time, m *Meta, header *wire.ExtHeader) {
	if m.From == qp.route.to || header.Path != 0 && m.From.Addr() == qp.route.to.Addr() {
		return
	}
	move, known := &qp.ext.move, qp.route.to
	if move.candidate == nil {
		move.candidate = new(candidate)
	}
	c := move.candidate
	if c.to.Addr() == m.From.Addr() {
		known = c.to
	}
	if to := sourceDevice(m, header, known); to != c.to {
		*c = candidate{to: to, token: qp.engine.random.Uint64()}
	}
	if c.challengedAt == 0 || now.Sub(c.challengedAt) >= max(qp.ext.recovery.minRTT, minChallengeGap) {
		c.from, c.challengedAt, move.challengeOwed = m.To.Addr(), now, true
		qp.makeReady()
	}
}

func (qp *QP) handleTokens(now rdma.Time, f *wire.Frames) {
	move := &qp.ext.move
	if f.Has(wire.FrameChallenge) {
		move.proof, move.proofOwed = f.Challenge, true
		qp.makeReady()
	}
	c := move.candidate
	if !f.Has(wire.FrameProof) || c == nil || f.Proof != c.token || qp.attr.State == rdma.StateError {
		return
	}
	qp.count(Migrations)
	sameHost := c.to.Addr() == qp.route.to.Addr()
	qp.route.from, qp.route.to = c.from, c.to
	move.candidate, move.challengeOwed = nil, false
	if !sameHost {
		qp.restartPath()
	}
	qp.noteMove()
	qp.announce(now)
}

func (qp *QP) noteMove() {
	if qp.OnMove != nil {
		qp.OnMove(qp.route.from, qp.route.to)
	}
}

// restartPath forgets what was learnt about the network.
func (qp *QP) restartPath() {
	x := qp.ext
	x.size.reset(&qp.route)
	clear(x.paths.all)
	r := &x.recovery
	r.rtt, r.minRTT, r.reordering = roundTrip{}, 0, 0
	r.congestion = qp.engine.newController(cc.Delay, min(x.size.current, wire.WriteOnlyImm.PacketLen(Limits.MaxMTU)), streamWindow)
	qp.makeReady()
}

func (qp *QP) scheduleKeepalive(now rdma.Time) {
	if move := &qp.ext.move; move.behindNAT {
		move.keepaliveAt = now.Add(keepalivePeriod)
		qp.wakeAt(move.keepaliveAt)
	}
}

// checkKeepalive keeps open, or opens again, the way in through our NAT.
func (qp *QP) checkKeepalive(now rdma.Time) {
	switch x := qp.ext; {
	case !x.move.behindNAT || x.peerClosed:
	case now >= x.move.keepaliveAt:
		qp.announce(now)
		qp.scheduleKeepalive(now)
	default:
		qp.wakeAt(x.move.keepaliveAt)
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
		e.qps[number].reroute(now)
	}
}

func (qp *QP) reroute(now rdma.Time) {
	if qp.ext == nil || qp.attr.State == rdma.StateError || qp.engine.config.Route == nil {
		return
	}
	from, mtu, err := qp.engine.config.Route(qp.route.from, qp.route.to.Addr())
	moved := from != qp.route.from
	if err != nil || !moved && mtu == qp.route.mtu {
		return
	}
	qp.route.from, qp.route.mtu, qp.sendErr = from, mtu, nil
	if moved {
		qp.restartPath()
		qp.noteMove()
	} else {
		qp.ext.size.reset(&qp.route)
	}
	qp.announce(now)
}
