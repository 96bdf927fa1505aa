package transport

import (
	"encoding/binary"
	"fmt"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/soft/core"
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

func headerLen(w *core.Request) int { return wire.RecordLen(byte(recordOpcodes[w.Op])) }

func putRecord(w *core.Request, b []byte) int {
	r := wire.Record{
		Opcode: recordOpcodes[w.Op], Solicited: w.Flags&rdma.Solicited != 0, Length: w.Length,
		Addr: w.RAddr, RKey: w.RKey, Imm: w.Imm, SwapAdd: w.SwapAdd, Compare: w.Compare,
	}
	switch w.Op {
	case rdma.OpFlush, rdma.OpVerify:
		r.Length, r.Expects = w.RLength, copy(r.Hash[:], w.Inline) > 0
	case rdma.OpAtomicWrite:
		r.SwapAdd = bigEndianView(w.SwapAdd)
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
func (x *extended) requestsEnd(want uint64) uint64 {
	q := &x.Sends
	if !x.sending {
		return 0
	}
	for q.Position < want {
		w := x.NextToBegin()
		if w == nil || w.Op.AwaitsResponse() && int(q.Awaiting) >= max(x.Attrs.MaxReads, 1) {
			break
		}
		size := uint64(headerLen(w))
		if !w.Op.AwaitsResponse() {
			size += uint64(w.Length)
		}
		q.Begin(w, size)
	}
	if x.Attrs.State == rdma.StateError || x.recovery.stalled {
		return 0
	}
	return min(q.Position, x.requestLimit)
}

// requestHolding returns the request whose record holds position.
func (x *extended) requestHolding(position uint64) *core.Request {
	q := &x.Sends
	for i := max(x.requestHint, q.Head()); i < min(x.requestHint+2, q.Begun); i++ {
		if w := q.At(i); w.Start <= position && position < w.End {
			x.requestHint = i
			return w
		}
	}
	x.requestHint = q.Holding(position)
	return q.At(x.requestHint)
}

// requestsFrom returns the contiguous bytes of the request stream that start at
// position, at most size. It returns none if their memory has gone.
func (x *extended) requestsFrom(position uint64, size int) []byte {
	w := x.requestHolding(position)
	offset := int(position - w.Start)
	if skip := headerLen(w); offset >= skip {
		data := w.From(offset-skip, min(size, int(w.End-position)))
		if len(data) == 0 {
			w.FailRevoked()
			x.requestLimit = min(x.requestLimit, w.Start)
		}
		return data
	}
	header := x.engine.scratch[:]
	header = header[offset:putRecord(w, header)]
	return header[:min(len(header), size)]
}

// completeRequests completes what has taken effect, in order.
func (x *extended) completeRequests() {
	q := &x.Sends
	for x.sending && x.InFlight() {
		w := q.Front()
		switch {
		case w.End <= x.out[requestStream].delivered && (!w.Op.AwaitsResponse() || w.Length == 0):
			x.CompleteSend()
		case w.Status != rdma.StatusSuccess:
			x.ReportIfOldest(q.Head())
		default:
			return
		}
	}
}

// awaitedRequest returns the request that the next response byte answers, which
// is then the oldest: its response shows that all before it have taken effect.
func (x *extended) awaitedRequest() *core.Request {
	q := &x.Sends
	out := &x.out[requestStream]
	for i := q.Head(); x.sending && i < q.Begun && q.At(i).End <= out.next; i++ {
		if w := q.At(i); w.Op.AwaitsResponse() && w.Length > 0 {
			if w.End > out.delivered {
				x.recovery.stalled = false // the peer has moved on, though that news may be lost
			}
			out.deliver(w.End)
			if x.completeRequests(); x.Attrs.State == rdma.StateError {
				return nil
			}
			return w
		}
	}
	x.FailOldest(rdma.StatusBadResponse, fmt.Errorf("%v sent a response to no request", x.route.to))
	return nil
}

func (s *outStream) deliver(position uint64) {
	if position > s.delivered {
		s.delivered = position
		s.lost.dropBelow(position)
	}
}

// takeResponses places bytes of the response stream, and returns how many.
func (x *extended) takeResponses(now rdma.Time, data []byte) (taken int) {
	for taken < len(data) && x.Attrs.State != rdma.StateError {
		w := x.awaitedRequest()
		if w == nil {
			break
		}
		piece := data[taken:][:min(len(data)-taken, int(w.Length)-x.responseAt)]
		if !takeResponse(w, piece, x.responseAt) {
			x.FailOldest(rdma.StatusLocalProtection, memory.ErrRevoked)
			break
		}
		taken += len(piece)
		if x.responseAt += len(piece); x.responseAt == int(w.Length) {
			x.responseAt, x.deliveredAt = 0, now
			x.CompleteSend()
			x.completeRequests()
		}
	}
	x.noteAnswer(now)
	if x.Sends.Begun < x.Sends.Tail() {
		x.makeReady()
	}
	return taken
}

func takeResponse(w *core.Request, piece []byte, offset int) bool {
	if !w.Op.IsAtomic() {
		return w.Local.Write(piece, offset)
	}
	// The word is big-endian on the wire, and may come in pieces.
	if w.Inline = append(w.Inline, piece...); len(w.Inline) < 8 {
		return true
	}
	binary.NativeEndian.PutUint64(w.Inline, binary.BigEndian.Uint64(w.Inline))
	return w.Local.Write(w.Inline, 0)
}

// failVoided fails the Read whose remote memory went away while it was answered.
func (x *extended) failVoided() {
	if w := x.awaitedRequest(); w != nil {
		x.failRefused(w.Start, wire.NakRemoteAccess)
	}
}

// handleClose takes the peer QP's last word. As in standard mode, a QP with no
// requests outstanding is not affected.
func (x *extended) handleClose(syndrome wire.Syndrome) {
	if x.Attrs.State == rdma.StateError {
		return
	}
	x.peerClosed = true
	x.stopExtended()
	if syndrome != 0 && x.sending && x.InFlight() {
		x.count(NaksReceived)
		x.failRefused(x.out[requestStream].delivered, syndrome)
	}
	x.makeReady()
}

// maxClosedGrace bounds how long failPeerClosed waits.
const maxClosedGrace = time.Second

// failPeerClosed fails the oldest request, but not before a Timeout that the
// program chose. Programs written for NICs, such as ibv_srq_pingpong, send more
// than their peer stays to receive, and count on finishing before those time out.
func (x *extended) failPeerClosed(now rdma.Time) {
	if x.giveUpAt == 0 {
		x.giveUpAt = now.Add(min(x.Attrs.Timeout, maxClosedGrace))
	}
	if now < x.giveUpAt {
		x.wakeAt(x.giveUpAt)
		return
	}
	x.FailOldest(rdma.StatusRetryExceeded, rdma.Errorf(rdma.ErrUnreachable,
		"QP %#x at %v answered before, but has since been closed or has failed", x.Attrs.PeerQPN, x.route.to))
}

// noteStall follows the peer's wait for a receive, and gives up when standard
// mode's RNR retries would have.
func (x *extended) noteStall(now rdma.Time, stall wire.Syndrome, advanced bool) {
	r := &x.recovery
	wasStalled := r.stalled
	if r.stalled = stall.IsRNR() && x.sending && x.InFlight(); !r.stalled {
		return
	}
	if advanced || !wasStalled {
		x.count(RNRReceived)
		r.stalledAt = now
	}
	delay := wire.RNRDelay(stall.Code())
	if x.Attrs.RNRRetries != rdma.MaxRetries && now.Sub(r.stalledAt) >= time.Duration(x.Attrs.RNRRetries)*delay {
		// Reads before it get their responses first.
		if index := x.Sends.Holding(x.out[requestStream].delivered); index == x.Sends.Head() {
			x.FailNotReady(index, x.route.to, delay)
		}
	}
}
