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
	cpu := estats.CPU{Over: now.at.Sub(r.older.at)}
	for id, t := range now.threads {
		before := r.older.threads[id]
		cpu.Running += max(t.running-before.running, 0)
		cpu.Waiting += max(t.waiting-before.waiting, 0)
	}
	return cpu
}
