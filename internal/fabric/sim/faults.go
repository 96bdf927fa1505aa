package sim

import (
	"fmt"

	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/units"
)

func (s *sim) scheduleFault(f model.Fault) {
	set := func(broken bool) { s.setLink(f.Link, broken) }
	if f.Link < 0 {
		set = func(broken bool) { s.nodes[f.StormHost].host.setStorm(broken) }
	}
	s.expect(f.At, func() { set(true) })
	if f.For > 0 {
		s.expect(f.At+f.For, func() { set(false) })
	}
}

// expect schedules something that may set a stalled fabric going again.
func (s *sim) expect(at units.Time, do func()) {
	s.expected++
	s.at(at, action(func() {
		s.expected--
		do()
	}))
}

func (s *sim) setLink(link int, down bool) {
	for i := range 2 {
		p := &s.ports[2*link+i]
		p.down = down
		for c := range p.classes {
			p.classes[c].unpause()
		}
	}
	s.expect(s.now+s.m.Switch.Reroute, func() {
		s.routes.SetDown(link, down)
		for i := range s.flows {
			if c := s.flows[i].conn; c != nil && !c.closed {
				c.sender.findPort()
				c.receiver.findPort()
				c.offer()
			}
		}
	})
}

// setStorm has a broken NIC take nothing in and send pauses without end.
func (h *host) setStorm(storming bool) {
	s := h.sim
	h.storming = storming
	var cause *tree
	if storming {
		cause = s.newTree(h.name(), fmt.Sprintf("the NIC of %s sends a storm of pauses", h.name()))
	}
	for _, id := range s.routes.Ports[h.node.id] {
		for i := range s.ports[id].classes {
			switch c := &s.ports[id].classes[i]; {
			case !c.lossless:
			case storming:
				c.pauses().storming = true
				c.pauseFor(cause)
			default:
				c.pauses().storming = false
				c.resume()
			}
		}
	}
}
