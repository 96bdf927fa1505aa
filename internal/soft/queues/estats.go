package queues

import "github.com/farwire/farwire/internal/estats"

// Watch returns what times the wait of the newest completion.
func (q *CQ) Watch() *estats.Watch {
	q.watch.Added = q.entries.Tail()
	return &q.watch
}
