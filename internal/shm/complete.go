//go:build linux

package shm

import (
	"fmt"
	"slices"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/soft/core"
	"github.com/farwire/farwire/internal/soft/memory"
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
	if qp.Type == rdma.UC { // the request completed when it was sent
		qp.schedule()
		return
	}
	if a.verdict != verdictDone {
		qp.refused(a)
		return
	}
	r := qp.Sends.At(f.index)
	if r.Op > rdma.OpRead {
		payload = payload[:r.Length]
	}
	if r.Op.AwaitsResponse() && !r.Local.Write(payload, int(f.offset)) {
		qp.FailOldest(rdma.StatusLocalProtection, memory.ErrRevoked)
		return
	}
	placed := r.Marks&flagPlaced != 0
	if placed || f.offset+f.size >= r.Length {
		if r.Done = true; placed {
			qp.notices, qp.credits = qp.notices-1, int(a.value)
		} else if takesReceive(r.Op) {
			qp.credits--
		}
		qp.refusals, qp.notReady, qp.absentSince = 0, 0, 0
		qp.completeSends()
	}
	qp.schedule()
}

// verdicts are how a frame's answer says each of the core's reasons.
var verdicts = [...]verdict{core.Fault: verdictFault, core.Invalid: verdictInvalid, core.Denied: verdictAccess, core.Mismatch: verdictMismatch}

// refused handles a refusal, which is always of the oldest request that is not done.
func (qp *queuePair) refused(a answer) {
	now := qp.device.now()
	backOff := min(firstBackOff<<min(qp.refusals, 16), maxBackOff)
	switch a.verdict {
	case verdictNoReceive:
		delay := min(time.Duration(a.value)*time.Microsecond, rdma.MaxRNRDelay)
		if qp.Attrs.RNRRetries == rdma.MaxRetries {
			// The peer says when it has a receive. This only checks that it is still there.
			delay = max(delay, backOff)
		} else if qp.notReady++; qp.notReady > qp.Attrs.RNRRetries {
			qp.FailNotReady(qp.Sends.Head(), qp.peerName(), delay)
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
	case verdictNotDurable:
		a.verdict = verdictFault
		fallthrough
	default:
		if reason := slices.Index(verdicts[:], a.verdict); reason >= 0 {
			qp.FailRefused(qp.Sends.Head(), core.Reason(reason), qp.peerName(), "")
		} else {
			qp.FailOldest(rdma.StatusBadResponse, fmt.Errorf("%s gave an answer that makes no sense", qp.peerName()))
		}
	}
}

// rewind has the oldest request sent again at a later time. The peer refuses every
// frame that followed it as out of order.
func (qp *queuePair) rewind(when rdma.Time) {
	qp.forgetFlights()
	qp.next, qp.sendPSN = qp.Sends.Head(), uint32(qp.Sends.Front().Start)
	qp.refusals++
	qp.retryAt = when
	qp.device.watch(qp)
	qp.device.tickBy(when)
}

func (qp *queuePair) forgetFlights() {
	qp.epoch++
	qp.offset, qp.inFlight, qp.notices, qp.credits = 0, 0, 0, 0
	qp.afterMessage, qp.blockedOn, qp.retryAt = 0, nil, 0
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
func (qp *queuePair) patience() time.Duration { return qp.Attrs.Patience(defaultTimeout) }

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
	if qp.Type == rdma.RC && qp.Attrs.WaitsWhileStopped() {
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
	return fmt.Sprintf("QP %#x of the shm device at %v", qp.Attrs.PeerQPN, qp.Attrs.Path.Peer)
}

func (qp *queuePair) unanswered(what string) error {
	return rdma.Errorf(rdma.ErrUnreachable, "%s %s (gave up after %d retries, in %v)", qp.peerName(), what, qp.Attrs.Retries, qp.patience())
}

// giveUp ends a request that cannot reach its peer. Only RC calls that a failure.
func (qp *queuePair) giveUp(err error) {
	if qp.Type == rdma.RC {
		qp.FailOldest(rdma.StatusRetryExceeded, err)
		return
	}
	qp.forgetFlights()
	qp.permits = permits{}
	if !qp.canTransmit() {
		return
	}
	if r := qp.current(); r != nil {
		qp.device.counts.dropped++
		r.Done = true
		qp.next, qp.sendPSN = qp.next+1, qp.sendPSN+1
		qp.completeSends()
	}
}

// completeSends reports the requests that are done, in order.
func (qp *queuePair) completeSends() {
	for qp.Sends.Head() < qp.next && qp.Sends.Front().Done {
		qp.CompleteSend()
	}
}

// SendsFlushed implements core.Carrier.
func (qp *queuePair) SendsFlushed() {
	qp.forgetFlights()
	qp.permits, qp.next = permits{}, qp.Sends.Tail()
}
