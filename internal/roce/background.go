package roce

import "time"

// background is the goroutine that serves peers while the program does not.
//
// While it is parked on the socket, every packet wakes it, which costs a polling
// program more than the packet does. So when the program keeps getting there
// first, it stands by: it looks once a tick whether the program is still driving.
// A program that stops leaves packets waiting for up to that tick, and each time
// that happens it takes more evidence to stand by again.
type background struct {
	kick, stopped chan struct{}
	standing      bool
	dormant       bool // standing by with no tick, behind a parked waiter
	evidence      int  // consecutive wake-ups that the program would have served
	needed        int
	polled        bool // since it last woke
}

const (
	standByTick = time.Millisecond
	// drivingGap is the longest pause between polls that counts as driving.
	drivingGap = 100 * time.Microsecond
	// pollingGap is that for a program so keen that a packet would not have waited.
	pollingGap = 10 * time.Microsecond

	minEvidence, maxEvidence = 4, 4096
)

func (d *Device) startBackground() {
	d.roles.background = background{kick: make(chan struct{}, 1), stopped: make(chan struct{}), needed: minEvidence}
	go d.runBackground()
}

func (d *Device) stopBackground() {
	d.kickBackground()
	<-d.roles.stopped
}

func (d *Device) kickBackground() {
	select {
	case d.roles.kick <- struct{}{}:
	default:
	}
}

// handOverLocked makes sure that someone drives the device once the caller stops.
func (d *Device) handOverLocked() {
	if r := &d.roles; r.standing && !r.parked && !r.spinning && (r.dormant || d.ReliedOn()) {
		r.dormant = false
		d.kickBackground()
	}
}

func (d *Device) runBackground() {
	r := &d.roles
	defer close(r.stopped)
	tick := time.NewTimer(standByTick)
	defer tick.Stop()
	d.Lock()
	defer d.Unlock()
	for !d.closed {
		if r.parked || r.evidence >= r.needed && !d.ReliedOn() {
			d.standByLocked(tick)
			continue
		}
		polling, active := r.spinning || r.yielders > 0 || d.HasSleepers() || d.now().Sub(r.drivenAt) < pollingGap, r.polled
		r.polled, d.engine.Completed = false, false
		// A completion is of no use until the program polls, so making it is no help.
		if moved := d.serveLocked(); polling || active && (!moved || d.engine.Completed) {
			r.evidence++
		} else if moved {
			r.evidence = 0
		}
		if !d.closed && !r.parked && (r.evidence < r.needed || d.ReliedOn()) {
			d.parkLocked()
		}
	}
}

// serveLocked steps the device. Through a bulk transfer it spins, as waking for
// each batch would slow the sender.
func (d *Device) serveLocked() bool {
	now, moved := d.stepLocked(0)
	for bulkAt := now; moved >= bulkBytes && now.Sub(bulkAt) < d.spin && now.Sub(d.roles.drivenAt) > drivingGap; {
		d.Gosched()
		if d.closed || d.roles.parked {
			break
		}
		d.conn.Disarm()
		var n int
		if now, n = d.stepLocked(0); n >= bulkBytes {
			bulkAt = now
		} else if n == 0 && (d.roles.crowded || now.Sub(bulkAt) > yieldAfter) {
			d.yieldLocked()
		}
	}
	if !d.closed {
		d.alertParkedLocked()
	}
	d.makeWayLocked()
	return moved > 0
}

// makeWayLocked lets in those that wait for the lock.
func (d *Device) makeWayLocked() {
	if d.Contended() {
		d.Gosched()
	}
}

// standByLocked returns when the program has stopped driving the device.
func (d *Device) standByLocked(tick *time.Timer) {
	r := &d.roles
	r.standing = true
	for driven := true; driven && !d.closed; {
		d.dozeLocked(tick)
		idle := d.now().Sub(r.drivenAt)
		r.dormant = r.parked && idle > standByTick
		driven = r.parked || r.spinning || (idle < drivingGap || r.yielders > 0) && !d.ReliedOn()
	}
	r.standing, r.dormant, r.evidence = false, false, 0
	if d.closed || d.ReliedOn() {
		return
	}
	d.engine.Completed = false
	if _, moved := d.stepLocked(0); moved > 0 && !d.engine.Completed {
		r.needed = min(4*r.needed, maxEvidence)
	} else {
		r.needed = max(r.needed/2, minEvidence)
	}
}

// dozeLocked waits for a tick or a kick, without the lock.
func (d *Device) dozeLocked(tick *time.Timer) {
	r := &d.roles
	ticks := tick.C
	if r.dormant {
		ticks = nil
	}
	d.Unlock()
	for {
		tick.Reset(standByTick)
		select {
		case <-r.kick:
			d.Lock()
			return
		case <-ticks:
			// If the lock is taken, the program is at work: do not disturb it.
			if d.TryLock() {
				return
			}
		}
	}
}
