package sim

import (
	"slices"

	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/units"
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/transport"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/soft/core"
)

// connection is a pair of QPs that carries flows one way, one after another.
type connection struct {
	sim              *sim
	sender, receiver end
	class, ackClass  uint8
	closed           bool
	arrived          units.Size // at the receiver, less headers; what was sent again counts again
	control          control

	hasWork   bool       // the engine wants a turn
	waitingIn *class     // for that turn; nil if it is not in line
	nextAt    units.Time // when pacing allows the next packet
	timerAt   units.Time
	burstAt   units.Time // when the last burst began,
	burst     int32      // and its bytes

	flows       rdma.Queue[*flow] // begun and not finished
	posting     uint64            // the index of the first with bytes to post
	outstanding int               // messages
	shared      bool
	retransmits uint64 // already put down to a flow

	feeds    []*tree // whose roots its packets have crossed
	lastDrop *Drops
}

// end is one of those QPs.
type end struct {
	conn  *connection
	host  *host
	peer  *end
	qp    *transport.QP
	port  *port
	table *model.Table // towards the peer
	last  *port
	tuple [3]uint32
	// route has each switch's way out, if that never changes. Knowing it a link
	// ahead lets the port be fetched in time.
	route [maxHops]*port
}

const (
	// nicSeed is ns-3's, for choosing among a host's links.
	nicSeed = 0x8badf00d
	// pathStride sets the source ports of extended mode's paths apart.
	pathStride = 1021
	// extendedHeaders is what extended mode adds to the data in an IP packet.
	extendedHeaders = wire.IPv4Len + wire.UDPLen + wire.BTHLen + wire.ChunkLen + wire.ICRCLen
)

func (s *sim) connect(f *flow) (*connection, error) {
	from, to := s.nodes[f.From].host, s.nodes[f.To].host
	c := &connection{sim: s, class: s.classOf[f.Priority], shared: f.Connection != 0, timerAt: units.Never}
	if c.ackClass = c.class; to.nic.AckPriority >= 0 {
		c.ackClass = s.classOf[to.nic.AckPriority]
	}
	source, dest := uint32(f.SourcePort), uint32(f.DestPort)
	c.sender = end{conn: c, host: from, peer: &c.receiver, tuple: [3]uint32{Address(f.From), Address(f.To), source | dest<<16}}
	c.receiver = end{conn: c, host: to, peer: &c.sender, tuple: [3]uint32{Address(f.To), Address(f.From), dest | source<<16}}
	c.control = control{conn: c, path: f.path}
	for _, e := range [...]*end{&c.sender, &c.receiver} {
		e.host.boot()
		e.findPort()
		e.fixRoute()
		var err error
		e.qp, err = e.host.engine.NewQP(core.Config{
			QPCaps: rdma.QPCaps{Type: rdma.RC, MaxSends: model.MaxDepth, MaxSendSpans: 1},
			Domain: domain, SendCQ: e.host.cq, RecvCQ: e.host.cq, Owner: e,
		})
		if err != nil {
			return nil, err
		}
	}
	ipMTU := maxPacket
	if from.nic.Extended {
		ipMTU = s.wire.MTU + extendedHeaders
	}
	for _, e := range [...]*end{&c.sender, &c.receiver} {
		route := e.host.engine.NewRoute(e.host.addr.Addr(), e.peer.host.addr, 0, ipMTU)
		e.host.joining, c.control.routeMTU = e, route.MTU()
		if err := e.qp.Join(s.clock(), e.peer.qp, route, s.wire.MTU, f.path.rtt.Duration()); err != nil {
			return nil, err
		}
	}
	return c, nil
}

// findPort chooses among the host's links. With no path it keeps to one, where
// packets are dropped until the QP fails or a path comes back.
func (e *end) findPort() {
	s, here, there := e.conn.sim, e.host.node.id, e.peer.host.node.id
	if here == there {
		e.port = e.host.loopback
		return
	}
	before := e.port
	e.table, e.last = s.routes.To(there), &s.ports[s.routes.Ports[there][0].Reverse()]
	if next := s.routes.Next(here, there); len(next) > 0 {
		e.port = &s.ports[next[choose(&e.tuple, nicSeed, len(next))]]
	} else if e.port == nil {
		e.port = &s.ports[s.routes.Ports[here][0]]
	}
	if r := e.port.rotation; r != nil && e.port != before && e == &e.conn.sender {
		r.conns = append(r.conns, e.conn)
	}
}

func (e *end) address(pkt *packet, path uint8) {
	pkt.conn, pkt.table, pkt.last, pkt.tuple, pkt.path = e.conn, e.table, e.last, e.tuple, path
	pkt.tuple[2] += uint32(path) * pathStride
	pkt.routed, pkt.crossed = e.route[0] != nil, 0
}

func (e *end) fixRoute() {
	s := e.conn.sim
	if e.host.nic.Extended || s.m.Switch.Spray || len(s.m.Faults) > 0 || e.table == nil {
		return
	}
	path := s.routes.Path(e.port.peerNode.id, e.peer.host.node.id, func(node, choices int) int { return choose(&e.tuple, uint32(node), choices) })
	if len(path) <= len(e.route) {
		for i, p := range path {
			e.route[i] = &s.ports[p]
		}
	}
}

