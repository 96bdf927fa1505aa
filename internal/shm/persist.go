//go:build linux

package shm

import (
	"encoding/binary"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/soft/core"
)

// Flush, Atomic Write and Verify each take one frame, and are always served. One that
// cannot finish at once gets verdictPending, which puts out of order the frames after
// it. The lane moves on, and the requester sends them again when it is invited. So does
// any request whose pages are slow to come from their file.

// The payload of these frames: the word or the range's length, then whether a hash
// is expected, then that hash. A Verify's own hash comes back at the start.
const (
	expectsAt      = 8
	expectedAt     = 16
	persistPayload = expectedAt + rdma.HashSize
)

func isPersistence(op rdma.Op) bool { return op >= rdma.OpFlush && op <= rdma.OpVerify }

func putPersistence(payload []byte, r *core.Request) {
	operand := uint64(r.RLength)
	if r.Op == rdma.OpAtomicWrite {
		operand = r.SwapAdd
	}
	clear(payload)
	binary.NativeEndian.PutUint64(payload, operand)
	payload[expectsAt] = byte(copy(payload[expectedAt:], r.Inline))
}

// persistence carries out a request, or looks at how it is getting on.
func (qp *queuePair) persistence(l *link, h *header, payload []byte) answer {
	if qp.Type != rdma.RC || h.offset != 0 || len(payload) != persistPayload {
		return qp.refuse(l, malformed(h))
	}
	qp.device.served++
	var refused *core.Refusal
	switch operand := binary.NativeEndian.Uint64(payload); {
	case qp.Slow != nil:
	case h.op == rdma.OpAtomicWrite:
		_, refused = qp.RunAtomic(h.op, h.key, h.addr, operand, 0)
	case operand > core.MaxMessage:
		refused = malformed(h)
	case h.op == rdma.OpFlush:
		refused = qp.RunFlush(h.key, h.addr, uint32(operand), h.imm)
	default:
		if refused = qp.RunVerify(h.key, h.addr, uint32(operand)); refused == nil && qp.Slow.Hashing() {
			qp.keepHashing(qp.Slow)
		}
	}
	switch s := qp.Slow; {
	case s != nil && !s.Finished:
		return qp.postpone(l)
	case s != nil:
		var expect, sum []byte
		if payload[expectsAt] != 0 {
			expect = payload[expectedAt:]
		}
		sum, refused = qp.EndSlow(expect)
		copy(payload, sum)
	}
	if refused != nil {
		return qp.refuse(l, refused)
	}
	qp.recvPSN++
	return answer{}
}

func (qp *queuePair) keepHashing(s *core.Slow) {
	d := qp.device
	d.workers.Go(func() {
		for more := true; more; d.Unlock() {
			d.LockLast()
			if more = qp.Slow == s && qp.Receiving(); more {
				qp.HashSome()
				if more = !s.Finished; !more {
					qp.inviteBack()
				}
			}
		}
	})
}

func (qp *queuePair) postpone(l *link) answer {
	qp.waitingOn = l
	return answer{verdict: verdictPending}
}

// Resume implements core.Carrier.
func (qp *queuePair) Resume(rdma.Time) { qp.inviteBack() }

// Replenished implements core.Carrier. It spares the requester its RNR delay.
func (qp *queuePair) Replenished(rdma.Time) bool { return qp.Slow == nil && qp.inviteBack() }

func (qp *queuePair) inviteBack() bool {
	l := qp.waitingOn
	if qp.waitingOn = nil; l != nil {
		l.sendControl(header{kind: frameResume, to: qp.Attrs.PeerQPN, from: qp.QPN}, nil, nil)
	}
	return l != nil
}
