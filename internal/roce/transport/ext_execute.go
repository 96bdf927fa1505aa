package transport

import (
	"encoding/binary"
	"slices"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/soft/memory"
	"github.com/farwire/farwire/internal/soft/queues"
)

// This file is extended mode's responder. A record's last byte counts as delivered
// only once the request is done, because that is what completes it at the peer.

type recordParser struct {
	partial      []byte // the start of a header that comes in pieces
	record       wire.Record
	remaining    int // bytes of the record's data still to come
	needsReceive bool
}

// response is the part [start, end) of the response stream. It is kept until
// the peer has it, and read from memory again if it is lost.
type response struct {
	start, end uint64
	source     memory.Buffer
	result     []byte // in place of source: an atomic's old value, or a hash
}

// executeRequests returns how many bytes it took, which is fewer than all if it
// must wait for a receive or has refused a request.
func (qp *QP) executeRequests(now rdma.Time, data []byte) (taken int) {
	qp.noteRequest()
	p := &qp.ext.parser
	for taken < len(data) && qp.refusal == nil && !p.needsReceive && (qp.slow == nil || qp.slow.finished) {
		var n int
		var refused *refusal
		if p.remaining == 0 {
			n, refused = qp.takeHeader(now, data[taken:])
		} else {
			n = min(p.remaining, len(data)-taken)
			if refused = qp.place(data[taken : taken+n]); refused == nil && n == p.remaining {
				refused = qp.finishRecord(now)
			}
			p.remaining -= n
		}
		if refused != nil {
			qp.refuse(refused)
			break
		}
		taken += n
	}
	return taken
}

func (qp *QP) takeHeader(now rdma.Time, data []byte) (n int, refused *refusal) {
	p := &qp.ext.parser
	header, have := data, len(p.partial)
	if have > 0 {
		header = p.partial
	}
	size := wire.RecordLen(header[0])
	if size == 0 || qp.inbound.active {
		return 0, invalidRequest("a record that starts with %#x", header[0])
	}
	if n = min(size-have, len(data)); n < size {
		if p.partial = append(slices.Grow(p.partial, wire.MaxRecordLen-have), data[:n]...); len(p.partial) < size {
			return n, nil
		}
		header = p.partial
	}
	p.record.Parse(header)
	if s := qp.slow; s != nil && s.paging != nil && s.refused == nil {
		qp.slow, qp.inbound.fetched = nil, true
	}
	switch {
	case needsReceive(p.record.Opcode.Traits()) && !qp.takeReceive():
		qp.stall()
	case qp.slow == nil:
		if refused = qp.beginRecord(now, &p.record); refused == awaitingPages {
			refused = nil
		}
	}
	if qp.slow != nil && qp.slow.finished {
		refused = qp.endSlowRecord(&p.record)
	}
	if p.partial = p.partial[:0]; p.needsReceive || qp.slow != nil {
		// The header's last byte is taken again when the wait is over.
		p.partial, n = append(p.partial, header[:size-1]...), n-1
	}
	return n, refused
}

func (qp *QP) endSlowRecord(r *wire.Record) *refusal {
	s := qp.slow
	if qp.slow = nil; s.refused != nil || s.hash == nil {
		return s.refused
	}
	sum := s.hash.Sum(nil)
	if r.Expects && [rdma.HashSize]byte(sum) != r.Hash {
		return mismatchRefusal
	}
	qp.pushResponse(memory.Buffer{}, sum)
	return nil
}

func (qp *QP) beginRecord(now rdma.Time, r *wire.Record) *refusal {
	switch traits := r.Opcode.Traits(); {
	case uint64(r.Length) > min(Limits.MaxMessage, uint64(^uint(0)>>1)):
		return invalidRequest("a message of %d bytes", r.Length)
	case traits.Has(wire.Send):
		qp.beginSend()
	case traits.Has(wire.Write):
		if refused := qp.beginWrite(r.RKey, r.Addr, r.Length); refused != nil {
			return refused
		}
	default:
		return qp.queueResponse(now, r)
	}
	if qp.ext.parser.remaining = int(r.Length); r.Length > 0 {
		return nil
	}
	if refused := qp.place(nil); refused != nil {
		return refused
	}
	return qp.finishRecord(now)
}

func (qp *QP) finishRecord(now rdma.Time) *refusal {
	r := &qp.ext.parser.record
	delivered, refused := qp.finish(completionFlags(r.Opcode.Traits()), r.Imm, r.Solicited)
	if delivered != nil {
		qp.deliveredAt = now
	}
	return refused
}

