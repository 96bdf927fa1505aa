package transport

import (
	"errors"
	"fmt"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/soft/memory"
)

// sendWQE is a posted send request. Retransmissions are rebuilt from it.
type sendWQE struct {
	id      uint64
	op      rdma.Op
	flags   rdma.SendFlags
	status  rdma.Status // a failure, to be reported when the request is the oldest
	length  uint32
	imm     uint32
	rkey    uint32
	rlength uint32 // the range of a Flush or Verify
	raddr   uint64
	// Once begun, the request has the positions [start, end): packets in
	// standard mode, bytes of the request stream in extended mode.
	start, end       uint64
	local            memory.List
	inline           []byte // or the hash that a Verify expects
	swapAdd, compare uint64
	err              error
	route            *Route // UD
	destQPN, qkey    uint32 // UD
	bind             *rdma.Binding
}

// from returns up to size contiguous bytes of the message, from offset. It
// returns none if they have been deregistered.
func (w *sendWQE) from(offset, size int) []byte {
	if size == 0 {
		return nil
	}
	if len(w.inline) > 0 {
		return w.inline[offset:][:size]
	}
	data := w.local.From(offset)
	return data[:min(len(data), size)]
}

func (w *sendWQE) fail(status rdma.Status, err error) { w.status, w.err = status, err }

// sendQueue holds the requests that have not completed.
type sendQueue struct {
	rdma.Queue[sendWQE]
	begun    uint64 // the index of the first request not begun
	position uint64 // where that one will start
	awaiting int    // Reads and atomics begun and not completed
}

var errVerifyMode = rdma.Errorf(errors.ErrUnsupported, "Verify needs extended mode, and this connection is in standard mode")

// replyWindow is how soon after a delivery a post counts as a reply to it.
const replyWindow = 200 * time.Microsecond

// Admit returns how many of wrs PostSend would take, and why not the next.
func (qp *QP) Admit(wrs []rdma.SendWR) (int, error) {
	if qp.closed {
		return 0, errQPClosed
	}
	n, err := qp.slots.Admit(wrs, qp.caps.MaxSends, &qp.attr)
	if qp.ext == nil && qp.handshake == nil && qp.attr.State < rdma.StateSQE {
		for i := range n {
			if wrs[i].Op == rdma.OpVerify {
				return i, errVerifyMode
			}
		}
	}
	return n, err
}

// PostSend queues requests, and returns how many it took. An address handle is
// a *Route, and a binding names *memory.Region values.
func (qp *QP) PostSend(now rdma.Time, wrs []rdma.SendWR) (int, error) {
	n, err := qp.Admit(wrs)
	if n == 0 {
		return 0, err
	}
	if h := qp.handshake; h != nil && h.holdUntil == rdma.Never && qp.sends.Len() == 0 {
		qp.patience.renew(now)
		qp.wakeAt(now)
	}
	qp.slots.Take(n)
	for i := range n {
		qp.probe.Post(qp.sends.Tail(), &wrs[i])
		qp.fillWQE(qp.sends.Push(), &wrs[i])
		if qp.attr.State >= rdma.StateSQE {
			qp.flushSends()
		}
	}
	if qp.deliveredAt != 0 && now.Sub(qp.deliveredAt) < replyWindow {
		qp.replies = true
	}
	qp.makeReady()
	return n, err
}

func (qp *QP) fillWQE(w *sendWQE, wr *rdma.SendWR) {
	w.id, w.op, w.flags, w.status = wr.ID, wr.Op, wr.Flags, rdma.StatusSuccess
	w.length, w.imm, w.rkey, w.raddr = wr.Length, wr.Imm, wr.RKey, wr.RAddr
	w.swapAdd, w.compare = wr.SwapAdd, wr.Compare
	w.inline = append(w.inline[:0], wr.Inline...)
	var need rdma.Access
	if wr.Op.AwaitsResponse() {
		need = rdma.LocalWrite
	}
	switch {
	case wr.Op == rdma.OpFlush:
		w.rlength = wr.RLength
	case wr.Op == rdma.OpVerify:
		w.rlength, w.inline = wr.RLength, append(w.inline, wr.Expect...)
	case wr.Op == rdma.OpBind:
		if w.bind == nil {
			w.bind = new(rdma.Binding)
		}
		*w.bind = *wr.Bind
		return
	case qp.caps.Type == rdma.UD:
		w.route, w.destQPN, w.qkey = wr.AH.(*Route), wr.DestQPN, wr.QKey
		if mtu := w.route.MTU(); int64(w.length) > int64(mtu) {
			w.fail(rdma.StatusLocalLength, fmt.Errorf("a datagram of %d bytes exceeds the MTU of the path to %v, %d", w.length, w.route.to, mtu))
		}
	}
	if err := qp.engine.Keys.Local(&w.local, qp.domain, wr.Spans, need); err != nil {
		w.fail(rdma.StatusLocalProtection, err)
	}
}

