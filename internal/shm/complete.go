//go:build linux

package shm

import (
	"errors"
	"fmt"
	"time"

	"github.com/farwire/farwire/internal/rdma"
)

const (
	defaultTimeout = 500 * time.Millisecond
	// A stalled QP is looked at this often before its time is up.
	timeoutChecks = 8
	// Waits between tries double up to maxBackOff.
	firstBackOff   = time.Millisecond
	maxBackOff     = time.Second
	pendingBackOff = 50 * time.Millisecond
)

// retries is how a QP waits for its peer.
type retries struct {
	retryAt      rdma.Time // when a refused request is tried again; zero if there is none
	refusals     int       // of the oldest request
	notReady     int       // of those, how many were for want of a receive
	absentSince  rdma.Time
	stalledSince rdma.Time
	mark         uint64 // the link's progress at stalledSince
}

// answered takes the peer's answer to one of the QP's frames.
func (qp *queuePair) answered(f *flight, a answer, payload []byte) {
	qp.inFlight--
	if a.rights != 0 {
		qp.permits.add(f.key, a)
	}
	if qp.caps.Type == rdma.UC { // the request completed when it was sent
		qp.schedule()
		return
	}
	if a.verdict != verdictDone {
		qp.refused(a)
		return
	}
	r := qp.requests.At(f.index)
	if r.op > rdma.OpRead {
		payload = payload[:r.length]
	}
	if r.op.AwaitsResponse() && !r.buffers.Write(payload, int(f.offset)) {
		qp.failRequest(rdma.StatusLocalProtection, errLocalRevoked)
		return
	}
	if r.placed || f.offset+f.size >= r.length {
		if r.done = true; r.placed {
			qp.notices, qp.credits = qp.notices-1, int(a.value)
		} else if takesReceive(r.op) {
			qp.credits--
		}
		qp.refusals, qp.notReady, qp.absentSince = 0, 0, 0
		qp.completeSends()
	}
	qp.schedule()
}

var refusals = map[verdict]struct {
	status rdma.Status
	why    string
}{
	verdictInvalid:    {rdma.StatusRemoteInvalid, "the message is longer than its receive buffer, an atomic is misaligned, or a key cannot be invalidated"},
	verdictAccess:     {rdma.StatusRemoteAccess, "the key, the range or the rights are wrong"},
	verdictFault:      {rdma.StatusRemoteOperation, "its receive buffer is faulty or its CQ has overflowed"},
	verdictNotDurable: {rdma.StatusRemoteOperation, "it could not make the range durable"},
	verdictMismatch:   {rdma.StatusMismatch, "the range has another hash"},
}

// refused handles a refusal, which is always of the oldest request that is not done.
func (qp *queuePair) refused(a answer) {
	now := qp.device.now()
	backOff := min(firstBackOff<<min(qp.refusals, 16), maxBackOff)
	switch a.verdict {
	case verdictNoReceive:
		delay := min(time.Duration(a.value)*time.Microsecond, rdma.MaxRNRDelay)
		if qp.attr.RNRRetries == rdma.MaxRetries {
			// The peer says when it has a receive. This only checks that it is still there.
			delay = max(delay, backOff)
		} else if qp.notReady++; qp.notReady > qp.attr.RNRRetries {
			qp.failRequest(rdma.StatusRNRRetryExceeded, fmt.Errorf("%s had no receive buffer posted, after %d retries %v apart",
				qp.peerName(), qp.attr.RNRRetries, delay))
			return
		}
		qp.absentSince = 0
		qp.rewind(now.Add(delay))
		qp.observeRefusal()
	case verdictPending: // the peer will say when; this only checks that it is still there
		qp.absentSince = 0
		qp.rewind(now.Add(max(backOff, pendingBackOff)))
	case verdictAbsent, verdictOutOfOrder:
		if qp.absentSince == 0 {
			qp.absentSince = now
		}
		if deadline := qp.absentSince.Add(qp.patience()); now < deadline {
			qp.rewind(min(now.Add(backOff), deadline))
		} else if a.verdict == verdictAbsent {
			qp.giveUp(qp.unanswered("is closed, failed or not connected to this one"))
		} else {
			qp.giveUp(qp.unanswered("expects another PSN"))
		}
	default:
		refusal, known := refusals[a.verdict]
		if !known {
			refusal.status, refusal.why = rdma.StatusBadResponse, "its answer makes no sense"
		}
		qp.failRequest(refusal.status, errors.New(refusal.why))
	}
}

// rewind has the oldest request sent again at a later time. The peer refuses every
// frame that followed it as out of order.
func (qp *queuePair) rewind(when rdma.Time) {
	qp.begun = max(qp.begun, qp.next)
	qp.forgetFlights()
	qp.next, qp.sendPSN = qp.completed, qp.requests.At(qp.completed).psn
	qp.refusals++
	qp.retryAt = when
	qp.device.watch(qp)
	qp.device.tickBy(when)
}

func (qp *queuePair) forgetFlights() {
	qp.epoch++
	qp.offset, qp.inFlight, qp.notices, qp.credits = 0, 0, 0, 0
	qp.afterRead, qp.afterMessage, qp.blockedOn, qp.retryAt = 0, 0, nil, 0
}

