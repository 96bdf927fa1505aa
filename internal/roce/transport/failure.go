package transport

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/soft/core"
)

// This file decides when a request has failed, and says why in words.

// safeDatagram is a UDP payload that every IPv6 path carries.
const safeDatagram = 1232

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
	if int(p.periods) <= qp.Attrs.Retries {
		return false
	}
	if grace := qp.engine.config.Grace; grace != nil && qp.Attrs.WaitsWhileStopped() {
		if wait := grace(qp.Owner); wait > 0 {
			p.periods, p.periodStart = int32(qp.Attrs.Retries), now.Add(wait-qp.timeout())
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
		text = fmt.Sprintf("nothing ever came from %v in %s; is UDP blocked, or is QP %#x there not connected to this one?", peer, effort, qp.Attrs.PeerQPN)
	case qp.heardAt > qp.patience.since:
		text = fmt.Sprintf("%v still sends, but acknowledged nothing new in %s; are packets lost one way, or do the PSNs differ?", peer, effort)
	default:
		text = fmt.Sprintf("%v answered before, but has been silent for %s; did it exit, or did the path fail?", peer, effort)
	}
	text += hint
	if qp.sendErr != nil {
		text += fmt.Sprintf(" The socket said: %v", qp.sendErr)
	}
	qp.FailOldest(rdma.StatusRetryExceeded, rdma.Errorf(rdma.ErrUnreachable, "%s", text))
}

// hasContact reports whether anything has come from the peer, if only through
// the connection manager.
func (qp *QP) hasContact() bool { return qp.hasHeard || qp.hint.Buffer > 0 }

// failRefused fails the request at position, which the peer has refused.
func (qp *QP) failRefused(position uint64, syndrome wire.Syndrome) {
	reason := max(slices.Index(syndromes[:], syndrome), int(core.Fault))
	qp.FailRefused(qp.Sends.Holding(position), core.Reason(reason), qp.route.to, ", or the MTUs differ")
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
	if qp.sendErr = cause; qp.ext != nil {
		qp.ext.reroute(now)
	}
	if errors.Is(cause, ErrTooBig) && t.Standard && qp.Type == rdma.RC {
		qp.FailOldest(rdma.StatusLocalLength, fmt.Errorf("the path to %v no longer carries the MTU of %d; connect with a smaller one: %w",
			t.To, qp.Attrs.MTU, cause))
	}
}
