package transport

import (
	"encoding/binary"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/soft/core"
)

// requester is standard mode's sending side. Positions count packets from zero
// and never wrap; a packet's PSN is SendPSN plus its position.
type requester struct {
	acked, next, sent uint64 // acked <= next <= sent; going back moves next
	cursor            uint64 // the index of the request that holds next
	bytes             int    // in flight, between acked and next
	unrequested       int    // bytes sent since a packet last asked for an ACK

	// A long Read goes out as several, each of which fits the window and our
	// socket buffer. A repeat must end where the original did.
	readEnds   rdma.Queue[uint64]
	readCursor uint64

	timed    uint64    // the position whose round trip is being timed
	timedAt  rdma.Time // 0 if there is none
	resendAt rdma.Time
	backoff  uint8
	wentBack bool // for the gap at acked; later signs of it are stale
	limited  bool
	mustAsk  bool
	// largestAcked tells a path that drops only large packets from a dead one.
	largestAcked int16
	rnrTries     uint8 // stops counting beyond MaxRetries
	probes       uint8 // one more than those unanswered, or 0: see QP.WatchPresence
	rnrUntil     rdma.Time
}

// headerAllowance stands for a packet's headers in the window's arithmetic.
const headerAllowance = 64

// packetBytes is what each packet of w, or of its response, counts as in flight.
func (s *standard) packetBytes(w *core.Request) int {
	return int(min(w.Length, uint32(s.Attrs.MTU))) + headerAllowance
}

// current returns the request that holds the next position, beginning one if
// need be, or nil.
func (s *standard) current() *core.Request {
	r, q := &s.requester, &s.Sends
	for r.cursor = max(r.cursor, q.Head()); r.cursor < q.Begun; r.cursor++ {
		if w := q.At(r.cursor); w.Status != rdma.StatusSuccess {
			s.ReportIfOldest(r.cursor)
			return nil
		} else if r.next < w.End {
			return w
		}
	}
	if s.holdsRequests() {
		return nil
	}
	w := s.NextToBegin()
	if w != nil && w.Op == rdma.OpVerify {
		if s.handshake != nil && s.handshake.repeatsHandshake() {
			return nil // a late answer would let it succeed
		}
		w.Fail(rdma.StatusLocalOperation, errVerifyMode)
		w = s.NextToBegin()
	}
	if w != nil {
		r.cursor = q.Begun
		q.Begin(w, uint64(packetCount(w.Length, s.Attrs.MTU)))
	}
	return w
}

func (s *standard) transmitRequests(now rdma.Time, b *batch, window int) {
	r := &s.requester
	if now < r.rnrUntil || s.ext != nil && s.ext.sending {
		return
	}
	if r.rnrTries > 1 {
		window = 0 // one packet is enough to ask again
	}
	for s.Attrs.State != rdma.StateError {
		w := s.current()
		if w == nil {
			return
		}
		if r.limited = r.bytes > 0 && r.bytes+s.packetBytes(w) > window; r.limited || !s.peer.admits(s.QP) {
			return
		}
		var packets uint64
		if w.Op.AwaitsResponse() {
			packets = s.addReadOrAtomic(b, w, window)
		} else {
			packets = s.addData(b, w, window)
		}
		if packets == 0 {
			return
		}
		s.noteSent(now, w, packets)
	}
}

func (s *standard) noteSent(now rdma.Time, w *core.Request, packets uint64) {
	r := &s.requester
	if r.acked == r.sent {
		s.patience.renew(now)
	}
	if r.acked == r.next {
		s.patience.tries++
		s.armResend(now)
	}
	if r.next < r.sent {
		s.countRetransmits(1)
	} else if r.timedAt == 0 && r.unrequested == 0 {
		r.timed, r.timedAt = r.next, now
	}
	r.next += packets
	r.sent = max(r.sent, r.next)
	s.charge(int(packets), int(packets)*s.packetBytes(w))
}

func (s *standard) charge(packets, bytes int) {
	s.requester.bytes += bytes
	s.peer.cost += bufferCost(packets, bytes)
}

// rewind takes everything unacknowledged out of flight, to be sent again.
func (s *standard) rewind() {
	r := &s.requester
	if s.Type == rdma.RC {
		s.charge(-int(r.next-r.acked), -r.bytes)
		r.next, r.cursor, r.readCursor, r.timedAt = r.acked, s.Sends.Head(), r.readEnds.Head(), 0
	}
	s.peer.wakeNext()
}

// dataOpcodes is indexed by operation, then whether a packet is first, then last.
var dataOpcodes = [...][2][2]wire.Opcode{
	rdma.OpSend:           {{wire.SendMiddle, wire.SendLast}, {wire.SendFirst, wire.SendOnly}},
	rdma.OpSendImm:        {{wire.SendMiddle, wire.SendLastImm}, {wire.SendFirst, wire.SendOnlyImm}},
	rdma.OpSendInvalidate: {{wire.SendMiddle, wire.SendLastInv}, {wire.SendFirst, wire.SendOnlyInv}},
	rdma.OpWrite:          {{wire.WriteMiddle, wire.WriteLast}, {wire.WriteFirst, wire.WriteOnly}},
	rdma.OpWriteImm:       {{wire.WriteMiddle, wire.WriteLastImm}, {wire.WriteFirst, wire.WriteOnlyImm}},
}

