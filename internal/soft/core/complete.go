package core

import (
	"fmt"
	"time"

	"github.com/farwire/farwire/internal/rdma"
)

// This file ends send requests, always in the order in which they were posted.

// CompleteSend ends the oldest request in success.
func (qp *QP) CompleteSend() {
	q := &qp.Sends
	r := q.Front()
	q.Pop()
	if r.Op.AwaitsResponse() {
		q.Awaiting--
	}
	if r.Flags&rdma.Unsignaled != 0 {
		if qp.slots.Skip(); qp.Probe.Follows(q.Head() - 1) {
			qp.endSample(nil)
		}
	} else if overflow := qp.report(r, nil); overflow != nil {
		qp.Fail(rdma.EventQPFatal, overflow)
	}
	if q.draining {
		qp.noteDrained()
	}
}

// report makes the completion of the request that has just left the queue. It
// returns the CQ's error if that has no room.
func (qp *QP) report(r *Request, err error) (overflow error) {
	cq := qp.sendCQ
	cq.Lock()
	if c := qp.slots.Complete(cq, err != nil); c == nil {
		overflow = cq.Err()
	} else {
		if c.ID, c.Op, c.QPN = r.id, r.Op, qp.QPN; err == nil {
			c.Length = r.Length
		} else {
			c.Status, c.Err = r.Status, err
		}
		if qp.Probe.Follows(qp.Sends.Head() - 1) {
			qp.endSample(c)
		}
	}
	cq.Unlock()
	qp.host.Completed = true
	return overflow
}

func (qp *QP) endSample(c *rdma.Completion) {
	if c == nil || c.Status == rdma.StatusSuccess {
		qp.carrier.StampSuccess()
	}
	if c == nil {
		qp.Probe.Complete(nil, nil)
	} else {
		qp.Probe.Complete(c, qp.sendCQ.Watch())
	}
}

func (qp *QP) noteDrained() {
	if qp.Sends.draining && !qp.InFlight() {
		qp.Sends.draining = false
		qp.event(rdma.EventSendQueueDrained, nil)
	}
}

// ReportIfOldest fails the QP if the failed request at index has none before it.
// Otherwise those get their chance first.
func (qp *QP) ReportIfOldest(index uint64) {
	if r := qp.Sends.At(index); index == qp.Sends.Head() {
		qp.FailRequest(index, r.Status, r.err)
	}
}

// FailOldest fails the oldest request, or else the QP.
func (qp *QP) FailOldest(status rdma.Status, cause error) {
	if qp.Sends.Len() > 0 {
		qp.FailRequest(qp.Sends.Head(), status, cause)
	} else {
		qp.Fail(rdma.EventQPFatal, cause)
	}
}

// FailRequest ends the request at index in failure, and flushes all others. That fails
// the QP or, if it is not reliable, only its send queue.
func (qp *QP) FailRequest(index uint64, status rdma.Status, cause error) {
	r := qp.Sends.At(index)
	err := fmt.Errorf("%v of %d bytes on QP %#x: %w", r.Op, r.Length, qp.QPN, cause)
	qp.setCause(err)
	for qp.Sends.Head() < index {
		qp.popFailed(rdma.StatusFlushed, qp.failure.flushed)
	}
	qp.popFailed(status, err)
	if qp.Type == rdma.RC {
		qp.Fail(rdma.EventQPFailed, err)
		return
	}
	qp.Attrs.State = rdma.StateSQE
	qp.flushSends()
}

func (qp *QP) popFailed(status rdma.Status, err error) {
	r := qp.Sends.Front()
	qp.Sends.Pop()
	r.Status = status
	_ = qp.report(r, err) // the QP is failing already
}

func (qp *QP) flushSends() {
	q := &qp.Sends
	for q.Len() > 0 {
		qp.popFailed(rdma.StatusFlushed, qp.failure.flushed)
	}
	q.Begun, q.Awaiting, q.draining = q.Tail(), 0, false
	qp.carrier.SendsFlushed()
}

// FailNotReady fails the request at index, for which peer never had a receive.
func (qp *QP) FailNotReady(index uint64, peer any, delay time.Duration) {
	qp.FailRequest(index, rdma.StatusRNRRetryExceeded, fmt.Errorf(
		"the receiver at %v had no buffer posted in %d tries, %v apart; post receives sooner, or raise RNRRetries",
		peer, qp.Attrs.RNRRetries+1, delay))
}

// FailRefused fails the request at index, which peer has refused. orElse adds the
// carrier's own reasons for which a request can be invalid.
func (qp *QP) FailRefused(index uint64, reason Reason, peer any, orElse string) {
	r := qp.Sends.At(index)
	status, text := rdma.StatusRemoteOperation, "had a fault of its own, such as a bad receive buffer or a full CQ"
	switch {
	case reason == Mismatch:
		status, text = rdma.StatusMismatch, fmt.Sprintf("holds other data at %#x than the expected hash says", r.RAddr)
	case reason == Fault && r.Op == rdma.OpFlush:
		text = "could not make the range durable: its sync failed"
	case reason == Denied && r.Op == rdma.OpFlush:
		status, text = rdma.StatusRemoteAccess, fmt.Sprintf("refused at %#x: the key or range is wrong, or the region lacks that kind of Flush, as volatile memory does", r.RAddr)
	case reason == Denied && r.Op == rdma.OpSendInvalidate:
		status, text = rdma.StatusRemoteAccess, "refused to invalidate the key: it must be that of a type 2 window bound to this connection"
	case reason == Denied:
		status, text = rdma.StatusRemoteAccess, fmt.Sprintf("refused access at %#x: the key is wrong or revoked, or lacks the range or the right", r.RAddr)
	case reason == Invalid && r.Op.IsSend():
		status, text = rdma.StatusRemoteInvalid, "found it invalid: its receive buffer is too small"+orElse
	case reason == Invalid && (r.Op.IsAtomic() || r.Op == rdma.OpAtomicWrite):
		status, text = rdma.StatusRemoteInvalid, fmt.Sprintf(
			"found it invalid: the address %#x must be a multiple of 8, and the peer must serve atomics, with a MaxPeerReads of at least 1", r.RAddr)
	case reason == Invalid:
		status, text = rdma.StatusRemoteInvalid, "found it invalid: it does not serve the operation, or its MaxPeerReads is below this end's MaxReads"+orElse
	}
	qp.FailRequest(index, status, fmt.Errorf("%v %s", peer, text))
}
