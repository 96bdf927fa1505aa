package transport

import (
	"container/heap"
	"time"

	"github.com/farwire/farwire/internal/rdma"
)

// timerHeap orders QPs by deadline. A deadline only ever moves earlier: a QP
// woken too soon sets it again, which keeps the heap off the per-packet path.
type timerHeap []*QP

func (h timerHeap) Len() int           { return len(h) }
func (h timerHeap) Less(i, j int) bool { return h[i].deadline < h[j].deadline }

func (h timerHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].timerIndex, h[j].timerIndex = int32(i), int32(j)
}

func (h *timerHeap) Push(x any) {
	qp := x.(*QP)
	qp.timerIndex = int32(len(*h))
	*h = append(*h, qp)
}

func (h *timerHeap) Pop() any {
	last := len(*h) - 1
	qp := (*h)[last]
	(*h)[last], *h = nil, (*h)[:last]
	qp.deadline = rdma.Never
	return qp
}

// wakeAt has handleTimeout called no later than t.
func (qp *QP) wakeAt(t rdma.Time) {
	if t < qp.deadline {
		qp.setDeadline(t)
	}
}

func (qp *QP) setDeadline(t rdma.Time) {
	queued := qp.deadline != rdma.Never
	qp.deadline = t
	if queued {
		heap.Fix(&qp.engine.timers, int(qp.timerIndex))
	} else {
		heap.Push(&qp.engine.timers, qp)
	}
}

func (qp *QP) stopTimer() {
	if qp.deadline != rdma.Never {
		heap.Remove(&qp.engine.timers, int(qp.timerIndex))
	}
}

// NextDeadline returns when HandleTimeout next has work, or rdma.Never.
func (e *Engine) NextDeadline() rdma.Time {
	if len(e.timers) == 0 {
		return rdma.Never
	}
	return e.timers[0].deadline
}

// HandleTimeout runs the timers that are due. Give the engine waiting packets
// first, or it will resend what they acknowledge.
func (e *Engine) HandleTimeout(now rdma.Time) {
	for len(e.timers) > 0 && e.timers[0].deadline <= now {
		qp := heap.Pop(&e.timers).(*QP)
		if qp.handleTimeout(now); qp.deadline <= now {
			e.overdue++
			qp.setDeadline(now + 1) // a slip in a timer must not hang the device
		}
	}
}

// roundTrip estimates a round trip and its variation, as TCP does.
type roundTrip struct{ smoothed, variation time.Duration }

func (r *roundTrip) add(sample time.Duration) {
	sample = max(sample, 1)
	if r.smoothed == 0 {
		r.smoothed, r.variation = sample, sample/2
		return
	}
	r.variation += ((r.smoothed - sample).Abs() - r.variation) / 4
	r.smoothed += (sample - r.smoothed) / 8
}

func (r *roundTrip) timeout() time.Duration { return r.smoothed + 4*r.variation }

// pacer spaces batches out to a rate.
type pacer struct{ next rdma.Time }

// pacingBurst is how much sending time one batch may hold. Waking for each
// packet would cost more than sending it.
const pacingBurst = 250 * time.Microsecond

// maxPacingGap bounds the wait after a batch. A pause of either host makes for a
// round trip of seconds and so a tiny rate, which only sending again can correct.
const maxPacingGap = 100 * time.Millisecond

// open limits b to one burst, or returns false and wakes qp when one is due.
func (p *pacer) open(now rdma.Time, rate float64, qp *QP, b *batch) bool {
	if rate == 0 {
		return true
	}
	if now < p.next {
		qp.wakeAt(p.next)
		return false
	}
	b.limit = min(b.limit, int(rate*pacingBurst.Seconds()))
	return true
}

func (p *pacer) sent(now rdma.Time, rate float64, bytes int) {
	if rate != 0 {
		// A late wake-up is made up for, by one burst at most.
		p.next = max(p.next, now.Add(-pacingBurst)).Add(time.Duration(min(float64(bytes)/rate*1e9, float64(maxPacingGap))))
	}
}
