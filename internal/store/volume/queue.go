package volume

import "slices"

// queue is first in, first out, and reuses its memory.
type queue[T any] struct {
	items []T
	head  int
}

func (q *queue[T]) len() int  { return len(q.items) - q.head }
func (q *queue[T]) front() *T { return &q.items[q.head] }
func (q *queue[T]) all() []T  { return q.items[q.head:] }

func (q *queue[T]) push(item T) {
	if len(q.items) == cap(q.items) && q.head > len(q.items)/2 {
		q.items, q.head = slices.Delete(q.items, 0, q.head), 0
	}
	q.items = append(q.items, item)
}

func (q *queue[T]) pop() {
	clear(q.items[q.head : q.head+1])
	q.head++
}

func (q *queue[T]) pushFront(item T) { q.items = slices.Insert(q.items, q.head, item) }

// promote moves the urgent items to the front, and otherwise keeps the order.
func (q *queue[T]) promote(urgent func(T) bool) {
	first := slices.DeleteFunc(slices.Clone(q.all()), func(item T) bool { return !urgent(item) })
	q.drop(urgent)
	q.items = slices.Insert(q.items, q.head, first...)
}

// drop removes the items for which unwanted is true.
func (q *queue[T]) drop(unwanted func(T) bool) {
	q.items = q.items[:q.head+len(slices.DeleteFunc(q.all(), unwanted))]
}