// invited retries early, which uses up none of the QP's RNR retries.
func (qp *queuePair) invited() {
	if qp.retryAt != 0 {
		qp.notReady = max(qp.notReady-1, 0)
		qp.resume()
	}
}

func (qp *queuePair) resume() {
	qp.retryAt = 0
	qp.schedule()
}

// patience is how long the QP waits for a peer that makes no progress.
func (qp *queuePair) patience() time.Duration { return qp.attr.Patience(defaultTimeout) }

// checkTime acts on the QP's deadlines. It returns whether the QP still waits, and
// when to look again.
func (qp *queuePair) checkTime(now rdma.Time) (rdma.Time, bool) {
	if qp.retryAt != 0 {
		if qp.stalledSince = rdma.Never; now < qp.retryAt {
			return qp.retryAt, true
		}
		qp.resume()
		return 0, false
	}
	l := qp.link
	if qp.inFlight == 0 && qp.blockedOn == nil || l == nil {
		return 0, false
	}
	// A lane is served in order, so any progress on it is progress for all its QPs.
	if mark := l.out.flights.Head(); mark != qp.mark || qp.stalledSince == rdma.Never {
		qp.mark, qp.stalledSince = mark, now
	}
	patience := qp.patience()
	if qp.caps.Type == rdma.RC && qp.attr.WaitsWhileStopped() {
		patience = rdma.Forever // no path can break, so a peer that keeps its link is alive
	}
	if deadline := qp.stalledSince.Add(patience); now < deadline {
		return min(deadline, now.Add(patience/timeoutChecks)), true
	}
	l.stalled = true
	qp.giveUp(qp.unanswered("has not answered; its process may be stopped"))
	qp.schedule()
	return 0, false
}

func (qp *queuePair) peerName() string {
	return fmt.Sprintf("QP %#x of the shm device at %v", qp.attr.PeerQPN, qp.attr.Path.Peer)
}

func (qp *queuePair) unanswered(what string) error {
	return rdma.Errorf(rdma.ErrUnreachable, "%s %s (gave up after %d retries, in %v)", qp.peerName(), what, qp.attr.Retries, qp.patience())
}

// giveUp ends a request that cannot reach its peer. Only RC calls that a failure.
func (qp *queuePair) giveUp(err error) {
	if qp.caps.Type == rdma.RC {
		qp.failRequest(rdma.StatusRetryExceeded, err)
		return
	}
	qp.forgetFlights()
	qp.permits = permits{}
	if qp.canTransmit() {
		qp.device.counts.dropped++
		qp.requests.At(qp.next).done = true
		qp.next, qp.sendPSN = qp.next+1, qp.sendPSN+1
		qp.completeSends()
	}
}

// completeSends reports the requests that are done, in order.
func (qp *queuePair) completeSends() {
	for qp.completed < qp.next {
		r := qp.requests.At(qp.completed)
		if !r.done {
			return
		}
		if qp.completed++; r.flags&rdma.Unsignaled != 0 {
			qp.slots.Skip()
		} else if !qp.report(r, rdma.StatusSuccess, nil) {
			qp.fail(rdma.EventQPFatal, qp.sendCQ.queue.Err())
			return
		}
		qp.observeEnd(qp.completed-1, rdma.StatusSuccess)
	}
	if qp.draining && qp.completed >= qp.begun {
		qp.draining = false
		qp.event(rdma.EventSendQueueDrained, nil)
	}
}

// report returns false if the CQ has overflowed.
func (qp *queuePair) report(r *request, status rdma.Status, err error) bool {
	c := qp.slots.Complete(qp.sendCQ.queue, err != nil)
	if c == nil {
		return false
	}
	c.ID, c.Op, c.QPN, c.Length, c.Status, c.Err = r.id, r.op, qp.number, r.length, status, err
	r.reported = true
	return true
}

// failRequest fails the oldest request, and with it the QP or, if that is not
// reliable, its send queue.
func (qp *queuePair) failRequest(status rdma.Status, cause error) {
	r := qp.requests.At(qp.completed)
	qp.completed++
	err := fmt.Errorf("%v failed: %v: %w", r.op, status, cause)
	qp.report(r, status, err)
	qp.observeEnd(qp.completed-1, status)
	if qp.caps.Type == rdma.RC {
		qp.fail(rdma.EventQPFailed, err)
		return
	}
	qp.attr.State, qp.flushed = rdma.StateSQE, flushError(err)
	qp.flushSends()
}

func flushError(cause error) error { return fmt.Errorf("flushed: %w", cause) }

func (qp *queuePair) flushSends() {
	qp.forgetFlights()
	qp.permits, qp.draining = permits{}, false
	for ; qp.completed < qp.requests.Tail(); qp.completed++ {
		qp.report(qp.requests.At(qp.completed), rdma.StatusFlushed, qp.flushed)
		qp.observeEnd(qp.completed, rdma.StatusFlushed)
	}
	qp.next = qp.completed
}
