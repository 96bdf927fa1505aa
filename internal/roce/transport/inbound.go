package transport

import (
	"errors"
	"fmt"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/soft/memory"
	"github.com/farwire/farwire/internal/soft/queues"
)

// This file carries out a peer's requests. Each wire mode decides which request
// is next, and calls these steps.

// inbound is the Send or Write that is arriving.
type inbound struct {
	active     bool
	isWrite    bool
	hasReceive bool
	fetched    bool // the next request has waited for its pages already
	offset     int
	target     memory.Buffer
	receive    queues.Receive
}

// refusal is why a request was not carried out. On RC it ends the connection.
type refusal struct {
	syndrome wire.Syndrome
	event    rdma.EventKind
	err      error
}

func invalidRequest(format string, args ...any) *refusal {
	return &refusal{wire.NakInvalidRequest, rdma.EventQPRequestError, fmt.Errorf("the peer sent an invalid request: "+format, args...)}
}

func accessRefusal(op rdma.Op, addr uint64, length int, cause error) *refusal {
	return &refusal{wire.NakRemoteAccess, rdma.EventQPAccessError,
		fmt.Errorf("refused the peer's %v of %d bytes at %#x: %w", op, length, addr, cause)}
}

var errQPAccess = errors.New("the QP's Access does not allow it")

// open checks a request's right to remote memory.
func (qp *QP) open(op rdma.Op, key uint32, addr uint64, length uint32, need rdma.Access) (memory.Buffer, *refusal) {
	if uint64(length) > Limits.MaxMessage {
		return memory.Buffer{}, invalidRequest("a %v of %d bytes", op, length)
	}
	if qp.attr.Access&need != need {
		return memory.Buffer{}, accessRefusal(op, addr, int(length), errQPAccess)
	}
	buffer, err := qp.engine.Keys.Remote(qp.domain, qp, key, addr, length, need)
	if err != nil {
		return buffer, accessRefusal(op, addr, int(length), err)
	}
	if buffer.IsPaged() {
		if r := qp.fetchPages(op, addr, buffer, need); r != nil {
			return memory.Buffer{}, r
		}
	}
	return buffer, nil
}

// PostRecv queues receives, and returns how many it took.
func (qp *QP) PostRecv(wrs []rdma.RecvWR) (int, error) {
	switch {
	case qp.closed:
		return 0, errQPClosed
	case qp.attr.State == rdma.StateReset:
		return 0, rdma.Errorf(rdma.ErrInvalid, "the QP is in state Reset; move it to Init before posting receives")
	}
	n, err := qp.receives.Post(wrs)
	if qp.attr.State == rdma.StateError {
		qp.flushReceives()
	}
	return n, err
}

// takeReceive holds a receive for the arriving message, if one is posted.
func (qp *QP) takeReceive() bool {
	in := &qp.inbound
	in.hasReceive = in.hasReceive || qp.receives.Take(&in.receive)
	return in.hasReceive
}

// beginSend needs takeReceive to have succeeded.
func (qp *QP) beginSend() {
	qp.inbound.active, qp.inbound.isWrite, qp.inbound.offset = true, false, 0
}

func (qp *QP) beginWrite(key uint32, addr uint64, length uint32) (r *refusal) {
	in := &qp.inbound
	in.target, r = qp.open(rdma.OpWrite, key, addr, length, rdma.RemoteWrite)
	in.active, in.isWrite, in.offset = r == nil, true, 0
	return r
}

// place stores the next bytes of the arriving message.
func (qp *QP) place(data []byte) *refusal {
	in := &qp.inbound
	if !in.isWrite {
		return qp.placeSend(data)
	}
	target, ok := in.target.Bytes()
	rest := len(target) - in.offset
	switch {
	case !ok && in.target.Scatter(data, in.offset):
	case !ok:
		return accessRefusal(rdma.OpWrite, 0, in.target.Len(), memory.ErrRevoked)
	case len(data) > rest:
		return invalidRequest("a Write longer than the %d bytes it announced", len(target))
	case qp.engine.batch.hollow:
	case in.target.IsBacked():
		if err := in.target.Place(in.offset, data); err != nil {
			return accessRefusal(rdma.OpWrite, 0, len(target), err)
		}
	case len(data) == rest:
		memory.PlaceLast(target[in.offset:], data)
	default:
		copy(target[in.offset:], data)
	}
	in.offset += len(data)
	return nil
}

func (qp *QP) placeSend(data []byte) *refusal {
	in := &qp.inbound
	room := in.receive.Buffers.Len()
	switch {
	case in.receive.Err != nil:
		return qp.failReceive(rdma.StatusLocalProtection, wire.NakRemoteOp, in.receive.Err)
	case len(data) > room-in.offset || uint64(in.offset)+uint64(len(data)) > Limits.MaxMessage:
		return qp.failReceive(rdma.StatusLocalLength, wire.NakInvalidRequest,
			fmt.Errorf("the message has at least %d bytes, but the buffer has %d", in.offset+len(data), room))
	case !in.receive.Buffers.Write(data, in.offset):
		return qp.failReceive(rdma.StatusLocalProtection, wire.NakRemoteOp, memory.ErrRevoked)
	}
	in.offset += len(data)
	return nil
}

