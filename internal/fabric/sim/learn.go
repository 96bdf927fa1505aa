package sim

import "github.com/farwire/farwire/internal/fabric/units"

const (
	// learnPeriod is about how long DCQCN takes to answer a change.
	learnPeriod = 200 * units.Microsecond
	learnStep   = 1.5
	learnRange  = 8 // how far the thresholds may move from those configured
	// A link is busy above the one share of its rate, and starved below the other.
	busyShare, starvedShare = 0.97, 0.85
	// In a surge, a queue grows by so many times what its link sends.
	surgeGrowth  = 2
	surgePackets = 32
)

// learner moves a queue's ECN thresholds while traffic runs, from counters that
// any switch has. Marks followed by an idle link were too eager; a busy link with
// a standing queue, or a pause, shows that they came too late. A surge means many
// senders, for whom thresholds that were raised for a few are too high.
type learner struct {
	scale  float64
	period learnedPeriod

	packets      int // sent since the last look for a surge,
	sent, queued int64
}

type learnedPeriod struct {
	since       units.Time
	marks       int64 // at its start
	pauses      int64 // likewise
	busy        units.Time
	leastQueued int64
	markedLast  bool // in the period before
}

func (l *learner) observe(c *class, pkt *packet) {
	p, s := c.port, c.port.sim
	l.period.leastQueued = min(l.period.leastQueued, c.bytes)
	l.period.busy += s.span(pkt.size, p.byteTime)
	l.sent += int64(pkt.size)
	if l.packets++; l.packets == surgePackets {
		if c.bytes-l.queued > surgeGrowth*l.sent {
			l.scale = min(l.scale, 1)
		}
		l.packets, l.sent, l.queued = 0, 0, c.bytes
	}
	if s.now-l.period.since >= learnPeriod {
		l.endPeriod(c)
	}
	c.kmin, c.kmax = int64(l.scale*float64(p.link.ECN.Kmin)), int64(l.scale*float64(p.link.ECN.Kmax))
}

func (l *learner) endPeriod(c *class) {
	ended, now := l.period, c.port.sim.now
	l.period = learnedPeriod{since: now, marks: c.marks, leastQueued: c.bytes, markedLast: c.marks > ended.marks}
	if c.rootOf != nil {
		l.period.pauses = c.rootOf.Pauses
	}
	switch share := float64(ended.busy) / float64(now-ended.since); {
	case l.period.pauses > ended.pauses, share > busyShare && ended.leastQueued > c.kmin/2:
		l.scale = max(l.scale/learnStep, 1.0/learnRange)
	case share < starvedShare && (l.period.markedLast || ended.markedLast):
		l.scale = min(l.scale*learnStep, learnRange)
	}
}
