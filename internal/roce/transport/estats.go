package transport

import (
	"github.com/farwire/farwire/internal/estats"
	"github.com/farwire/farwire/internal/rdma"
)

// This file tells a QP's probe what happens to it.

var counterEvents = [counterCount]estats.Event{
	Timeouts: estats.Timeout, Probes: estats.TailProbe, PacketsLost: estats.Lost, FalseLosses: estats.FalseLoss,
	NaksSent: estats.NakSent, NaksReceived: estats.NakReceived, RNRSent: estats.RNRSent, RNRReceived: estats.RNRReceived,
	NoReceiveDrops: estats.NoReceiveDrop, ECNMarks: estats.ECNMark, CNPsSent: estats.CNPSent, CNPsReceived: estats.CNPReceived,
	TurnsWaited: estats.TurnWaited, Migrations: estats.Migration,
}

// count is for the counters that each QP has too.
func (qp *QP) count(c Counter) {
	qp.engine.Counters[c]++
	qp.probe.Note(counterEvents[c], 1)
	if (c == Timeouts || c == Probes || c == RNRReceived) && qp.sends.Len() > 0 && qp.sends.Head() < qp.sends.begun {
		oldest := qp.sends.Front()
		qp.probe.Suspect(qp.sends.Head(), oldest.op, oldest.length, qp.patience.since)
	}
}

// Inspect returns a copy of all that is known about the QP.
func (qp *QP) Inspect(now rdma.Time) estats.Reading { return qp.probe.Read(now, qp) }

// Facts implements estats.Subject.
func (qp *QP) Facts(now rdma.Time) estats.Facts {
	facts := estats.Facts{
		Number: qp.number, Type: qp.caps.Type, Attr: qp.Attr(), Stats: qp.Stats(now), Err: qp.Err(),
		Outstanding: qp.sends.Len(), HeardAt: qp.heardAt,
	}
	if facts.Outstanding > 0 && qp.caps.Type == rdma.RC && qp.attr.State == rdma.StateRTS {
		facts.SilentSince = qp.patience.since
	}
	return facts
}

func (qp *QP) observePacket(bytes int) {
	qp.probe.PacketsReceived++
	qp.probe.BytesReceived += uint64(bytes)
}

// observeTurn follows the QP's turn to fill b.
func (qp *QP) observeTurn(now rdma.Time, b *batch) {
	p := &qp.probe
	if !p.On() {
		return
	}
	p.PacketsSent += uint64(b.count)
	p.BytesSent += uint64(len(b.Data))
	if index, ok := p.Followed(); ok && index < qp.sends.begun && !p.Has(estats.Sent) {
		if p.Stamp(estats.Taken, now); qp.sends.At(index).end <= qp.sentPosition() {
			p.Stamp(estats.Sent, p.Now())
		}
	}
	if qp.caps.Type == rdma.RC && qp.peer != nil {
		p.SetLimit(now, qp.limit(now, b.full))
	}
}

func (qp *QP) sendsExtended() bool { return qp.ext != nil && qp.ext.sending }

func (qp *QP) sentPosition() uint64 {
	if qp.sendsExtended() {
		return qp.ext.out[requestStream].next
	}
	return qp.requester.next
}

// limit says why the QP's turn has ended.
func (qp *QP) limit(now rdma.Time, batchFull bool) estats.Limit {
	q, x := &qp.sends, qp.ext
	switch extended := qp.sendsExtended(); {
	case qp.attr.State == rdma.StateError:
		return estats.Unlimited
	case extended && x.recovery.stalled, !extended && qp.requester.rnrTries > 0 && q.Len() > 0 && q.Front().op != rdma.OpFlush:
		return estats.ByReceiver
	case batchFull:
		return estats.Unlimited
	case extended && (qp.sentPosition() < q.position || x.out[responseStream].next < x.responseEnd):
		return qp.extendedLimit()
	case !extended && qp.sentPosition() < q.position:
		return qp.standardLimit(now)
	case q.begun == q.Tail():
		if qp.slots.Used() == qp.caps.MaxSends && q.Len() > 1 {
			return estats.BySendQueue
		}
	case q.At(q.begun).flags&rdma.Fence != 0 && q.awaiting > 0:
		return estats.ByFence
	case extended && q.At(q.begun).op.AwaitsResponse() && q.awaiting >= max(qp.attr.MaxReads, 1):
		return estats.ByReads
	}
	return estats.Unlimited
}

func (qp *QP) extendedLimit() estats.Limit {
	x := qp.ext
	if s := &x.out[requestStream]; x.recovery.inFlight+x.size.current > qp.grantedWindow() || s.next >= s.delivered+streamWindow {
		return estats.ByBuffer
	}
	return estats.ByCongestion
}

func (qp *QP) standardLimit(now rdma.Time) estats.Limit {
	r := &qp.requester
	switch window, _ := qp.congestion.Limits(now); {
	case qp.awaitedPeer != nil, r.limited && window >= qp.peer.budget/2:
		return estats.ByBuffer
	case !r.limited && r.readEnds.Len() >= max(qp.attr.MaxReads, 1):
		return estats.ByReads
	}
	return estats.ByCongestion
}

// observeAnswer follows a packet from the peer. That may begin or end a wait without
// giving the QP a turn, if it has nothing more to send.
func (qp *QP) observeAnswer(now rdma.Time) {
	p := &qp.probe
	if p.On() && !qp.isReady && (p.Limit() != estats.Unlimited || qp.ext != nil && qp.ext.recovery.stalled) {
		p.SetLimit(now, qp.limit(now, false))
	}
}

// observeEnd follows the removal of the oldest request, and the making of its
// completion if c is not nil.
func (qp *QP) observeEnd(c *rdma.Completion) {
	if qp.probe.Follows(qp.sends.Head() - 1) {
		qp.endSample(c)
	}
}

func (qp *QP) endSample(c *rdma.Completion) {
	p := &qp.probe
	if (c == nil || c.Status == rdma.StatusSuccess) && p.Has(estats.Sent) {
		p.Stamp(estats.Acked, qp.heardAt)
	}
	p.Complete(c, qp.sendCQ.Watch())
}
