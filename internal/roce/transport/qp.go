package transport

import (
	"cmp"
	"net/netip"
	"time"

	"github.com/farwire/farwire/internal/estats"
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/cc"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/soft/memory"
	"github.com/farwire/farwire/internal/soft/queues"
)

// QPConfig is what a QP is made with.
type QPConfig struct {
	rdma.QPCaps
	Domain         memory.Domain
	SendCQ, RecvCQ *queues.CQ
	SRQ            *queues.RecvQueue // may be nil
	Owner          any               // named by its events
}

// QP is a queue pair. Its small fields stand together, here and in its parts, as
// TestIdleQPsStaySmall holds it to a size.
type QP struct {
	engine         *Engine
	caps           rdma.QPCaps
	domain         memory.Domain
	sendCQ, recvCQ *queues.CQ
	receives       *queues.RecvQueue
	owner          any
	number         uint32
	sharesReceives bool
	closed         bool

	// These say which of the engine's lists hold the QP.
	isReady, isHeld bool
	deadline        rdma.Time
	timerIndex      int32

	slots queues.SendSlots

	qpState
	probe estats.Probe

	// OnFirstPacket, if set, is called when the peer is first heard.
	OnFirstPacket func(now rdma.Time)
	// OnMove, if set, is called when either end has changed its address.
	OnMove func(local netip.Addr, peer netip.AddrPort)
}

// qpState is all that a reset clears.
type qpState struct {
	attr    rdma.QPAttr
	failure *failure // nil until there is one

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
	draining bool // in StateSQD, with its event still to come
	rxeFlush bool // selects Soft-RoCE's odd checksum for our Flushes
	// requested is set once a request has come in StateRTR.
	requested bool
	// replies is set while the program answers each message at once, so that
	// its acknowledgement is worth holding back to go with the answer.
	replies bool

	sends     sendQueue
	inbound   inbound
	slow      *slowRequest
	refusal   *refusal
	requester requester
	responder responder
	handshake *handshake // while extended mode may yet be agreed
	ext       *extended  // once it has been
}

// NewQP returns a QP in StateReset.
func (e *Engine) NewQP(config QPConfig) (*QP, error) {
	if err := rdma.CheckRange("the number of QPs", len(e.qps)+1, 0, Limits.MaxQPs); err != nil {
		return nil, err
	}
	qp := &QP{
		engine: e, number: e.newQPN(), caps: config.QPCaps, domain: config.Domain, owner: config.Owner,
		sendCQ: config.SendCQ, recvCQ: config.RecvCQ, receives: config.SRQ, sharesReceives: config.SRQ != nil,
		deadline: rdma.Never,
	}
	if !qp.sharesReceives {
		qp.receives = queues.NewRecvQueue(config.MaxRecvs, e.Keys, config.Domain)
	}
	qp.attr = rdma.DefaultAttr(&Limits, e.random.Uint32())
	qp.probe.Start(e.config.Monitor, qp)
	e.qps[qp.number] = qp
	return qp, nil
}

// Number returns the QPN.
func (qp *QP) Number() uint32 { return qp.number }

// Err returns why the QP failed, or nil.
func (qp *QP) Err() error {
	switch {
	case qp.closed:
		return errQPClosed
	case qp.failure != nil:
		return qp.failure.cause
	}
	return nil
}

// Attr returns the attributes in force.
func (qp *QP) Attr() rdma.QPAttr {
	attr := qp.attr
	if attr.State >= rdma.StateRTS && qp.caps.Type == rdma.RC {
		attr.Timeout = qp.timeout()
	}
	return attr
}

const standardTimeout = 500 * time.Millisecond

func (qp *QP) timeout() time.Duration {
	if qp.ext != nil {
		return cmp.Or(qp.attr.Timeout, extendedTimeout)
	}
	return cmp.Or(qp.attr.Timeout, standardTimeout)
}

