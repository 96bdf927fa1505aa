// Package core says what RDMA means, once, for every software device: a QP's states,
// its send queue, the checks and placement of a peer's requests, and completions.
//
// It does no I/O and knows no wire. A carrier, which moves requests to the peer and
// back, embeds a [QP] and calls its steps in the order that its protocol decides.
// The carrier serialises those calls. The core calls back only on rare paths.
package core

import (
	"cmp"
	"math/rand/v2"
	"time"

	"github.com/farwire/farwire/internal/estats"
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/soft/memory"
	"github.com/farwire/farwire/internal/soft/queues"
)

// MaxMessage is the length of the longest message.
const MaxMessage = 1 << 31

// Host is what the QPs of one carrier share.
type Host struct {
	Keys    *memory.Table
	Limits  *rdma.Limits
	Random  *rand.Rand
	Monitor *estats.Monitor // may be nil
	OnEvent func(rdma.Event)
	// Gate is needed if there are SRQs, or regions that are durable or paged.
	Gate Gate
	// Hollow has Writes place nothing, for a simulator.
	Hollow bool
	// Completed is set by every completion. The carrier may clear it.
	Completed bool

	tickets uint64 // given to syncs and fetches
}

// Gate lets in news from outside the carrier, such as the end of a sync.
type Gate interface {
	// Enter takes the carrier's lock, and returns its time.
	Enter() rdma.Time
	// Leave acts on what has changed, and lets go of the lock.
	Leave()
}

// Carrier is the QP of a carrier, as the core sees it.
type Carrier interface {
	estats.Subject
	// DefaultTimeout is what a Timeout of zero stands for.
	DefaultTimeout() time.Duration
	// Halt cuts off a QP that has entered StateError, before anyone is told.
	Halt(cause error)
	// SendsFlushed follows the emptying of the send queue by a failure.
	SendsFlushed()
	// Replenished follows the posting of a receive that TakeReceive lacked. It
	// reports whether the QP means to use it.
	Replenished(now rdma.Time) bool
	// Resume follows the end of the sync or the fetch that QP.Slow waited for.
	Resume(now rdma.Time)
	// StampSuccess adds what the carrier knows to the timing of a request that has succeeded.
	StampSuccess()
}

// Config is what a QP is made with.
type Config struct {
	rdma.QPCaps
	Domain         memory.Domain
	SendCQ, RecvCQ *queues.CQ
	SRQ            *queues.SRQ // may be nil
	Owner          any         // named by its events
}

// QP is the part of a queue pair that is the same on every carrier. Its small fields
// stand together, as idle QPs are held to a size.
type QP struct {
	host           *Host
	carrier        Carrier
	domain         memory.Domain
	sendCQ, recvCQ *queues.CQ
	receives       *queues.RecvQueue // nil with an SRQ
	srq            *queues.SRQ
	Owner          any

	QPN      uint32
	MaxSends int32
	slots    queues.SendSlots // guarded by sendCQ's latch
	Type     rdma.QPType
	closed   bool
	starved  bool // it waits to be told of a receive

	state
	Probe estats.Probe
}

// state is all that a reset clears.
type state struct {
	Attrs   rdma.QPAttr
	failure *failure // nil until there is one
	Sends   SendQueue
	Inbound Inbound
	Slow    *Slow // nil unless a request of the peer's is taking long
}

// failure is the first cause of a QP's failure, and what flushed requests report.
type failure struct{ cause, flushed error }

// ErrQPClosed is what every use of a closed QP gives.
var ErrQPClosed = rdma.Errorf(rdma.ErrClosed, "the QP is closed")

// Init makes a QP in StateReset.
func (qp *QP) Init(host *Host, carrier Carrier, number uint32, config Config) {
	*qp = QP{
		host: host, carrier: carrier, domain: config.Domain, sendCQ: config.SendCQ, recvCQ: config.RecvCQ, srq: config.SRQ,
		Owner: config.Owner, QPN: number, MaxSends: int32(config.MaxSends), Type: config.Type,
	}
	if qp.srq == nil {
		qp.receives = queues.NewRecvQueue(config.MaxRecvs, host.Keys, config.Domain)
	}
	qp.Attrs = rdma.DefaultAttr(host.Limits, host.Random.Uint32())
	qp.Probe.Start(host.Monitor, carrier)
}

// Number returns the QPN.
func (qp *QP) Number() uint32 { return qp.QPN }

