package sim

import (
	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/units"
)

// pauseState is a class's part in PFC, as the one that pauses and the one paused.
type pauseState struct {
	sentFor    *tree // why the peer is paused
	refreshing bool
	storming   bool

	heldBy           *tree // why this queue is, or last was, paused
	since, resumedAt units.Time
	expiresAt        units.Time
	expiring         bool // these two say that a timer is set
	watching         bool
	total            units.Time
}

// Each of a class's timers is the class under another name, so that none allocates.
type (
	refreshTimer  class
	expiryTimer   class
	watchdogTimer class
)

func (c *class) pauses() *pauseState {
	if c.pfc == nil {
		c.pfc = &pauseState{}
		c.port.sim.pfcClasses = append(c.port.sim.pfcClasses, c)
	}
	return c.pfc
}

// pauseSpan returns how long a pause frame lasts on this port.
func (p *port) pauseSpan() units.Time {
	const quantum = 512 / 8
	return units.Time(float64(p.sim.m.Switch.Quanta*quantum) * p.byteTime)
}

// pause stops the peer, because the queue culprit holds too much that came from it.
func (c *class) pause(culprit *class) {
	if !c.pausing {
		c.pauseFor(culprit.blame())
	}
}

func (c *class) pauseFor(cause *tree) {
	c.pausing, c.pauses().sentFor = true, cause
	c.sendPause()
}

func (c *class) sendPause() {
	if s := c.port.sim; s.m.Switch.Quanta > 0 && !c.pfc.refreshing {
		c.pfc.refreshing = true
		s.at(s.now+c.port.pauseSpan()/2, (*refreshTimer)(c))
	}
	c.sendFrame(pauseFrame)
}

func (t *refreshTimer) fire(*packet) {
	if t.pfc.refreshing = false; t.pausing {
		(*class)(t).sendPause()
	}
}

func (c *class) resume() {
	if !c.pfc.storming {
		c.pausing = false
		c.sendFrame(resumeFrame)
	}
}

func (c *class) sendFrame(kind packetKind) {
	s := c.port.sim
	if s.wire.Dialect == model.NS3 {
		s.drawForMark() // it takes a number for the frame's IP header
	}
	c.port.pauseFrames.push(s.newPacket(kind, c.index, s.wire.Pause))
	c.port.kick()
}

func (p *port) receivePause(frame *packet) {
	s, c, kind := p.sim, &p.classes[frame.class], frame.kind
	s.free(frame)
	switch {
	case p.link.LosesPauses:
		s.result.PausesLost++
	case kind == resumeFrame:
		c.unpause()
	case !c.discarding && !p.down:
		c.obeyPause()
	}
}

func (c *class) obeyPause() {
	s, state := c.port.sim, c.pauses()
	if s.m.Switch.Quanta > 0 {
		if state.expiresAt = s.now + c.port.pauseSpan(); !state.expiring {
			state.expiring = true
			s.at(state.expiresAt, (*expiryTimer)(c))
		}
	}
	if c.isPaused() {
		return
	}
	c.port.paused |= c.bit()
	state.since, state.heldBy = s.now, c.upstream().pfc.sentFor
	s.notePause(c)
	if detect := s.m.Switch.WatchdogDetect; detect > 0 && !c.port.isNIC && !state.watching {
		state.watching = true
		s.at(s.now+detect, (*watchdogTimer)(c))
	}
}

func (t *expiryTimer) fire(*packet) {
	c, s := (*class)(t), t.port.sim
	if t.pfc.expiring = s.now < t.pfc.expiresAt; t.pfc.expiring {
		s.at(t.pfc.expiresAt, t)
	} else {
		c.unpause()
	}
}

func (c *class) unpause() {
	if c.isPaused() {
		c.port.paused &^= c.bit()
		c.port.sim.noteResume(c)
		c.port.kick()
	}
}

func (t *watchdogTimer) fire(*packet) {
	c, s := (*class)(t), t.port.sim
	detect := s.m.Switch.WatchdogDetect
	if t.pfc.watching = c.isPaused() && s.now < t.pfc.since+detect; t.pfc.watching {
		s.at(t.pfc.since+detect, t)
	} else if c.isPaused() {
		s.findDeadlocks(detect / 2)
		s.result.Watchdogs = append(s.result.Watchdogs, Watchdog{Queue: c.name(), At: s.now})
		c.discard()
	}
}

// discard empties a stuck queue, and has it drop all until the restoration time is over.
func (c *class) discard() {
	s := c.port.sim
	c.discarding, c.port.watched = true, true
	for c.queue.head != nil {
		pkt := c.pop()
		c.port.node.release(pkt)
		s.drop(pkt, DropWatchdog, c.port)
	}
	c.unpause()
	s.at(s.now+s.m.Switch.WatchdogRestore, action(func() { c.discarding = false }))
}
