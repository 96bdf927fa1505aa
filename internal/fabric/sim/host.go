package sim

import (
	"cmp"
	"encoding/binary"
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/units"
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/cc"
	"github.com/farwire/farwire/internal/roce/transport"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/soft/queues"
)

// host is the library's transport engine behind a NIC. The NIC does what
// hardware does: it paces connections, gives them turns and obeys pauses.
type host struct {
	sim  *sim
	node *node
	nic  *model.NIC
	addr netip.AddrPort

	engine  *transport.Engine // made when first needed
	cq      *queues.CQ
	key     uint32
	woken   []*end // QPs that the engine has work for
	timerAt units.Time
	joining *end // whose controller the engine is about to ask for

	bus, loopback *port // nil without a PCIe limit
	busByteTime   float64
	storming      bool
}

const (
	domain = 1
	// A NIC places data as it comes, and has no socket buffer to protect.
	boundlessBuffer = 1 << 42
	// The engine grants this share of its buffer to senders in extended mode.
	grantedEighths = 3
	largestGrant   = 1 << 30
	timerFloor     = 50 * time.Microsecond
	ns3NakInterval = 500 * time.Microsecond
)

var sourcePorts = [transport.MaxPaths]uint16{wire.Port, 1, 2, 3, 4, 5, 6, 7}

func (h *host) name() string { return h.sim.m.Nodes[h.node.id].Name }

func (h *host) boot() {
	if h.engine != nil {
		return
	}
	s := h.sim
	var seed [32]byte
	binary.LittleEndian.PutUint64(seed[:], s.m.Seed)
	binary.LittleEndian.PutUint64(seed[8:], uint64(h.node.id))
	config := transport.Config{
		Random: rand.NewChaCha8(seed), Mode: rdma.ModeStandard, SourcePorts: sourcePorts[:], Buffer: boundlessBuffer,
		Congestion: func(p cc.Params) cc.Controller { return h.joining.newController(p) },
		OnEvent:    func(rdma.Event) {}, // failures show in completions
		Tuning: transport.Tuning{
			OnReady:     func(owner any) { h.woken = append(h.woken, owner.(*end)) },
			AckEvery:    (h.nic.AckEvery-1)*s.wire.MTU*9/8 + 1,
			CNPInterval: max(h.nic.CNPInterval.Duration(), 1),
			ResendDelay: h.nic.ResendDelay.Duration(), TimerFloor: timerFloor, Hollow: true,
		},
	}
	if s.wire.Dialect == model.NS3 {
		config.Tuning.NakInterval = ns3NakInterval
	}
	if h.nic.Extended {
		config.Mode, config.Buffer = rdma.ModeExtended, int(cmp.Or(h.nic.Grant, largestGrant))*8/grantedEighths
	}
	h.engine, h.cq = transport.New(config), queues.NewCQ(1<<30, nil, config.OnEvent)
	h.key = h.engine.Keys.Register(domain, s.region, 0, rdma.LocalWrite|rdma.RemoteWrite).Key()
}

func (h *host) receive(in *port, pkt *packet) {
	s := h.sim
	switch c := pkt.conn; {
	case h.storming:
		s.drop(pkt, DropStorm, in.peer)
	case h.bus != nil && !in.isBus && pkt.kind == dataPacket:
		h.node.enqueue(h.bus, pkt)
	case c.closed:
		s.free(pkt)
	case pkt.kind == dataPacket:
		c.arrived += units.Size(max(int(pkt.size)-s.wire.Header, 0))
		h.deliver(&c.receiver, pkt)
	case pkt.kind == replyPacket:
		c.control.echo = pkt
		h.deliver(&c.sender, pkt)
	case h != c.sender.host:
		c.receiver.address(pkt, pkt.path)
		c.receiver.queueReply(pkt)
	default:
		c.sender.qp.HandleTrimmed(s.clock(), pkt.head[:])
		s.free(pkt)
		h.settle(nil)
	}
}

func (h *host) deliver(to *end, pkt *packet) {
	s, c := h.sim, pkt.conn
	meta := &s.meta
	meta.From, meta.To, meta.TOS = netip.AddrPortFrom(to.peer.host.addr.Addr(), sourcePorts[pkt.path]), h.addr, 0
	if pkt.marked && pkt.kind == dataPacket && c.control.engineSeesMarks {
		meta.TOS = ecnCongestion
	}
	data := pkt.load(s.receiveBuf[:])
	h.engine.HandlePackets(s.clock(), meta, data, len(data))
	clear(s.receiveBuf[len(data)-wire.ICRCLen : len(data)])
	if c.control.echo = nil; pkt.kind == replyPacket {
		c.repace()
	}
	if h.settle(pkt); to.port.rotation != nil {
		to.port.kick()
	}
	s.free(pkt)
}

const ecnCongestion = 3

// settle does what a call has left the engine wanting. Replies echo handled,
// the packet that it was given, if there was one.
func (h *host) settle(handled *packet) {
	s := h.sim
	for h.cq.Len() > 0 {
		var done [1]rdma.Completion
		_, _ = h.cq.Poll(done[:]) // it cannot overflow
		s.complete(&done[0])
	}
	for len(h.woken) > 0 {
		e := h.woken[len(h.woken)-1]
		h.woken = h.woken[:len(h.woken)-1]
		switch {
		case e.conn.closed:
		case e == &e.conn.sender:
			e.conn.hasWork = true
			e.conn.offer()
		default:
			e.reply(handled)
		}
	}
	if s.wire.Dialect == model.NS3 {
		return
	}
	if deadline := h.engine.NextDeadline(); deadline != rdma.Never {
		if at := units.Time(deadline-epoch) * units.Nanosecond; at < h.timerAt {
			h.timerAt = max(at, s.now)
			s.at(h.timerAt, h)
		}
	}
}

// fire runs the engine's timers.
func (h *host) fire(*packet) {
	if h.sim.now == h.timerAt {
		h.timerAt = units.Never
		h.engine.HandleTimeout(h.sim.clock())
		h.settle(nil)
	}
}

// senderQueue holds the connections that wait for a turn in one class of a NIC.
type senderQueue = rdma.Queue[*connection]

// nextData gives the first connection its turn, which may yield no packet.
func (h *host) nextData(from *class) *packet {
	s, c := h.sim, *from.senders.Front()
	if h.nic.HeadOfLine && c.nextAt > s.now && !c.closed {
		from.port.ready &^= from.bit()
		c.wakeAt(c.nextAt)
		return nil
	}
	if from.senders.Pop(); from.senders.Len() == 0 {
		from.port.ready &^= from.bit()
	}
	c.waitingIn = nil
	if c.closed {
		return nil
	}
	if c.nextAt > s.now || c.sender.port != from.port {
		c.offer()
		return nil
	}
	return c.nextPacket()
}

func (c *connection) nextPacket() *packet {
	c.hasWork = false
	pkt := c.sender.poll(dataPacket, c.class)
	if pkt != nil {
		pkt.traced, pkt.sentAt = c.control.telemetric != nil, c.sim.clock()
		c.paceAfter(pkt.size)
	}
	c.sender.host.settle(nil)
	return pkt
}
