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

func (s *standard) handleResponse(now rdma.Time, h *wire.Header, payload []byte) {
	r := &s.requester
	distance := psnDistance(h.PSN, s.Attrs.SendPSN+uint32(r.acked))
	position := r.acked + uint64(distance)
	switch {
	case distance < 0:
		s.engine.Counters[Duplicates]++
		return
	case position >= r.sent:
		s.engine.Counters[UnexpectedResponses]++
		return
	case h.Opcode != wire.Ack:
		s.handleAnswer(now, position, h, payload)
	case h.Syndrome.IsAck():
		s.acknowledge(now, position+1)
	default:
		s.handleNak(now, position, h.Syndrome)
	}
	if s.Sends.Len() > 0 && r.next < s.Sends.Position || s.Sends.Begun < s.Sends.Tail() || s.ext != nil {
		s.makeReady()
	}
	s.observeAnswer(now)
}

// acknowledge takes all before end as carried out, and reports whether it got
// that far. A Read or atomic in the way has lost its response.
func (s *standard) acknowledge(now rdma.Time, end uint64) bool {
	r := &s.requester
	before, inFlight := r.acked, r.bytes
	for r.acked < end && s.Sends.Len() > 0 && !s.Sends.Front().Op.AwaitsResponse() {
		s.advance(min(end, s.Sends.Front().End))
	}
	if r.acked > before {
		s.noteProgress(now, inFlight)
	}
	if r.acked < end && !r.wentBack && s.Attrs.State != rdma.StateError {
		s.goBack(now, false)
	}
	return r.acked >= end && s.Attrs.State != rdma.StateError
}

// advance moves acked to end, within the oldest request, and completes what is done.
func (s *standard) advance(end uint64) {
	r, q := &s.requester, &s.Sends
	bytes := s.packetBytes(q.Front())
	packets := int(min(end, r.next) - r.acked)
	s.charge(-packets, -packets*bytes)
	r.acked, r.next, r.largestAcked = end, max(r.next, end), max(r.largestAcked, int16(bytes))
	if r.readEnds.Len() > 0 && *r.readEnds.Front() <= end {
		r.readEnds.Pop()
	}
	for q.Head() < q.Begun && q.Front().End <= end {
		s.CompleteSend()
	}
}

func (s *standard) noteProgress(now rdma.Time, wasInFlight int) {
	r := &s.requester
	ack := cc.Ack{Now: now, Bytes: wasInFlight - r.bytes, InFlight: wasInFlight, Limited: r.limited}
	if r.timedAt != 0 && r.acked > r.timed {
		ack.SentAt, ack.RTT = r.timedAt, now.Sub(r.timedAt)
		s.rtt.add(ack.RTT)
		s.Probe.RoundTrip(ack.RTT)
		r.timedAt, r.backoff = 0, 0
	}
	s.congestion.OnAck(ack)
	r.wentBack, r.rnrTries, r.rnrUntil = false, 0, 0
	s.patience.renew(now)
	if r.acked < r.sent {
		r.backoff = min(r.backoff, 2)
		s.armResend(now)
	}
	s.peer.wakeNext()
}

func (s *standard) goBack(now rdma.Time, timeout bool) {
	s.congestion.OnLoss(cc.Loss{Now: now, Bytes: s.requester.bytes, Timeout: timeout})
	if !timeout {
		s.Probe.Note(estats.Lost, 1)
	}
	s.requester.wentBack = true
	s.rewind()
	s.makeReady()
}

// handleAnswer takes a packet of a Read response, or an atomic's result.
func (s *standard) handleAnswer(now rdma.Time, position uint64, h *wire.Header, payload []byte) {
	r := &s.requester
	if position > r.acked && !s.acknowledge(now, position) {
		s.engine.Counters[OutOfSequence]++
		return
	}
	w := s.Sends.Front()
	var word [8]byte
	if h.Opcode == wire.AtomicAck {
		payload = binary.NativeEndian.AppendUint64(word[:0], h.Original)
	}
	offset := int(position-w.Start) * s.Attrs.MTU
	switch want := min(int(w.Length)-offset, s.Attrs.MTU); {
	case !w.Op.AwaitsResponse() || w.Op.IsAtomic() != (h.Opcode == wire.AtomicAck):
		s.FailRequest(s.Sends.Head(), rdma.StatusBadResponse, fmt.Errorf("%v answered with %v", s.route.to, h.Opcode))
	case len(payload) != want:
		s.FailRequest(s.Sends.Head(), rdma.StatusBadResponse,
			fmt.Errorf("%v answered with %d bytes in place of %d; do both sides use the MTU %d?", s.route.to, len(payload), want, s.Attrs.MTU))
	case !w.Local.Write(payload, offset):
		s.FailRequest(s.Sends.Head(), rdma.StatusLocalProtection, memory.ErrRevoked)
	default:
		inFlight := r.bytes
		s.advance(position + 1)
		s.noteProgress(now, inFlight)
	}
}

