//go:build linux

package shm

import (
	"encoding/binary"
	"net/netip"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/soft/core"
)

// responder is the state of a QP's receiving half. Moving to StateReset zeroes it.
type responder struct {
	recvPSN   uint32
	received  uint32 // bytes of the message in progress; zero between messages
	message   header // its first frame
	waitingOn *link  // where to say that a receive has been posted, or a slow request has finished
	permitsOn *link  // where permits have been given
}

func (qp *queuePair) isPeer(l *link, qpn uint32) bool {
	return qp.Attrs.PeerQPN == qpn && qp.Attrs.Path.Peer.Port() == l.port
}

func (h *header) notice() core.Notice {
	n := core.Notice{Imm: h.imm, Solicited: h.flags&flagSolicited != 0}
	switch h.op {
	case rdma.OpSendImm, rdma.OpWriteImm:
		n.Flags = rdma.HasImm
	case rdma.OpSendInvalidate:
		n.Flags = rdma.HasInvalidated
	}
	return n
}

// takeWholeSend is a short cut through respond for the commonest frame: an RC Send
// in one piece, for the QP that had the last frame. It declines anything else.
func (qp *queuePair) takeWholeSend(l *link, h *header, payload []byte) bool {
	if h.kind != frameRC || h.op > rdma.OpSendImm || h.size != h.length || h.offset|qp.received != 0 || h.psn != qp.recvPSN ||
		h.to != qp.QPN || qp.Type != rdma.RC || qp.Attrs.State != rdma.StateRTS || qp.Slow != nil || !qp.isPeer(l, h.from) ||
		!qp.ReceiveWhole(payload, h.notice()) {
		return false
	}
	qp.recvPSN++
	return true
}

// respond carries out one frame of a request.
func (qp *queuePair) respond(l *link, h *header, payload []byte) (a answer) {
	if !qp.Receiving() || h.kind != requestKind(qp.Type) || h.kind != frameUD && !qp.isPeer(l, h.from) {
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
	qp.NoteRequest()
	if s := qp.Slow; s != nil && s.Paging() {
		if !s.Finished {
			return qp.postpone(l)
		}
		if _, refused := qp.EndSlow(nil); refused != nil {
			return qp.refuse(l, refused)
		}
	}
	if isPersistence(h.op) {
		return qp.persistence(l, h, payload)
	}
	if h.offset == 0 {
		if a = qp.begin(l, h, payload); a.verdict != verdictDone {
			return a
		}
	}
	if refused := qp.execute(payload); refused != nil {
		return qp.refuse(l, refused)
	}
	return a
}

func (qp *queuePair) drop(v verdict) answer {
	qp.device.counts.dropped++
	return answer{verdict: v}
}

// begin checks the first frame of a message, and finds its memory. An atomic needs no more.
func (qp *queuePair) begin(l *link, h *header, payload []byte) (a answer) {
	var refused *core.Refusal
	switch ne := binary.NativeEndian; {
	case !qp.wellFormed(h):
		refused = malformed(h)
	case h.op.IsSend():
		qp.BeginSend()
	case h.op.IsWrite():
		refused = qp.BeginWrite(h.key, h.addr, h.length)
	case h.op == rdma.OpRead:
		refused = qp.Open(h.op, h.key, h.addr, h.length)
	default:
		var original uint64
		if original, refused = qp.RunAtomic(h.op, h.key, h.addr, ne.Uint64(payload), ne.Uint64(payload[8:])); refused == nil {
			ne.PutUint64(payload, original)
		}
	}
	if refused != nil {
		return qp.refuse(l, refused)
	}
	if takesReceive(h.op) && !qp.TakeReceive() {
		return qp.starve(l)
	}
	qp.message = *h
	if h.flags&flagPlaced != 0 {
		a.value = uint32(qp.SureReceives())
	} else if entry, _ := qp.Inbound.Target.Region(); h.flags&flagWantPermit != 0 && !h.op.IsSend() && entry != nil {
		a = qp.permit(l, entry)
	}
	return a
}

func (qp *queuePair) wellFormed(h *header) bool {
	switch {
	case h.op > rdma.OpFetchAdd, qp.Slow != nil, uint64(h.length) > core.MaxMessage,
		qp.Type == rdma.UC && (h.op.AwaitsResponse() || h.op == rdma.OpSendInvalidate):
		return false
	case h.flags&flagPlaced != 0:
		return h.op == rdma.OpWriteImm && h.size == 0
	case h.op.IsAtomic():
		return h.length == 8 && h.size == atomicPayload
	}
	return true
}

func malformed(h *header) *core.Refusal {
	return core.InvalidRequest("a malformed %v of %d bytes", h.op, h.length)
}

func (qp *queuePair) starve(l *link) answer {
	qp.observeStarving()
	if qp.Type != rdma.RC {
		return qp.drop(verdictNoReceive)
	}
	qp.device.counts.notReady++
	qp.waitingOn = l
	return answer{verdict: verdictNoReceive, value: uint32(qp.Attrs.RNRDelay / time.Microsecond)}
}

// execute moves the next piece of the message in progress. Only the first frame's
// header counts, since that is the one that was checked.
func (qp *queuePair) execute(payload []byte) (refused *core.Refusal) {
	m := &qp.message
	offset, size := qp.received, uint32(len(payload))
	if m.flags&flagPlaced != 0 || m.op.IsAtomic() {
		size = m.length
	}
	switch {
	case size > m.length-offset || size == 0 && m.length > 0:
		return malformed(m)
	case m.flags&flagPlaced != 0:
		qp.Placed()
	case m.op <= rdma.OpWriteImm:
		if refused = qp.Place(payload); refused != nil {
			return refused
		}
	case m.op == rdma.OpRead:
		if err := qp.Inbound.Target.Touch(int(offset), int(size), func(data []byte) { copy(payload, data) }); err != nil {
			return core.Deny(m.op, m.addr, int(m.length), err)
		}
	}
	delivered := false
	if qp.received += size; qp.received == m.length {
		if qp.recvPSN, qp.received = qp.recvPSN+1, 0; m.op <= rdma.OpWriteImm {
			delivered, refused = qp.Finish(m.notice())
		}
	}
	if !delivered {
		qp.device.served++
	}
	return refused
}

// refuse answers a request that the core has not carried out. That ends an RC connection.
func (qp *queuePair) refuse(l *link, r *core.Refusal) answer {
	switch {
	case r == core.AwaitingPages:
		return qp.postpone(l)
	case r.Event == rdma.EventQPAccessError:
		qp.device.counts.accessErrors++
	case r.Event == rdma.EventQPRequestError:
		qp.device.counts.invalidRequests++
	}
	if qp.Type == rdma.RC {
		qp.Fail(r.Event, r.Err)
	} else {
		qp.Drop(r)
	}
	return answer{verdict: verdicts[r.Reason]}
}

func (qp *queuePair) receiveDatagram(l *link, h *header, payload []byte) {
	refused := core.NoReceive
	if h.op <= rdma.OpSendImm && h.size == h.length && h.size <= maxMTU {
		refused = qp.ReceiveDatagram(&core.Datagram{
			Notice: h.notice(), QKey: h.key, FromQPN: h.from & rdma.Max24, From: netip.AddrPortFrom(loopback, l.port),
			Header: networkHeader(len(payload)),
		}, payload)
	}
	if refused != nil {
		qp.device.counts.dropped++
		qp.Drop(refused)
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
