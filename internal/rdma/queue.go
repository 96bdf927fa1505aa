package rdma

// Queue is a first-in, first-out ring that grows on demand, so that memory
// follows use and not the limit. Every entry has an index that counts up from
// zero and never changes. Slots are reused without being cleared, which lets
// entries keep their buffers.
type Queue[T any] struct {
	slots      []T // the length is a power of two
	head, tail uint64
}

// Len returns the number of entries.
func (q *Queue[T]) Len() int { return int(q.tail - q.head) }

// Head returns the index of the oldest entry.
func (q *Queue[T]) Head() uint64 { return q.head }

// Tail returns the index that the next entry will have.
func (q *Queue[T]) Tail() uint64 { return q.tail }

// At returns the entry with this index. The pointer is valid until the next Push.
func (q *Queue[T]) At(index uint64) *T { return &q.slots[index&uint64(len(q.slots)-1)] }

// Front returns the oldest entry.
func (q *Queue[T]) Front() *T { return q.At(q.head) }

// Back returns the newest entry.
func (q *Queue[T]) Back() *T { return q.At(q.tail - 1) }

// Push adds an entry, which holds whatever its slot last held.
func (q *Queue[T]) Push() *T {
	if q.Len() == len(q.slots) {
		q.grow()
	}
	q.tail++
	return q.Back()
}

// Pop removes the oldest entry.
func (q *Queue[T]) Pop() { q.head++ }

// PopBack removes the newest entry.
func (q *Queue[T]) PopBack() { q.tail-- }

func (q *Queue[T]) grow() {
	slots := make([]T, max(2*len(q.slots), 1))
	for i := q.head; i < q.tail; i++ {
		slots[i&uint64(len(slots)-1)] = *q.At(i)
	}
	q.slots = slots
}
