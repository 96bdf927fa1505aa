package queues

import (
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/soft/memory"
)

// Waiter is a QP that has found an SRQ empty.
type Waiter interface {
	// Invite says that there is a receive now, and reports whether the QP means to use it.
	Invite() bool
}

// SRQ is a shared receive queue. Callers hold its Latch, but for Take.
type SRQ struct {
	Latch
	RecvQueue
	limit   int
	onLimit func()
	starved rdma.Queue[Waiter]
}

// NewSRQ returns a queue that calls onLimit when the limit set by SetLimit is crossed.
func NewSRQ(capacity int, keys *memory.Table, domain memory.Domain, onLimit func()) *SRQ {
	return &SRQ{RecvQueue: *NewRecvQueue(capacity, keys, domain), onLimit: onLimit}
}

// Take moves the oldest receive to r. If there is none, waiter joins the starved, unless it is nil.
func (q *SRQ) Take(r *Receive, waiter Waiter) bool {
	q.Lock()
	ok := q.RecvQueue.Take(r)
	if ok && q.Len() < q.limit {
		q.limit = 0
		q.onLimit()
	} else if !ok && waiter != nil {
		*q.starved.Push() = waiter
	}
	q.Unlock()
	return ok
}

// NextStarved removes the QP that has waited longest, if there is a receive for it.
func (q *SRQ) NextStarved() (waiter Waiter) {
	if q.starved.Len() > 0 && q.Len() > 0 {
		waiter, *q.starved.Front() = *q.starved.Front(), nil
		q.starved.Pop()
	}
	return waiter
}

// SetLimit arms onLimit, once. Zero disarms it.
func (q *SRQ) SetLimit(limit int) error {
	if err := rdma.CheckRange("the limit", limit, 0, q.capacity); err != nil {
		return err
	}
	q.limit = limit
	return nil
}

// Resize changes the capacity.
func (q *SRQ) Resize(capacity int) error {
	if need := max(q.Len(), q.limit); capacity < need {
		return rdma.Errorf(rdma.ErrInvalid, "MaxRecvs is %d; the receives queued and the limit need %d", capacity, need)
	}
	q.capacity = capacity
	return nil
}
