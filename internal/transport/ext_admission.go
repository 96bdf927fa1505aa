package transport

import (
	"cmp"
	"slices"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/wire"
)

// admission shares the socket buffer among those that send in bulk. Dividing it
// among all of an incast would leave each too little to fill a batch, so a few at a
// time hold a share, and the rest wait their turn with a window of zero.
type admission struct {
	budget  int // bytes
	holders []*QP
	waiting []*QP
	sweptAt rdma.Time
}

type turnState uint8

const (
	turnNone turnState = iota
	turnHolding
	turnWaiting
)

// turn is a QP's place in the admission.
type turn struct {
	state    turnState
	used     int
	activeAt rdma.Time
}

const (
	// initialGrant is the window of a sender that holds no share.
	initialGrant = 32 << 10
	minShare     = 64 << 10
	turnBytes    = 512 << 10
	// A holder that is silent for this long has no use for its share.
	holderIdle  = 10 * time.Millisecond
	sweepPeriod = time.Millisecond
)

func (a *admission) isFull() bool { return len(a.holders) >= max(a.budget/minShare, 1) }

// window returns what qp's peer may have in flight.
func (a *admission) window(qp *QP) int {
	switch {
	case qp.ext.turn.state == turnHolding:
		return a.budget / len(a.holders)
	case qp.ext.turn.state == turnWaiting:
		return 0
	}
	return a.newcomerWindow()
}

func (a *admission) newcomerWindow() int {
	if a.isFull() {
		return min(initialGrant, a.budget)
	}
	return a.budget / (len(a.holders) + 1)
}

// note takes a packet from qp's peer, which says whether it has more to send.
func (a *admission) note(now rdma.Time, qp *QP, backlog bool, f *wire.Frames) {
	t := &qp.ext.turn
	switch {
	case t.state == turnNone && !backlog:
		return
	case t.state == turnNone && !a.isFull():
		a.admit(now, qp)
	case t.state == turnNone:
		a.enqueue(qp)
	case t.state == turnHolding && f.ChunkCount > 0:
		t.used, t.activeAt = t.used+f.Chunks[0].Length, now
		if len(a.waiting) > 0 && (!backlog || t.used >= turnBytes) {
			if a.leave(qp); backlog {
				a.enqueue(qp)
			}
		}
	}
	if now.Sub(a.sweptAt) >= cmp.Or(qp.engine.config.Tuning.TimerFloor, sweepPeriod) {
		a.sweep(now)
	}
	for len(a.waiting) > 0 && !a.isFull() {
		next := a.waiting[0]
		a.waiting = slices.Delete(a.waiting, 0, 1)
		a.admit(now, next)
		next.ackSoon()
	}
}

func (a *admission) admit(now rdma.Time, qp *QP) {
	qp.ext.turn = turn{state: turnHolding, activeAt: now}
	a.holders = append(a.holders, qp)
}

func (a *admission) enqueue(qp *QP) {
	qp.engine.Counters[TurnsWaited]++
	qp.ext.turn.state = turnWaiting
	a.waiting = append(a.waiting, qp)
	qp.ackSoon()
}

func (a *admission) leave(qp *QP) {
	isQP := func(other *QP) bool { return other == qp }
	switch qp.ext.turn.state {
	case turnHolding:
		a.holders = slices.DeleteFunc(a.holders, isQP)
	case turnWaiting:
		a.waiting = slices.DeleteFunc(a.waiting, isQP)
	}
	qp.ext.turn.state = turnNone
}

func (a *admission) sweep(now rdma.Time) {
	a.sweptAt = now
	for i := len(a.holders) - 1; i >= 0; i-- {
		if qp := a.holders[i]; now.Sub(qp.ext.turn.activeAt) > cmp.Or(qp.engine.config.Tuning.TimerFloor, holderIdle)+2*qp.ext.recovery.rtt.smoothed {
			a.leave(qp)
		}
	}
}

// grantSpan is about how long a receiver leaves its socket unread. Bytes on a
// longer path than that are mostly on the wire, and not in the buffer.
const grantSpan = 500 * time.Microsecond

// grantedWindow returns the receiver's bound on our bytes in flight.
func (qp *QP) grantedWindow() int {
	r := &qp.ext.recovery
	return int(min(int64(r.window)*int64(1+r.minRTT/grantSpan), streamWindow))
}
