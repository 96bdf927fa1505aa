package transport

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"time"

	"github.com/farwire/farwire/internal/estats"
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/cc"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/soft/memory"
)

// This file handles what comes back to standard mode's requester.

func (qp *QP) handleResponse(now rdma.Time, h *wire.Header, payload []byte) {
	r := &qp.requester
	distance := psnDistance(h.PSN, qp.attr.SendPSN+uint32(r.acked))
	position := r.acked + uint64(distance)
	switch {
	case distance < 0:
		qp.engine.Counters[Duplicates]++
		return
	case position >= r.sent:
		qp.engine.Counters[UnexpectedResponses]++
		return
	case h.Opcode != wire.Ack:
		qp.handleAnswer(now, position, h, payload)
	case h.Syndrome.IsAck():
		qp.acknowledge(now, position+1)
	default:
		qp.handleNak(now, position, h.Syndrome)
	}
	if qp.sends.Len() > 0 && r.next < qp.sends.position || qp.sends.begun < qp.sends.Tail() || qp.ext != nil {
		qp.makeReady()
	}
	qp.observeAnswer(now)
}

// acknowledge takes all before end as carried out, and reports whether it got
// that far. A Read or atomic in the way has lost its response.
func (qp *QP) acknowledge(now rdma.Time, end uint64) bool {
	r := &qp.requester
	before, inFlight := r.acked, r.bytes
	for r.acked < end && qp.sends.Len() > 0 && !qp.sends.Front().op.AwaitsResponse() {
		qp.advance(min(end, qp.sends.Front().end))
	}
	if r.acked > before {
		qp.noteProgress(now, inFlight)
	}
	if r.acked < end && !r.wentBack && qp.attr.State != rdma.StateError {
		qp.goBack(now, false)
	}
	return r.acked >= end && qp.attr.State != rdma.StateError
}

// advance moves acked to end, within the oldest request, and completes what is done.
func (qp *QP) advance(end uint64) {
	r, q := &qp.requester, &qp.sends
	bytes := qp.packetBytes(q.Front())
	packets := int(min(end, r.next) - r.acked)
	qp.charge(-packets, -packets*bytes)
	r.acked, r.next, r.largestAcked = end, max(r.next, end), max(r.largestAcked, int16(bytes))
	if r.readEnds.Len() > 0 && *r.readEnds.Front() <= end {
		r.readEnds.Pop()
	}
	for q.Head() < q.begun && q.Front().end <= end {
		qp.completeSend()
	}
}

func (qp *QP) noteProgress(now rdma.Time, wasInFlight int) {
	r := &qp.requester
	ack := cc.Ack{Now: now, Bytes: wasInFlight - r.bytes, InFlight: wasInFlight, Limited: r.limited}
	if r.timedAt != 0 && r.acked > r.timed {
		ack.SentAt, ack.RTT = r.timedAt, now.Sub(r.timedAt)
		qp.rtt.add(ack.RTT)
		qp.probe.RoundTrip(ack.RTT)
		r.timedAt, r.backoff = 0, 0
	}
	qp.congestion.OnAck(ack)
	r.wentBack, r.rnrTries, r.rnrUntil = false, 0, 0
	qp.patience.renew(now)
	if r.acked < r.sent {
		r.backoff = min(r.backoff, 2)
		qp.armResend(now)
	}
	qp.peer.wakeNext()
}

func (qp *QP) goBack(now rdma.Time, timeout bool) {
	qp.congestion.OnLoss(cc.Loss{Now: now, Bytes: qp.requester.bytes, Timeout: timeout})
	if !timeout {
		qp.probe.Note(estats.Lost, 1)
	}
	qp.requester.wentBack = true
	qp.rewind()
	qp.makeReady()
}

