//go:build linux

package shm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/soft/memory"
	"github.com/farwire/farwire/internal/soft/queues"
)

// responder is the state of a QP's receiving half. Moving to StateReset zeroes it.
type responder struct {
	recvPSN     uint32
	received    uint32 // bytes of the message in progress; zero between messages
	message     header // its first frame
	target      memory.Buffer
	receive     queues.Receive
	hasReceive  bool
	established bool
	starvedOn   *link // where to say that a receive has been posted
	permitsOn   *link // where permits have been given
	slow        *slowRequest
	fetched     bool // the next request has waited for its pages already
}

var (
	errMalformed  = errors.New("the request is malformed")
	errMisaligned = errors.New("an atomic operation needs an address that is a multiple of 8")
	errQPRights   = errors.New("the QP's Access lacks that right")
)

func (qp *queuePair) receiving() bool {
	return qp.attr.State >= rdma.StateRTR && qp.attr.State != rdma.StateError
}

func (qp *queuePair) isPeer(l *link, qpn uint32) bool {
	return qp.attr.PeerQPN == qpn && qp.attr.Path.Peer.Port() == l.port
}

// takeWholeSend is a short cut through respond for the commonest frame: an RC Send
// in one piece, for the QP that had the last frame. It declines anything else.
func (qp *queuePair) takeWholeSend(l *link, h *header, payload []byte) bool {
	r := &qp.receive
	if h.kind != frameRC || h.op > rdma.OpSendImm || h.size != h.length || h.offset|qp.received != 0 || h.psn != qp.recvPSN ||
		h.to != qp.number || qp.caps.Type != rdma.RC || qp.attr.State != rdma.StateRTS || !qp.isPeer(l, h.from) ||
		!qp.takeReceive() || r.Err != nil || len(payload) > r.Buffers.Len() || !r.Buffers.Write(payload, 0) {
		return false
	}
	qp.recvPSN++
	return qp.completeReceive(h) != nil // if not, the QP has failed, and respond says so
}

// respond carries out one frame of a request.
func (qp *queuePair) respond(l *link, h *header, payload []byte) answer {
	if !qp.receiving() || h.kind != requestKind(qp.caps.Type) || h.kind != frameUD && !qp.isPeer(l, h.from) {
		return qp.drop(verdictAbsent)
	}
	if h.kind == frameUD {
		qp.receiveDatagram(l, h, payload)
		return answer{}
	}
	if h.kind == frameUC && h.offset == 0 {
		qp.recvPSN, qp.received = h.psn, 0
	}
	if h.psn != qp.recvPSN || h.offset != qp.received {
		return answer{verdict: verdictOutOfOrder}
	}
	if h.offset == 0 && !qp.established {
		if qp.established = true; qp.attr.State == rdma.StateRTR {
			qp.event(rdma.EventEstablished, nil)
		}
	}
	if qp.slow != nil && qp.slow.paging {
		if v := qp.endPaging(h); v != verdictDone {
			return answer{verdict: v}
		}
	}
	if isPersistence(h.op) {
		return answer{verdict: qp.persistence(l, h, payload)}
	}
	var a answer
	if h.offset == 0 {
		if a = qp.begin(l, h); a.verdict != verdictDone {
			return a
		}
	}
	if v := qp.execute(payload); v != verdictDone {
		return answer{verdict: v}
	}
	return a
}

func (qp *queuePair) drop(v verdict) answer {
	qp.device.counts.dropped++
	return answer{verdict: v}
}

// begin checks the first frame of a message, and finds its memory.
func (qp *queuePair) begin(l *link, h *header) (a answer) {
	if !qp.wellFormed(h) {
		return answer{verdict: qp.reject(verdictInvalid, h, errMalformed)}
	}
	if need := rightFor(h.op); need != 0 {
		if v := qp.findTarget(l, h, need); v != verdictDone {
			return answer{verdict: v}
		}
	}
	if takesReceive(h.op) && !qp.takeReceive() {
		return qp.starve(l)
	}
	qp.message = *h
	if h.flags&flagPlaced != 0 {
		if !qp.shared {
			a.value = uint32(qp.recvQueue.queue.Len())
		}
	} else if entry, _ := qp.target.Region(); h.flags&flagWantPermit != 0 && !h.op.IsSend() && entry != nil {
		a = qp.permit(l, entry)
	}
	return a
}

