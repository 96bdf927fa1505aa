//go:build linux && (amd64 || arm64) && !noibv

package ibv

import (
	"errors"
	"math"
	"math/bits"
	"runtime"
	"slices"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/internal/rdma"
)

// postBatch is the most requests that one call gives to the NIC.
const postBatch = 128

// A chain is a list of requests in the form that C takes. Coming from a pool
// keeps it on the heap, where it cannot move, and spares posts from allocating.
type chain struct {
	sends [postBatch]cSendWR
	recvs [postBatch]cRecvWR
	spans []cSGE
	bind  cMWBind
	bad   uintptr
	args  [3]uintptr
}

var chains = sync.Pool{New: func() any { return new(chain) }}

// addSpans leaves out empty spans, since to some NICs a length of 0 means 2 GiB.
func (c *chain) addSpans(spans []rdma.Span) (*cSGE, int32) {
	start := len(c.spans)
	for _, span := range spans {
		if span.Length > 0 {
			c.spans = append(c.spans, cSGE{span.Addr, uint32(min(span.Length, math.MaxInt32+1)), span.Key})
		}
	}
	return unsafe.SliceData(c.spans[start:]), int32(len(c.spans) - start)
}

// post gives the linked requests to the NIC, and returns how many it took.
func post[WR any](c *chain, f function, queue handle, wrs []WR) (int, error) {
	if len(wrs) == 0 {
		return 0, nil
	}
	c.bad, c.args = 0, [3]uintptr{queue, addressOf(&wrs[0]), addressOf(&c.bad)}
	err := errnoOf(f.call(c.args[:]...))
	c.spans = c.spans[:0]
	if err == nil || c.bad == 0 {
		return len(wrs), err
	}
	return int((c.bad - addressOf(&wrs[0])) / unsafe.Sizeof(wrs[0])), err
}

var (
	errSendsFull = rdma.Errorf(rdma.ErrQueueFull,
		"the send queue is full (MaxSends); a real NIC frees a request's place when its completion, or a later one's, is polled")
	errRecvsFull = rdma.Errorf(rdma.ErrQueueFull, "the receive queue is full (MaxRecvs)")
)

var opcodes = [...]uint32{
	rdma.OpSend: wrSend, rdma.OpSendImm: wrSendImm, rdma.OpSendInvalidate: wrSendInvalidate,
	rdma.OpWrite: wrWrite, rdma.OpWriteImm: wrWriteImm, rdma.OpRead: wrRead,
	rdma.OpCompareSwap: wrCompareSwap, rdma.OpFetchAdd: wrFetchAdd,
	rdma.OpLocalInvalidate: wrLocalInvalidate, rdma.OpBind: wrBind,
}

func isBind(wr rdma.SendWR) bool { return wr.Op == rdma.OpBind }

func (qp *queuePair) PostSend(wrs []rdma.SendWR) (int, error) {
	qp.mu.Lock()
	defer qp.mu.Unlock()
	if qp.c == nil {
		return 0, errClosed("QP")
	}
	allowed, invalid := rdma.CheckPost(wrs, &qp.attr)
	wrs = wrs[:allowed]
	if qp.caps.Type == rdma.UD || slices.ContainsFunc(wrs, isBind) {
		qp.nic.handles.RLock()
		defer qp.nic.handles.RUnlock()
	}
	c := chains.Get().(*chain)
	defer chains.Put(c)
	fit := min(len(wrs), qp.caps.MaxSends-qp.sends.Len())
	qp.observePostLocked(wrs[:fit])
	for done := 0; done < fit; {
		n, err := qp.postSomeLocked(c, wrs[done:fit])
		for i := range n {
			wr := &wrs[done+i]
			*qp.sends.Push() = posted{id: wr.ID, op: wr.Op, length: wr.Length, key: wr.Imm}
		}
		if done += n; err != nil {
			qp.probe.Refuse(qp.sends.Tail(), wrs[done:fit])
			return done, refused(err, &wrs[min(done, fit-1)])
		}
	}
	runtime.KeepAlive(wrs) // inline data is known to C only by its address
	if fit < len(wrs) {
		return fit, errSendsFull
	}
	return fit, invalid
}

func refused(err error, wr *rdma.SendWR) error {
	switch {
	case errors.Is(err, unix.ENOMEM):
		return errSendsFull
	case errors.Is(err, unix.EINVAL) && wr.Op.IsAtomic() && wr.RAddr%8 != 0:
		return failed(err, "send request %d: an atomic's address must be a multiple of 8, not %#x", wr.ID, wr.RAddr)
	}
	return failed(err, "send request %d: posting a %v of %d bytes in %d spans", wr.ID, wr.Op, wr.Length, len(wr.Spans))
}

