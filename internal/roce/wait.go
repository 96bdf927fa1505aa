package roce

import (
	"context"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/farwire/farwire/internal/rdma"
)

// roles says who drives the device. At most one waiter spins, and at most one
// goroutine parks on the socket. Other waiters sleep until their CQ wakes them.
type roles struct {
	spinning    bool
	parked      bool
	parkedUntil rdma.Time
	sleepers    int // waiters that rely on another goroutine to drive
	armed       int // CQs that do
	yielders    int // callers of Poll that are letting another thread run

	// expecting is set when a polling program has just answered a message, and so
	// is likely to get another within microseconds.
	expecting bool
	drivenAt  rdma.Time // when the program last stepped the device
	movedAt   rdma.Time // when that last moved anything
	steps     int       // by the program, since anyone was parked
	// crowded is set while yielding lets another thread run. The peer may then
	// be waiting for this very core, so there is no use in spinning first.
	crowded bool

	background
}

const (
	yieldAfter = 25 * time.Microsecond
	// A yield that takes this long has run something else.
	slowYield = 4 * time.Microsecond
	// pollsToDisarm tells a polling loop from a Poll between two Waits.
	pollsToDisarm = 4
	// answerRetries is how long to watch the socket closely for that message. It
	// is seen sooner than by whole steps.
	answerRetries = 12
)

// driveLocked steps the device for the program, and reports whether to yield
// before trying again.
func (d *Device) driveLocked() (yield bool) {
	r := &d.roles
	retries := 0
	if r.expecting {
		retries, r.expecting = answerRetries, false
	}
	now, moved := d.stepLocked(retries)
	r.drivenAt = now
	d.alertParkedLocked()
	if r.steps++; r.steps == pollsToDisarm && !r.parked {
		d.conn.Disarm()
	} else if r.parked {
		r.steps = 0
	}
	if moved > 0 {
		r.movedAt = now
		return false
	}
	return r.crowded || now.Sub(r.movedAt) > yieldAfter
}

// yieldLocked lets other threads run, without the lock.
func (d *Device) yieldLocked() {
	d.unlock()
	before := d.now()
	d.conn.Yield()
	crowded := d.now().Sub(before) > slowYield
	d.lock()
	d.roles.crowded = crowded
}

// alertParkedLocked wakes the parked goroutine if it would oversleep.
func (d *Device) alertParkedLocked() {
	if r := &d.roles; r.parked && (d.deadlineLocked() < r.parkedUntil || d.engine.HasWork() && !d.sender.blocked()) {
		r.parkedUntil = 0
		d.conn.Wake()
	}
}

// parkLocked sleeps on the socket, without the lock, unless there is work to do.
func (d *Device) parkLocked() {
	r := &d.roles
	if d.engine.ReleaseAcks(); d.engine.HasWork() && !d.sender.blocked() {
		d.makeWayLocked()
		return
	}
	timeout := time.Duration(-1)
	if r.parkedUntil = d.deadlineLocked(); r.parkedUntil != rdma.Never {
		if timeout = r.parkedUntil.Sub(d.now()); timeout <= 0 {
			return
		}
	}
	r.parked, r.steps = true, 0
	d.unlock()
	d.conn.Park(timeout)
	d.lock()
	r.parked = false
}

// Poll implements device.CQ.
func (c *cq) Poll(out []rdma.Completion) (int, error) {
	d := c.device
	d.lock()
	d.roles.polled = true
	if !c.queue.Ready() && !d.closed {
		if d.driveLocked() || d.contenders.Load() > 0 && !c.queue.Ready() {
			d.roles.yielders++
			d.yieldLocked()
			d.roles.yielders--
		}
	}
	n, err := c.queue.Poll(out)
	d.unlock()
	return n, err
}

