package queues

import "github.com/farwire/farwire/internal/rdma"

// SendSlots counts the places of a send queue that are in use. As on a NIC, a
// request keeps its place until the program polls its completion or a later one's.
type SendSlots struct {
	// Requests since the QP was made. They wrap, and only differences matter.
	posted, ended, freed uint32
}

// Used returns how many places are taken.
func (s *SendSlots) Used() int { return int(s.posted - s.freed) }

// Take gives places to new requests.
func (s *SendSlots) Take(n int) { s.posted += uint32(n) }

// Skip ends the oldest request without a completion. It alone needs no latch of the send CQ's.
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
