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
	qp.Probe.Note(counterEvents[c], 1)
	if (c == Timeouts || c == Probes || c == RNRReceived) && qp.Sends.Len() > 0 && qp.Sends.Head() < qp.Sends.Begun {
		oldest := qp.Sends.Front()
		qp.Probe.Suspect(qp.Sends.Head(), oldest.Op, oldest.Length, qp.patience.since)
	}
}

// Inspect returns a copy of all that is known about the QP.
func (qp *QP) Inspect(now rdma.Time) estats.Reading { return qp.Probe.Read(now, qp) }

// Facts implements estats.Subject.
func (qp *QP) Facts(now rdma.Time) estats.Facts {
	facts := qp.CommonFacts()
	facts.Stats, facts.HeardAt = qp.Stats(now), qp.heardAt
	if facts.Outstanding > 0 && qp.Type == rdma.RC && qp.Attrs.State == rdma.StateRTS {
		facts.SilentSince = qp.patience.since
	}
	return facts
}

func (qp *QP) observePacket(bytes int) {
	qp.Probe.PacketsReceived++
	qp.Probe.BytesReceived += uint64(bytes)
}

// observeTurn follows the QP's turn to fill b.
func (qp *QP) observeTurn(now rdma.Time, b *batch) {
	p := &qp.Probe
	if !p.On() {
		return
	}
	p.PacketsSent += uint64(b.count)
	p.BytesSent += uint64(len(b.Data))
	if index, ok := p.Followed(); ok && index < qp.Sends.Begun && !p.Has(estats.Sent) {
		if p.Stamp(estats.Taken, now); qp.Sends.At(index).End <= qp.sentPosition() {
			p.Stamp(estats.Sent, p.Now())
		}
	}
	if qp.Type == rdma.RC && qp.peer != nil {
		p.SetLimit(now, qp.limit(now, b.full))
	}
}

func (qp *QP) sendsExtended() bool { return qp.ext != nil && qp.ext.sending }

func (qp *QP) sentPosition() uint64 {
	if qp.sendsExtended() {
		return qp.ext.out[requestStream].next
	}
	return qp.std.requester.next
}

// limit says why the QP's turn has ended.
func (qp *QP) limit(now rdma.Time, batchFull bool) estats.Limit {
	q, x := &qp.Sends, qp.ext
	switch extended := qp.sendsExtended(); {
	case qp.Attrs.State == rdma.StateError:
		return estats.Unlimited
	case extended && x.recovery.stalled, !extended && qp.std.requester.rnrTries > 0 && q.Len() > 0 && q.Front().Op != rdma.OpFlush:
		return estats.ByReceiver
	case batchFull:
		return estats.Unlimited
	case extended && (qp.sentPosition() < q.Position || x.out[responseStream].next < x.responseEnd):
		return qp.ext.whyLimited()
	case !extended && qp.sentPosition() < q.Position:
		return qp.std.whyLimited(now)
	case q.Begun == q.Tail():
		if q.Len() > 1 && qp.Room() == 0 {
			return estats.BySendQueue
		}
	case q.Fenced():
		return estats.ByFence
	case extended && q.At(q.Begun).Op.AwaitsResponse() && int(q.Awaiting) >= max(qp.Attrs.MaxReads, 1):
		return estats.ByReads
	}
	return estats.Unlimited
}

func (x *extended) whyLimited() estats.Limit {
	if s := &x.out[requestStream]; x.recovery.inFlight+x.size.current > x.grantedWindow() || s.next >= s.delivered+streamWindow {
		return estats.ByBuffer
	}
	return estats.ByCongestion
}

func (s *standard) whyLimited(now rdma.Time) estats.Limit {
	r := &s.requester
	switch window, _ := s.congestion.Limits(now); {
	case s.awaitedPeer != nil, r.limited && window >= s.peer.budget/2:
		return estats.ByBuffer
	case !r.limited && r.readEnds.Len() >= max(s.Attrs.MaxReads, 1):
		return estats.ByReads
	}
	return estats.ByCongestion
}

// observeAnswer follows a packet from the peer. That may begin or end a wait without
// giving the QP a turn, if it has nothing more to send.
func (qp *QP) observeAnswer(now rdma.Time) {
	p := &qp.Probe
	if p.On() && !qp.isReady && (p.Limit() != estats.Unlimited || qp.ext != nil && qp.ext.recovery.stalled) {
		p.SetLimit(now, qp.limit(now, false))
	}
}

// StampSuccess implements core.Carrier.
func (qp *QP) StampSuccess() {
	if qp.Probe.Has(estats.Sent) {
		qp.Probe.Stamp(estats.Acked, qp.heardAt)
	}
}

func (qp *QP) countRetransmits(packets uint64) {
	qp.retransmits += packets
	qp.Probe.Note(estats.Retransmit, packets)
	qp.engine.Counters[Retransmits] += packets
}
