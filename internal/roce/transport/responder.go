package transport

import (
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
)

// responder is standard mode's receiving side of RC. It takes packets strictly
// in order, and relies on the requester to go back after a gap.
type responder struct {
	expected  uint32 // PSN
	msn       uint32
	ackDue    bool
	nak       wire.Syndrome // to send in place of an ACK; 0 if none
	refused   bool          // the QP's refusal is of a request in this mode
	naked     bool          // a gap earns one NAK, then silence
	wentFirst bool
	nakedAt   rdma.Time
	unaskedAt rdma.Time // when to acknowledge packets that did not ask; 0 if there are none

	resources rdma.Queue[resource]
	pending   uint64 // no resource before this index has packets to send
}

// psnDistance returns a-b, modulo 2^24, as a signed number.
func psnDistance(a, b uint32) int32 { return int32((a-b)<<8) >> 8 }

func (qp *QP) handleRequest(now rdma.Time, h *wire.Header, payload []byte) {
	qp.noteRequest()
	r, counters := &qp.responder, &qp.engine.Counters
	switch distance := psnDistance(h.PSN, r.expected); {
	case qp.refusal != nil:
	case distance < 0:
		counters[Duplicates]++
		qp.handleDuplicate(h)
	case qp.slow != nil:
		qp.deferPacket(h, payload, distance)
	case distance > 0:
		counters[OutOfSequence]++
		if every := qp.engine.config.Tuning.NakInterval; !r.naked || every != 0 && now.Sub(r.nakedAt) >= every {
			r.nakedAt = now
			qp.sendNak(wire.NakSequence)
		}
	default:
		r.naked, r.nak = false, 0
		if refused := qp.execute(now, h, payload); refused == awaitingPages {
			qp.deferUntilPaged(h, payload)
		} else if refused != nil {
			qp.refuseStandard(refused)
		}
	}
}

func (qp *QP) refuseStandard(refused *refusal) {
	qp.refuse(refused)
	qp.responder.ackDue, qp.responder.refused = true, true
}

func (qp *QP) sendNak(syndrome wire.Syndrome) {
	r := &qp.responder
	r.nak, r.naked, r.ackDue = syndrome, true, true
	qp.makeReady()
}

func (qp *QP) execute(now rdma.Time, h *wire.Header, payload []byte) *refusal {
	r, traits := &qp.responder, h.Opcode.Traits()
	if traits.Has(wire.First) == qp.inbound.active {
		return invalidRequest("%v out of its place in a message", h.Opcode)
	}
	if !traits.Has(wire.Send | wire.Write) {
		return qp.executeWithResponse(h, payload)
	}
	if needsReceive(traits) && !qp.takeReceive() {
		qp.sendNak(wire.RNRSyndrome(wire.RNRCode(qp.attr.RNRDelay)))
		return nil
	}
	delivered, refused := qp.executeData(h, payload)
	if refused != nil {
		return refused
	}
	if delivered != nil {
		qp.deliveredAt = now
	}
	r.expected = (r.expected + 1) & rdma.Max24
	if traits.Has(wire.Last) {
		r.msn++
	}
	if h.AckReq {
		r.ackDue = true
		qp.scheduleAck(now, true)
	} else if r.unaskedAt == 0 {
		r.unaskedAt = now.Add(maxAckHold)
		qp.wakeAt(r.unaskedAt)
	}
	return nil
}

func needsReceive(traits wire.Traits) bool { return traits.Has(wire.Send | wire.HasImm) }

// executeData carries out one packet of a Send or Write, on RC or UC.
func (qp *QP) executeData(h *wire.Header, payload []byte) (*rdma.Completion, *refusal) {
	traits, mtu := h.Opcode.Traits(), qp.attr.MTU
	if len(payload) > mtu || !traits.Has(wire.Last) && len(payload) != mtu {
		return nil, invalidRequest("%v with %d bytes, where the MTU is %d; do both sides use the same?", h.Opcode, len(payload), mtu)
	}
	switch {
	case !traits.Has(wire.First):
		if traits.Has(wire.Write) != qp.inbound.isWrite {
			return nil, invalidRequest("%v inside a message of another kind", h.Opcode)
		}
	case traits.Has(wire.Send):
		qp.beginSend()
	default:
		if refused := qp.beginWrite(h.RKey, h.Addr, h.Length); refused != nil {
			return nil, refused
		}
	}
	if refused := qp.place(payload); refused != nil || !traits.Has(wire.Last) {
		return nil, refused
	}
	return qp.finish(completionFlags(traits), h.Imm, h.Solicited)
}

func completionFlags(traits wire.Traits) rdma.CompletionFlags {
	switch {
	case traits.Has(wire.HasImm):
		return rdma.HasImm
	case traits.Has(wire.HasIETH):
		return rdma.HasInvalidated
	}
	return 0
}

func (qp *QP) handleDuplicate(h *wire.Header) {
	if h.Opcode.Traits().Has(wire.Send | wire.Write) {
		qp.responder.ackDue = true
	} else {
		qp.repeatResponse(h)
	}
	qp.makeReady()
}

// answerInError repeats a failed QP's last word, in case that was lost: its
// refusal, or the acknowledgement of what it had carried out.
func (qp *QP) answerInError(h *wire.Header) {
	qp.engine.Counters[WrongState]++
	if qp.caps.Type == rdma.RC && h.Opcode.Traits().Has(wire.Request) &&
		(qp.responder.refused || psnDistance(h.PSN, qp.responder.expected) < 0) {
		qp.responder.ackDue, qp.responder.nak = true, 0
		qp.makeReady()
	}
}

func (qp *QP) checkUnasked(now rdma.Time) {
	if r := &qp.responder; r.unaskedAt != 0 && now >= r.unaskedAt {
		r.ackDue = true
	} else if r.unaskedAt != 0 {
		qp.wakeAt(r.unaskedAt)
	}
}

func (qp *QP) transmitAck(b *batch) {
	r := &qp.responder
	// An acknowledgement that overtook a response would report it lost.
	responding := r.pending < r.resources.Tail() && qp.attr.State != rdma.StateError
	if !r.ackDue || responding || !b.fits(wire.Ack.PacketLen(0)) {
		return
	}
	h := wire.Header{Opcode: wire.Ack, DestQP: qp.attr.PeerQPN, PSN: r.expected, MSN: r.msn, Syndrome: r.nak}
	switch {
	case r.refused:
		h.Syndrome = qp.refusal.syndrome
		qp.count(NaksSent)
		qp.Fail(qp.refusal.event, qp.refusal.err)
	case r.nak == 0:
		h.PSN, h.Syndrome = r.expected-1, wire.AckNoCredits
	case r.nak.IsRNR():
		qp.count(RNRSent)
	default:
		qp.count(NaksSent)
	}
	r.ackDue, r.nak, r.unaskedAt = false, 0, 0
	b.add(&h, nil)
}
