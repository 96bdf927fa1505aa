package transport

import (
	"encoding/binary"
	"fmt"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/soft/memory"
)

// This file is extended mode's requester: it presents the send queue as the
// request stream, and completes requests as that stream takes effect.

var recordOpcodes = [...]wire.Opcode{
	rdma.OpSend: wire.SendOnly, rdma.OpSendImm: wire.SendOnlyImm, rdma.OpSendInvalidate: wire.SendOnlyInv,
	rdma.OpWrite: wire.WriteOnly, rdma.OpWriteImm: wire.WriteOnlyImm,
	rdma.OpRead: wire.ReadRequest, rdma.OpCompareSwap: wire.CompareSwap, rdma.OpFetchAdd: wire.FetchAdd,
	rdma.OpFlush: wire.Flush, rdma.OpAtomicWrite: wire.AtomicWrite, rdma.OpVerify: wire.Verify,
}

func (w *sendWQE) headerLen() int { return wire.RecordLen(byte(recordOpcodes[w.op])) }

func (w *sendWQE) putRecord(b []byte) int {
	r := wire.Record{
		Opcode: recordOpcodes[w.op], Solicited: w.flags&rdma.Solicited != 0, Length: w.length,
		Addr: w.raddr, RKey: w.rkey, Imm: w.imm, SwapAdd: w.swapAdd, Compare: w.compare,
	}
	switch w.op {
	case rdma.OpFlush, rdma.OpVerify:
		r.Length, r.Expects = w.rlength, copy(r.Hash[:], w.inline) > 0
	case rdma.OpAtomicWrite:
		r.SwapAdd = bigEndianView(w.swapAdd)
	}
	return r.Put(b)
}

// bigEndianView returns the number whose big-endian bytes are those of word in
// this host's memory. It is its own inverse.
func bigEndianView(word uint64) uint64 {
	var b [8]byte
	binary.NativeEndian.PutUint64(b[:], word)
	return binary.BigEndian.Uint64(b[:])
}

// requestsEnd begins requests until the stream reaches want, or no more can
// begin, and returns how far it may be sent.
func (qp *QP) requestsEnd(want uint64) uint64 {
	x, q := qp.ext, &qp.sends
	if !x.sending {
		return 0
	}
	for q.position < want {
		w := qp.nextToBegin()
		if w == nil || w.op.AwaitsResponse() && q.awaiting >= max(qp.attr.MaxReads, 1) {
			break
		}
		size := uint64(w.headerLen())
		if !w.op.AwaitsResponse() {
			size += uint64(w.length)
		}
		q.begin(w, size)
	}
	if qp.attr.State == rdma.StateError || x.recovery.stalled {
		return 0
	}
	return min(q.position, x.requestLimit)
}

// requestHolding returns the request whose record holds position.
func (qp *QP) requestHolding(position uint64) *sendWQE {
	x, q := qp.ext, &qp.sends
	for i := max(x.requestHint, q.Head()); i < min(x.requestHint+2, q.begun); i++ {
		if w := q.At(i); w.start <= position && position < w.end {
			x.requestHint = i
			return w
		}
	}
	x.requestHint = q.requestAt(position)
	return q.At(x.requestHint)
}

// requestsFrom returns the contiguous bytes of the request stream that start at
// position, at most size. It returns none if their memory has gone.
func (qp *QP) requestsFrom(position uint64, size int) []byte {
	w := qp.requestHolding(position)
	offset := int(position - w.start)
	if headerLen := w.headerLen(); offset >= headerLen {
		data := w.from(offset-headerLen, min(size, int(w.end-position)))
		if len(data) == 0 {
			w.fail(rdma.StatusLocalProtection, memory.ErrRevoked)
			qp.ext.requestLimit = min(qp.ext.requestLimit, w.start)
		}
		return data
	}
	header := qp.engine.scratch[:]
	header = header[offset:w.putRecord(header)]
	return header[:min(len(header), size)]
}

// completeRequests completes what has taken effect, in order.
func (qp *QP) completeRequests() {
	x, q := qp.ext, &qp.sends
	for x.sending && qp.InFlight() {
		w := q.Front()
		switch {
		case w.end <= x.out[requestStream].delivered && (!w.op.AwaitsResponse() || w.length == 0):
			qp.completeSend()
		case w.status != rdma.StatusSuccess:
			qp.reportIfOldest(q.Head())
		default:
			return
		}
	}
}