// Closed reports whether Destroy has been called.
func (qp *QP) Closed() bool { return qp.closed }

// Receiving reports whether the QP is in a state to serve its peer.
func (qp *QP) Receiving() bool {
	return qp.Attrs.State >= rdma.StateRTR && qp.Attrs.State != rdma.StateError
}

// Cause returns why the QP failed, or nil.
func (qp *QP) Cause() error {
	switch {
	case qp.closed:
		return ErrQPClosed
	case qp.failure != nil:
		return qp.failure.cause
	}
	return nil
}

// InForce returns the attributes as a program sees them.
func (qp *QP) InForce() rdma.QPAttr {
	attr := qp.Attrs
	if attr.State >= rdma.StateRTS && qp.Type == rdma.RC {
		attr.Timeout = cmp.Or(attr.Timeout, qp.carrier.DefaultTimeout())
	}
	return attr
}

// CommonFacts returns what can be said of a QP on any carrier.
func (qp *QP) CommonFacts() estats.Facts {
	return estats.Facts{Number: qp.QPN, Type: qp.Type, Attr: qp.InForce(), Err: qp.Cause(), Outstanding: qp.Sends.Len()}
}

// CheckMove says whether the QP may take these attributes. If so, the carrier
// prepares its own part, and then calls Move.
func (qp *QP) CheckMove(attr *rdma.QPAttr) error {
	if qp.closed {
		return ErrQPClosed
	}
	old := qp.InForce()
	return rdma.CheckModify(qp.Type, &old, attr, qp.host.Limits)
}

// Move makes the step of the state machine that CheckMove has allowed.
func (qp *QP) Move(attr rdma.QPAttr) {
	from := qp.Attrs.State
	switch {
	case attr.State == rdma.StateReset:
		qp.reset()
		return
	case attr.State == rdma.StateError:
		qp.Fail(0, rdma.Errorf(rdma.ErrDisconnected, "the program moved the QP to the error state"))
		return
	case from >= rdma.StateRTS:
		attr.Timeout = qp.Attrs.Timeout // a default stays one
	}
	if qp.Attrs = attr; from == rdma.StateSQE {
		qp.failure = nil
	}
	qp.Sends.draining = attr.State == rdma.StateSQD && (qp.Sends.draining || from == rdma.StateRTS)
	qp.noteDrained()
}

func (qp *QP) reset() {
	qp.Probe.Reset()
	qp.sendCQ.Lock()
	qp.slots.Reset()
	qp.sendCQ.Unlock()
	if qp.srq == nil {
		qp.receives.Clear()
	}
	qp.state = state{Attrs: rdma.DefaultAttr(qp.host.Limits, qp.host.Random.Uint32())}
}

// Destroy ends the QP. Outstanding requests make no completions.
func (qp *QP) Destroy() {
	qp.reset()
	qp.Probe.Close()
	qp.closed, qp.Attrs.State = true, rdma.StateError
}

// Fail moves the QP to StateError and flushes its queues. It reports event,
// unless that is zero or the QP had already failed.
func (qp *QP) Fail(event rdma.EventKind, cause error) {
	if qp.Attrs.State == rdma.StateError {
		return
	}
	qp.Attrs.State = rdma.StateError
	qp.setCause(cause)
	qp.Probe.Fail(event)
	qp.carrier.Halt(cause)
	if event != 0 {
		qp.event(event, cause)
	}
	qp.flushSends()
	qp.flushReceives()
	if qp.srq != nil {
		qp.event(rdma.EventLastReceive, nil)
	}
}

// LosePeer fails the QP, and with it the oldest request as if that had timed out.
// It reports whether the QP's event was EventDisconnected.
func (qp *QP) LosePeer(cause error) (disconnected bool) {
	switch {
	case qp.Attrs.State == rdma.StateError:
		return false
	case qp.Type == rdma.RC && qp.Sends.Len() > 0:
		qp.FailOldest(rdma.StatusRetryExceeded, cause)
		return false
	}
	qp.Fail(rdma.EventDisconnected, cause)
	return true
}

func (qp *QP) setCause(cause error) {
	if qp.failure == nil {
		qp.failure = &failure{cause, rdma.Errorf(cause, "flushed because the QP failed earlier: %v", cause)}
	}
}

func (qp *QP) event(kind rdma.EventKind, err error) {
	qp.host.OnEvent(rdma.Event{Kind: kind, Owner: qp.Owner, Err: err})
}
