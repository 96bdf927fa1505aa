package queues

import "github.com/farwire/farwire/internal/estats"

// Watch returns what times the wait of the newest completion.
func (q *CQ) Watch() *estats.Watch {
	q.watch.Added, q.timing = q.entries.Tail(), true
	return &q.watch
}

// Timing reports whether a completion is being timed. If the latch is shared, Poll then needs EndTiming after it.
func (q *CQ) Timing() bool { return q.timing }

// EndTiming tells their QPs that completions have been polled, so it needs the locks of those too.
func (q *CQ) EndTiming() {
	q.watch.Polled(q.entries.Head())
	q.timing = q.entries.Head() < q.watch.Added
}