// poll returns the QP's next packet, or nil.
func (e *end) poll(kind packetKind, class uint8) *packet {
	s := e.conn.sim
	t, ok := e.qp.PollTransmit(s.clock(), s.sendBuf[:])
	if !ok {
		return nil
	}
	pkt := s.newPacket(kind, class, e.conn.frameSize(kind, t.Data))
	pkt.store(t.Data, t.Standard)
	e.address(pkt, uint8(t.SourcePort))
	return pkt
}

func (c *connection) frameSize(kind packetKind, data []byte) int {
	switch w := &c.sim.wire; {
	case w.Dialect == model.Ethernet && c.control.telemetric != nil:
		return len(data) + model.FrameOverhead + model.TelemetryLen
	case w.Dialect == model.Ethernet:
		return max(len(data)+model.FrameOverhead, model.MinFrame)
	case kind == replyPacket:
		return w.Ack
	default:
		payload, _ := c.sim.header.Parse(data) // the engine has just made it
		return len(payload) + w.Header
	}
}

// reply sends what the receiver's QP has to say, with an echo of the data that prompted it.
func (e *end) reply(handled *packet) {
	pkt := e.poll(replyPacket, e.conn.ackClass)
	if pkt == nil {
		return
	}
	if handled != nil && handled.conn == e.conn && handled.kind == dataPacket {
		pkt.marked, pkt.sentAt = handled.marked, handled.sentAt
		if pkt.hopCount = handled.hopCount; pkt.hopCount > 0 {
			pkt.hops = handled.hops
		}
	}
	e.queueReply(pkt)
}

func (e *end) queueReply(pkt *packet) {
	e.port.classes[pkt.class].push(pkt)
	e.port.kick()
}

// offer puts a connection that has work in line, now or when its pace allows.
func (c *connection) offer() {
	if !c.hasWork || c.closed {
		return
	}
	p := c.sender.port
	if p.rotation != nil {
		if line := &p.classes[c.class]; p.paused != 0 && line.isPaused() {
			c.hold(line.pfc.heldBy)
		}
		p.kick()
		return
	}
	if c.waitingIn == nil {
		if c.nextAt > max(c.sim.now, p.busyUntil) && !c.sender.host.nic.HeadOfLine {
			c.control.wasPaced = true
			c.wakeAt(c.nextAt)
			return
		}
		c.waitingIn = &p.classes[c.class]
		*c.waitingIn.senders.Push() = c
	}
	line := c.waitingIn
	if line.isPaused() {
		c.hold(line.pfc.heldBy)
	}
	line.port.ready |= line.bit()
	line.port.kick()
}

func (c *connection) wakeAt(at units.Time) {
	if at < c.timerAt {
		c.timerAt = at
		c.sim.at(at, c)
	}
}

func (c *connection) fire(*packet) {
	if c.sim.now != c.timerAt {
		return
	}
	c.timerAt = units.Never
	if line := c.waitingIn; line != nil {
		line.port.ready |= line.bit()
		line.port.kick()
	} else {
		c.offer()
	}
}

// paceAfter works out when the packet after one of this size may go.
func (c *connection) paceAfter(size int32) {
	limit := int32(c.sender.host.nic.Burst)
	if c.burst >= limit || c.burst == 0 {
		c.burstAt, c.burst = c.sim.now, 0
	} else {
		size += int32(c.sim.wire.Gap)
	}
	if c.burst += size; c.burst >= limit {
		c.setPace()
	}
}

func (c *connection) setPace() {
	if c.nextAt = c.burstAt; c.control.rate > 0 {
		c.nextAt += c.sim.span(c.burst, 1e12/c.control.rate)
	}
}

// repace lets a new rate move the packet that is waiting. In ns-3 only HPCC does.
func (c *connection) repace() {
	switch r := c.sender.port.rotation; {
	case r != nil && c.control.telemetric != nil:
		c.control.Limits(c.sim.clock())
		c.setPace()
		r.hasten(c.nextAt)
	case r == nil && c.nextAt > c.sim.now:
		c.control.Limits(c.sim.clock())
		if c.setPace(); c.waitingIn == nil {
			c.offer()
		}
	}
}

func (c *connection) close() {
	s := c.sim
	c.closed = true
	for _, e := range [...]*end{&c.sender, &c.receiver} {
		e.qp.Close(s.clock())
		e.qp = nil
		// Both ends close at once, so their farewells need not travel.
		for e.host.engine.HasWork() {
			e.host.engine.PollTransmit(s.clock(), s.sendBuf[:], transport.Offload{MaxSegments: 1})
		}
	}
}

func (c *connection) feed(t *tree) {
	if !slices.Contains(c.feeds, t) {
		c.feeds = append(c.feeds, t)
	}
}

// hold notes that a pause has held up the connection's oldest flow.
func (c *connection) hold(t *tree) {
	if c.flows.Len() > 0 {
		if f := *c.flows.Front(); !slices.Contains(f.heldBy, t) {
			f.heldBy = append(f.heldBy, t)
		}
	}
}
