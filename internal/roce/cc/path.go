package cc

import (
	"time"

	"github.com/farwire/farwire/internal/rdma"
)

const (
	// Drains start at multiples of this on the clock, so that flows whose
	// clocks agree drain together. It is about a quarter of a second.
	drainPeriod   = rdma.Time(1 << 28)
	shortestDrain = time.Millisecond
	// A drain that leaves a queue goes on this long, for flows with late clocks.
	drainPatience = 12 * time.Millisecond
	// A floor that stands still for this many drains is a new route, not a queue.
	steadyDrains = 16
)

// path estimates what the round trip is made of. Now and then the flow drains:
// it takes its own packets out of the queue, and sees what delay is left.
type path struct {
	base  time.Duration // with no queue
	floor time.Duration // with none of our packets queued
	least time.Duration // the shortest sample towards the next floor

	anchor time.Duration // where the floor has stood,
	steady int16         // for this many drains

	draining bool
	pending  bool // samples from the last drain are still to come

	peak   time.Duration    // with the queue as full as it has lately been
	recent [2]time.Duration // the longest samples of the last two rounds

	emptied    time.Duration // a sample below this shows that a drain has worked
	start, end rdma.Time     // of the last drain; end includes refilling
	due        rdma.Time     // when to call advance
}

func (p *path) sample(sentAt rdma.Time, rtt time.Duration) {
	if p.base == 0 {
		p.base, p.floor, p.least = rtt, rtt, rtt
	}
	if rtt < p.least {
		p.least, p.floor, p.base = rtt, min(p.floor, rtt), min(p.base, rtt)
	}
	if p.pending && sentAt > p.end {
		p.settle()
		p.least = rtt
	}
}

// settle takes the result of a drain.
func (p *path) settle() {
	p.floor, p.pending = p.least, false
	p.peak -= (p.peak - p.base) / 32
	if (p.floor - p.anchor).Abs() > (p.floor-p.base)/64 {
		p.anchor, p.steady = p.floor, 0
	} else if p.steady++; p.steady >= steadyDrains {
		p.base, p.steady = min(p.floor, p.anchor), 0
	}
}

// disturbed reports whether a packet sent then met a queue that a drain had shortened.
func (p *path) disturbed(sentAt rdma.Time) bool {
	return sentAt > p.start && (p.draining || sentAt <= p.end)
}

// advance starts or ends a drain. The flow's queueing delay and its target are in seconds.
func (p *path) advance(now rdma.Time, queue, target float64, limited bool) {
	late := time.Duration(now % drainPeriod)
	switch {
	case p.draining:
		if p.least > p.emptied && now.Sub(p.start) < drainPatience {
			return
		}
		p.draining, p.pending = false, true
		p.end = now.Add(seconds(queue))
	case p.due == 0 || p.pending || late > drainPatience+seconds(queue):
		// The flow is new or was idle, and the others have finished.
	case !limited && queue < target/8:
		p.start, p.end, p.pending = now, now, true // nothing to drain
	default:
		p.draining, p.start, p.least = true, now, noSample
		p.emptied = p.base + seconds(max(0.8*queue/rivalFactor, target/2))
		p.due = now.Add(max(shortestDrain, seconds(max(1.25*queue, 2.5*min(queue, target)))))
		return
	}
	// Long queues take long to drain, so they are drained less often.
	period := drainPeriod
	for period < rdma.Time(seconds(12*queue)) && period < 16*drainPeriod {
		period *= 2
	}
	p.due = now - now%period + period
}

// foreignQueue is the queueing delay that our draining does not remove, in seconds.
func (p *path) foreignQueue() float64 { return (p.floor - p.base).Seconds() }

// endRound notes a round's longest sample. A stalled host spoils one or two
// rounds, so a peak has to last for three.
func (p *path) endRound(longest time.Duration) {
	if longest > 0 {
		p.peak = max(p.peak, min(longest, p.recent[0], p.recent[1]))
		p.recent = [2]time.Duration{longest, p.recent[0]}
	}
}

// nearlyFull reports whether there was a queue near its peak, in the last two
// rounds or in the given sample. Only such a queue can have overflowed.
func (p *path) nearlyFull(latest time.Duration) bool {
	queue := max(latest, p.recent[0], p.recent[1]) - p.base
	return queue > p.base/32 && queue > (p.peak-p.base)/5*4
}

func seconds(s float64) time.Duration { return time.Duration(s * float64(time.Second)) }
