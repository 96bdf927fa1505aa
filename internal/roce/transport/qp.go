package transport

import (
	"cmp"
	"net/netip"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/cc"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/soft/core"
)

// QP is a queue pair on RoCE: the core's QP, the path to its peer, and the two modes
// that can carry its requests. Its small fields stand together, here and in its parts,
// as TestIdleQPsStaySmall holds it to a size.
type QP struct {
	core.QP
	engine *Engine

	// These say which of the engine's lists hold the QP.
	isReady, isHeld bool
	timerIndex      int32
	deadline        rdma.Time

	qpState

	// OnFirstPacket, if set, is called when the peer is first heard.
	OnFirstPacket func(now rdma.Time)
	// OnMove, if set, is called when either end has changed its address.
	OnMove func(local netip.Addr, peer netip.AddrPort)
}

// qpState is all that a reset clears.
type qpState struct {
	route       Route
	peer        *peer
	awaitedPeer *peer
	hint        PeerHint
	congestion  cc.Controller
	pacer       pacer
	rtt         roundTrip
	patience    patience
	sendErr     error // why the socket last refused a packet
	retransmits uint64

	heardAt, deliveredAt, nextCNP rdma.Time

	batchIDs int16
	hasHeard bool
	cnpDue   bool
	rxeFlush bool // selects Soft-RoCE's odd checksum for our Flushes
	// replies is set while the program answers each message at once, so that
	// its acknowledgement is worth holding back to go with the answer.
	replies bool

	refusal   *core.Refusal
	std       standard
	handshake *handshake // while extended mode may yet be agreed
	ext       *extended  // once it has been
}

// NewQP returns a QP in StateReset.
func (e *Engine) NewQP(config core.Config) (*QP, error) {
	if err := rdma.CheckRange("the number of QPs", len(e.qps)+1, 0, Limits.MaxQPs); err != nil {
		return nil, err
	}
	qp := &QP{engine: e, deadline: rdma.Never}
	qp.Init(&e.Host, qp, e.newQPN(), config)
	qp.std.QP, e.qps[qp.QPN] = qp, qp
	return qp, nil
}

const standardTimeout = 500 * time.Millisecond

// DefaultTimeout implements core.Carrier.
func (qp *QP) DefaultTimeout() time.Duration {
	if qp.ext != nil {
		return extendedTimeout
	}
	return standardTimeout
}

func (qp *QP) timeout() time.Duration { return cmp.Or(qp.Attrs.Timeout, qp.DefaultTimeout()) }

// PeerHint is what the connection manager learnt about the peer.
type PeerHint struct {
	Mode   rdma.Mode // ModeAuto if unknown
	Buffer int       // as in Config; 0 if unknown
}

// SetPeerHint takes effect when the QP moves to StateRTR.
func (qp *QP) SetPeerHint(hint PeerHint) { qp.hint = hint }

// NeedsRoute reports whether Modify would use its route argument.
func (qp *QP) NeedsRoute(attr *rdma.QPAttr) bool {
	return qp.Attrs.State == rdma.StateInit && attr.State == rdma.StateRTR && qp.Type != rdma.UD && attr.Path.Peer.Addr().IsValid()
}

// Modify makes one step of the state machine, or changes nothing.
func (qp *QP) Modify(now rdma.Time, attr rdma.QPAttr, route Route) error {
	from := qp.Attrs.State
	if from >= rdma.StateRTS && qp.Attrs.Timeout == 0 && attr.Timeout == standardTimeout {
		attr.Timeout = qp.InForce().Timeout // the mode has changed since the caller looked
	}
	if err := qp.CheckMove(&attr); err != nil {
		return err
	}
	switch attr.State {
	case rdma.StateReset:
		qp.reset(now)
	case rdma.StateRTR:
		if err := qp.connect(&attr, route); err != nil {
			return err
		}
	}
	if qp.Move(attr); from == rdma.StateRTR && attr.State == rdma.StateRTS && qp.handshake != nil {
		qp.handshake.sayHello(now)
	}
	if qp.Sends.Len() > 0 {
		qp.makeReady()
	}
	return nil
}

