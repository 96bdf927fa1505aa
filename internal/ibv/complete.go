//go:build linux && (amd64 || arm64) && !noibv

package ibv

import (
	"fmt"
	"math/bits"

	"github.com/farwire/farwire/internal/rdma"
)

// A posted is what we keep of an outstanding request. When one fails, the NIC
// returns nothing of it but an identifier.
type posted struct {
	id     uint64
	op     rdma.Op
	length uint32
	key    uint32    // of a local invalidate
	first  rdma.Span // of a receive: where a datagram's header lands
}

// A requestID is what the NIC knows a request by: its queue, its QP's generation,
// and its place in the queue. A QP has a new generation after a reset, which
// tells the completions that some drivers leave behind.
type requestID uint64

const (
	inRecvQueue    requestID = 1 << 63
	inSharedQueue  requestID = 1 << 62
	generationMask requestID = inSharedQueue - 1<<32
)

func (d *nic) newGeneration() requestID { return requestID(d.generation.Add(1)) << 32 & generationMask }

func (id requestID) at(index uint64) uint64 { return uint64(id) | uint64(uint32(index)) }

// takeThroughLocked removes the request with this index, and the unsignalled ones before it.
func (qp *queuePair) takeThroughLocked(queue *rdma.Queue[posted], index uint32) (request posted, ok bool) {
	before := index - uint32(queue.Head())
	if int(before) >= queue.Len() {
		return request, false
	}
	for range before {
		qp.succeededLocked(queue.Front())
		queue.Pop()
	}
	defer queue.Pop()
	return *queue.Front(), true
}

func (qp *queuePair) succeededLocked(request *posted) {
	if request.op == rdma.OpLocalInvalidate {
		qp.invalidatedLocked(request.key)
	}
}

func (qp *queuePair) takeLocked(id requestID) (posted, bool) {
	switch {
	case id&inSharedQueue != 0 && qp.srq != nil:
		return qp.srq.take(uint32(id))
	case id&generationMask != qp.generation:
		return posted{}, false
	case id&inRecvQueue != 0:
		return qp.takeThroughLocked(&qp.recvs, uint32(id))
	}
	return qp.takeThroughLocked(&qp.sends, uint32(id))
}

// complete converts a completion, unless its request has been forgotten.
func (qp *queuePair) complete(cq *completionQueue, wc *cWC, age nicAge, out *rdma.Completion) bool {
	qp.mu.Lock()
	defer qp.mu.Unlock()
	request, ok := qp.takeLocked(requestID(wc.id))
	if !ok {
		return false
	}
	*out = rdma.Completion{ID: request.id, Op: request.op, QPN: qp.number, Status: rdma.Status(wc.status)}
	switch {
	case out.Status == rdma.StatusFlushed:
		out.Err = qp.flushedLocked()
	case out.Status != rdma.StatusSuccess:
		out.Err = explain(out, wc.vendorErr, &qp.attr)
		qp.requestFailedLocked(out.Err)
	case request.op == rdma.OpRecv:
		qp.describeArrivalLocked(wc, request.first, out)
	default:
		out.Length = request.length
		qp.succeededLocked(&request)
	}
	qp.observeCompletionLocked(cq, out, age)
	return true
}

func (qp *queuePair) describeArrivalLocked(wc *cWC, first rdma.Span, out *rdma.Completion) {
	out.Length = wc.length
	if wc.opcode == wcRecvWriteImm {
		out.Op = rdma.OpRecvWriteImm
	}
	invalidated := uint32(wcHasInvalidated)
	if qp.caps.Type == rdma.RC && qp.nic.attr.capabilities&capRCChecksum == 0 {
		invalidated |= wcChecksumOK // Soft-RoCE passes on the kernel's flags, which have the two swapped
	}
	switch {
	case wc.flags&wcHasImm != 0:
		out.Flags, out.Imm = rdma.HasImm, bits.ReverseBytes32(wc.imm)
	case wc.flags&invalidated != 0:
		out.Flags, out.Imm = rdma.HasInvalidated, wc.imm
		qp.invalidatedLocked(wc.imm)
	}
	if qp.caps.Type != rdma.UD {
		return
	}
	var room [rdma.GRHSize]byte
	var grh []byte
	if wc.flags&wcHasGRH != 0 {
		out.Flags |= rdma.HasGRH
		grh = qp.nic.readGRH(first, &room)
	}
	out.From, out.FromQPN = qp.nic.fabric.sender(grh, wc.fromLID), wc.fromQPN
}

// requestFailedLocked fails an RC QP. Others may go on, or stop only their sends.
func (qp *queuePair) requestFailedLocked(err error) {
	qp.lastFailure = err
	if qp.caps.Type == rdma.RC || qp.queryStateLocked() == rdma.StateError {
		qp.failLocked(rdma.EventQPFailed, err)
	}
}

// flushedLocked returns the error for a flushed request.
func (qp *queuePair) flushedLocked() error {
	if qp.cause == nil {
		if qp.caps.Type != rdma.RC && qp.lastFailure != nil && qp.queryStateLocked() != rdma.StateError {
			return fmt.Errorf("flushed after: %w", qp.lastFailure)
		}
		qp.failUnexplainedLocked()
	}
	if qp.flushed == nil {
		qp.flushed = fmt.Errorf("flushed after: %w", qp.cause)
	}
	return qp.flushed
}