// Replies reports whether the program has been answering each message at once.
func (qp *QP) Replies() bool { return qp.replies }

// InFlight reports whether the QP has begun requests that have not completed.
func (qp *QP) InFlight() bool { return qp.sends.Head() < qp.sends.begun }

// RequestsSent reports whether every request has been put in packets at least once.
func (qp *QP) RequestsSent() bool {
	sent := qp.requester.sent
	if qp.ext != nil && qp.ext.sending {
		sent = qp.ext.out[requestStream].next
	}
	return qp.attr.State == rdma.StateRTS && qp.sends.begun == qp.sends.Tail() && sent >= qp.sends.position
}

// nextToBegin returns the first request not begun, or nil if it must wait or
// has failed. It carries out local requests on the way.
func (qp *QP) nextToBegin() *sendWQE {
	for q := &qp.sends; q.begun < q.Tail() && qp.attr.State == rdma.StateRTS; {
		w := q.At(q.begun)
		if w.flags&rdma.Fence != 0 && q.awaiting > 0 {
			return nil
		}
		if w.op.IsLocal() && w.status == rdma.StatusSuccess {
			qp.runLocal(w)
		}
		switch {
		case w.status != rdma.StatusSuccess:
			qp.reportIfOldest(q.begun)
			return nil
		case !w.op.IsLocal():
			return w
		}
		q.begin(w, 0)
		if q.begun-1 == q.Head() {
			qp.completeSend()
		}
	}
	return nil
}

func (q *sendQueue) begin(w *sendWQE, positions uint64) {
	w.start, w.end = q.position, q.position+positions
	q.position = w.end
	q.begun++
	if w.op.AwaitsResponse() {
		q.awaiting++
	}
}

func (qp *QP) runLocal(w *sendWQE) {
	keys := qp.engine.Keys
	if w.op == rdma.OpLocalInvalidate {
		if err := keys.Invalidate(qp.domain, nil, w.imm); err != nil {
			w.fail(rdma.StatusLocalOperation, err)
		}
		return
	}
	region, _ := w.bind.Region.(*memory.Region)
	if err := keys.Bind(qp.domain, qp, w.bind.Window.(*memory.Region), region, w.bind); err != nil {
		w.fail(rdma.StatusBind, err)
	}
}

// reportIfOldest fails the QP if the failed request at index has none before it.
// Otherwise those get their chance first.
func (qp *QP) reportIfOldest(index uint64) {
	if w := qp.sends.At(index); index == qp.sends.Head() {
		qp.failRequest(index, w.status, w.err)
	}
}

// completeSend ends the oldest request in success.
func (qp *QP) completeSend() {
	w := qp.sends.Front()
	qp.sends.Pop()
	if w.op.AwaitsResponse() {
		qp.sends.awaiting--
	}
	var c *rdma.Completion
	if w.flags&rdma.Unsignaled != 0 {
		qp.slots.Skip()
	} else {
		if c = qp.slots.Complete(qp.sendCQ, false); c == nil {
			qp.Fail(rdma.EventQPFatal, qp.sendCQ.Err())
			return
		}
		c.ID, c.Op, c.QPN, c.Length = w.id, w.op, qp.number, w.length
	}
	if qp.observeEnd(c); qp.draining {
		qp.noteDrained()
	}
}

func (qp *QP) noteDrained() {
	if qp.draining && !qp.InFlight() {
		qp.draining = false
		qp.event(rdma.EventSendQueueDrained, nil)
	}
}

// failRequest ends the request at index in failure, and flushes all others.
func (qp *QP) failRequest(index uint64, status rdma.Status, cause error) {
	w := qp.sends.At(index)
	err := fmt.Errorf("%v of %d bytes on QP %#x: %w", w.op, w.length, qp.number, cause)
	qp.setErr(err)
	for qp.sends.Head() < index {
		qp.popFailed(rdma.StatusFlushed, qp.flushErr())
	}
	qp.popFailed(status, err)
	if qp.caps.Type == rdma.RC {
		qp.Fail(rdma.EventQPFailed, err)
		return
	}
	qp.attr.State = rdma.StateSQE
	qp.flushSends()
}

func (qp *QP) popFailed(status rdma.Status, err error) {
	w := qp.sends.Front()
	qp.sends.Pop()
	if c := qp.slots.Complete(qp.sendCQ, true); c != nil {
		c.ID, c.Op, c.QPN, c.Status, c.Err = w.id, w.op, qp.number, status, err
		qp.observeEnd(c)
	}
}

func (qp *QP) flushSends() {
	q := &qp.sends
	for q.Len() > 0 {
		qp.popFailed(rdma.StatusFlushed, qp.flushErr())
	}
	q.begun, q.awaiting, q.position = q.Tail(), 0, qp.requester.next
	qp.requester.cursor = q.Tail()
}