// dataHeader describes the next packet of a Send or Write, and returns the part
// of the message that it carries.
func (s *standard) dataHeader(h *wire.Header, w *core.Request) (offset, size int) {
	next := s.requester.next
	last := next+1 == w.End
	h.Opcode = dataOpcodes[w.Op][index(next == w.Start)][index(last)]
	h.DestQP, h.PSN = s.Attrs.PeerQPN, s.Attrs.SendPSN+uint32(next)
	h.Solicited = last && w.Flags&rdma.Solicited != 0 && w.Op != rdma.OpWrite
	h.Addr, h.RKey, h.Length, h.Imm = w.RAddr, w.RKey, w.Length, w.Imm
	offset = int(next-w.Start) * s.Attrs.MTU
	return offset, min(int(w.Length)-offset, s.Attrs.MTU)
}

// addData adds the next packet of a Send or Write, and returns 1, or else 0.
func (s *standard) addData(b *batch, w *core.Request, window int) uint64 {
	r := &s.requester
	var h wire.Header
	offset, size := s.dataHeader(&h, w)
	if !b.fits(h.Opcode.PacketLen(size)) {
		return 0
	}
	r.unrequested += s.packetBytes(w)
	if h.AckReq = s.needsAck(b, w, window); h.AckReq {
		r.unrequested = 0
	}
	if !b.addRequest(&h, w, offset, size) {
		w.FailRevoked()
		s.ReportIfOldest(r.cursor)
		return 0
	}
	return 1
}

// needsAck reports whether the next packet, of w, must ask for an ACK: a peer
// need not send one otherwise, so every packet after which we may pause must.
func (s *standard) needsAck(b *batch, w *core.Request, window int) bool {
	r, q := &s.requester, &s.Sends
	bytes, most := s.packetBytes(w), s.Attrs.MTU+headerAllowance
	switch {
	case r.unrequested >= min(window/4, s.ackEvery()),
		r.bytes+bytes+most > window,
		s.peer.cost+bufferCost(1, bytes) >= s.peer.budget,
		b.limit < len(b.buf), // paced
		s.engine.ready.Len() > 0 || s.peer.waiting.Len() > 0:
		return true
	case r.next+1 < w.End:
		return false
	case w.Flags&rdma.Unsignaled == 0 || s.Attrs.State != rdma.StateRTS || s.ext != nil:
		return true
	case r.cursor+1 == q.Tail():
		// Nobody waits for this one. While messages go to and fro, a later one can
		// ask for both, unless the peer has shown that it never answers unasked.
		return !s.replies || r.mustAsk || r.next < r.sent
	}
	following := q.At(r.cursor + 1)
	return following.Op > rdma.OpWriteImm || following.Flags&rdma.Fence != 0 || following.Status != rdma.StatusSuccess
}

// maxReadBytes caps one Read request.
const maxReadBytes = 1 << 20

// addReadOrAtomic adds the next request packet of w, and returns how many
// response packets it asks for, or 0.
func (s *standard) addReadOrAtomic(b *batch, w *core.Request, window int) uint64 {
	r, mtu, bytes := &s.requester, uint64(s.Attrs.MTU), s.packetBytes(w)
	r.readCursor = max(r.readCursor, r.readEnds.Head())
	isNew := r.readCursor == r.readEnds.Tail()
	var end uint64
	if isNew {
		most := min(window/2/bytes, s.peer.budget/3/bufferCost(1, bytes), maxReadBytes/int(mtu))
		end = min(w.End, r.next+uint64(max(most, 1)))
	} else {
		end = *r.readEnds.At(r.readCursor)
	}
	r.limited = r.bytes > 0 && r.bytes+int(end-r.next)*bytes > window
	if r.limited || isNew && r.readEnds.Len() >= max(s.Attrs.MaxReads, 1) {
		return 0
	}
	offset := (r.next - w.Start) * mtu
	h := wire.Header{
		Opcode: wire.ReadRequest, DestQP: s.Attrs.PeerQPN, PSN: s.Attrs.SendPSN + uint32(r.next), AckReq: true,
		Addr: w.RAddr + offset, RKey: w.RKey, Length: uint32(min(uint64(w.Length)-offset, (end-r.next)*mtu)),
		SwapAdd: w.SwapAdd, Compare: w.Compare,
	}
	var payload []byte
	switch w.Op {
	case rdma.OpCompareSwap:
		h.Opcode = wire.CompareSwap
	case rdma.OpFetchAdd:
		h.Opcode = wire.FetchAdd
	case rdma.OpFlush:
		h.Opcode, h.FETH, h.Length = wire.Flush, w.Imm, w.RLength
	case rdma.OpAtomicWrite:
		h.Opcode, h.Length, payload = wire.AtomicWrite, 8, binary.NativeEndian.AppendUint64(s.engine.scratch[:0], w.SwapAdd)
	}
	h.Solicited = hasDoubtfulAddress(h.Opcode, h.Addr)
	if !b.fits(h.Opcode.PacketLen(len(payload))) {
		return 0
	}
	b.add(&h, payload)
	if isNew {
		*r.readEnds.Push() = end
	}
	r.readCursor++
	r.unrequested = 0
	return end - r.next
}
