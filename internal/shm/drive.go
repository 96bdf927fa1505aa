//go:build linux

package shm

import (
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/internal/rdma"
)

const (
	// A program that polls this often is trusted to go on, and doorbells stop.
	pollsToTrust = 16
	// Ticks find out that it has stopped. They slow down while it has not, unless
	// sleepers depend on it.
	firstTick = time.Millisecond
	lastTick  = 8 * time.Millisecond
	// yieldEvery lets a peer that shares our core run.
	yieldEvery = 8 * time.Microsecond
	// A yield that lasts between these has probably run such a peer. A shorter one ran
	// nobody, and a longer one some other program, which would keep the core.
	minPeerTurn = 1500 * time.Nanosecond
	maxPeerTurn = 4 * yieldEvery
)

// driver decides who does the device's work. While the program polls, it does,
// and peers make no system calls. Otherwise peers ring doorbells, and the links'
// goroutines answer. An idle device has no timer.
type driver struct {
	polled      bool // peers have been told to ring no doorbells
	polls       uint64
	pollsSeen   uint64 // at the last tick, or when polled was cleared
	spinners    int    // waiters that poll; more than maxSpinners would only fight for the lock
	maxSpinners int
	sharingCore bool   // with a peer, it seems, so that spinning only holds it up
	helping     bool   // a goroutine is finishing work that its starter left
	served      uint64 // frames that needed this device but woke no waiter

	runnable rdma.Queue[*queuePair] // can transmit more
	watched  []*queuePair           // wait for a peer or a time

	timer   *time.Timer
	start   time.Time
	tickAt  rdma.Time
	ticking bool // the next tick is within period
	period  time.Duration
}

func (d *driver) now() rdma.Time { return rdma.Time(time.Since(d.start)) }

func (d *Device) startDriver() {
	d.start, d.tickAt, d.period = time.Now(), rdma.Never, firstTick
	d.maxSpinners = max(runtime.GOMAXPROCS(0)/4, 1)
	d.timer = time.AfterFunc(time.Hour, d.tick)
	d.timer.Stop()
}

// Enter implements core.Gate. Nothing that comes through it needs the time.
func (d *Device) Enter() rdma.Time {
	d.Lock()
	return 0
}

// Leave implements core.Gate.
func (d *Device) Leave() { d.Unlock() }

// progress visits each link, then gives each runnable QP a turn.
func (d *Device) progress(thorough bool) {
	for _, l := range d.links {
		l.visit(thorough)
	}
	if d.runnable.Len() > 0 {
		d.runQPs()
	}
}

func (d *Device) runQPs() {
	for range d.runnable.Len() {
		qp := *d.runnable.Front()
		*d.runnable.Front() = nil
		d.runnable.Pop()
		qp.runnable = false
		qp.transmit(nil)
	}
}

func (d *Device) hasWork() bool {
	for _, l := range d.links {
		if l.err == nil && l.in.ready() {
			return true
		}
	}
	return d.runnable.Len() > 0
}

// poll is progress on behalf of a program that may call again.
func (d *Device) poll() {
	d.polls++
	if !d.polled && d.polls-d.pollsSeen > pollsToTrust {
		d.setPolled(true)
	}
	d.progress(false)
}

func (d *Device) doorbell() uint32 {
	switch {
	case d.polled:
		return ringNever
	case d.alarm.sentry != nil:
		return ringAlarm
	}
	return ringSocket
}

func (d *Device) setPolled(polled bool) {
	d.polled, d.pollsSeen = polled, d.polls
	doorbell := d.doorbell()
	for _, l := range d.links {
		if l.err == nil {
			l.in.doorbell.Store(doorbell)
		}
	}
	if polled {
		d.keepTicking()
	} else {
		d.period = firstTick
	}
}

// rest is for a caller that is about to sleep.
func (d *Device) rest() {
	if d.spinners == 0 {
		d.setPolled(false)
	}
	d.work()
}

// work makes progress, and sees that someone does what is left.
func (d *Device) work() {
	d.progress(true)
	d.handOver()
}

func (d *Device) handOver() {
	if !d.polled && d.hasWork() {
		d.help(0)
	}
}