func (qp *queuePair) wellFormed(h *header) bool {
	switch {
	case h.op > rdma.OpFetchAdd, qp.slow != nil, uint64(h.length) > limits.MaxMessage,
		qp.caps.Type == rdma.UC && (h.op.AwaitsResponse() || h.op == rdma.OpSendInvalidate):
		return false
	case h.flags&flagPlaced != 0:
		return h.op == rdma.OpWriteImm && h.size == 0
	case h.op.IsAtomic():
		return h.length == 8 && h.size == atomicPayload
	}
	return true
}

func (qp *queuePair) findTarget(l *link, h *header, need rdma.Access) verdict {
	if qp.attr.Access&need == 0 {
		return qp.reject(verdictAccess, h, errQPRights)
	}
	if (h.op.IsAtomic() || h.op == rdma.OpAtomicWrite) && h.addr%8 != 0 {
		return qp.reject(verdictInvalid, h, errMisaligned)
	}
	var err error
	if qp.target, err = qp.device.keys.Remote(qp.domain, qp, h.key, h.addr, h.length, need); err != nil {
		return qp.reject(verdictAccess, h, err)
	}
	if qp.target.IsPaged() {
		return qp.fetchPages(l, h, need)
	}
	return verdictDone
}

// takeReceive keeps the receive of a UC message that was cut short for the next.
func (qp *queuePair) takeReceive() bool {
	qp.hasReceive = qp.hasReceive || qp.recvQueue.queue.Take(&qp.receive)
	return qp.hasReceive
}

func (qp *queuePair) starve(l *link) answer {
	qp.observeStarving()
	if qp.caps.Type != rdma.RC {
		return qp.drop(verdictNoReceive)
	}
	qp.device.counts.notReady++
	if qp.starvedOn == nil {
		*qp.recvQueue.starved.Push() = qp
	}
	qp.starvedOn = l
	return answer{verdict: verdictNoReceive, value: uint32(qp.attr.RNRDelay / time.Microsecond)}
}

// execute moves the next piece of the message in progress. Only the first frame's
// header counts, since that is the one that was checked.
func (qp *queuePair) execute(payload []byte) verdict {
	m := &qp.message
	offset, size := qp.received, uint32(len(payload))
	if m.flags&flagPlaced != 0 || m.op.IsAtomic() {
		size = m.length
	}
	if size > m.length-offset || size == 0 && m.length > 0 {
		return qp.reject(verdictInvalid, m, errMalformed)
	}
	last := offset+size == m.length
	if m.op.IsSend() {
		if v := qp.deliver(payload, int(offset), int(m.length)); v != verdictDone {
			return v
		}
	} else if err := qp.access(payload, int(offset), int(size), last); err != nil {
		return qp.reject(verdictAccess, m, err)
	}
	if !last || !takesReceive(m.op) {
		qp.device.served++
	}
	if !last {
		qp.received += size
		return verdictDone
	}
	qp.recvPSN, qp.received = qp.recvPSN+1, 0
	if !takesReceive(m.op) {
		return verdictDone
	}
	return qp.finishMessage(m)
}

// access does a piece of a one-sided operation, unless its memory has gone.
func (qp *queuePair) access(payload []byte, offset, size int, last bool) error {
	return qp.target.Touch(offset, size, func(data []byte) {
		switch op, ne := qp.message.op, binary.NativeEndian; {
		case op == rdma.OpRead:
			copy(payload, data)
		case op.IsAtomic():
			ne.PutUint64(payload, memory.Atomic(data, op, ne.Uint64(payload), ne.Uint64(payload[8:])))
		case last:
			memory.PlaceLast(data, payload)
		default:
			copy(data, payload)
		}
	})
}

// deliver puts a piece of a message of this length in the receive that is held.
func (qp *queuePair) deliver(piece []byte, offset, length int) verdict {
	r := &qp.receive
	switch {
	case r.Err != nil:
		return qp.failReceive(rdma.StatusLocalProtection, verdictFault, r.Err)
	case length > r.Buffers.Len():
		return qp.failReceive(rdma.StatusLocalLength, verdictInvalid,
			fmt.Errorf("a message of %d bytes arrived for a buffer of %d", length, r.Buffers.Len()))
	case !r.Buffers.Write(piece, offset):
		return qp.failReceive(rdma.StatusLocalProtection, verdictFault, errLocalRevoked)
	}
	return verdictDone
}

