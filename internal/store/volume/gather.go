package volume

import "time"

const (
	maxHold = 5 * time.Millisecond
	// maxMisses bounds the pause after vain waits, at about 2^maxMisses appends.
	maxMisses = 8
)

// gatherer holds a small append back for the writers whom the last one has
// answered. Otherwise a steady group of writers splits in two, and each half
// waits out the other's sync. Where nobody comes back, it soon stops waiting.
// It is guarded by the volume's lock.
type gatherer struct {
	expected int // changes; zero unless it is waiting
	until    time.Time
	holding  bool // and the timer runs
	timer    *time.Timer
	misses   int // in a row
	skip     int // appends to come that will not wait
}

// landed is told how many changes were answered or are waiting, and how long their append took.
func (g *gatherer) landed(changes int, took time.Duration) {
	if g.skip > 0 {
		g.skip--
		return
	}
	g.expected, g.until = changes, time.Now().Add(min(took/2, maxHold))
}

// holds reports whether an append of so many changes should wait. If so, wake
// is called when its time is up.
func (g *gatherer) holds(changes int, wake func()) bool {
	if g.expected == 0 || changes == 0 {
		return false
	}
	switch left := time.Until(g.until); {
	case left <= 0 && g.expected > 1:
		g.misses = min(g.misses+1, maxMisses)
		g.skip = 1<<g.misses - 2
	case changes >= g.expected:
		g.misses = 0
	case g.timer == nil:
		g.timer, g.holding = time.AfterFunc(left, wake), true
		return true
	default:
		g.timer.Reset(left)
		g.holding = true
		return true
	}
	g.stop()
	return false
}

func (g *gatherer) stop() {
	if g.expected, g.holding = 0, false; g.timer != nil {
		g.timer.Stop()
	}
}
