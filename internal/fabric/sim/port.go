package sim

import (
	"math/bits"

	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/units"
)

// port is one end of a link. It sends to its peer, and accounts for what it receives.
// Its first cache line is all that a packet needs to pass through it when it is idle.
type port struct {
	peer      *port
	peerNode  *node
	busyUntil units.Time
	latency   units.Time // until the peer has a frame that has left
	byteTime  float64    // picoseconds
	sent      uint32     // bytes; it wraps
	freeOrder uint32     // the order of the event that frees the link, which is added only if needed
	hopRate   uint32     // as telemetry gives it

	// These are sets of classes: with packets queued, with connections ready to
	// send, and paused by the peer.
	queued, ready, paused uint8
	turn                  uint8 // the class served last
	armed                 bool  // send is running, or is due when the link is free
	watched               bool  // something must see every packet queued here
	down, lossy           bool
	isNIC, toNIC          bool

	sim         *sim
	node        *node
	classes     []class
	pauseFrames packetQueue
	rotation    *rotation // takes the place of the classes' senders in ns-3's dialect
	alpha       float64
	headroom    int64
	frameLoss   func(bytes int) float64
	link        *model.Link
	number      int // among its node's, from 1
	name        string
	isBus       bool    // either end of a host's PCIe bus
	replayed    bool    // the link has had to send a frame again
	_           [6]byte // to whole cache lines
}

// class is one priority of a port: an egress queue and an ingress account.
type class struct {
	queue          packetQueue
	bytes, peak    int64
	used, headroom int64 // by packets that came in here
	port           *port
	index          uint8
	lossless       bool
	pausing        bool // the peer has been told to pause
	discarding     bool // by the watchdog

	kmin, kmax int64
	rootOf     *tree  // the pauses that this queue has caused
	culprit    *class // the longest queue that this ingress has lately fed
	marks      int64
	pfc        *pauseState // nil until there is a pause either way
	senders    *senderQueue
	learner    *learner
}

func (c *class) bit() uint8     { return 1 << c.index }
func (c *class) isPaused() bool { return c.port.paused&c.bit() != 0 }

// upstream returns the queue that feeds this ingress, or the other way round.
func (c *class) upstream() *class { return &c.port.peer.classes[c.index] }

func (p *port) fire(*packet) { p.send() }

func (c *class) push(pkt *packet) {
	c.queue.push(pkt)
	c.bytes += int64(pkt.size)
	c.peak = max(c.peak, c.bytes)
	c.port.queued |= c.bit()
}

func (c *class) pop() *packet {
	pkt := c.queue.pop()
	if c.bytes -= int64(pkt.size); c.queue.head == nil {
		c.port.queued &^= c.bit()
	}
	return pkt
}

func (p *port) backlog() (bytes int64) {
	for i := range p.classes {
		bytes += p.classes[i].bytes
	}
	return bytes
}

// kick has the port send what it may, now or as soon as the link is free.
func (p *port) kick() {
	switch {
	case p.armed || !p.hasWork():
	case p.sim.isBusy(p):
		p.armed = true
		p.sim.calendar.add(p.busyUntil, p.freeOrder, p, nil, 0)
	default:
		p.send()
	}
}

func (s *sim) isBusy(p *port) bool {
	return s.now < p.busyUntil || s.now == p.busyUntil && int32(s.running-p.freeOrder) < 0
}

func (p *port) sendable() uint8 {
	if p.isNIC && p.node.host.nic.AcksIgnorePause {
		return p.queued
	}
	return p.queued &^ p.paused
}

func (p *port) hasWork() bool {
	return p.sendable()|p.ready&^p.paused != 0 || p.pauseFrames.head != nil || p.rotation != nil && len(p.rotation.conns) > 0
}

func (p *port) send() {
	p.armed = true
	var pkt *packet
	switch sendable := p.sendable(); {
	case p.pauseFrames.head != nil:
		pkt = p.pauseFrames.pop()
	case sendable != 0:
		c := p.pick(sendable)
		if pkt = c.pop(); !p.isNIC {
			p.node.depart(c, pkt)
		}
	case p.rotation != nil:
		pkt = p.rotation.next()
	default:
		for pkt == nil && p.ready&^p.paused != 0 {
			pkt = p.node.host.nextData(p.pick(p.ready &^ p.paused))
		}
	}
	if p.armed = false; pkt != nil {
		p.sim.transmit(p, pkt)
	} else if p.rotation != nil {
		return // it always claims to have work, and has seen to its own timer
	}
	p.kick()
}

// pick chooses the highest strict class of a set, or else takes them in turn.
func (p *port) pick(set uint8) *class {
	if strict := set & p.sim.strict; strict != 0 {
		return &p.classes[bits.Len8(strict)-1]
	}
	if later := set &^ (2<<p.turn - 1); later != 0 {
		set = later
	}
	p.turn = uint8(bits.TrailingZeros8(set))
	return &p.classes[p.turn]
}

// span returns the time that a frame takes at so many picoseconds a byte.
func (s *sim) span(frame int32, byteTime float64) units.Time {
	t := float64(int(frame)+s.wire.Gap) * byteTime
	if s.wire.Dialect == model.NS3 {
		// Its binary fractions of a second fall just short of a whole nanosecond.
		return units.Time(t*(1e-3-1e-15)) * units.Nanosecond
	}
	return units.Time(t + 0.5)
}

func (s *sim) transmit(p *port, pkt *packet) {
	span := s.span(pkt.size, p.byteTime)
	s.order += 2
	p.busyUntil, p.freeOrder = s.now+span, s.order-1
	p.sent += uint32(pkt.size)
	if p.down {
		s.drop(pkt, DropLinkDown, p)
		return
	}
	if p.lossy && !p.survives(pkt, span) {
		s.drop(pkt, DropCorrupt, p)
		return
	}
	arrival := p.busyUntil + p.latency
	pkt.in = p.peer
	lines := uint16(1)
	if p.toNIC {
		lines = packetLines
	} else if pkt.traced {
		lines = 2 + uint16(pkt.hopCount)/hopsInLine
	}
	var to target = p.peerNode
	if pkt.routed && !p.toNIC {
		from := &pkt.conn.sender
		if pkt.kind == replyPacket {
			from = &pkt.conn.receiver
		}
		to = (*egress)(from.route[pkt.crossed])
		pkt.crossed++
	}
	s.calendar.add(arrival, s.order, to, pkt, lines)
	if pkt.kind < pauseFrame {
		s.movingUntil = max(s.movingUntil, arrival)
	}
	if pkt.kind == dataPacket {
		s.result.PacketHops++
		if p.isNIC {
			p.busyUntil = max(p.busyUntil, s.now+s.span(pkt.size, p.node.host.busByteTime))
		}
	}
}

// maxReplays is how often a link sends a frame again before giving it up.
const maxReplays = 8

// survives rolls for bit errors. A retry stalls the link for a round trip.
func (p *port) survives(pkt *packet, span units.Time) bool {
	s := p.sim
	if pkt.kind >= pauseFrame && s.m.Switch.Quanta == 0 {
		return true // nothing would ever make up for a lost one
	}
	for replays, loss := 0, p.frameLoss(int(pkt.size)); s.random.Float64() < loss; replays++ {
		if !p.link.Retry || replays == maxReplays {
			return false
		}
		s.result.LinkRetries++
		p.replayed = true
		p.busyUntil += 2*p.link.Latency() + span
	}
	return true
}