// maxResponses bounds the responses kept. A peer has at most MaxReads
// outstanding, but its reports of finished ones may be lost or overtaken.
const maxResponses = 4096

func (qp *QP) queueResponse(now rdma.Time, r *wire.Record) *refusal {
	if qp.attr.MaxPeerReads == 0 || qp.ext.responses.Len() >= maxResponses {
		return invalidRequest("more Reads and atomics at once than MaxPeerReads, %d", qp.attr.MaxPeerReads)
	}
	switch r.Opcode {
	case wire.Flush:
		return qp.runFlush(r.RKey, r.Addr, r.Length, r.Imm)
	case wire.AtomicWrite:
		return qp.runAtomicWrite(r.RKey, r.Addr, bigEndianView(r.SwapAdd))
	case wire.Verify:
		return qp.runVerify(now, r.RKey, r.Addr, r.Length)
	case wire.ReadRequest:
		source, refused := qp.open(rdma.OpRead, r.RKey, r.Addr, r.Length, rdma.RemoteRead)
		if source.Len() > 0 {
			qp.pushResponse(source, nil)
		}
		return refused
	}
	original, refused := qp.runAtomic(atomicOp(r.Opcode), r.RKey, r.Addr, r.SwapAdd, r.Compare)
	if refused == nil {
		qp.pushResponse(memory.Buffer{}, binary.BigEndian.AppendUint64(qp.engine.scratch[:0], original))
	}
	return refused
}

func (qp *QP) pushResponse(source memory.Buffer, result []byte) {
	x := qp.ext
	res, end := x.responses.Push(), x.responseEnd+uint64(source.Len()+len(result))
	*res = response{start: x.responseEnd, end: end, source: source, result: append(res.result[:0], result...)}
	x.responseEnd = end
	qp.makeReady()
}

// responseFrom returns the contiguous bytes of the response stream that start at
// position, and where their response ends. The bytes are nil if their memory has gone.
// The caller has use for want of them.
func (qp *QP) responseFrom(position uint64, want int) (data []byte, end uint64) {
	x := qp.ext
	low, high := x.responses.Head(), x.responses.Tail()-1
	for low < high {
		if middle := (low + high) / 2; x.responses.At(middle).end <= position {
			low = middle + 1
		} else {
			high = middle
		}
	}
	res := x.responses.At(low)
	if len(res.result) > 0 {
		return res.result[position-res.start:], res.end
	}
	if res.source.IsBacked() {
		return qp.engine.readBacked(&res.source, int(position-res.start), min(want, int(res.end-position))), res.end
	}
	return res.source.From(int(position - res.start)), res.end
}

// stall holds the request stream until a receive is posted. The peer is told, so
// that it stops sending and can count its RNR retries.
func (qp *QP) stall() {
	e := qp.engine
	if e.stalled == nil {
		e.stalled = map[*queues.RecvQueue][]*QP{}
	}
	qp.count(RNRSent)
	e.stalled[qp.receives] = append(e.stalled[qp.receives], qp)
	qp.ext.parser.needsReceive = true
	qp.ackSoon()
}

func (qp *QP) unstall() {
	e, p := qp.engine, &qp.ext.parser
	if !p.needsReceive {
		return
	}
	p.needsReceive = false
	if waiting := slices.DeleteFunc(e.stalled[qp.receives], func(other *QP) bool { return other == qp }); len(waiting) > 0 {
		e.stalled[qp.receives] = waiting
	} else {
		delete(e.stalled, qp.receives)
	}
}

// Receives returns the queue that the QP takes its receives from.
func (qp *QP) Receives() *queues.RecvQueue { return qp.receives }

// AwaitsReceives reports whether a message is held for want of a receive in queue.
func (e *Engine) AwaitsReceives(queue *queues.RecvQueue) bool {
	return len(e.stalled) > 0 && len(e.stalled[queue]) > 0
}

// ResumeReceivers delivers what was held for want of a receive in queue.
func (e *Engine) ResumeReceivers(now rdma.Time, queue *queues.RecvQueue) {
	for queue.Len() > 0 && e.AwaitsReceives(queue) {
		qp := e.stalled[queue][0]
		qp.unstall()
		qp.deliverHeld(now, requestStream)
		qp.ackSoon()
	}
}