// PeerHint is what the connection manager learnt about the peer.
type PeerHint struct {
	Mode   rdma.Mode // ModeAuto if unknown
	Buffer int       // as in Config; 0 if unknown
}

// SetPeerHint takes effect when the QP moves to StateRTR.
func (qp *QP) SetPeerHint(hint PeerHint) { qp.hint = hint }

// NeedsRoute reports whether Modify would use its route argument.
func (qp *QP) NeedsRoute(attr *rdma.QPAttr) bool {
	return qp.attr.State == rdma.StateInit && attr.State == rdma.StateRTR && qp.caps.Type != rdma.UD && attr.Path.Peer.Addr().IsValid()
}

// Modify makes one step of the state machine, or changes nothing.
func (qp *QP) Modify(now rdma.Time, attr rdma.QPAttr, route Route) error {
	old := qp.Attr()
	if qp.closed {
		return errQPClosed
	}
	if old.State >= rdma.StateRTS && qp.attr.Timeout == 0 && attr.Timeout == standardTimeout {
		attr.Timeout = old.Timeout // the mode has changed since the caller looked
	}
	if err := rdma.CheckModify(qp.caps.Type, &old, &attr, &Limits); err != nil {
		return err
	}
	switch attr.State {
	case rdma.StateReset:
		qp.reset(now)
		return nil
	case rdma.StateError:
		qp.Fail(0, rdma.Errorf(rdma.ErrDisconnected, "the program moved the QP to the error state"))
		return nil
	case rdma.StateRTR:
		if err := qp.connect(&attr, route); err != nil {
			return err
		}
	}
	if old.State >= rdma.StateRTS {
		attr.Timeout = qp.attr.Timeout // a default stays one
	}
	qp.attr = attr
	if old.State == rdma.StateSQE {
		qp.failure = nil
	}
	if old.State == rdma.StateRTR && qp.handshake != nil {
		qp.sayHello(now)
	}
	qp.draining = attr.State == rdma.StateSQD && (qp.draining || old.State == rdma.StateRTS)
	qp.noteDrained()
	if qp.sends.Len() > 0 {
		qp.makeReady()
	}
	return nil
}

var errQPClosed = rdma.Errorf(rdma.ErrClosed, "the QP is closed")

