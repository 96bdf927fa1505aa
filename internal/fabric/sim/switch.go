package sim

import (
	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/units"
)

// node is a switch, or the receive buffer in front of a host's PCIe bus.
type node struct {
	sim         *sim
	host        *host // nil for a switch
	id          int
	switchIndex int32
	strained    bool // an ingress has come near its threshold, so any packet may tip it

	free         int64 // of the shared pool
	freeHeadroom int64
	reserve      int64
	fixed        int64 // the pause threshold, if it is not dynamic
	xonOffset    int64
	lossyAlpha   float64
}

// fire takes a packet that has arrived.
func (n *node) fire(pkt *packet) {
	switch {
	case pkt.kind >= pauseFrame:
		pkt.in.receivePause(pkt)
	case len(n.sim.m.Faults) > 0 && pkt.in.down:
		n.sim.drop(pkt, DropLinkDown, pkt.in.peer)
	case n.host == nil:
		n.route(pkt)
	default:
		n.host.receive(pkt.in, pkt)
	}
}

func (n *node) route(pkt *packet) {
	s, out := n.sim, pkt.last
	if pkt.table.Root != n.id {
		switch next := pkt.table.Next[n.switchIndex]; {
		case len(next) == 0:
			s.drop(pkt, DropNoRoute, pkt.in.peer)
			return
		case s.m.Switch.Spray:
			out = &s.ports[next[s.random.IntN(len(next))]]
		default:
			out = &s.ports[next[choose(&pkt.tuple, uint32(n.id), len(next))]]
		}
	}
	n.forward(out, pkt)
}

// egress is a port as the target of a packet that arrives at its switch, to leave by it.
type egress port

func (e *egress) fire(pkt *packet) { e.node.forward((*port)(e), pkt) }

func (n *node) forward(out *port, pkt *packet) {
	s := n.sim
	if n.strained || out.armed || out.watched || out.paused != 0 || s.isBusy(out) {
		n.enqueue(out, pkt)
		return
	}
	// A packet that leaves as it comes takes no buffer.
	if pkt.traced {
		s.trace(out, pkt, 0)
	}
	s.transmit(out, pkt)
}

func (n *node) enqueue(to *port, pkt *packet) {
	s, in, out := n.sim, pkt.ingress(), &to.classes[pkt.class]
	if out.rootOf != nil {
		pkt.conn.feed(out.rootOf)
	}
	switch size := int64(pkt.size); {
	case out.discarding:
		s.drop(pkt, DropWatchdog, out.port)
		return
	case in.lossless:
		if !n.admit(in, out, pkt) {
			return
		}
	case n.lossyAlpha == 0:
	case float64(out.bytes+size) <= n.lossyAlpha*float64(n.free):
		n.free -= size
	case s.m.Switch.Trim && pkt.kind == dataPacket:
		s.result.Trims++
		pkt.kind, pkt.size, pkt.class, pkt.traced = trimmedPacket, model.MinFrame, s.trimClass, false
		n.enqueue(to, pkt)
		return
	default:
		s.drop(pkt, DropQueueFull, out.port)
		return
	}
	if out.push(pkt); out.isPaused() {
		pkt.conn.hold(out.pfc.heldBy)
	}
	out.port.kick()
}

func (n *node) threshold(in *class) int64 {
	if n.fixed > 0 {
		return n.fixed
	}
	return int64(in.port.alpha * float64(n.free))
}

func (n *node) shared(in *class) int64 { return max(in.used-n.reserve, 0) }

// admit charges a lossless packet to its ingress, or drops it.
func (n *node) admit(in, out *class, pkt *packet) bool {
	size, threshold, before := int64(pkt.size), n.threshold(in), n.shared(in)
	if after := in.used + size - n.reserve; after <= max(threshold, 0) {
		in.used += size
		n.free -= max(after, 0) - before
	} else if cause := n.refusal(in, size); cause != "" {
		n.sim.drop(pkt, cause, in.port.peer)
		if in.used+in.headroom > 0 {
			in.pause(out)
		}
		return false
	} else {
		in.headroom += size
		n.freeHeadroom -= size
	}
	if in.headroom == 0 && 2*n.shared(in) < threshold {
		return true
	}
	n.strained = true
	if in.culprit == nil || out.bytes > in.culprit.bytes {
		in.culprit = out
	}
	if in.headroom > 0 || n.shared(in) >= max(n.threshold(in), 1) {
		in.pause(in.culprit)
	}
	return true
}

// refusal returns why headroom has no room for so many bytes, or "".
func (n *node) refusal(in *class, size int64) DropCause {
	switch full := in.headroom+size > in.port.headroom; {
	case !full && size <= n.freeHeadroom:
		return ""
	case in.port.link.LosesPauses:
		return DropPausesLost
	case in.upstream().discarding:
		return DropWatchdog
	case full:
		return DropHeadroom
	}
	return DropHeadroomPool
}

// release gives back a packet's room, headroom first.
func (n *node) release(pkt *packet) {
	in, size := pkt.ingress(), int64(pkt.size)
	if !in.lossless {
		if n.lossyAlpha > 0 {
			n.free += size
		}
		return
	}
	before, fromHeadroom := n.shared(in), min(in.headroom, size)
	in.headroom -= fromHeadroom
	in.used -= size - fromHeadroom
	n.freeHeadroom += fromHeadroom
	after := n.shared(in)
	n.free += before - after
	if in.pausing && in.headroom == 0 && (after == 0 || after+n.xonOffset <= n.threshold(in)) {
		in.resume()
	}
}

// depart is a packet's last step in a switch, as its sending begins.
func (n *node) depart(out *class, pkt *packet) {
	s := n.sim
	n.release(pkt)
	if out.learner != nil {
		out.learner.observe(out, pkt)
	}
	marks := out.bytes > out.kmin && (out.bytes > out.kmax ||
		s.drawForMark()*float64(out.kmax-out.kmin) < out.port.link.ECN.Pmax*float64(out.bytes-out.kmin))
	if pkt.kind != dataPacket {
		return
	}
	if marks {
		pkt.marked = true
		out.marks++
	}
	if pkt.traced && !out.port.isBus {
		s.trace(out.port, pkt, out.port.backlog())
	}
}

func (s *sim) trace(out *port, pkt *packet, queued int64) {
	pkt.hopCount = min(pkt.hopCount+1, maxHops)
	hop, sw := &pkt.hops[pkt.hopCount-1], &s.m.Switch
	hop.At, hop.Rate = uint32(s.now/units.Nanosecond), out.hopRate
	hop.Sent, hop.Queued = roundDown(out.sent, sw.TelemetryBytes), roundDown(uint32(queued), sw.TelemetryQueue)
}

func roundDown(bytes uint32, unit int) uint32 {
	if unit > 1 {
		bytes -= bytes % uint32(unit)
	}
	return bytes
}
