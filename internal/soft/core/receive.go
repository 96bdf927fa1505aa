package core

import (
	"fmt"
	"net/netip"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/soft/memory"
)

// This file is the receive queue's part in a peer's messages.

// QueueReceives queues receives, and returns how many it took. If the QP is then
// Starved, the carrier calls Replenish.
func (qp *QP) QueueReceives(wrs []rdma.RecvWR) (int, error) {
	switch {
	case qp.closed:
		return 0, ErrQPClosed
	case qp.Attrs.State == rdma.StateReset:
		return 0, rdma.Errorf(rdma.ErrInvalid, "the QP is in state Reset; move it to Init before posting receives")
	}
	n, err := qp.receives.Post(wrs)
	if qp.Attrs.State == rdma.StateError {
		qp.flushReceives()
	}
	return n, err
}

// SureReceives returns how many receives are queued that no other QP can take.
func (qp *QP) SureReceives() int {
	if qp.srq != nil {
		return 0
	}
	return qp.receives.Len()
}

// TakeReceive holds a receive for the arriving message, if one is posted. A message
// that is cut short leaves its receive to the next.
func (qp *QP) TakeReceive() bool {
	in := &qp.Inbound
	switch {
	case in.hasReceive:
		return true
	case qp.srq == nil:
		in.hasReceive = qp.receives.Take(&in.receive)
	case qp.starved || qp.Type != rdma.RC:
		in.hasReceive = qp.srq.Take(&in.receive, nil)
	default:
		in.hasReceive = qp.srq.Take(&in.receive, qp)
	}
	if !in.hasReceive {
		qp.starved = qp.Type == rdma.RC
	}
	return in.hasReceive
}

// Starved reports whether an RC message has found no receive since the last Replenish.
func (qp *QP) Starved() bool { return qp.starved }

// Replenish tells the carrier of new receives, and reports whether it means to use one.
func (qp *QP) Replenish(now rdma.Time) bool {
	qp.starved = false
	return qp.Receiving() && qp.carrier.Replenished(now)
}

// Invite implements queues.Waiter. The caller holds no lock.
func (qp *QP) Invite() bool {
	now := qp.host.Gate.Enter()
	defer qp.host.Gate.Leave()
	return qp.Replenish(now)
}

// BeginSend needs TakeReceive to have succeeded.
func (qp *QP) BeginSend() {
	qp.Inbound.Active, qp.Inbound.IsWrite, qp.Inbound.offset = true, false, 0
}

func (qp *QP) placeSend(data []byte) *Refusal {
	in := &qp.Inbound
	room := in.receive.Buffers.Len()
	switch {
	case in.receive.Err != nil:
		return qp.failReceive(rdma.StatusLocalProtection, Fault, in.receive.Err)
	case len(data) > room-in.offset || uint64(in.offset)+uint64(len(data)) > MaxMessage:
		return qp.failReceive(rdma.StatusLocalLength, Invalid,
			fmt.Errorf("the message has at least %d bytes, but the buffer has %d", in.offset+len(data), room))
	case !in.receive.Buffers.Write(data, in.offset):
		return qp.failReceive(rdma.StatusLocalProtection, Fault, memory.ErrRevoked)
	}
	in.offset += len(data)
	return nil
}

// Notice is what a message says to the receiving program, beside its data.
type Notice struct {
	Flags     rdma.CompletionFlags // what Imm holds
	Solicited bool
	Imm       uint32
}

// ReceiveWhole is a short cut for a connected QP's Send that comes in one piece and
// invalidates nothing. If it returns false, the carrier goes the long way, to learn why.
func (qp *QP) ReceiveWhole(data []byte, notice Notice) bool {
	r := &qp.Inbound.receive
	if !qp.TakeReceive() || r.Err != nil || len(data) > r.Buffers.Len() || !r.Buffers.Write(data, 0) {
		return false
	}
	refused := qp.deliver(rdma.OpRecv, len(data), notice, nil)
	if refused != nil {
		qp.Fail(refused.Event, refused.Err)
	}
	return refused == nil
}

// Datagram is a message for a UD QP.
type Datagram struct {
	Notice
	QKey, FromQPN uint32
	From          netip.AddrPort
	Header        [rdma.GRHSize]byte
}

// ReceiveDatagram delivers a datagram, after its network header.
func (qp *QP) ReceiveDatagram(d *Datagram, data []byte) (refused *Refusal) {
	switch {
	case d.QKey != qp.Attrs.QKey:
		return WrongQKey
	case !qp.TakeReceive():
		return NoReceive
	}
	qp.BeginSend()
	if refused = qp.placeSend(d.Header[:]); refused == nil {
		refused = qp.placeSend(data)
	}
	if qp.Inbound.Active = false; refused != nil {
		return refused
	}
	return qp.deliver(rdma.OpRecv, qp.Inbound.offset, d.Notice, d)
}

// deliver completes the receive that is held. d is nil on a connected QP.
func (qp *QP) deliver(op rdma.Op, length int, notice Notice, d *Datagram) (refused *Refusal) {
	qp.Inbound.hasReceive, qp.host.Completed = false, true
	cq := qp.recvCQ
	cq.Lock()
	if c := cq.Add(notice.Solicited); c == nil {
		refused = &Refusal{Fault, rdma.EventQPFatal, cq.Err()}
	} else {
		c.ID, c.Op, c.QPN, c.Length, c.FromQPN = qp.Inbound.receive.ID, op, qp.QPN, uint32(length), qp.Attrs.PeerQPN
		if notice.Flags != 0 {
			c.Flags, c.Imm = notice.Flags, notice.Imm
		}
		if d != nil {
			c.Flags, c.From, c.FromQPN = c.Flags|rdma.HasGRH, d.From, d.FromQPN
		}
		if qp.Probe.Receive(c.Length) {
			qp.Probe.TimeReceive(c, cq.Watch())
		}
	}
	cq.Unlock()
	return refused
}

func (qp *QP) failReceive(status rdma.Status, reason Reason, cause error) *Refusal {
	err := fmt.Errorf("receive on QP %#x: %w", qp.QPN, cause)
	qp.endReceive(status, err)
	return &Refusal{reason, rdma.EventQPFailed, err}
}

func (qp *QP) endReceive(status rdma.Status, err error) {
	qp.Inbound.Active, qp.Inbound.hasReceive, qp.host.Completed = false, false, true
	qp.recvCQ.Lock()
	defer qp.recvCQ.Unlock()
	if c := qp.recvCQ.Add(true); c != nil {
		c.ID, c.Op, c.QPN, c.Status, c.Err = qp.Inbound.receive.ID, rdma.OpRecv, qp.QPN, status, err
	}
}

// flushReceives leaves an SRQ's receives to the other QPs.
func (qp *QP) flushReceives() {
	for in := &qp.Inbound; in.hasReceive || qp.srq == nil && qp.receives.Take(&in.receive); {
		qp.endReceive(rdma.StatusFlushed, qp.failure.flushed)
	}
}
