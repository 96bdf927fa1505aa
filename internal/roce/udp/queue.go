package udp

import (
	"sync"
	"sync/atomic"
)

const (
	queueBytes     = 256 << 10
	queueDatagrams = 1024
)

// queue passes datagrams from goroutines that read to the caller of Receive.
// One half fills while the caller uses the other; both grow with use.
type queue struct {
	pending atomic.Bool // the filling half holds something

	mu             sync.Mutex
	room           sync.Cond
	filling, taken queueHalf
	closed         bool
}

type queueHalf struct {
	datagrams []Datagram
	bytes     []byte
}

func newQueue() *queue {
	q := new(queue)
	q.room.L = &q.mu
	return q
}

// put copies d in. When the queue is full it fails, or waits if asked to.
func (q *queue) put(d Datagram, wait bool) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	h := &q.filling
	for len(h.datagrams) == queueDatagrams || len(h.bytes)+len(d.Data) > queueBytes {
		if !wait || q.closed {
			return false
		}
		q.room.Wait()
	}
	start := len(h.bytes)
	h.bytes = append(h.bytes, d.Data...)
	d.Data = h.bytes[start:len(h.bytes):len(h.bytes)]
	h.datagrams = append(h.datagrams, d)
	q.pending.Store(true)
	return true
}

// take empties the queue. Its result is valid until the next call.
func (q *queue) take() []Datagram {
	if !q.pending.Load() {
		return nil
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.taken, q.filling = q.filling, queueHalf{q.taken.datagrams[:0], q.taken.bytes[:0]}
	q.pending.Store(false)
	q.room.Broadcast()
	return q.taken.datagrams
}

// close ends every wait for room.
func (q *queue) close() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.closed = true
	q.room.Broadcast()
}
