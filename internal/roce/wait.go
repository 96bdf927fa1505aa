package roce

import (
	"context"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/soft"
)

// This file is the carrier's part in the scheduler, as a soft.Worker.

// roles says who drives the device. At most one waiter spins, and at most one
// goroutine parks on the socket. Other waiters sleep until their CQ wakes them.
type roles struct {
	spinning    bool
	parked      bool
	parkedUntil rdma.Time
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
	d.Unlock()
	before := d.now()
	d.conn.Yield()
	crowded := d.now().Sub(before) > slowYield
	d.Lock()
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
	d.Unlock()
	d.conn.Park(timeout)
	d.Lock()
	r.parked = false
}

// Step implements soft.Worker.
func (d *Device) Step(cq *soft.CQ, _ bool) {
	d.roles.polled = true
	if !cq.Ready() && !d.closed && (d.driveLocked() || d.Contended() && !cq.Ready()) {
		d.roles.yielders++
		d.yieldLocked()
		d.roles.yielders--
	}
}

// Spin implements soft.Worker.
func (d *Device) Spin(ctx context.Context, cq *soft.CQ, again bool) {
	r := &d.roles
	r.polled = true
	// Parking looks at the socket too, so a waiter that never spins goes straight there.
	if !cq.Ready() && !r.spinning && (again || d.spin > 0 || !d.CanPark()) && ctx.Err() == nil {
		r.spinning = true
		d.spinLocked(ctx, cq)
		r.spinning = false
	}
}

// CanPark implements soft.Worker.
func (d *Device) CanPark() bool { return !d.roles.parked && !d.roles.spinning && !d.HasSleepers() }

// Park implements soft.Worker.
func (d *Device) Park(context.Context, *soft.CQ) bool {
	d.parkLocked()
	return true
}

// Unpark implements soft.Worker.
func (d *Device) Unpark() bool {
	r := &d.roles
	asleep := r.parked && r.parkedUntil != 0
	if asleep {
		r.parkedUntil = 0
		d.conn.Wake()
	}
	return asleep
}

// Interrupt implements soft.Worker.
func (d *Device) Interrupt() { d.conn.Wake() }

// Rest implements soft.Worker.
func (d *Device) Rest(_ *soft.CQ, armed bool) {
	switch {
	case d.closed:
	case armed:
		d.roles.evidence = 0
		d.transmitLocked(d.now())
		d.alertParkedLocked()
	case !d.roles.spinning:
		d.engine.ReleaseAcks()
		d.transmitLocked(d.now())
		d.alertParkedLocked()
	}
	d.handOverLocked()
}

// Depart implements soft.Worker.
func (d *Device) Depart() { d.handOverLocked() }

// spinLocked steps the device once, and goes on until the CQ is ready or nothing
// has moved for the spin time.
func (d *Device) spinLocked(ctx context.Context, cq *soft.CQ) {
	r := &d.roles
	for start := rdma.Time(0); ; {
		yield := d.driveLocked()
		if start == 0 {
			start = r.drivenAt
		}
		if cq.Ready() || r.drivenAt.Sub(max(start, r.movedAt)) >= d.spin || ctx.Err() != nil {
			return
		}
		if yield {
			d.yieldLocked()
		}
		// Other goroutines may need the lock, or this goroutine's processor. Being crowded
		// is no reason: Gosched wakes a thread, which keeps both ends crowded.
		if r.drivenAt.Sub(max(start, r.movedAt)) > yieldAfter || d.Contended() {
			d.Gosched()
		}
		if cq.Ready() {
			return
		}
	}
}