// handleAnswer takes a packet of a Read response, or an atomic's result.
func (qp *QP) handleAnswer(now rdma.Time, position uint64, h *wire.Header, payload []byte) {
	r := &qp.requester
	if position > r.acked && !qp.acknowledge(now, position) {
		qp.engine.Counters[OutOfSequence]++
		return
	}
	w := qp.sends.Front()
	var word [8]byte
	if h.Opcode == wire.AtomicAck {
		payload = binary.NativeEndian.AppendUint64(word[:0], h.Original)
	}
	offset := int(position-w.start) * qp.attr.MTU
	switch want := min(int(w.length)-offset, qp.attr.MTU); {
	case !w.op.AwaitsResponse() || w.op.IsAtomic() != (h.Opcode == wire.AtomicAck):
		qp.failRequest(qp.sends.Head(), rdma.StatusBadResponse, fmt.Errorf("%v answered with %v", qp.route.to, h.Opcode))
	case len(payload) != want:
		qp.failRequest(qp.sends.Head(), rdma.StatusBadResponse,
			fmt.Errorf("%v answered with %d bytes in place of %d; do both sides use the MTU %d?", qp.route.to, len(payload), want, qp.attr.MTU))
	case !w.local.Write(payload, offset):
		qp.failRequest(qp.sends.Head(), rdma.StatusLocalProtection, memory.ErrRevoked)
	default:
		inFlight := r.bytes
		qp.advance(position + 1)
		qp.noteProgress(now, inFlight)
	}
}

func (qp *QP) handleNak(now rdma.Time, position uint64, syndrome wire.Syndrome) {
	r, counters := &qp.requester, &qp.engine.Counters
	reached := qp.acknowledge(now, position)
	switch {
	case qp.attr.State == rdma.StateError:
	case syndrome.IsRNR():
		qp.count(RNRReceived)
		if reached && now >= r.rnrUntil {
			qp.waitForReceiver(now, wire.RNRDelay(syndrome.Code()))
		}
	case syndrome == wire.NakSequence:
		qp.count(NaksReceived)
		if reached {
			qp.goBack(now, false)
		}
	case syndrome.IsNak():
		qp.count(NaksReceived)
		qp.failRefused(position, syndrome)
	default:
		counters[UnexpectedResponses]++
	}
}

func (qp *QP) waitForReceiver(now rdma.Time, delay time.Duration) {
	r := &qp.requester
	// To a Flush it means that the sync is slow, which is no reason to give up.
	limited := qp.attr.RNRRetries != rdma.MaxRetries && qp.sends.Front().op != rdma.OpFlush
	if r.rnrTries = min(r.rnrTries, rdma.MaxRetries) + 1; limited && int(r.rnrTries) > qp.attr.RNRRetries {
		qp.failNotReady(qp.sends.Head(), delay)
		return
	}
	qp.rewind()
	r.rnrUntil = now.Add(delay)
	qp.patience.renew(r.rnrUntil)
	qp.wakeAt(r.rnrUntil)
}

// Software peers are descheduled for milliseconds, and going back is costly, so
// standard mode waits well beyond even a steady round trip. Gaps are found sooner, by NAKs.
const (
	resendMargin     = 10 * time.Millisecond
	firstResendDelay = 50 * time.Millisecond
	maxResendDelay   = time.Second
	maxBackoff       = 16
)

func (qp *QP) armResend(now rdma.Time) {
	r := &qp.requester
	floor := qp.engine.config.Tuning.ResendDelay
	delay := cmp.Or(floor, firstResendDelay)
	if qp.rtt.smoothed != 0 {
		delay = max(qp.rtt.timeout(), cmp.Or(floor, qp.rtt.smoothed+resendMargin))
	}
	r.resendAt = now.Add(min(delay<<r.backoff, maxResendDelay, qp.timeout()))
	qp.wakeAt(min(r.resendAt, qp.patience.deadline(qp)))
}

func (qp *QP) checkRequests(now rdma.Time) {
	r := &qp.requester
	switch {
	case r.acked == r.sent:
		return
	case now < r.rnrUntil:
		qp.wakeAt(r.rnrUntil)
		return
	case qp.patience.exhausted(now, qp):
		hint := ""
		if qp.packetBytes(qp.sends.Front()) > int(max(r.largestAcked, safeDatagram)) && qp.hasContact() {
			hint = fmt.Sprintf(" No packet this large has got through: the path may not carry the MTU of %d.", qp.attr.MTU)
		}
		qp.failSilent(now, hint)
		return
	}
	if r.acked < r.next && now >= r.resendAt {
		qp.count(Timeouts)
		r.backoff, r.mustAsk = min(r.backoff+1, maxBackoff), r.mustAsk || r.unrequested > 0
		if qp.sends.Front().op == rdma.OpFlush {
			qp.rxeFlush = !qp.rxeFlush // a peer drops the checksum that it does not use
		}
		qp.goBack(now, true)
	}
	if r.acked < r.next {
		qp.wakeAt(r.resendAt)
	}
	qp.wakeAt(qp.patience.deadline(qp))
}
