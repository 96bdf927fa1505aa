package verbs

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
)

// batchSize is how many requests or completions cross the seam in one call.
const batchSize = 128

// A batch is a copy of the caller's requests. Passing the originals through the
// back end's interface would move them, and their gather lists, to the heap.
type batch struct {
	sends       [batchSize]rdma.SendWR
	recvs       [batchSize]rdma.RecvWR
	completions [batchSize]rdma.Completion
	spans       []rdma.Span
	inline      []byte
	bindings    []rdma.Binding
	whole       []rdma.SendWR // takes the place of sends when a list may not be split
}

var batches = sync.Pool{New: func() any { return new(batch) }}

func (b *batch) reset() { b.spans, b.inline, b.bindings = b.spans[:0], b.inline[:0], b.bindings[:0] }

func (b *batch) copySpans(single *Span, list []Span) ([]rdma.Span, error) {
	start := len(b.spans)
	if single.Length != 0 {
		if len(list) > 0 {
			return nil, rdma.Errorf(ErrInvalid, "both Local and a list of spans are set; use one")
		}
		b.spans = append(b.spans, rdma.Span(*single))
	}
	for _, span := range list {
		b.spans = append(b.spans, rdma.Span(span))
	}
	return b.spans[start:], nil
}

// PostSend queues requests, to be carried out and completed in order. It never
// waits. It returns how many it took; the error, such as [ErrQueueFull], is about
// the next one. Posting several at once lets them share system calls.
//
// As on a NIC, a request keeps its place in the queue until the program has polled
// its completion, or that of a later request on the same QP.
func (qp *QP) PostSend(wrs ...SendWR) (int, error) {
	b := batches.Get().(*batch)
	defer batches.Put(b)
	posted := 0
	for posted < len(wrs) {
		b.reset()
		var invalid error
		n := 0
		for ; n < min(batchSize, len(wrs)-posted); n++ {
			if invalid = qp.convertSend(b, &wrs[posted+n], &b.sends[n]); invalid != nil {
				break
			}
		}
		taken, err := qp.backend.PostSend(b.sends[:n])
		if posted += taken; err != nil {
			return posted, err
		}
		if invalid != nil {
			return posted, fmt.Errorf("send request %d: %w", wrs[posted].ID, invalid)
		}
	}
	return posted, nil
}

// PostSendAll is like [QP.PostSend], but after an error it has posted none of the
// requests. A real NIC cannot promise that, and returns [errors.ErrUnsupported].
func (qp *QP) PostSendAll(wrs ...SendWR) error {
	backend, ok := qp.backend.(device.WholePoster)
	if !ok {
		return rdma.Errorf(errors.ErrUnsupported, "this device may take only part of a list; use PostSend")
	}
	if len(wrs) > qp.caps.MaxSends {
		return rdma.Errorf(ErrQueueFull, "%d requests can never fit the send queue's %d places (MaxSends)", len(wrs), qp.caps.MaxSends)
	}
	b := batches.Get().(*batch)
	defer batches.Put(b)
	b.reset()
	b.whole = slices.Grow(b.whole[:0], len(wrs))[:len(wrs)]
	for i := range wrs {
		if err := qp.convertSend(b, &wrs[i], &b.whole[i]); err != nil {
			return fmt.Errorf("send request %d: %w", wrs[i].ID, err)
		}
	}
	return backend.PostSendAll(b.whole)
}

