package peers

import "time"

const (
	minPingTimeout = 1500 * time.Millisecond
	maxDoublings   = 2
	// pardon is how long a node must be prompt before its slowness is forgotten.
	pardon = 30 * time.Second
)

// patience is how long a node's pings are waited for. Giving a node up costs new
// connections, which would keep a starved cluster starved. So the time grows for a
// node that is late again and again, yet keeps its lease in etcd.
type patience struct {
	timeouts int
	lateAt   time.Time
}

func (p *patience) timeout() time.Duration {
	if time.Since(p.lateAt) > pardon {
		p.timeouts = 0
	}
	return minPingTimeout << min(max(p.timeouts-1, 0), maxDoublings)
}

func (p *patience) notePing(took time.Duration, failed, registered bool) {
	switch {
	case !registered:
		p.timeouts = 0
	case took >= minPingTimeout/2:
		if p.lateAt = time.Now(); failed {
			p.timeouts++
		}
	}
}