func (s *standard) handleNak(now rdma.Time, position uint64, syndrome wire.Syndrome) {
	r, counters := &s.requester, &s.engine.Counters
	reached := s.acknowledge(now, position)
	switch {
	case s.Attrs.State == rdma.StateError:
	case syndrome.IsRNR():
		s.count(RNRReceived)
		if reached && now >= r.rnrUntil {
			s.waitForReceiver(now, wire.RNRDelay(syndrome.Code()))
		}
	case syndrome == wire.NakSequence:
		s.count(NaksReceived)
		if reached {
			s.goBack(now, false)
		}
	case syndrome.IsNak():
		s.count(NaksReceived)
		s.failRefused(position, syndrome)
	default:
		counters[UnexpectedResponses]++
	}
}

func (s *standard) waitForReceiver(now rdma.Time, delay time.Duration) {
	r := &s.requester
	// To a Flush it means that the sync is slow, which is no reason to give up.
	limited := s.Attrs.RNRRetries != rdma.MaxRetries && s.Sends.Front().Op != rdma.OpFlush
	if r.rnrTries = min(r.rnrTries, rdma.MaxRetries) + 1; limited && int(r.rnrTries) > s.Attrs.RNRRetries {
		s.FailNotReady(s.Sends.Head(), s.route.to, delay)
		return
	}
	s.rewind()
	r.rnrUntil = now.Add(delay)
	s.patience.renew(r.rnrUntil)
	s.wakeAt(r.rnrUntil)
}

// Software peers are descheduled for milliseconds, and going back is costly, so
// standard mode waits well beyond even a steady round trip. Gaps are found sooner, by NAKs.
const (
	resendMargin     = 10 * time.Millisecond
	firstResendDelay = 50 * time.Millisecond
	maxResendDelay   = time.Second
	maxBackoff       = 16
)

func (s *standard) armResend(now rdma.Time) {
	r := &s.requester
	floor := s.engine.config.Tuning.ResendDelay
	delay := cmp.Or(floor, firstResendDelay)
	if s.rtt.smoothed != 0 {
		delay = max(s.rtt.timeout(), cmp.Or(floor, s.rtt.smoothed+resendMargin))
	}
	r.resendAt = now.Add(min(delay<<r.backoff, maxResendDelay, s.timeout()))
	s.wakeAt(min(r.resendAt, s.patience.deadline(s.QP)))
}

func (s *standard) checkRequests(now rdma.Time) {
	r := &s.requester
	switch {
	case r.acked == r.sent:
		return
	case now < r.rnrUntil:
		s.wakeAt(r.rnrUntil)
		return
	case s.patience.exhausted(now, s.QP):
		hint := ""
		if s.packetBytes(s.Sends.Front()) > int(max(r.largestAcked, safeDatagram)) && s.hasContact() {
			hint = fmt.Sprintf(" No packet this large has got through: the path may not carry the MTU of %d.", s.Attrs.MTU)
		}
		s.failSilent(now, hint)
		return
	}
	if r.acked < r.next && now >= r.resendAt {
		s.count(Timeouts)
		r.backoff, r.mustAsk = min(r.backoff+1, maxBackoff), r.mustAsk || r.unrequested > 0
		if s.Sends.Front().Op == rdma.OpFlush {
			s.rxeFlush = !s.rxeFlush // a peer drops the checksum that it does not use
		}
		s.goBack(now, true)
	}
	if r.acked < r.next {
		s.wakeAt(r.resendAt)
	}
	s.wakeAt(s.patience.deadline(s.QP))
}
