package transport

import (
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/soft/core"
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

func (s *standard) handleRequest(now rdma.Time, h *wire.Header, payload []byte) {
	s.NoteRequest()
	r, counters := &s.responder, &s.engine.Counters
	switch distance := psnDistance(h.PSN, r.expected); {
	case s.refusal != nil:
	case distance < 0:
		counters[Duplicates]++
		s.handleDuplicate(h)
	case s.Slow != nil:
		s.deferPacket(h, payload, distance)
	case distance > 0:
		counters[OutOfSequence]++
		if every := s.engine.config.Tuning.NakInterval; !r.naked || every != 0 && now.Sub(r.nakedAt) >= every {
			r.nakedAt = now
			s.sendNak(wire.NakSequence)
		}
	default:
		r.naked, r.nak = false, 0
		if refused := s.execute(now, h, payload); refused == core.AwaitingPages {
			s.keep(h, payload)
		} else if refused != nil {
			s.refuseStandard(refused)
		}
	}
}

func (s *standard) refuseStandard(refused *core.Refusal) {
	s.refuse(refused)
	s.responder.ackDue, s.responder.refused = true, true
}

func (s *standard) sendNak(syndrome wire.Syndrome) {
	r := &s.responder
	r.nak, r.naked, r.ackDue = syndrome, true, true
	s.makeReady()
}

func (s *standard) execute(now rdma.Time, h *wire.Header, payload []byte) *core.Refusal {
	r, traits := &s.responder, h.Opcode.Traits()
	if traits.Has(wire.First) == s.Inbound.Active {
		return core.InvalidRequest("%v out of its place in a message", h.Opcode)
	}
	if !traits.Has(wire.Send | wire.Write) {
		return s.executeWithResponse(h, payload)
	}
	if needsReceive(traits) && !s.TakeReceive() {
		s.sendNak(wire.RNRSyndrome(wire.RNRCode(s.Attrs.RNRDelay)))
		return nil
	}
	delivered, refused := s.executeData(h, payload)
	if refused != nil {
		return refused
	}
	if delivered {
		s.deliveredAt = now
	}
	r.expected = (r.expected + 1) & rdma.Max24
	if traits.Has(wire.Last) {
		r.msn++
	}
	if h.AckReq {
		r.ackDue = true
		s.scheduleAck(now, true)
	} else if r.unaskedAt == 0 {
		r.unaskedAt = now.Add(maxAckHold)
		s.wakeAt(r.unaskedAt)
	}
	return nil
}

// executeData carries out one packet of a Send or Write, on RC or UC.
func (s *standard) executeData(h *wire.Header, payload []byte) (delivered bool, _ *core.Refusal) {
	traits, mtu := h.Opcode.Traits(), s.Attrs.MTU
	if len(payload) > mtu || !traits.Has(wire.Last) && len(payload) != mtu {
		return false, core.InvalidRequest("%v with %d bytes, where the MTU is %d; do both sides use the same?", h.Opcode, len(payload), mtu)
	}
	switch {
	case !traits.Has(wire.First):
		if traits.Has(wire.Write) != s.Inbound.IsWrite {
			return false, core.InvalidRequest("%v inside a message of another kind", h.Opcode)
		}
	case traits.Has(wire.Send):
		s.BeginSend()
	default:
		if refused := s.BeginWrite(h.RKey, h.Addr, h.Length); refused != nil {
			return false, refused
		}
	}
	if refused := s.Place(payload); refused != nil || !traits.Has(wire.Last) {
		return false, refused
	}
	return s.Finish(notice(traits, h.Imm, h.Solicited))
}

func (s *standard) handleDuplicate(h *wire.Header) {
	if h.Opcode.Traits().Has(wire.Send | wire.Write) {
		s.responder.ackDue = true
	} else {
		s.repeatResponse(h)
	}
	s.makeReady()
}

// answerInError repeats a failed QP's last word, in case that was lost: its
// refusal, or the acknowledgement of what it had carried out.
func (s *standard) answerInError(h *wire.Header) {
	s.engine.Counters[WrongState]++
	if s.Type == rdma.RC && h.Opcode.Traits().Has(wire.Request) &&
		(s.responder.refused || psnDistance(h.PSN, s.responder.expected) < 0) {
		s.responder.ackDue, s.responder.nak = true, 0
		s.makeReady()
	}
}

func (s *standard) checkUnasked(now rdma.Time) {
	if r := &s.responder; r.unaskedAt != 0 && now >= r.unaskedAt {
		r.ackDue = true
	} else if r.unaskedAt != 0 {
		s.wakeAt(r.unaskedAt)
	}
}

func (s *standard) transmitAck(b *batch) {
	r := &s.responder
	// An acknowledgement that overtook a response would report it lost.
	responding := r.pending < r.resources.Tail() && s.Attrs.State != rdma.StateError
	if !r.ackDue || responding || !b.fits(wire.Ack.PacketLen(0)) {
		return
	}
	h := wire.Header{Opcode: wire.Ack, DestQP: s.Attrs.PeerQPN, PSN: r.expected, MSN: r.msn, Syndrome: r.nak}
	switch {
	case r.refused:
		h.Syndrome = syndromes[s.refusal.Reason]
		s.count(NaksSent)
		s.Fail(s.refusal.Event, s.refusal.Err)
	case r.nak == 0:
		h.PSN, h.Syndrome = r.expected-1, wire.AckNoCredits
	case r.nak.IsRNR():
		s.count(RNRSent)
	default:
		s.count(NaksSent)
	}
	r.ackDue, r.nak, r.unaskedAt = false, 0, 0
	b.add(&h, nil)
}
