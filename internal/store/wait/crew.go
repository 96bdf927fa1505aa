package wait

import "sync"

// maxIdle bounds the goroutines that a burst leaves behind.
const maxIdle = 16

// Crew runs tasks on goroutines that it keeps, because growing the stack of a
// new one costs as much as a small call does. The zero value is ready to use.
type Crew struct {
	all sync.WaitGroup

	mu     sync.Mutex
	idle   []chan func()
	closed bool
}

// Go starts a task at once.
func (c *Crew) Go(task func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if last := len(c.idle) - 1; last >= 0 {
		c.idle[last] <- task
		c.idle = c.idle[:last]
		return
	}
	c.all.Add(1)
	go c.work(task)
}

func (c *Crew) work(task func()) {
	defer c.all.Done()
	for next := make(chan func(), 1); task != nil; task = <-next {
		task()
		c.mu.Lock()
		if c.closed || len(c.idle) == maxIdle {
			c.mu.Unlock()
			return
		}
		c.idle = append(c.idle, next)
		c.mu.Unlock()
	}
}

// Close waits for the tasks, and for any that they start.
func (c *Crew) Close() {
	c.mu.Lock()
	for _, next := range c.idle {
		close(next)
	}
	c.idle, c.closed = nil, true
	c.mu.Unlock()
	c.all.Wait()
}
