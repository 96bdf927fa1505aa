package transport

import (
	"encoding/binary"

	"cmp"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/soft/memory"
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
	probes       uint8 // one more than those unanswered, or 0: see QP.Probe
	rnrUntil     rdma.Time
}

// headerAllowance stands for a packet's headers in the window's arithmetic.
const headerAllowance = 64

// packetBytes is what each packet of w, or of its response, counts as in flight.
func (qp *QP) packetBytes(w *sendWQE) int {
	return int(min(w.length, uint32(qp.attr.MTU))) + headerAllowance
}

// current returns the request that holds the next position, beginning one if
// need be, or nil.
func (qp *QP) current() *sendWQE {
	r, q := &qp.requester, &qp.sends
	for r.cursor = max(r.cursor, q.Head()); r.cursor < q.begun; r.cursor++ {
		if w := q.At(r.cursor); w.status != rdma.StatusSuccess {
			qp.reportIfOldest(r.cursor)
			return nil
		} else if r.next < w.end {
			return w
		}
	}
	if qp.holdsRequests() {
		return nil
	}
	w := qp.nextToBegin()
	if w != nil && w.op == rdma.OpVerify {
		if qp.handshake != nil && qp.repeatsHandshake() {
			return nil // a late answer would let it succeed
		}
		w.fail(rdma.StatusLocalOperation, errVerifyMode)
		w = qp.nextToBegin()
	}
	if w != nil {
		r.cursor = q.begun
		q.begin(w, uint64(packetCount(w.length, qp.attr.MTU)))
	}
	return w
}

func (qp *QP) transmitRequests(now rdma.Time, b *batch, window int) {
	r := &qp.requester
	if now < r.rnrUntil || qp.ext != nil && qp.ext.sending {
		return
	}
	if r.rnrTries > 1 {
		window = 0 // one packet is enough to ask again
	}
	for qp.attr.State != rdma.StateError {
		w := qp.current()
		if w == nil {
			return
		}
		if r.limited = r.bytes > 0 && r.bytes+qp.packetBytes(w) > window; r.limited || !qp.peer.admits(qp) {
			return
		}
		var packets uint64
		if w.op.AwaitsResponse() {
			packets = qp.addReadOrAtomic(b, w, window)
		} else {
			packets = qp.addData(b, w, window)
		}
		if packets == 0 {
			return
		}
		qp.noteSent(now, w, packets)
	}
}

func (qp *QP) noteSent(now rdma.Time, w *sendWQE, packets uint64) {
	r := &qp.requester
	if r.acked == r.sent {
		qp.patience.renew(now)
	}
	if r.acked == r.next {
		qp.patience.tries++
		qp.armResend(now)
	}
	if r.next < r.sent {
		qp.countRetransmits(1)
	} else if r.timedAt == 0 && r.unrequested == 0 {
		r.timed, r.timedAt = r.next, now
	}
	r.next += packets
	r.sent = max(r.sent, r.next)
	qp.charge(int(packets), int(packets)*qp.packetBytes(w))
}

func (qp *QP) charge(packets, bytes int) {
	qp.requester.bytes += bytes
	qp.peer.cost += bufferCost(packets, bytes)
}