// awaitedRequest returns the request that the next response byte answers, which
// is then the oldest: its response shows that all before it have taken effect.
func (qp *QP) awaitedRequest() *sendWQE {
	x, q := qp.ext, &qp.sends
	out := &x.out[requestStream]
	for i := q.Head(); x.sending && i < q.begun && q.At(i).end <= out.next; i++ {
		if w := q.At(i); w.op.AwaitsResponse() && w.length > 0 {
			if w.end > out.delivered {
				x.recovery.stalled = false // the peer has moved on, though that news may be lost
			}
			out.deliver(w.end)
			if qp.completeRequests(); qp.attr.State == rdma.StateError {
				return nil
			}
			return w
		}
	}
	qp.failOldest(rdma.StatusBadResponse, fmt.Errorf("%v sent a response to no request", qp.route.to))
	return nil
}

func (s *outStream) deliver(position uint64) {
	if position > s.delivered {
		s.delivered = position
		s.lost.dropBelow(position)
	}
}

// takeResponses places bytes of the response stream, and returns how many.
func (qp *QP) takeResponses(now rdma.Time, data []byte) (taken int) {
	x := qp.ext
	for taken < len(data) && qp.attr.State != rdma.StateError {
		w := qp.awaitedRequest()
		if w == nil {
			break
		}
		piece := data[taken:][:min(len(data)-taken, int(w.length)-x.responseAt)]
		if !w.takeResponse(piece, x.responseAt) {
			qp.failOldest(rdma.StatusLocalProtection, memory.ErrRevoked)
			break
		}
		taken += len(piece)
		if x.responseAt += len(piece); x.responseAt == int(w.length) {
			x.responseAt, qp.deliveredAt = 0, now
			qp.completeSend()
			qp.completeRequests()
		}
	}
	qp.noteAnswer(now)
	if qp.sends.begun < qp.sends.Tail() {
		qp.makeReady()
	}
	return taken
}

func (w *sendWQE) takeResponse(piece []byte, offset int) bool {
	if !w.op.IsAtomic() {
		return w.local.Write(piece, offset)
	}
	// The word is big-endian on the wire, and may come in pieces.
	if w.inline = append(w.inline, piece...); len(w.inline) < 8 {
		return true
	}
	binary.NativeEndian.PutUint64(w.inline, binary.BigEndian.Uint64(w.inline))
	return w.local.Write(w.inline, 0)
}

// failVoided fails the Read whose remote memory went away while it was answered.
func (qp *QP) failVoided() {
	if w := qp.awaitedRequest(); w != nil {
		qp.failRefused(w.start, wire.NakRemoteAccess)
	}
}

// handleClose takes the peer QP's last word. As in standard mode, a QP with no
// requests outstanding is not affected.
func (qp *QP) handleClose(syndrome wire.Syndrome) {
	x := qp.ext
	if qp.attr.State == rdma.StateError {
		return
	}
	x.peerClosed = true
	qp.stopExtended()
	if syndrome != 0 && x.sending && qp.InFlight() {
		qp.count(NaksReceived)
		qp.failRefused(x.out[requestStream].delivered, syndrome)
	}
	qp.makeReady()
}

// maxClosedGrace bounds how long failPeerClosed waits.
const maxClosedGrace = time.Second

// failPeerClosed fails the oldest request, but not before a Timeout that the
// program chose. Programs written for NICs, such as ibv_srq_pingpong, send more
// than their peer stays to receive, and count on finishing before those time out.
func (qp *QP) failPeerClosed(now rdma.Time) {
	x := qp.ext
	if x.giveUpAt == 0 {
		x.giveUpAt = now.Add(min(qp.attr.Timeout, maxClosedGrace))
	}
	if now < x.giveUpAt {
		qp.wakeAt(x.giveUpAt)
		return
	}
	qp.failOldest(rdma.StatusRetryExceeded, rdma.Errorf(rdma.ErrUnreachable,
		"QP %#x at %v answered before, but has since been closed or has failed", qp.attr.PeerQPN, qp.route.to))
}

// noteStall follows the peer's wait for a receive, and gives up when standard
// mode's RNR retries would have.
func (qp *QP) noteStall(now rdma.Time, stall wire.Syndrome, advanced bool) {
	r := &qp.ext.recovery
	wasStalled := r.stalled
	if r.stalled = stall.IsRNR() && qp.ext.sending && qp.InFlight(); !r.stalled {
		return
	}
	if advanced || !wasStalled {
		qp.count(RNRReceived)
		r.stalledAt = now
	}
	delay := wire.RNRDelay(stall.Code())
	if qp.attr.RNRRetries != rdma.MaxRetries && now.Sub(r.stalledAt) >= time.Duration(qp.attr.RNRRetries)*delay {
		// Reads before it get their responses first.
		if index := qp.sends.requestAt(qp.ext.out[requestStream].delivered); index == qp.sends.Head() {
			qp.failNotReady(index, delay)
		}
	}
}