func (qp *QP) failReceive(status rdma.Status, syndrome wire.Syndrome, cause error) *refusal {
	err := fmt.Errorf("receive on QP %#x: %w", qp.number, cause)
	qp.endReceive(status, err)
	return &refusal{syndrome, rdma.EventQPFailed, err}
}

func (qp *QP) endReceive(status rdma.Status, err error) {
	qp.inbound.active, qp.inbound.hasReceive = false, false
	if c := qp.recvCQ.Add(true); c != nil {
		c.ID, c.Op, c.QPN, c.Status, c.Err = qp.inbound.receive.ID, rdma.OpRecv, qp.number, status, err
	}
}

func (qp *QP) flushReceives() {
	for qp.inbound.hasReceive || !qp.sharesReceives && qp.takeReceive() {
		qp.endReceive(rdma.StatusFlushed, qp.flushErr())
	}
}

// finish ends the arriving message. flags says what imm holds; a Write with an
// immediate needs takeReceive to have succeeded. It returns the completion, if
// the message makes one.
func (qp *QP) finish(flags rdma.CompletionFlags, imm uint32, solicited bool) (*rdma.Completion, *refusal) {
	in := &qp.inbound
	in.active = false
	op := rdma.OpRecv
	if in.isWrite {
		if in.offset != in.target.Len() {
			return nil, invalidRequest("a Write of %d bytes that announced %d", in.offset, in.target.Len())
		}
		if flags == 0 {
			return nil, nil
		}
		op = rdma.OpRecvWriteImm
	}
	if flags == rdma.HasInvalidated {
		if err := qp.engine.Keys.Invalidate(qp.domain, qp, imm); err != nil {
			return nil, qp.failReceive(rdma.StatusLocalAccess, wire.NakRemoteAccess, fmt.Errorf("the peer's Send with invalidate: %w", err))
		}
	}
	in.hasReceive = false
	c := qp.recvCQ.Add(solicited)
	if c == nil {
		return nil, &refusal{wire.NakRemoteOp, rdma.EventQPFatal, qp.recvCQ.Err()}
	}
	c.ID, c.Op, c.QPN, c.Length, c.Flags, c.FromQPN = in.receive.ID, op, qp.number, uint32(in.offset), flags, qp.attr.PeerQPN
	if flags != 0 {
		c.Imm = imm
	}
	if qp.probe.Receive(c.Length) {
		qp.probe.TimeReceive(c, qp.recvCQ.Watch())
	}
	return c, nil
}

func atomicOp(opcode wire.Opcode) rdma.Op {
	if opcode == wire.CompareSwap {
		return rdma.OpCompareSwap
	}
	return rdma.OpFetchAdd
}

func (qp *QP) runAtomic(op rdma.Op, key uint32, addr, swapAdd, compare uint64) (uint64, *refusal) {
	if addr%8 != 0 {
		return 0, invalidRequest("a %v at %#x, which is not a multiple of 8", op, addr)
	}
	need := rdma.RemoteAtomic
	if op == rdma.OpAtomicWrite {
		need = rdma.RemoteWrite
	}
	buffer, r := qp.open(op, key, addr, 8, need)
	if r != nil {
		return 0, r
	}
	var original uint64
	if err := buffer.Touch(0, 8, func(word []byte) { original = memory.Atomic(word, op, swapAdd, compare) }); err != nil {
		return 0, accessRefusal(op, addr, 8, err)
	}
	return original, nil
}

// refuse stops the responder. The QP fails when the peer is told, which is after
// the responses to earlier requests.
func (qp *QP) refuse(r *refusal) {
	qp.engine.Counters[RefusedRequests]++
	qp.refusal = r
	qp.makeReady()
}

// maxAckHold bounds the wait for a reply, should the driver not release first.
const maxAckHold = time.Millisecond

// scheduleAck has an acknowledgement sent: at once, or, after a delivery that
// the program is likely to answer, in the same system call as that answer. The
// peer's program waits for one of requests, so that is held only with HoldAcks.
func (qp *QP) scheduleAck(now rdma.Time, ofRequests bool) {
	if !qp.replies || qp.deliveredAt != now || ofRequests && !qp.engine.config.HoldAcks {
		qp.makeReady()
	} else if !qp.isHeld {
		qp.isHeld = true
		qp.engine.heldAcks = append(qp.engine.heldAcks, qp)
		qp.wakeAt(now.Add(maxAckHold))
	}
}