func (qp *QP) convertSend(b *batch, from *SendWR, to *rdma.SendWR) (err error) {
	to.ID, to.Op, to.Flags, to.Imm = from.ID, rdma.Op(from.Op), rdma.SendFlags(from.Flags), from.Imm
	to.RAddr, to.RKey = from.Remote.Addr, from.Remote.Key
	to.Inline, to.AH, to.Bind = nil, nil, nil
	if to.Spans, err = b.copySpans(&from.Local, from.Gather); err != nil {
		return err
	}
	if n := len(from.Inline); n > 0 {
		if n > qp.caps.MaxInline {
			return rdma.CheckRange("the length of Inline (see MaxInline)", n, 0, qp.caps.MaxInline)
		}
		b.inline = append(b.inline, from.Inline...)
		to.Inline = b.inline[len(b.inline)-n:]
	}
	switch from.Op {
	case OpSendInvalidate, OpLocalInvalidate:
		to.Imm = from.InvalidateKey
	case OpCompareSwap:
		to.SwapAdd, to.Compare = from.Swap, from.Compare
	case OpFetchAdd:
		to.SwapAdd, to.Compare = from.Add, 0
	case OpAtomicWrite:
		to.SwapAdd = from.Swap
	case OpFlush, OpVerify:
		b.convertRanged(from, to)
	case OpBind:
		if from.Bind != nil {
			b.bindings = append(b.bindings, rdma.Binding{})
			to.Bind = &b.bindings[len(b.bindings)-1]
			if err := from.Bind.convert(qp.device, to.Bind); err != nil {
				return err
			}
		}
	}
	if ah := from.To.AH; ah != nil {
		if err := ah.usableOn(qp.device); err != nil {
			return err
		}
		to.AH, to.DestQPN, to.QKey = ah.backend, from.To.QPN, from.To.QKey
	}
	if err := rdma.CheckSend(to, &qp.caps, &qp.device.limits); err != nil {
		return err
	}
	return from.checkRemote(uint64(to.Length))
}

// checkRemote refuses what a NIC would carry out, but the program cannot have meant.
func (wr *SendWR) checkRemote(length uint64) error {
	switch wr.Op {
	case OpSend, OpSendImm, OpSendInvalidate:
		if wr.Remote.Addr|wr.Remote.Length|uint64(wr.Remote.Key) != 0 {
			return rdma.Errorf(ErrInvalid, "Remote is set, but Op is a %v, which goes to a receive buffer; set Op to OpWrite or OpRead, or clear Remote", wr.Op)
		}
		return nil
	case OpRead:
		if length == 0 && wr.Remote.Length > 0 && wr.Local == (Span{}) && len(wr.Gather) == 0 {
			return rdma.Errorf(ErrInvalid, "the Read has no local buffer, and would read nothing; set Local or Gather")
		}
	case OpAtomicWrite:
		length = 8
	case OpFlush, OpVerify, OpLocalInvalidate, OpBind:
		return nil
	}
	if length > wr.Remote.Length && wr.Remote.isBounded() {
		return rdma.Errorf(ErrInvalid, "the %v is of %d bytes, but Remote.Length is %d; use a shorter local buffer, or a smaller offset", wr.Op, length, wr.Remote.Length)
	}
	return nil
}

// PostRecv queues buffers for incoming Sends, which fill them in order. It
// returns how many it took.
func (qp *QP) PostRecv(wrs ...RecvWR) (int, error) {
	if qp.shared {
		return 0, rdma.Errorf(ErrInvalid, "the QP receives through an SRQ; post to that")
	}
	return postRecv(qp.backend, qp.caps.MaxRecvSpans, wrs)
}

// PostRecv queues buffers for Sends to any QP of the SRQ. It returns how many it took.
func (srq *SRQ) PostRecv(wrs ...RecvWR) (int, error) {
	return postRecv(srq.backend, srq.maxSpans, wrs)
}

type recvQueue interface {
	PostRecv(wrs []rdma.RecvWR) (int, error)
}

func postRecv(queue recvQueue, maxSpans int, wrs []RecvWR) (int, error) {
	b := batches.Get().(*batch)
	defer batches.Put(b)
	posted := 0
	for posted < len(wrs) {
		b.reset()
		var invalid error
		n := 0
		for ; n < min(batchSize, len(wrs)-posted); n++ {
			if invalid = convertRecv(b, maxSpans, &wrs[posted+n], &b.recvs[n]); invalid != nil {
				break
			}
		}
		taken, err := queue.PostRecv(b.recvs[:n])
		if posted += taken; err != nil {
			return posted, err
		}
		if invalid != nil {
			return posted, fmt.Errorf("receive request %d: %w", wrs[posted].ID, invalid)
		}
	}
	return posted, nil
}

func convertRecv(b *batch, maxSpans int, from *RecvWR, to *rdma.RecvWR) (err error) {
	to.ID = from.ID
	if to.Spans, err = b.copySpans(&from.Local, from.Scatter); err != nil {
		return err
	}
	if len(to.Spans) > maxSpans {
		return rdma.CheckRange("the number of spans (see MaxRecvSpans)", len(to.Spans), 0, maxSpans)
	}
	for _, span := range to.Spans {
		if span.Length < 0 {
			return rdma.Errorf(ErrInvalid, "a span's length is %d; it cannot be negative", span.Length)
		}
	}
	return nil
}
