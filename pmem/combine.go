package pmem

import "sync"

// combiner is group commit. A caller that finds nobody at work does its own item at
// once. Those that arrive meanwhile are done together, by the first of them.
type combiner[T any] struct {
	run func(items []T) // one call at a time

	mu            sync.Mutex
	busy          bool
	waiting, idle group[T]
}

type group[T any] struct {
	items []T
	wakes []chan bool // told whether to lead
}

var wakes = sync.Pool{New: func() any { return make(chan bool, 1) }}

// do returns once run has had item.
func (c *combiner[T]) do(item T) {
	wake := wakes.Get().(chan bool)
	defer wakes.Put(wake)
	c.mu.Lock()
	c.waiting.items, c.waiting.wakes = append(c.waiting.items, item), append(c.waiting.wakes, wake)
	if c.busy {
		if c.mu.Unlock(); !<-wake {
			return
		}
		c.mu.Lock()
	}
	g := c.waiting
	c.busy, c.waiting = true, c.idle
	c.mu.Unlock()

	c.run(g.items)
	for _, follower := range g.wakes[1:] {
		follower <- false
	}
	clear(g.items)

	c.mu.Lock()
	defer c.mu.Unlock()
	c.idle = group[T]{g.items[:0], g.wakes[:0]}
	if c.busy = len(c.waiting.wakes) > 0; c.busy {
		c.waiting.wakes[0] <- true
	}
}