// connect prepares for the peer that attr names, and fills in attr's defaults.
func (qp *QP) connect(attr *rdma.QPAttr, route Route) error {
	if qp.caps.Type == rdma.UD {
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
	qp.responder.expected = attr.RecvPSN
	qp.requester.mustAsk = qp.PeerIsForeign()
	if qp.allowsExtended() {
		qp.handshake = &handshake{from: route.from, to: route.to}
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
	if qp.closed {
		return
	}
	qp.reset(now)
	qp.probe.Close()
	qp.closed, qp.attr.State = true, rdma.StateError
	delete(qp.engine.qps, qp.number)
	qp.engine.lastQP = nil
}

func (qp *QP) reset(now rdma.Time) {
	qp.probe.Reset()
	qp.slots.Reset()
	qp.sayFarewell(now)
	qp.stop()
	if qp.peer != nil {
		qp.engine.leavePeer(qp.peer)
	}
	if !qp.sharesReceives {
		qp.receives.Clear()
	}
	qp.qpState = qpState{attr: rdma.DefaultAttr(&Limits, qp.engine.random.Uint32())}
}

// stop gives back what the QP holds of shared resources.
func (qp *QP) stop() {
	qp.stopTimer()
	qp.awaitedPeer = nil
	if qp.peer != nil {
		qp.rewind()
	}
	if qp.ext != nil {
		qp.stopExtended()
	}
}

// Fail moves the QP to StateError and flushes its queues. It reports event,
// unless that is zero or the QP had already failed.
func (qp *QP) Fail(event rdma.EventKind, cause error) {
	if qp.attr.State == rdma.StateError {
		return
	}
	qp.attr.State = rdma.StateError
	qp.setErr(cause)
	qp.probe.Fail(event)
	qp.stop()
	if qp.ext != nil {
		qp.ackSoon()
	}
	if event != 0 {
		qp.event(event, cause)
	}
	qp.flushSends()
	qp.flushReceives()
	if qp.sharesReceives {
		qp.event(rdma.EventLastReceive, nil)
	}
}

func (qp *QP) setErr(cause error) {
	if qp.failure == nil {
		qp.failure = &failure{cause, rdma.Errorf(cause, "flushed because the QP failed earlier: %v", cause)}
	}
}

func (qp *QP) event(kind rdma.EventKind, err error) {
	qp.engine.config.OnEvent(rdma.Event{Kind: kind, Owner: qp.owner, Err: err})
}

func (qp *QP) makeReady() {
	if qp.isReady {
		return
	}
	qp.isReady = true
	if onReady := qp.engine.config.Tuning.OnReady; onReady != nil {
		onReady(qp.owner)
	} else {
		*qp.engine.ready.Push() = qp
	}
}

// transmit is the QP's turn to fill a batch.
func (qp *QP) transmit(now rdma.Time, b *batch) {
	switch {
	case qp.caps.Type == rdma.UD:
		qp.transmitDatagrams(b)
	case qp.peer == nil:
	case qp.cnpDue:
		qp.transmitCNP(b)
	case qp.ext != nil:
		qp.transmitExtended(now, b)
	default:
		qp.transmitStandard(now, b)
	}
}

func (qp *QP) transmitStandard(now rdma.Time, b *batch) {
	b.use(&qp.route, ecnCapable)
	window, rate := qp.congestion.Limits(now)
	if qp.attr.State != rdma.StateError && qp.pacer.open(now, rate, qp, b) {
		if qp.caps.Type == rdma.UC {
			qp.transmitUnreliable(b)
		} else {
			qp.transmitAnswers(now, b, window)
		}
		qp.pacer.sent(now, rate, len(b.Data))
	}
	// An acknowledgement is the shortest packet, so it can end any batch.
	qp.transmitAck(b)
	qp.peer.wakeNext()
}

// transmitAnswers gives responses and requests the first place by turns.
func (qp *QP) transmitAnswers(now rdma.Time, b *batch, window int) {
	if qp.responder.wentFirst = !qp.responder.wentFirst; qp.responder.wentFirst {
		qp.transmitResponses(b)
		qp.transmitRequests(now, b, window)
	} else {
		qp.transmitRequests(now, b, window)
		qp.transmitResponses(b)
	}
}

func (qp *QP) handleTimeout(now rdma.Time) {
	qp.makeReady()
	if qp.caps.Type == rdma.RC && qp.attr.State != rdma.StateError {
		qp.checkVerify(now)
		qp.checkUnasked(now)
		qp.checkRequests(now)
		qp.checkPresence(now)
	}
	switch {
	case qp.attr.State == rdma.StateError:
	case qp.ext != nil:
		qp.checkExtended(now)
	case qp.handshake != nil:
		qp.checkHandshake(now)
	}
}

func (qp *QP) owesAck() bool { return qp.responder.ackDue || qp.ext != nil && qp.ext.acks.urgent }

// Stats returns a snapshot of the connection.
func (qp *QP) Stats(now rdma.Time) rdma.QPStats {
	stats := rdma.QPStats{Retransmits: qp.retransmits, RoundTrip: qp.rtt.smoothed}
	stats.Encrypted = qp.engine.config.Key != nil
	switch {
	case qp.ext != nil:
		qp.extendedStats(now, &stats)
	case qp.requiresExtended():
		stats.Mode = rdma.ModeExtended
	case qp.peer != nil && !qp.holdsRequests():
		stats.Mode, stats.Paths, stats.PacketSize = rdma.ModeStandard, 1, wire.WriteOnlyImm.PacketLen(qp.attr.MTU)
		stats.Window, _ = qp.congestion.Limits(now)
	}
	return stats
}
