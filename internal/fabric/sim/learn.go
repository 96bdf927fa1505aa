package sim

import "github.com/farwire/farwire/internal/fabric/units"

const (
	// learnPeriod is about how long DCQCN takes to answer a change.
	learnPeriod = 200 * units.Microsecond
	learnStep   = 1.25
	learnRange  = 16 // how far the thresholds may move from those configured
	// A link is busy above the one share of its rate, and starved below the other.
	busyShare, starvedShare = 0.97, 0.85
)

// learner moves a queue's ECN thresholds while traffic runs, from counters that
// any switch has. Marks followed by an idle link were too eager; a busy link with
// a standing queue, or a pause, shows that they came too late.
type learner struct {
	scale float64

	since       units.Time
	sent, marks int64 // at the start of the period
	pauses      int64 // likewise
	leastQueued int64
	markedLast  bool // in the period before
}

func (l *learner) observe(c *class, pkt *packet) {
	l.leastQueued = min(l.leastQueued, c.bytes)
	p := c.port
	elapsed := p.sim.now - l.since
	if elapsed < learnPeriod {
		return
	}
	var pauses int64
	if c.rootOf != nil {
		pauses = c.rootOf.Pauses
	}
	sent, marked := int64(p.sent), c.marks > l.marks
	share := float64(sent-l.sent) * float64(p.sim.span(pkt.size, p.byteTime)) / float64(pkt.size) / float64(elapsed)
	switch {
	case pauses > l.pauses, share > busyShare && l.leastQueued > c.kmin/2:
		l.scale = max(l.scale/learnStep, 1.0/learnRange)
	case share < starvedShare && (marked || l.markedLast):
		l.scale = min(l.scale*learnStep, learnRange)
	}
	c.kmin, c.kmax = int64(l.scale*float64(p.link.ECN.Kmin)), int64(l.scale*float64(p.link.ECN.Kmax))
	*l = learner{scale: l.scale, since: p.sim.now, sent: sent, marks: c.marks, pauses: pauses, leastQueued: c.bytes, markedLast: marked}
}