func (qp *queuePair) finishMessage(m *header) verdict {
	if m.op == rdma.OpSendInvalidate {
		if err := qp.device.keys.Invalidate(qp.domain, qp, m.imm); err != nil {
			return qp.reject(verdictInvalid, m, err)
		}
	}
	if qp.completeReceive(m) == nil {
		return verdictFault
	}
	return verdictDone
}

// completeReceive reports a message. If the CQ has overflowed, it fails the QP and returns nil.
func (qp *queuePair) completeReceive(m *header) *rdma.Completion {
	qp.hasReceive = false
	c := qp.recvCQ.queue.Add(m.flags&flagSolicited != 0)
	if c == nil {
		qp.fail(rdma.EventQPFatal, qp.recvCQ.queue.Err())
		return nil
	}
	c.ID, c.Op, c.QPN, c.FromQPN, c.Length = qp.receive.ID, rdma.OpRecv, qp.number, m.from, m.length
	switch m.op {
	case rdma.OpWriteImm:
		c.Op, c.Flags, c.Imm = rdma.OpRecvWriteImm, rdma.HasImm, m.imm
	case rdma.OpSendImm:
		c.Flags, c.Imm = rdma.HasImm, m.imm
	case rdma.OpSendInvalidate:
		c.Flags, c.Imm = rdma.HasInvalidated, m.imm
	}
	if qp.probe.Receive(c.Length) {
		qp.probe.TimeReceive(c, qp.recvCQ.queue.Watch())
	}
	return c
}

// reject refuses a faulty request. That ends an RC connection.
func (qp *queuePair) reject(v verdict, h *header, cause error) verdict {
	kind, count := rdma.EventQPRequestError, &qp.device.counts.invalidRequests
	if v == verdictAccess {
		kind, count = rdma.EventQPAccessError, &qp.device.counts.accessErrors
	}
	if *count++; qp.caps.Type == rdma.RC {
		qp.fail(kind, fmt.Errorf("refused the peer's %v of %d bytes at %#x: %w", h.op, h.length, h.addr, cause))
	}
	return v
}

func (qp *queuePair) failReceive(status rdma.Status, v verdict, cause error) verdict {
	err := fmt.Errorf("receive failed: %v: %w", status, cause)
	qp.endReceive(status, err)
	qp.fail(rdma.EventQPFailed, err)
	return v
}

func (qp *queuePair) endReceive(status rdma.Status, err error) {
	qp.hasReceive = false
	if c := qp.recvCQ.queue.Add(true); c != nil {
		c.ID, c.Op, c.QPN, c.Status, c.Err = qp.receive.ID, rdma.OpRecv, qp.number, status, err
	}
}

func (qp *queuePair) flushReceives() {
	for qp.hasReceive || !qp.shared && qp.takeReceive() {
		qp.endReceive(rdma.StatusFlushed, qp.flushed)
	}
}

func (qp *queuePair) receiveDatagram(l *link, h *header, payload []byte) {
	if h.op > rdma.OpSendImm || h.size != h.length || h.size > maxMTU || h.key != qp.attr.QKey || !qp.takeReceive() {
		qp.device.counts.dropped++
		return
	}
	grh, length := networkHeader(len(payload)), rdma.GRHSize+len(payload)
	if qp.deliver(grh[:], 0, length) != verdictDone || qp.deliver(payload, rdma.GRHSize, length) != verdictDone {
		return
	}
	if c := qp.completeReceive(h); c != nil {
		c.Flags |= rdma.HasGRH
		c.Length, c.FromQPN, c.From = uint32(length), h.from&rdma.Max24, netip.AddrPortFrom(loopback, l.port)
	}
}

// networkHeader returns an InfiniBand global route header from loopback to loopback.
func networkHeader(payloadSize int) (b [rdma.GRHSize]byte) {
	const ipVersion, transportHeader = 6 << 4, 0x1b
	gid := loopback.As16()
	b[0], b[6], b[7] = ipVersion, transportHeader, 1
	binary.BigEndian.PutUint16(b[4:], uint16(payloadSize))
	copy(b[8:], gid[:])
	copy(b[24:], gid[:])
	return b
}