// help starts a goroutine that works until nothing is left or the program takes
// over. It first polls until the peers have been quiet for linger.
func (d *Device) help(linger time.Duration) {
	if d.helping || d.closed {
		return
	}
	d.helping = true
	d.workers.Go(func() {
		d.Lock()
		defer d.Unlock()
		if polls := d.polls; linger > 0 {
			d.spinFor(linger, func() bool { return d.closed || d.polls != polls }, &d.served)
		}
		for !d.polled {
			d.setPolled(false)
			if d.progress(true); !d.hasWork() {
				break
			}
			d.Gosched()
		}
		d.helping = false
	})
}

func (d *Device) serve() {
	d.Lock()
	defer d.Unlock()
	d.answerDoorbell()
}

// answerDoorbell has a goroutine poll in the program's place while the peer keeps
// sending what completes nothing here, such as Writes to registered memory.
func (d *Device) answerDoorbell() {
	served := d.served
	d.progress(true)
	if d.served != served && d.spin > 0 && d.spinners == 0 {
		d.help(d.spin)
	}
	if !d.polled && !d.helping {
		d.setPolled(false) // the peer set our word when it rang
		d.work()
	}
}

// spinFor makes progress until done reports true, or for this long since activity
// last changed. It lets go of the lock meanwhile.
func (d *Device) spinFor(limit time.Duration, done func() bool, activity *uint64) {
	const pollsPerClock = 32
	var began, yielded rdma.Time
	seen, served := *activity, d.served
	for i := 1; !done(); i++ {
		mustYield, peersTurn := d.Woke, d.sharingCore
		if i%pollsPerClock == 0 || peersTurn {
			switch now := d.now(); {
			case began == 0 || *activity != seen:
				began, yielded, seen = now, now, *activity
			case now.Sub(began) >= limit:
				return
			case d.served != served: // the peer is running, and Gosched would wake a thread that displaces it
				yielded, served = now, d.served
			case now.Sub(yielded) >= yieldEvery:
				yielded, mustYield = now, true
			}
		}
		d.Woke = false
		if d.Unlock(); mustYield {
			runtime.Gosched()
		}
		sharing := (mustYield || peersTurn) && d.yieldCore()
		d.LockLast()
		d.sharingCore = sharing
		d.progress(false)
	}
}

// yieldCore offers the core to other processes, and reports whether a peer seems to have taken it.
func (d *driver) yieldCore() bool {
	began := d.now()
	_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
	took := d.now().Sub(began)
	return took > minPeerTurn && took < maxPeerTurn
}

func (d *Device) keepTicking() {
	if !d.ticking {
		d.ticking = true
		d.tickBy(d.now().Add(d.period))
	}
}

func (d *Device) tickBy(when rdma.Time) {
	if when < d.tickAt && !d.closed {
		d.tickAt = when
		d.timer.Reset(when.Sub(d.now()))
	}
}

func (d *Device) tick() {
	d.Lock()
	defer d.Unlock()
	d.tickAt, d.ticking = rdma.Never, false
	if d.closed {
		return
	}
	if d.polled && d.polls == d.pollsSeen && d.spinners == 0 {
		d.setPolled(false)
	}
	d.progress(true)
	d.checkWatched()
	d.work()
	if d.polled {
		if d.pollsSeen, d.period = d.polls, min(2*d.period, lastTick); d.HasSleepers() || d.alarm.sentry != nil {
			d.period = firstTick
		}
		d.keepTicking()
	} else {
		d.nudgeAll()
	}
}

func (d *Device) nudgeAll() {
	for _, l := range d.links {
		l.nudge()
	}
}

// watch has ticks look at qp for as long as it waits. A polling program reads no clock.
func (d *Device) watch(qp *queuePair) {
	if !qp.watched {
		qp.watched, qp.stalledSince = true, rdma.Never
		d.watched = append(d.watched, qp)
	}
	switch {
	case d.ticking:
	case qp.link.rung: // the peer needs no nudge, and a near timer makes sleeping dearer
		d.tickBy(d.now().Add(qp.patience() / timeoutChecks))
	default:
		d.keepTicking()
	}
}

func (d *Device) checkWatched() {
	now, next := d.now(), rdma.Never
	kept := 0
	for i := 0; i < len(d.watched); i++ { // a check can add to the list
		qp := d.watched[i]
		when, waiting := qp.checkTime(now)
		if qp.watched = waiting; waiting {
			d.watched[kept], next = qp, min(next, when)
			kept++
		}
	}
	clear(d.watched[kept:])
	d.watched = d.watched[:kept]
	d.tickBy(next)
}