// postSomeLocked makes one call to the NIC. A bind always goes alone.
func (qp *queuePair) postSomeLocked(c *chain, wrs []rdma.SendWR) (int, error) {
	if wrs[0].Op == rdma.OpBind {
		return qp.postBindLocked(c, &wrs[0])
	}
	var invalid error
	n := 0
	for ; n < min(len(wrs), postBatch) && wrs[n].Op != rdma.OpBind; n++ {
		if invalid = c.convertSend(&wrs[n], &c.sends[n], qp.generation.at(qp.sends.Tail()+uint64(n))); invalid != nil {
			break
		}
		if n > 0 {
			c.sends[n-1].next = &c.sends[n]
		}
	}
	taken, err := post(c, qp.nic.ops.postSend, addressOf(qp.c), c.sends[:n])
	if err != nil {
		return taken, err
	}
	return n, invalid
}

func sendFlags(flags rdma.SendFlags) uint32 {
	return sendSignaled*uint32(flag(flags&rdma.Unsignaled == 0)) |
		sendFence*uint32(flag(flags&rdma.Fence != 0)) |
		sendSolicited*uint32(flag(flags&rdma.Solicited != 0))
}

func (c *chain) convertSend(wr *rdma.SendWR, to *cSendWR, id uint64) error {
	*to = cSendWR{id: id, opcode: opcodes[wr.Op], flags: sendFlags(wr.Flags), target: [4]uint64{wr.RAddr, uint64(wr.RKey)}}
	switch wr.Op {
	case rdma.OpSendImm, rdma.OpWriteImm:
		to.imm = bits.ReverseBytes32(wr.Imm)
	case rdma.OpSendInvalidate, rdma.OpLocalInvalidate:
		to.imm = wr.Imm
	case rdma.OpCompareSwap:
		to.target = [4]uint64{wr.RAddr, wr.Compare, wr.SwapAdd, uint64(wr.RKey)}
	case rdma.OpFetchAdd:
		to.target = [4]uint64{wr.RAddr, wr.SwapAdd, 0, uint64(wr.RKey)}
	}
	if ah, ok := wr.AH.(*addressHandle); ok {
		if ah.c == nil {
			return errClosed("AH")
		}
		to.target = [4]uint64{uint64(addressOf(ah.c)), uint64(wr.DestQPN) | uint64(wr.QKey)<<32}
	}
	if len(wr.Inline) > 0 {
		to.flags |= sendInline
		to.spans, to.count = c.addSpans([]rdma.Span{{Addr: uint64(addressOf(&wr.Inline[0])), Length: len(wr.Inline)}})
	} else if !wr.Op.IsLocal() {
		to.spans, to.count = c.addSpans(wr.Spans)
	}
	return nil
}

// A recvQueue is a QP's own receive queue, or a shared one.
type recvQueue interface {
	// remember notes a receive, and returns its requestID; forget undoes the latest.
	remember(posted) uint64
	forget(id uint64)
}

// postRecvs posts as many receives as there is room for.
func postRecvs(queue recvQueue, f function, target handle, room int, wrs []rdma.RecvWR) (int, error) {
	c := chains.Get().(*chain)
	defer chains.Put(c)
	fit := min(len(wrs), room)
	for done := 0; done < fit; {
		batch := c.recvs[:min(fit-done, postBatch)]
		for i := range batch {
			wr := &wrs[done+i]
			request := posted{id: wr.ID, op: rdma.OpRecv}
			if len(wr.Spans) > 0 {
				request.first = wr.Spans[0]
			}
			batch[i] = cRecvWR{id: queue.remember(request)}
			batch[i].spans, batch[i].count = c.addSpans(wr.Spans)
			if i > 0 {
				batch[i-1].next = &batch[i]
			}
		}
		n, err := post(c, f, target, batch)
		for _, left := range slices.Backward(batch[n:]) {
			queue.forget(left.id)
		}
		if done += n; errors.Is(err, unix.ENOMEM) {
			return done, errRecvsFull
		} else if err != nil {
			return done, failed(err, "posting a receive")
		}
	}
	if fit < len(wrs) {
		return fit, errRecvsFull
	}
	return fit, nil
}

func (qp *queuePair) remember(request posted) uint64 {
	*qp.recvs.Push() = request
	return (inRecvQueue | qp.generation).at(qp.recvs.Tail() - 1)
}

func (qp *queuePair) forget(uint64) { qp.recvs.PopBack() }

func (qp *queuePair) PostRecv(wrs []rdma.RecvWR) (int, error) {
	qp.mu.Lock()
	defer qp.mu.Unlock()
	switch {
	case qp.c == nil:
		return 0, errClosed("QP")
	case qp.attr.State == rdma.StateReset:
		return 0, rdma.Errorf(rdma.ErrInvalid, "the QP is in state Reset; move it to Init before posting receives")
	case qp.attr.State == rdma.StateError:
		defer qp.flushLocked() // some drivers flush only on entering the state
	}
	return postRecvs(qp, qp.nic.ops.postRecv, addressOf(qp.c), qp.caps.MaxRecvs-qp.recvs.Len(), wrs)
}
