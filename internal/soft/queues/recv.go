package queues

import (
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/soft/memory"
)

// Receive is a posted receive request.
type Receive struct {
	ID      uint64
	Buffers memory.List
	Err     error // a bad span, to be reported when a message needs it
}

// RecvQueue is a QP's own receive queue, or that of an SRQ.
type RecvQueue struct {
	entries  rdma.Queue[Receive]
	capacity int
	keys     *memory.Table
	domain   memory.Domain
}

// NewRecvQueue returns a queue for buffers of one protection domain.
func NewRecvQueue(capacity int, keys *memory.Table, domain memory.Domain) *RecvQueue {
	return &RecvQueue{capacity: capacity, keys: keys, domain: domain}
}

// Len returns the number of receives queued.
func (q *RecvQueue) Len() int { return q.entries.Len() }

// Post queues receives until the queue is full, and returns how many.
func (q *RecvQueue) Post(wrs []rdma.RecvWR) (int, error) {
	for i := range wrs {
		if q.entries.Len() >= q.capacity {
			return i, errRecvQueueFull
		}
		r := q.entries.Push()
		r.ID = wrs[i].ID
		r.Err = q.keys.Local(&r.Buffers, q.domain, wrs[i].Spans, rdma.LocalWrite)
	}
	return len(wrs), nil
}

var errRecvQueueFull = rdma.Errorf(rdma.ErrQueueFull, "the receive queue is full; wait for receives to complete, or raise MaxRecvs")

// Take moves the oldest receive to r, or returns false if there is none.
func (q *RecvQueue) Take(r *Receive) bool {
	if q.entries.Len() == 0 {
		return false
	}
	// A swap leaves each side with scatter storage of its own.
	front := q.entries.Front()
	*r, *front = *front, *r
	q.entries.Pop()
	return true
}

// Clear drops every receive.
func (q *RecvQueue) Clear() { q.entries = rdma.Queue[Receive]{} }
