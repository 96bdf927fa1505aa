package local

import (
	"sync"
	"time"

	"github.com/farwire/farwire/internal/estats"
)

// ShortestLook is the least time over which the use of CPU means anything.
const ShortestLook = 500 * time.Millisecond

type threadTimes struct{ running, waiting time.Duration }

type cpuReading struct {
	at      time.Time
	threads map[string]threadTimes
}

var cpuReadings struct {
	sync.Mutex
	older, newer cpuReading
}

// CPU returns how the process has fared since the latest call that is long enough
// ago. Nothing measures it between calls, so that an idle process can sleep.
func CPU() estats.CPU {
	r := &cpuReadings
	r.Lock()
	defer r.Unlock()
	now := cpuReading{time.Now(), readThreads()}
	if now.at.Sub(r.newer.at) >= ShortestLook {
		r.older, r.newer = r.newer, now
	}
	if len(r.older.threads) == 0 {
		return estats.CPU{}
	}
	return addUp(now.at.Sub(r.older.at), r.older.threads, now.threads)
}

// addUp leaves out threads that ran under a quarter as long as the busiest. Go's runtime
// has helpers that are nearly always ready to run, and no request waits for those.
func addUp(over time.Duration, before, after map[string]threadTimes) estats.CPU {
	var busiest time.Duration
	for id, t := range after {
		busiest = max(busiest, t.running-before[id].running)
	}
	cpu := estats.CPU{Over: over}
	for id, t := range after {
		if running := t.running - before[id].running; running >= busiest/4 {
			cpu.Running += running
			cpu.Waiting += max(t.waiting-before[id].waiting, 0)
		}
	}
	return cpu
}
