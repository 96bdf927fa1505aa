package transport

import (
	"cmp"
	"slices"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
)

// admission shares the socket buffer among those that send in bulk. Dividing it
// among all of an incast would leave each too little to fill a batch, so a few at a
// time hold a share, and the rest wait their turn with a window of zero.
type admission struct {
	budget  int // bytes
	holders []*extended
	waiting []*extended
	sweptAt rdma.Time
	places  places
}

// places finds how many should hold a share. Few is best when the processors are
// the limit, but senders held back by their own paths must send together to fill
// ours. So while some wait it tries twice or half as many, and keeps what pays.
type places struct {
	doublings int // of the least number
	trial     int // what this period has added to doublings: -1, 0 or 1
	rest      int // periods until the next trial
	upward    bool
	since     rdma.Time
	bytes     int
	lastRate  float64
}

const (
	placesPeriod = 10 * time.Millisecond
	placesRest   = 12
	// The rate must change by this factor for more holders to count as better.
	placesGain = 1.3
	leastShare = 8 << 10
)

func (p *places) update(now rdma.Time, period time.Duration, mayGrow bool) {
	elapsed := now.Sub(p.since)
	if elapsed < period {
		return
	}
	rate := float64(p.bytes) / elapsed.Seconds()
	paid := p.trial > 0 && rate > placesGain*p.lastRate || p.trial < 0 && rate*placesGain > p.lastRate
	switch {
	case elapsed > 4*period: // nobody was waiting for most of it
		*p = places{}
	case p.trial != 0 && !paid:
		p.doublings, p.trial, p.rest, p.upward = p.doublings-p.trial, 0, placesRest, p.trial < 0
	case p.rest > 0:
		p.rest--
	case mayGrow && (p.upward || p.doublings == 0):
		p.doublings, p.trial, p.upward = p.doublings+1, 1, true
	case p.doublings > 0 && !p.upward:
		p.doublings, p.trial = p.doublings-1, -1
	default:
		p.trial, p.rest, p.upward = 0, placesRest, false
	}
	p.since, p.bytes, p.lastRate = now, 0, rate
}

type turnState uint8

const (
	turnNone turnState = iota
	turnHolding
	turnWaiting
)

// turn is a QP's place in the admission.
type turn struct {
	state           turnState
	used            int
	since, activeAt rdma.Time
}

const (
	// initialGrant is the window of a sender that holds no share.
	initialGrant = 32 << 10
	minShare     = 256 << 10
	// A turn lasts this long at least, as a sender that starts cold is slow.
	turnBytes, turnTime = 512 << 10, 4 * time.Millisecond
	// A holder that is silent for this long has no use for its share.
	holderIdle  = 10 * time.Millisecond
	sweepPeriod = time.Millisecond
)

func (a *admission) isFull() bool {
	return len(a.holders) >= max(a.budget/minShare, 1)<<a.places.doublings
}

// window returns what x's peer may have in flight.
func (a *admission) window(x *extended) int {
	switch x.turn.state {
	case turnHolding:
		return a.budget / len(a.holders)
	case turnWaiting:
		return 0
	}
	return a.newcomerWindow()
}

func (a *admission) newcomerWindow() int {
	if a.isFull() {
		return min(initialGrant, a.budget)
	}
	return a.budget / (len(a.holders) + 1)
}

// note takes a packet from x's peer, which says whether it has more to send.
func (a *admission) note(now rdma.Time, x *extended, backlog bool, f *wire.Frames) {
	t := &x.turn
	switch {
	case t.state == turnNone && !backlog:
		return
	case t.state == turnNone && !a.isFull():
		a.admit(now, x)
	case t.state == turnNone:
		a.enqueue(x)
	case t.state == turnWaiting && !backlog:
		a.leave(x)
		x.ackSoon()
	case t.state == turnHolding && f.ChunkCount > 0:
		t.used, t.activeAt = t.used+f.Chunks[0].Length, now
		a.places.bytes += f.Chunks[0].Length
		over := t.used >= turnBytes && now.Sub(t.since) >= cmp.Or(x.engine.config.Tuning.TimerFloor, turnTime)
		if len(a.waiting) > 0 && (!backlog || over) {
			if a.leave(x); backlog {
				a.enqueue(x)
			}
		}
	}
	a.refill(now, x)
}

// refill passes on the shares that are free.
func (a *admission) refill(now rdma.Time, x *extended) {
	floor := x.engine.config.Tuning.TimerFloor
	if now.Sub(a.sweptAt) >= cmp.Or(floor, sweepPeriod) {
		a.sweep(now)
		if len(a.waiting) > 0 || a.places.doublings > 0 {
			period := max(cmp.Or(floor, placesPeriod), 4*x.recovery.rtt.smoothed)
			a.places.update(now, period, len(a.waiting) > 0 && a.budget/max(2*len(a.holders), 1) >= leastShare)
		}
	}
	for len(a.waiting) > 0 && !a.isFull() {
		next := a.waiting[0]
		a.waiting = slices.Delete(a.waiting, 0, 1)
		a.admit(now, next)
		next.ackSoon()
	}
	if len(a.waiting) > 0 {
		a.waiting[0].wakeAt(now.Add(cmp.Or(floor, holderIdle))) // in case every holder falls silent
	}
}

func (a *admission) admit(now rdma.Time, x *extended) {
	x.turn = turn{state: turnHolding, since: now, activeAt: now}
	a.holders = append(a.holders, x)
}

func (a *admission) enqueue(x *extended) {
	x.count(TurnsWaited)
	x.turn.state = turnWaiting
	a.waiting = append(a.waiting, x)
	x.ackSoon()
}

func (a *admission) leave(x *extended) {
	isLeaver := func(other *extended) bool { return other == x }
	switch x.turn.state {
	case turnHolding:
		a.holders = slices.DeleteFunc(a.holders, isLeaver)
	case turnWaiting:
		a.waiting = slices.DeleteFunc(a.waiting, isLeaver)
	}
	x.turn.state = turnNone
}

func (a *admission) sweep(now rdma.Time) {
	a.sweptAt = now
	for i := len(a.holders) - 1; i >= 0; i-- {
		if x := a.holders[i]; now.Sub(x.turn.activeAt) > cmp.Or(x.engine.config.Tuning.TimerFloor, holderIdle)+2*x.recovery.rtt.smoothed {
			a.leave(x)
		}
	}
}

// grantSpan is about how long a receiver leaves its socket unread. Bytes on a
// longer path than that are mostly on the wire, and not in the buffer.
const grantSpan = 500 * time.Microsecond

// grantedWindow returns the receiver's bound on our bytes in flight.
func (x *extended) grantedWindow() int {
	r := &x.recovery
	return int(min(int64(r.window)*int64(1+r.minRTT/grantSpan), streamWindow))
}
