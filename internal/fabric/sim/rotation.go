package sim

import (
	"slices"

	"github.com/farwire/farwire/internal/fabric/units"
)

// rotation gives turns as a NIC of ns-3 does: it goes round all connections in
// the order of their starts, and has one timer. HPCC is chaotic, so its results
// match only if even simultaneous packets leave in the same order.
type rotation struct {
	port  *port
	conns []*connection
	last  int

	timerAt    units.Time // Never if the timer is not set
	timerOrder uint32
}

// next returns the packet of the first connection that may send, or nil.
func (r *rotation) next() (pkt *packet) {
	p, count := r.port, len(r.conns)
	firstGone, turn := count, r.last
	for range count {
		if turn++; turn >= count {
			turn %= count
		}
		switch c := r.conns[turn]; {
		case r.hasLost(c):
			firstGone = min(firstGone, turn)
		case c.hasWork && c.nextAt <= p.sim.now && p.paused&(1<<c.class) == 0:
			pkt = c.nextPacket()
		}
		if pkt != nil {
			r.last = turn
			break
		}
	}
	if firstGone < count {
		r.conns = r.conns[:firstGone+len(slices.DeleteFunc(r.conns[firstGone:], r.hasLost))]
		if pkt != nil {
			r.last = slices.Index(r.conns, pkt.conn)
		}
	}
	if pkt == nil && r.timerAt == units.Never {
		r.setTimer()
	}
	return pkt
}

func (r *rotation) hasLost(c *connection) bool { return c.closed || c.sender.port != r.port }

// setTimer leaves the timer unset if only its window or a pause holds a connection,
// so that the others wait for the next ACK too.
func (r *rotation) setTimer() {
	earliest := units.Never
	for _, c := range r.conns {
		if !r.hasLost(c) && c.sender.qp.HasUnsent() {
			earliest = min(earliest, c.nextAt)
		}
	}
	if earliest > r.port.sim.now && earliest != units.Never {
		r.wakeAt(earliest)
	}
}

// hasten brings the timer forward, if it is set.
func (r *rotation) hasten(at units.Time) {
	if r.timerAt != units.Never && at < r.timerAt {
		r.wakeAt(max(at, r.port.sim.now))
	}
}

func (r *rotation) wakeAt(at units.Time) {
	s := r.port.sim
	s.at(at, r)
	r.timerAt, r.timerOrder = at, s.order
}

func (r *rotation) fire(*packet) {
	if s := r.port.sim; s.running == r.timerOrder {
		r.timerAt = units.Never
		r.port.kick()
	}
}