// rewind takes everything unacknowledged out of flight, to be sent again.
func (qp *QP) rewind() {
	r := &qp.requester
	if qp.caps.Type == rdma.RC {
		qp.charge(-int(r.next-r.acked), -r.bytes)
		r.next, r.cursor, r.readCursor, r.timedAt = r.acked, qp.sends.Head(), r.readEnds.Head(), 0
	}
	qp.peer.wakeNext()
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
func (qp *QP) dataHeader(h *wire.Header, w *sendWQE) (offset, size int) {
	next := qp.requester.next
	last := next+1 == w.end
	h.Opcode = dataOpcodes[w.op][index(next == w.start)][index(last)]
	h.DestQP, h.PSN = qp.attr.PeerQPN, qp.attr.SendPSN+uint32(next)
	h.Solicited = last && w.flags&rdma.Solicited != 0 && w.op != rdma.OpWrite
	h.Addr, h.RKey, h.Length, h.Imm = w.raddr, w.rkey, w.length, w.imm
	offset = int(next-w.start) * qp.attr.MTU
	return offset, min(int(w.length)-offset, qp.attr.MTU)
}

// addData adds the next packet of a Send or Write, and returns 1, or else 0.
func (qp *QP) addData(b *batch, w *sendWQE, window int) uint64 {
	r := &qp.requester
	var h wire.Header
	offset, size := qp.dataHeader(&h, w)
	if !b.fits(h.Opcode.PacketLen(size)) {
		return 0
	}
	r.unrequested += qp.packetBytes(w)
	if h.AckReq = qp.needsAck(b, w, window); h.AckReq {
		r.unrequested = 0
	}
	if !b.addRequest(&h, w, offset, size) {
		w.fail(rdma.StatusLocalProtection, memory.ErrRevoked)
		qp.reportIfOldest(r.cursor)
		return 0
	}
	return 1
}

// ackEvery caps the bytes between requests for an ACK.
func (qp *QP) ackEvery() int { return cmp.Or(qp.engine.config.Tuning.AckEvery, 256<<10) }

// needsAck reports whether the next packet, of w, must ask for an ACK: a peer
// need not send one otherwise, so every packet after which we may pause must.
func (qp *QP) needsAck(b *batch, w *sendWQE, window int) bool {
	r, q := &qp.requester, &qp.sends
	bytes, most := qp.packetBytes(w), qp.attr.MTU+headerAllowance
	switch {
	case r.unrequested >= min(window/4, qp.ackEvery()),
		r.bytes+bytes+most > window,
		qp.peer.cost+bufferCost(1, bytes) >= qp.peer.budget,
		b.limit < len(b.buf), // paced
		qp.engine.ready.Len() > 0 || qp.peer.waiting.Len() > 0:
		return true
	case r.next+1 < w.end:
		return false
	case w.flags&rdma.Unsignaled == 0 || qp.attr.State != rdma.StateRTS || qp.ext != nil:
		return true
	case r.cursor+1 == q.Tail():
		// Nobody waits for this one. While messages go to and fro, a later one can
		// ask for both, unless the peer has shown that it never answers unasked.
		return !qp.replies || r.mustAsk || r.next < r.sent
	}
	following := q.At(r.cursor + 1)
	return following.op > rdma.OpWriteImm || following.flags&rdma.Fence != 0 || following.status != rdma.StatusSuccess
}

// maxReadBytes caps one Read request.
const maxReadBytes = 1 << 20

// addReadOrAtomic adds the next request packet of w, and returns how many
// response packets it asks for, or 0.
func (qp *QP) addReadOrAtomic(b *batch, w *sendWQE, window int) uint64 {
	r, mtu, bytes := &qp.requester, uint64(qp.attr.MTU), qp.packetBytes(w)
	r.readCursor = max(r.readCursor, r.readEnds.Head())
	isNew := r.readCursor == r.readEnds.Tail()
	var end uint64
	if isNew {
		most := min(window/2/bytes, qp.peer.budget/3/bufferCost(1, bytes), maxReadBytes/int(mtu))
		end = min(w.end, r.next+uint64(max(most, 1)))
	} else {
		end = *r.readEnds.At(r.readCursor)
	}
	r.limited = r.bytes > 0 && r.bytes+int(end-r.next)*bytes > window
	if r.limited || isNew && r.readEnds.Len() >= max(qp.attr.MaxReads, 1) {
		return 0
	}
	offset := (r.next - w.start) * mtu
	h := wire.Header{
		Opcode: wire.ReadRequest, DestQP: qp.attr.PeerQPN, PSN: qp.attr.SendPSN + uint32(r.next), AckReq: true,
		Addr: w.raddr + offset, RKey: w.rkey, Length: uint32(min(uint64(w.length)-offset, (end-r.next)*mtu)),
		SwapAdd: w.swapAdd, Compare: w.compare,
	}
	var payload []byte
	switch w.op {
	case rdma.OpCompareSwap:
		h.Opcode = wire.CompareSwap
	case rdma.OpFetchAdd:
		h.Opcode = wire.FetchAdd
	case rdma.OpFlush:
		h.Opcode, h.FETH, h.Length = wire.Flush, w.imm, w.rlength
	case rdma.OpAtomicWrite:
		h.Opcode, h.Length, payload = wire.AtomicWrite, 8, binary.NativeEndian.AppendUint64(qp.engine.scratch[:0], w.swapAdd)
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