// connect prepares for the peer that attr names, and fills in attr's defaults.
func (qp *QP) connect(attr *rdma.QPAttr, route Route) error {
	if qp.Type == rdma.UD {
		return nil
	}
	if !route.to.IsValid() {
		return rdma.Errorf(rdma.ErrInvalid, "Path.Peer is empty; RoCE needs the peer's IP address")
	}
	if most := route.MTU(); most < max(attr.MTU, 1) {
		return rdma.Errorf(rdma.ErrInvalid, "MTU is %d; allowed: at most %d, as the path to %v carries IP packets of %d bytes",
			attr.MTU, most, route.to.Addr(), route.mtu)
	}
	attr.MTU = cmp.Or(attr.MTU, route.MTU())
	attr.Path.Source, attr.Path.Peer = route.from, route.to
	qp.route, qp.peer = route, qp.engine.joinPeer(route.to)
	if qp.hint.Buffer > 0 {
		qp.peer.budget = budgetFor(min(qp.hint.Buffer, qp.engine.config.Buffer))
	}
	qp.congestion = qp.engine.newController(cc.DCQCN, attr.MTU+headerAllowance, qp.peer.budget/2)
	qp.std.responder.expected = attr.RecvPSN
	qp.std.requester.mustAsk = qp.PeerIsForeign()
	if qp.allowsExtended() {
		qp.handshake = &handshake{QP: qp, from: route.from, to: route.to}
	}
	return nil
}

func (e *Engine) newController(algorithm cc.Algorithm, packetSize, maxWindow int) cc.Controller {
	if e.config.Congestion != nil {
		algorithm = e.config.Congestion
	}
	return algorithm(cc.Params{PacketSize: packetSize, MaxWindow: max(maxWindow, packetSize)})
}

// Close frees the QP. Outstanding requests make no completions.
func (qp *QP) Close(now rdma.Time) {
	if qp.Closed() {
		return
	}
	qp.reset(now)
	qp.Destroy()
	delete(qp.engine.qps, qp.QPN)
	qp.engine.lastQP = nil
}

func (qp *QP) reset(now rdma.Time) {
	if qp.ext != nil && !qp.ext.peerClosed {
		qp.ext.sayFarewell(now)
	}
	qp.stop()
	if qp.peer != nil {
		qp.engine.leavePeer(qp.peer)
	}
	qp.qpState = qpState{std: standard{QP: qp}}
}

// Halt implements core.Carrier.
func (qp *QP) Halt(error) {
	if qp.stop(); qp.ext != nil {
		qp.ext.ackSoon()
	}
}

// stop gives back what the QP holds of shared resources.
func (qp *QP) stop() {
	qp.stopTimer()
	qp.awaitedPeer = nil
	if qp.peer != nil {
		qp.std.rewind()
	}
	if qp.ext != nil {
		qp.ext.stopExtended()
	}
}

func (qp *QP) makeReady() {
	if qp.isReady {
		return
	}
	qp.isReady = true
	if onReady := qp.engine.config.Tuning.OnReady; onReady != nil {
		onReady(qp.Owner)
	} else {
		*qp.engine.ready.Push() = qp
	}
}

// transmit is the QP's turn to fill a batch.
func (qp *QP) transmit(now rdma.Time, b *batch) {
	switch {
	case qp.Type == rdma.UD:
		qp.std.transmitDatagrams(b)
	case qp.peer == nil:
	case qp.cnpDue:
		qp.transmitCNP(b)
	case qp.ext != nil:
		qp.ext.transmit(now, b)
	default:
		qp.std.transmit(now, b)
	}
}

func (qp *QP) handleTimeout(now rdma.Time) {
	qp.makeReady()
	if qp.Type == rdma.RC && qp.Attrs.State != rdma.StateError {
		if qp.ext != nil {
			qp.ext.checkVerify(now)
		}
		qp.std.checkUnasked(now)
		qp.std.checkRequests(now)
		qp.std.checkPresence(now)
	}
	switch {
	case qp.Attrs.State == rdma.StateError:
	case qp.ext != nil:
		qp.ext.checkTimers(now)
	case qp.handshake != nil:
		qp.handshake.checkHandshake(now)
	}
}

func (qp *QP) owesAck() bool { return qp.std.responder.ackDue || qp.ext != nil && qp.ext.acks.urgent }

// Stats returns a snapshot of the connection.
func (qp *QP) Stats(now rdma.Time) rdma.QPStats {
	stats := rdma.QPStats{Retransmits: qp.retransmits, RoundTrip: qp.rtt.smoothed}
	stats.Encrypted = qp.engine.config.Key != nil
	switch {
	case qp.ext != nil:
		qp.ext.stats(now, &stats)
	case qp.requiresExtended():
		stats.Mode = rdma.ModeExtended
	case qp.peer != nil && !qp.holdsRequests():
		stats.Mode, stats.Paths, stats.PacketSize = rdma.ModeStandard, 1, wire.WriteOnlyImm.PacketLen(qp.Attrs.MTU)
		stats.Window, _ = qp.congestion.Limits(now)
	}
	return stats
}

// ackEvery caps the bytes between requests for an ACK.
func (qp *QP) ackEvery() int { return cmp.Or(qp.engine.config.Tuning.AckEvery, 256<<10) }
