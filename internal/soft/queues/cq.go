// Package queues holds the completion and receive queues of a software device, and
// the places of its send queues. It does no I/O.
package queues

import (
	"github.com/farwire/farwire/internal/estats"
	"github.com/farwire/farwire/internal/rdma"
)

type arming uint8

const (
	disarmed arming = iota
	armedSolicited
	armedAll
)

type entry struct {
	rdma.Completion
	// Polling a send's completion frees its queue's places up to this count.
	slots *SendSlots
	frees uint32
}

// CQ is a completion queue. Callers hold its Latch.
type CQ struct {
	Latch
	entries  rdma.Queue[entry]
	capacity int
	err      error
	armed    arming
	notify   func()
	owner    any
	onEvent  func(rdma.Event)
	watch    estats.Watch
	timing   bool

	// While there are Waiters, OnAdd is called for each completion and on overflow.
	Waiters int32
	OnAdd   func()
}

// NewCQ returns a queue that reports its overflow to onEvent, with owner.
func NewCQ(capacity int, owner any, onEvent func(rdma.Event)) *CQ {
	return &CQ{capacity: capacity, owner: owner, onEvent: onEvent}
}

// Len returns the number of completions queued.
func (q *CQ) Len() int { return q.entries.Len() }

// Err returns the error that follows the queued completions, if there is one.
func (q *CQ) Err() error { return q.err }

// Ready reports whether Poll would return completions or an error.
func (q *CQ) Ready() bool { return q.entries.Len() > 0 || q.err != nil }

// Add returns a zeroed completion for the caller to fill, or nil if the queue
// has overflowed. urgent is for failures and solicited receives.
func (q *CQ) Add(urgent bool) *rdma.Completion {
	var c *rdma.Completion
	switch {
	case q.err != nil:
		return nil
	case q.entries.Len() < q.capacity:
		c = &q.entries.Push().Completion
		*c = rdma.Completion{}
	default:
		q.err = rdma.Errorf(rdma.ErrOverflow,
			"the completion queue overflowed its %d entries; poll sooner, or give it room for all outstanding requests", q.capacity)
		q.onEvent(rdma.Event{Kind: rdma.EventCQOverflow, Owner: q.owner, Err: q.err})
		urgent = true
	}
	if q.armed == armedAll || q.armed == armedSolicited && urgent {
		q.armed = disarmed
		q.notify()
	}
	if q.Waiters > 0 {
		q.OnAdd()
	}
	return c
}

// Poll moves the oldest completions to out.
func (q *CQ) Poll(out []rdma.Completion) (int, error) {
	if q.entries.Len() == 0 {
		return 0, q.err
	}
	n := min(len(out), q.entries.Len())
	for i := range n {
		e := q.entries.Front()
		if out[i] = e.Completion; e.slots != nil {
			e.slots.free(e.frees)
			e.slots = nil
		}
		q.entries.Pop()
	}
	if q.timing && q.mu == nil {
		q.EndTiming()
	}
	return n, nil
}

// Arm has notify called once, for the next completion that is wanted.
func (q *CQ) Arm(solicitedOnly bool, notify func()) {
	q.notify = notify
	if solicitedOnly {
		q.armed = max(q.armed, armedSolicited)
	} else {
		q.armed = armedAll
	}
}

// Armed reports whether a program waits to be notified.
func (q *CQ) Armed() bool { return q.armed != disarmed }

// Resize changes the capacity.
func (q *CQ) Resize(capacity int) error {
	if q.err != nil {
		return q.err
	}
	if capacity < q.entries.Len() {
		return rdma.Errorf(rdma.ErrInvalid, "the queue holds %d completions, more than the %d asked for; poll first", q.entries.Len(), capacity)
	}
	q.capacity = capacity
	return nil
}

// Close drops what is queued. Poll then fails with rdma.ErrClosed.
func (q *CQ) Close() {
	q.entries, q.armed, q.timing = rdma.Queue[entry]{}, disarmed, false
	q.err = rdma.Errorf(rdma.ErrClosed, "the CQ is closed")
}
