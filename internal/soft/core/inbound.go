package core

import (
	"errors"
	"fmt"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/soft/memory"
	"github.com/farwire/farwire/internal/soft/queues"
)

// This file carries out a peer's requests. The carrier decides which is next. A Send
// or Write takes BeginSend or BeginWrite, then Place for each piece, and then Finish.

// Inbound is the peer's request that is being served.
type Inbound struct {
	Active     bool // a Send or Write has begun, and not finished
	IsWrite    bool
	hasReceive bool
	fetched    bool // the next request has waited for its pages already
	requested  bool // a request has come in StateRTR
	offset     int
	Target     memory.Buffer // the memory that a one-sided request has opened
	receive    queues.Receive
}

// NoteRequest reports the first request to reach a QP in StateRTR. What carriers say
// to each other does not count, as a program expects no event until its peer has posted something.
func (qp *QP) NoteRequest() {
	if qp.Attrs.State == rdma.StateRTR && !qp.Inbound.requested {
		qp.establish()
	}
}

func (qp *QP) establish() {
	qp.Inbound.requested = true
	qp.event(rdma.EventEstablished, nil)
}

// RightFor returns the right that an operation needs of a key, or zero if that is
// none or depends on more.
func RightFor(op rdma.Op) rdma.Access { return rights[op%16] }

var rights = [16]rdma.Access{
	rdma.OpWrite: rdma.RemoteWrite, rdma.OpWriteImm: rdma.RemoteWrite, rdma.OpAtomicWrite: rdma.RemoteWrite,
	rdma.OpRead: rdma.RemoteRead, rdma.OpVerify: rdma.RemoteRead,
	rdma.OpCompareSwap: rdma.RemoteAtomic, rdma.OpFetchAdd: rdma.RemoteAtomic,
}

var errQPAccess = errors.New("the QP's Access does not allow it")

// Responds reports whether the QP serves requests that await a response.
func (qp *QP) Responds() bool { return qp.Attrs.MaxPeerReads > 0 }

// TooManyReads refuses a request that awaits a response, for want of room to keep that.
func (qp *QP) TooManyReads() *Refusal {
	return InvalidRequest("more Reads and atomics at once than MaxPeerReads, %d", qp.Attrs.MaxPeerReads)
}

// Open checks a request's right to its memory, which becomes Inbound.Target. It is
// all that a Read needs of the core.
func (qp *QP) Open(op rdma.Op, key uint32, addr uint64, length uint32) *Refusal {
	need := RightFor(op)
	switch {
	case uint64(length) > MaxMessage:
		return InvalidRequest("a %v of %d bytes", op, length)
	case op.AwaitsResponse() && !qp.Responds():
		return qp.TooManyReads()
	case qp.Attrs.Access&need != need:
		return Deny(op, addr, int(length), errQPAccess)
	}
	var err error
	if qp.Inbound.Target, err = qp.host.Keys.Remote(qp.domain, qp, key, addr, length, need); err != nil {
		return Deny(op, addr, int(length), err)
	}
	if qp.Inbound.Target.IsPaged() {
		return qp.fetchPages(op, addr, need)
	}
	return nil
}

// BeginWrite opens the memory of a Write.
func (qp *QP) BeginWrite(key uint32, addr uint64, length uint32) *Refusal {
	in, refused := &qp.Inbound, qp.Open(rdma.OpWrite, key, addr, length)
	in.Active, in.IsWrite, in.offset = refused == nil, true, 0
	return refused
}

// Place stores the next bytes of the arriving message.
func (qp *QP) Place(data []byte) *Refusal {
	in := &qp.Inbound
	if !in.IsWrite {
		return qp.placeSend(data)
	}
	target, ok := in.Target.Bytes()
	rest := len(target) - in.offset
	switch {
	case !ok && in.Target.Scatter(data, in.offset):
	case !ok:
		return Deny(rdma.OpWrite, 0, in.Target.Len(), memory.ErrRevoked)
	case len(data) > rest:
		return InvalidRequest("a Write longer than the %d bytes it announced", len(target))
	case qp.host.Hollow:
	case in.Target.IsBacked():
		if err := in.Target.Place(in.offset, data); err != nil {
			return Deny(rdma.OpWrite, 0, len(target), err)
		}
	case len(data) == rest:
		memory.PlaceLast(target[in.offset:], data)
	default:
		copy(target[in.offset:], data)
	}
	in.offset += len(data)
	return nil
}

// Placed stands for Place when the requester has stored a Write's data itself.
func (qp *QP) Placed() { qp.Inbound.offset = qp.Inbound.Target.Len() }

// Finish ends the arriving message, and reports whether that made a completion. A
// Write with an immediate value needs TakeReceive to have succeeded.
func (qp *QP) Finish(notice Notice) (delivered bool, refused *Refusal) {
	in, op := &qp.Inbound, rdma.OpRecv
	if in.Active = false; in.IsWrite {
		if in.offset != in.Target.Len() {
			return false, InvalidRequest("a Write of %d bytes that announced %d", in.offset, in.Target.Len())
		}
		if notice.Flags == 0 {
			return false, nil
		}
		op = rdma.OpRecvWriteImm
	}
	if notice.Flags == rdma.HasInvalidated {
		if err := qp.host.Keys.Invalidate(qp.domain, qp, notice.Imm); err != nil {
			return false, qp.failReceive(rdma.StatusLocalAccess, Denied, fmt.Errorf("the peer's Send with invalidate: %w", err))
		}
	}
	refused = qp.deliver(op, in.offset, notice, nil)
	return refused == nil, refused
}

// RunAtomic carries out a compare-and-swap, a fetch-and-add or an Atomic Write, and
// returns the word's old value.
func (qp *QP) RunAtomic(op rdma.Op, key uint32, addr, swapAdd, compare uint64) (original uint64, _ *Refusal) {
	if addr%8 != 0 {
		return 0, InvalidRequest("a %v at %#x, which is not a multiple of 8", op, addr)
	}
	if refused := qp.Open(op, key, addr, 8); refused != nil {
		return 0, refused
	}
	if err := qp.Inbound.Target.Touch(0, 8, func(word []byte) { original = memory.Atomic(word, op, swapAdd, compare) }); err != nil {
		return 0, Deny(op, addr, 8, err)
	}
	return original, nil
}
