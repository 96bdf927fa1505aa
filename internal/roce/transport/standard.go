package transport

import "github.com/farwire/farwire/internal/rdma"

// standard carries a QP's requests as RoCEv2, which is all that UC and UD have.
//
//	standard_requester  filling packets       standard_completer  acknowledgements, loss
//	standard_responder  taking requests       standard_responses  answering Reads and atomics
//	standard_persist    Flush and slow pages  standard_unreliable UC and UD
type standard struct {
	*QP
	requester requester
	responder responder
	deferred  *deferred // nil unless the QP has a slow request
}

func (s *standard) transmit(now rdma.Time, b *batch) {
	b.use(&s.route, ecnCapable)
	window, rate := s.congestion.Limits(now)
	if s.Attrs.State != rdma.StateError && s.pacer.open(now, rate, s.QP, b) {
		if s.Type == rdma.UC {
			s.transmitUnreliable(b)
		} else {
			s.transmitAnswers(now, b, window)
		}
		s.pacer.sent(now, rate, len(b.Data))
	}
	// An acknowledgement is the shortest packet, so it can end any batch.
	s.transmitAck(b)
	s.peer.wakeNext()
}

// transmitAnswers gives responses and requests the first place by turns.
func (s *standard) transmitAnswers(now rdma.Time, b *batch, window int) {
	if s.responder.wentFirst = !s.responder.wentFirst; s.responder.wentFirst {
		s.transmitResponses(b)
		s.transmitRequests(now, b, window)
	} else {
		s.transmitRequests(now, b, window)
		s.transmitResponses(b)
	}
}
