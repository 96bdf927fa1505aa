package transport

import (
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/soft/core"
	"github.com/farwire/farwire/internal/soft/memory"
)

// This file is what the responders of both modes share, beyond the core.

// syndromes are how RoCE says each of the core's reasons.
var syndromes = [...]wire.Syndrome{
	core.Fault: wire.NakRemoteOp, core.Invalid: wire.NakInvalidRequest, core.Denied: wire.NakRemoteAccess, core.Mismatch: wire.NakMismatch,
}

func notice(traits wire.Traits, imm uint32, solicited bool) core.Notice {
	n := core.Notice{Imm: imm, Solicited: solicited}
	switch {
	case traits.Has(wire.HasImm):
		n.Flags = rdma.HasImm
	case traits.Has(wire.HasIETH):
		n.Flags = rdma.HasInvalidated
	}
	return n
}

// Resume implements core.Carrier.
func (qp *QP) Resume(now rdma.Time) {
	if x := qp.ext; x != nil && len(x.parser.partial) > 0 {
		x.resumeRequests(now)
	} else {
		qp.std.resume(now)
	}
}

// Replenished implements core.Carrier. In standard mode the requester asks again by itself.
func (qp *QP) Replenished(now rdma.Time) bool {
	x := qp.ext
	if x == nil || !x.parser.needsReceive {
		return false
	}
	x.parser.needsReceive = false
	x.resumeRequests(now)
	return true
}

func atomicOp(opcode wire.Opcode) rdma.Op {
	if opcode == wire.CompareSwap {
		return rdma.OpCompareSwap
	}
	return rdma.OpFetchAdd
}

// refuse stops the responder. The QP fails when the peer is told, which is after
// the responses to earlier requests.
func (qp *QP) refuse(r *core.Refusal) {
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

func needsReceive(traits wire.Traits) bool { return traits.Has(wire.Send | wire.HasImm) }

// readBacked returns a copy of part of a backed Buffer, which lasts until the next
// call, or nil if that memory has gone.
func (e *Engine) readBacked(source *memory.Buffer, offset, length int) []byte {
	if source.Touch(offset, length, func(data []byte) { e.bounce = append(e.bounce[:0], data...) }) != nil {
		return nil
	}
	return e.bounce
}