// Wait implements device.CQ.
func (c *cq) Wait(ctx context.Context, out []rdma.Completion) (int, error) {
	d, r := c.device, &c.device.roles
	d.lock()
	defer d.unlock()
	r.polled = true
	for looked := false; !c.queue.Ready(); looked = true {
		if err := ctx.Err(); err != nil {
			d.handOverLocked()
			return 0, err
		}
		// Parking looks at the socket too, so a waiter that never spins goes straight there.
		if !r.spinning && (looked || d.spin > 0 || r.parked || r.sleepers > 0) {
			c.spinLocked(ctx)
		}
		switch {
		case c.queue.Ready() || ctx.Err() != nil:
		case r.parked || r.spinning || r.sleepers > 0:
			c.sleepLocked(ctx)
		default:
			c.watch(ctx)
			c.parked = true
			d.parkLocked()
			c.parked = false
		}
	}
	n, err := c.queue.Poll(out)
	if c.queue.Ready() {
		c.wakeLocked()
	}
	d.handOverLocked()
	return n, err
}

// spinLocked steps the device once, and goes on until the CQ is ready or nothing
// has moved for the spin time.
func (c *cq) spinLocked(ctx context.Context) {
	d, r := c.device, &c.device.roles
	r.spinning = true
	defer func() { r.spinning = false }()
	for start := rdma.Time(0); ; {
		yield := d.driveLocked()
		if start == 0 {
			start = r.drivenAt
		}
		if c.queue.Ready() || r.drivenAt.Sub(max(start, r.movedAt)) >= d.spin || ctx.Err() != nil {
			return
		}
		if yield {
			d.yieldLocked()
		}
		// Other goroutines may need the lock, or this goroutine's processor. Being crowded
		// is no reason: Gosched wakes a thread, which keeps both ends crowded.
		if r.drivenAt.Sub(max(start, r.movedAt)) > yieldAfter || d.contenders.Load() > 0 {
			d.unlock()
			runtime.Gosched()
			d.lock()
		}
		if c.queue.Ready() {
			return
		}
	}
}

// sleepLocked waits, without the lock, until the CQ may be ready or ctx ends.
func (c *cq) sleepLocked(ctx context.Context) {
	d := c.device
	wake := wakeChannels.Get().(chan struct{})
	c.sleepers = append(c.sleepers, wake)
	d.roles.sleepers++
	if !d.roles.spinning {
		d.engine.ReleaseAcks()
		d.transmitLocked(d.now())
	}
	d.handOverLocked()
	d.unlock()
	select {
	case <-wake:
	case <-ctx.Done():
	}
	d.lock()
	if i := slices.Index(c.sleepers, wake); i >= 0 {
		c.sleepers = slices.Delete(c.sleepers, i, i+1)
		d.roles.sleepers--
	} else if len(wake) > 0 {
		<-wake
	}
	wakeChannels.Put(wake)
}

var wakeChannels = sync.Pool{New: func() any { return make(chan struct{}, 1) }}

// wakeLocked tells a waiter that the CQ is ready. A sleeper stops counting as
// one at once, so that the background goroutine can stand by.
func (c *cq) wakeLocked() {
	r := &c.device.roles
	if c.parked && r.parked && r.parkedUntil != 0 {
		r.parkedUntil = 0
		c.device.conn.Wake()
	}
	if last := len(c.sleepers) - 1; last >= 0 {
		c.sleepers[last] <- struct{}{}
		c.sleepers = c.sleepers[:last]
		r.sleepers--
	}
}

// watch has the end of ctx interrupt a park. Registering allocates, so it is
// kept for the next Wait with the same context.
func (c *cq) watch(ctx context.Context) {
	if done := ctx.Done(); done != c.watched {
		c.unwatch()
		c.watched, c.stopWatching = done, context.AfterFunc(ctx, c.device.conn.Wake)
	}
}

func (c *cq) unwatch() {
	if c.stopWatching != nil {
		c.stopWatching()
		c.watched, c.stopWatching = nil, nil
	}
}
