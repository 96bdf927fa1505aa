package queues

import "github.com/farwire/farwire/internal/rdma"

// SendSlots counts the places of a send queue that are in use. As on a NIC, a
// request keeps its place until the program polls its completion or a later one's.
type SendSlots struct {
	// Requests since the QP was made. They wrap, and only differences matter.
	posted, ended, freed uint32
}

var errSendQueueFull = rdma.Errorf(rdma.ErrQueueFull, "the send queue is full: a request keeps its place until its completion, "+
	"or a later one's, is polled; poll sooner, signal more requests, or raise MaxSends")

// Used returns how many places are taken.
func (s *SendSlots) Used() int { return int(s.posted - s.freed) }

// Admit returns how many of wrs a QP with this many places can take, and why not the next.
func (s *SendSlots) Admit(wrs []rdma.SendWR, places int, attr *rdma.QPAttr) (n int, err error) {
	n, err = rdma.CheckPost(wrs, attr)
	if room := places - s.Used(); room < n {
		return room, errSendQueueFull
	}
	return n, err
}

// Take gives places to requests that Admit has let in.
func (s *SendSlots) Take(n int) { s.posted += uint32(n) }

// Skip ends the oldest request without a completion.
func (s *SendSlots) Skip() { s.ended++ }

// Complete ends the oldest request, and is otherwise like [CQ.Add].
func (s *SendSlots) Complete(q *CQ, urgent bool) *rdma.Completion {
	s.ended++
	c := q.Add(urgent)
	if c != nil {
		last := q.entries.Back()
		last.slots, last.frees = s, s.ended
	}
	return c
}

// Reset frees every place. Completions that are still queued will free no more.
func (s *SendSlots) Reset() { s.ended, s.freed = s.posted, s.posted }

func (s *SendSlots) free(upTo uint32) {
	if int32(upTo-s.freed) > 0 {
		s.freed = upTo
	}
}
