package transport

import (
	"errors"
	"fmt"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
)

// This file decides when a request has failed, and says why in words.

// safeDatagram is a UDP payload that every IPv6 path carries.
const safeDatagram = 1232

// failure is the first cause of a QP's failure, and what flushed requests report.
type failure struct{ cause, flushed error }

func (qp *QP) flushErr() error {
	if qp.failure == nil {
		return errQPClosed
	}
	return qp.failure.flushed
}

// patience counts the Timeouts that pass without progress. It counts them one by
// one, so that a pause of our own process uses up only one.
type patience struct {
	since, periodStart rdma.Time
	periods, tries     int32
}

func (p *patience) renew(now rdma.Time) { *p = patience{since: now, periodStart: now} }

func (p *patience) deadline(qp *QP) rdma.Time { return p.periodStart.Add(qp.timeout()) }

func (p *patience) exhausted(now rdma.Time, qp *QP) bool {
	if now >= p.deadline(qp) {
		p.periods, p.periodStart = p.periods+1, now
	}
	if int(p.periods) <= qp.attr.Retries {
		return false
	}
	if grace := qp.engine.config.Grace; grace != nil && qp.attr.WaitsWhileStopped() {
		if wait := grace(qp.owner); wait > 0 {
			p.periods, p.periodStart = int32(qp.attr.Retries), now.Add(wait-qp.timeout())
			return false
		}
	}
	return true
}

// failSilent fails the oldest request, or else the QP, for want of an answer.
func (qp *QP) failSilent(now rdma.Time, hint string) {
	effort := fmt.Sprintf("%d tries over %v", max(qp.patience.tries, 1), now.Sub(qp.patience.since).Round(time.Millisecond))
	var text string
	switch peer := qp.route.to; {
	case !qp.hasContact():
		text = fmt.Sprintf("nothing ever came from %v in %s; is UDP blocked, or is QP %#x there not connected to this one?", peer, effort, qp.attr.PeerQPN)
	case qp.heardAt > qp.patience.since:
		text = fmt.Sprintf("%v still sends, but acknowledged nothing new in %s; are packets lost one way, or do the PSNs differ?", peer, effort)
	default:
		text = fmt.Sprintf("%v answered before, but has been silent for %s; did it exit, or did the path fail?", peer, effort)
	}
	text += hint
	if qp.sendErr != nil {
		text += fmt.Sprintf(" The socket said: %v", qp.sendErr)
	}
	qp.failOldest(rdma.StatusRetryExceeded, rdma.Errorf(rdma.ErrUnreachable, "%s", text))
}

// hasContact reports whether anything has come from the peer, if only through
// the connection manager.
func (qp *QP) hasContact() bool { return qp.hasHeard || qp.hint.Buffer > 0 }

func (qp *QP) failOldest(status rdma.Status, cause error) {
	if qp.sends.Len() > 0 {
		qp.failRequest(qp.sends.Head(), status, cause)
	} else {
		qp.Fail(rdma.EventQPFatal, cause)
	}
}

func (qp *QP) failNotReady(index uint64, delay time.Duration) {
	qp.failRequest(index, rdma.StatusRNRRetryExceeded, fmt.Errorf(
		"the receiver at %v had no buffer posted in %d tries, %v apart; post receives sooner, or raise RNRRetries",
		qp.route.to, qp.attr.RNRRetries+1, delay))
}

// requestAt returns the index of the begun request that holds position, or of the
// last one begun. There is at least one.
func (q *sendQueue) requestAt(position uint64) uint64 {
	low, high := q.Head(), q.begun-1
	for low < high {
		if middle := (low + high) / 2; q.At(middle).end <= position {
			low = middle + 1
		} else {
			high = middle
		}
	}
	return low
}

// failRefused fails the request at position, which the peer has refused.
func (qp *QP) failRefused(position uint64, syndrome wire.Syndrome) {
	index := qp.sends.requestAt(position)
	w, peer := qp.sends.At(index), qp.route.to
	status, text := rdma.StatusRemoteOperation, "had a fault of its own, such as a bad receive buffer or a full CQ"
	switch {
	case syndrome == wire.NakMismatch:
		status, text = rdma.StatusMismatch, fmt.Sprintf("holds other data at %#x than the expected hash says", w.raddr)
	case syndrome == wire.NakRemoteOp && w.op == rdma.OpFlush:
		text = "could not make the range durable: its sync failed"
	case syndrome == wire.NakRemoteAccess && w.op == rdma.OpFlush:
		status, text = rdma.StatusRemoteAccess, fmt.Sprintf("refused at %#x: the key or range is wrong, or the region lacks that kind of Flush, as volatile memory does", w.raddr)
	case syndrome == wire.NakRemoteAccess && w.op == rdma.OpSendInvalidate:
		status, text = rdma.StatusRemoteAccess, "refused to invalidate the key: it must be that of a type 2 window bound to this connection"
	case syndrome == wire.NakRemoteAccess:
		status, text = rdma.StatusRemoteAccess, fmt.Sprintf("refused access at %#x: the key is wrong or revoked, or lacks the range or the right", w.raddr)
	case syndrome == wire.NakInvalidRequest && w.op.IsSend():
		status, text = rdma.StatusRemoteInvalid, "found it invalid: its receive buffer is too small, or the MTUs differ"
	case syndrome == wire.NakInvalidRequest && (w.op.IsAtomic() || w.op == rdma.OpAtomicWrite):
		status, text = rdma.StatusRemoteInvalid, fmt.Sprintf("found it invalid: the address %#x must be a multiple of 8, and the peer must serve atomics", w.raddr)
	case syndrome == wire.NakInvalidRequest:
		status, text = rdma.StatusRemoteInvalid, "found it invalid: it does not serve the operation, or the MTUs or MaxReads differ"
	}
	qp.failRequest(index, status, fmt.Errorf("%v %s", peer, text))
}

// ErrTooBig is what SendFailed looks for to tell that a packet exceeded the path.
var ErrTooBig = errors.New("the path cannot carry the packet")

// SendFailed reports that the socket refused t. Most causes may pass, and count
// as loss; the message is kept in case they do not.
func (e *Engine) SendFailed(now rdma.Time, t *Transmit, cause error) {
	e.Counters[SendErrors]++
	qp := t.qp
	if qp == nil || qp.peer == nil {
		return
	}
	qp.sendErr = cause
	qp.reroute(now)
	if errors.Is(cause, ErrTooBig) && t.Standard && qp.caps.Type == rdma.RC {
		qp.failOldest(rdma.StatusLocalLength, fmt.Errorf("the path to %v no longer carries the MTU of %d; connect with a smaller one: %w",
			t.To, qp.attr.MTU, cause))
	}
}
