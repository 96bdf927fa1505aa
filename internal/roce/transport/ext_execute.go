package transport

import (
	"encoding/binary"
	"slices"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/soft/core"
	"github.com/farwire/farwire/internal/soft/memory"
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
func (x *extended) executeRequests(now rdma.Time, data []byte) (taken int) {
	x.NoteRequest()
	p := &x.parser
	for taken < len(data) && x.refusal == nil && !p.needsReceive && (x.Slow == nil || x.Slow.Finished) {
		var n int
		var refused *core.Refusal
		if p.remaining == 0 {
			n, refused = x.takeHeader(now, data[taken:])
		} else {
			n = min(p.remaining, len(data)-taken)
			if refused = x.Place(data[taken : taken+n]); refused == nil && n == p.remaining {
				refused = x.finishRecord(now)
			}
			p.remaining -= n
		}
		if refused != nil {
			x.refuse(refused)
			break
		}
		taken += n
	}
	return taken
}

func (x *extended) takeHeader(now rdma.Time, data []byte) (n int, refused *core.Refusal) {
	p := &x.parser
	header, have := data, len(p.partial)
	if have > 0 {
		header = p.partial
	}
	size := wire.RecordLen(header[0])
	if size == 0 || x.Inbound.Active {
		return 0, core.InvalidRequest("a record that starts with %#x", header[0])
	}
	if n = min(size-have, len(data)); n < size {
		if p.partial = append(slices.Grow(p.partial, wire.MaxRecordLen-have), data[:n]...); len(p.partial) < size {
			return n, nil
		}
		header = p.partial
	}
	p.record.Parse(header)
	if s := x.Slow; s != nil && s.Paging() {
		if _, refused = x.EndSlow(nil); refused != nil {
			return 0, refused
		}
	}
	switch {
	case needsReceive(p.record.Opcode.Traits()) && !x.TakeReceive():
		x.stall()
	case x.Slow == nil:
		if refused = x.beginRecord(now, &p.record); refused == core.AwaitingPages {
			refused = nil
		}
	}
	if x.Slow != nil && x.Slow.Finished {
		refused = x.endSlowRecord(&p.record)
	}
	if p.partial = p.partial[:0]; p.needsReceive || x.Slow != nil {
		// The header's last byte is taken again when the wait is over.
		p.partial, n = append(p.partial, header[:size-1]...), n-1
	}
	return n, refused
}

func (x *extended) endSlowRecord(r *wire.Record) *core.Refusal {
	var expect []byte
	if r.Expects {
		expect = r.Hash[:]
	}
	sum, refused := x.EndSlow(expect)
	if sum != nil {
		x.pushResponse(memory.Buffer{}, sum)
	}
	return refused
}

func (x *extended) beginRecord(now rdma.Time, r *wire.Record) *core.Refusal {
	switch traits := r.Opcode.Traits(); {
	case uint64(r.Length) > min(core.MaxMessage, uint64(^uint(0)>>1)):
		return core.InvalidRequest("a message of %d bytes", r.Length)
	case traits.Has(wire.Send):
		x.BeginSend()
	case traits.Has(wire.Write):
		if refused := x.BeginWrite(r.RKey, r.Addr, r.Length); refused != nil {
			return refused
		}
	default:
		return x.queueResponse(now, r)
	}
	if x.parser.remaining = int(r.Length); r.Length > 0 {
		return nil
	}
	if refused := x.Place(nil); refused != nil {
		return refused
	}
	return x.finishRecord(now)
}

func (x *extended) finishRecord(now rdma.Time) *core.Refusal {
	r := &x.parser.record
	delivered, refused := x.Finish(notice(r.Opcode.Traits(), r.Imm, r.Solicited))
	if delivered {
		x.deliveredAt = now
	}
	return refused
}

// maxResponses bounds the responses kept. A peer has at most MaxReads
// outstanding, but its reports of finished ones may be lost or overtaken.
const maxResponses = 4096

func (x *extended) queueResponse(now rdma.Time, r *wire.Record) *core.Refusal {
	if x.responses.Len() >= maxResponses {
		return x.TooManyReads()
	}
	switch r.Opcode {
	case wire.Flush:
		return x.RunFlush(r.RKey, r.Addr, r.Length, r.Imm)
	case wire.AtomicWrite:
		_, refused := x.RunAtomic(rdma.OpAtomicWrite, r.RKey, r.Addr, bigEndianView(r.SwapAdd), 0)
		return refused
	case wire.Verify:
		refused := x.RunVerify(r.RKey, r.Addr, r.Length)
		if refused == nil && x.Slow.Hashing() {
			x.wakeAt(now + 1)
		}
		return refused
	case wire.ReadRequest:
		refused := x.Open(rdma.OpRead, r.RKey, r.Addr, r.Length)
		if refused == nil && r.Length > 0 {
			x.pushResponse(x.Inbound.Target, nil)
		}
		return refused
	}
	original, refused := x.RunAtomic(atomicOp(r.Opcode), r.RKey, r.Addr, r.SwapAdd, r.Compare)
	if refused == nil {
		x.pushResponse(memory.Buffer{}, binary.BigEndian.AppendUint64(x.engine.scratch[:0], original))
	}
	return refused
}

func (x *extended) pushResponse(source memory.Buffer, result []byte) {
	res, end := x.responses.Push(), x.responseEnd+uint64(source.Len()+len(result))
	*res = response{start: x.responseEnd, end: end, source: source, result: append(res.result[:0], result...)}
	x.responseEnd = end
	x.makeReady()
}

// responseFrom returns the contiguous bytes of the response stream that start at
// position, and where their response ends. The bytes are nil if their memory has gone.
// The caller has use for want of them.
func (x *extended) responseFrom(position uint64, want int) (data []byte, end uint64) {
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
		return x.engine.readBacked(&res.source, int(position-res.start), min(want, int(res.end-position))), res.end
	}
	return res.source.From(int(position - res.start)), res.end
}

// stall holds the request stream until a receive is posted. The peer is told, so
// that it stops sending and can count its RNR retries.
func (x *extended) stall() {
	x.count(RNRSent)
	x.parser.needsReceive = true
	x.ackSoon()
}

// resumeRequests delivers what was held while the request stream had to wait.
func (x *extended) resumeRequests(now rdma.Time) {
	x.deliverHeld(now, requestStream)
	x.ackSoon()
}

// checkVerify takes a Verify a step further, and has it come back for the next.
func (x *extended) checkVerify(now rdma.Time) {
	if s := x.Slow; s == nil || !s.Hashing() {
		return
	}
	if x.HashSome(); x.Slow.Finished {
		x.resumeRequests(now)
	} else {
		x.wakeAt(now + 1)
	}
}
