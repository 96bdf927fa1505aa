package soft

import (
	"context"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/farwire/farwire/internal/rdma"
)

// This file is the scheduler. Whoever polls a CQ does the carriers' work. A waiter
// first spins, doing the same. Then one waiter parks on the carrier itself, where
// traffic wakes it with no second thread, and the others sleep until their CQ wakes them.

// Worker is what the scheduler needs of a carrier. How long a step takes, and when to
// give up the core, differ too much between sockets and shared memory to be said here.
// All but Interrupt are called with the carrier's lock, which they may let go of meanwhile.
type Worker interface {
	// Step does some work for a program that polls cq, which it may have armed.
	Step(cq *CQ, armed bool)
	// Spin works until cq is ready, ctx ends or that no longer pays. again says that
	// this waiter has slept already.
	Spin(ctx context.Context, cq *CQ, again bool)
	// CanPark reports whether it is the caller's turn to park.
	CanPark() bool
	// Park sleeps until there may be news. False asks the waiter to leave its place to another.
	Park(ctx context.Context, cq *CQ) bool
	// Unpark ends a Park whose CQ is ready, and reports whether that needed doing.
	Unpark() bool
	// Interrupt ends a Park, or else the next one.
	Interrupt()
	// Rest sees that the work goes on while the caller sleeps: in Wait or, if armed
	// is set, somewhere out of sight.
	Rest(cq *CQ, armed bool)
	// Depart follows a Wait.
	Depart()
}

// Poll implements device.CQ.
func (c *CQ) Poll(out []rdma.Completion) (int, error) {
	d := c.only
	if d == nil {
		c.stepAll()
		return c.takeMixed(out)
	}
	switch { // with one carrier, its lock is the mutex alone
	case !d.Contended() && d.mu.TryLock():
	case d.PollsLast:
		d.LockLast()
	default:
		d.acquire()
	}
	d.carrier.Step(c, c.queue.Armed())
	n, err := c.queue.Poll(out)
	d.mu.Unlock()
	return n, err
}

// Wait implements device.CQ.
func (c *CQ) Wait(ctx context.Context, out []rdma.Completion) (n int, err error) {
	d := c.only
	if d == nil {
		return c.waitMixed(ctx, out)
	}
	d.Lock()
	defer d.Unlock()
	for d.carrier.Spin(ctx, c, false); !c.queue.Ready(); {
		if err = ctx.Err(); err != nil {
			d.carrier.Rest(c, false)
			break
		}
		if !d.carrier.CanPark() || !c.park(ctx) {
			c.sleep(ctx)
		}
		if !c.queue.Ready() {
			d.carrier.Spin(ctx, c, true)
		}
	}
	if c.queue.Ready() {
		if n, err = c.queue.Poll(out); c.queue.Waiters > 0 && c.queue.Ready() {
			c.wake()
		}
	}
	d.carrier.Depart()
	return n, err
}

// park has the end of ctx interrupt it. Arranging that allocates, so it is kept for
// the next Wait with the same context.
func (c *CQ) park(ctx context.Context) bool {
	carrier := c.only.carrier
	if done := ctx.Done(); done != c.watched && done != nil {
		c.unwatch()
		c.watched, c.stopWatching = done, context.AfterFunc(ctx, carrier.Interrupt)
	}
	c.parked, c.queue.Waiters = c.parked+1, c.queue.Waiters+1
	stayed := carrier.Park(ctx, c)
	c.parked, c.queue.Waiters = c.parked-1, c.queue.Waiters-1
	return stayed
}

func (c *CQ) unwatch() {
	if c.stopWatching != nil {
		c.stopWatching()
		c.watched, c.stopWatching = nil, nil
	}
}

var wakeChannels = sync.Pool{New: func() any { return make(chan struct{}, 1) }}

// sleep waits until the CQ may be ready or ctx ends. The caller has entered the CQ.
func (c *CQ) sleep(ctx context.Context) {
	wake := wakeChannels.Get().(chan struct{})
	c.sleepers = append(c.sleepers, wake)
	c.countSleepers(1)
	c.restAndLeave(false)
	select {
	case <-wake:
	case <-ctx.Done():
	}
	c.enter()
	if i := slices.Index(c.sleepers, wake); i >= 0 {
		c.sleepers = slices.Delete(c.sleepers, i, i+1)
		c.countSleepers(-1)
	} else if len(wake) > 0 {
		<-wake
	}
	wakeChannels.Put(wake)
}

func (c *CQ) countSleepers(n int32) {
	c.queue.Waiters += n
	c.device.sleepers.Add(n)
}

// restAndLeave hands the work to every carrier, for a caller that has entered the CQ.
func (c *CQ) restAndLeave(armed bool) {
	if d := c.only; d != nil {
		d.carrier.Rest(c, armed)
		d.Unlock()
		return
	}
	c.queue.Unlock()
	for _, d := range c.device.drivers {
		d.Lock()
		d.carrier.Rest(c, armed)
		d.Unlock()
	}
}

// wake tells one waiter that the CQ is ready, which tells the next if it leaves any.
// A sleeper stops counting as one at once, so that a carrier's goroutine can stand by.
func (c *CQ) wake() {
	last := len(c.sleepers) - 1
	switch {
	case c.parked > 0 && c.only.carrier.Unpark():
	case last >= 0:
		c.sleepers[last] <- struct{}{}
		c.sleepers = c.sleepers[:last]
		c.countSleepers(-1)
	default:
		return
	}
	if c.only != nil {
		c.only.Woke = true
	}
}

func (c *CQ) stepAll() {
	c.queue.Lock()
	armed := c.queue.Armed()
	c.queue.Unlock()
	for _, d := range c.device.drivers {
		d.LockLast()
		d.carrier.Step(c, armed)
		d.Unlock()
	}
}

func (c *CQ) takeMixed(out []rdma.Completion) (int, error) {
	c.queue.Lock()
	n, err := c.queue.Poll(out)
	if c.queue.Ready() {
		c.wake()
	}
	timed := n > 0 && c.queue.Timing()
	c.queue.Unlock()
	if timed {
		c.device.pause()
		c.queue.Lock()
		c.queue.EndTiming()
		c.queue.Unlock()
		c.device.resume()
	}
	return n, err
}

// waitMixed never parks, as a waiter on one carrier would be deaf to the others.
func (c *CQ) waitMixed(ctx context.Context, out []rdma.Completion) (int, error) {
	for began := time.Now(); ; {
		if n, err := c.Poll(out); n > 0 || err != nil {
			return n, err
		}
		if ctx.Err() == nil && time.Since(began) < c.device.spin {
			runtime.Gosched()
			continue
		}
		c.enter()
		if !c.queue.Ready() {
			c.sleep(ctx)
		}
		ready := c.queue.Ready()
		c.leave()
		if err := ctx.Err(); err != nil && !ready {
			return 0, err
		}
	}
}
