// Package sim simulates a RoCE fabric packet by packet, on a picosecond clock.
// Hosts run the library's own transport and congestion control. A run uses one
// goroutine, and depends on nothing but its model.
package sim

import (
	"context"
	"encoding/binary"
	"math"
	"math/rand/v2"
	"net/netip"

	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/units"
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/cc"
	"github.com/farwire/farwire/internal/roce/transport"
	"github.com/farwire/farwire/internal/roce/wire"
)

// Options say what a run records and reports.
type Options struct {
	Series   bool // queues, rates and pauses over time
	PauseLog bool // every pause and resume
	// Progress is called now and then with the share of the traffic delivered.
	Progress func(done float64)
}

type sim struct {
	now units.Time
	// Simultaneous events run in the order in which they were caused. These are
	// the places in it of the latest to be caused, and of the one that is running.
	order, running uint32

	wire        model.Wire
	m           *model.Model
	options     Options
	random      *rand.Rand
	drawForMark func() float64
	routes      *model.Routes
	nodes       []node
	ports       []port // by model.Port
	internal    []*port

	// Ports have a class for each priority in use, numbered densely.
	classOf    [model.Priorities]uint8
	priorities []int
	strict     uint8
	trimClass  uint8

	flows            []flow
	shared           map[int]*connection
	active, finished int
	expected         int // starts and faults still to come
	longest          pathFigures
	movingUntil      units.Time
	stalled          bool

	result      Result
	drops       map[dropKey]*Drops
	trees       []*tree
	pfcClasses  []*class
	deadlocked  map[*class]int // the index of the queue's latest Deadlock
	monitor     monitor
	freePackets *packet

	region     []byte // all hosts' memory, and always zeros
	meta       transport.Meta
	header     wire.Header
	spans      [1]rdma.Span
	sendBuf    [maxPacket]byte
	receiveBuf [maxPacket]byte
	calendar   calendar
}

// Run simulates m, which must be valid, until its flows finish, stall or run out
// of time. It fails only if ctx ends.
func Run(ctx context.Context, m *model.Model, options Options) (*Result, error) {
	s := newSim(m, options)
	for s.step(1 << 16) {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		if options.Progress != nil {
			options.Progress(s.progress())
		}
	}
	return s.conclude(), nil
}

func newSim(m *model.Model, options Options) *sim {
	s := &sim{
		m: m, wire: m.Wire, options: options, random: rand.New(rand.NewPCG(m.Seed, 0)), routes: model.NewRoutes(m),
		shared: map[int]*connection{}, drops: map[dropKey]*Drops{}, deadlocked: map[*class]int{},
		result: Result{Model: m, Begin: m.Limit}, meta: transport.Meta{Authentic: true},
	}
	if s.drawForMark = s.random.Float64; m.Wire.Dialect == model.NS3 {
		s.drawForMark = newStreams(m).next
	}
	s.numberClasses()
	s.addNodes()
	s.addPorts()
	for _, f := range m.Faults {
		s.scheduleFault(f)
	}
	s.addFlows()
	s.monitor.start(s)
	return s
}

// step runs up to so many events, and reports whether the run goes on.
func (s *sim) step(events int) bool {
	for range events {
		if s.stalled || s.active == 0 && (s.expected == 0 || s.finished == len(s.flows)) {
			return false
		}
		e, at := s.calendar.next()
		if s.stalled = e == nil; s.stalled {
			return false
		}
		if at > s.m.Limit {
			s.now = s.m.Limit
			return false
		}
		s.now, s.running = at, e.order
		e.target.fire(e.packet)
	}
	return true
}

func (s *sim) at(t units.Time, to target) {
	s.order++
	s.calendar.add(t, s.order, to, nil, 0)
}

// epoch keeps the engines' clock off zero, which they take for "never happened".
const epoch = 1

func (s *sim) clock() rdma.Time { return epoch + rdma.Time(s.now/units.Nanosecond) }

func (s *sim) progress() float64 {
	var done, all float64
	for i := range s.flows {
		f := &s.flows[i]
		if all += float64(f.Size); f.result.Finished {
			done += float64(f.Size)
		} else if f.conn != nil && !f.conn.shared {
			done += float64(min(f.conn.arrived, f.Size))
		}
	}
	return done / all
}

// trimPriority carries trimmed headers past the queues that were full.
const trimPriority = 7

func (s *sim) numberClasses() {
	var used, strict model.PrioritySet = 0, s.m.Switch.Strict
	for i := range s.m.Flows {
		used |= 1 << s.m.Flows[i].Priority
	}
	for _, n := range s.m.Nodes {
		if n.NIC != nil && n.NIC.AckPriority >= 0 {
			used |= 1 << n.NIC.AckPriority
		}
	}
	if s.m.Switch.Trim {
		used, strict = used|1<<trimPriority, strict|1<<trimPriority
	}
	for priority := range model.Priorities {
		if !used.Has(priority) {
			continue
		}
		s.classOf[priority], s.priorities = uint8(len(s.priorities)), append(s.priorities, priority)
		if strict.Has(priority) {
			s.strict |= 1 << s.classOf[priority]
		}
	}
	s.trimClass = s.classOf[trimPriority]
}

// A NIC's receive buffer, which matters only with a PCIe limit.
const (
	nicPool      = 1 << 20
	nicThreshold = 128 << 10
	nicXonOffset = 16 << 10
)

func (s *sim) addNodes() {
	s.nodes = make([]node, len(s.m.Nodes))
	sw := &s.m.Switch
	for id, budget := range s.m.Budgets() {
		n, nic := &s.nodes[id], s.m.Nodes[id].NIC
		if nic == nil {
			*n = node{
				sim: s, id: id, switchIndex: s.routes.SwitchIndex[id], free: int64(budget.Shared), freeHeadroom: int64(budget.Headroom),
				reserve: int64(sw.Reserve), fixed: int64(sw.Threshold), xonOffset: int64(sw.XonOffset), lossyAlpha: sw.LossyAlpha,
			}
			if sw.HeadroomPool == 0 {
				n.freeHeadroom = math.MaxInt64 / 2
			}
			continue
		}
		var addr [4]byte
		binary.BigEndian.PutUint32(addr[:], Address(id))
		*n = node{sim: s, id: id, free: nicPool, freeHeadroom: math.MaxInt64 / 2, fixed: nicThreshold, xonOffset: nicXonOffset, lossyAlpha: 1}
		n.host = &host{sim: s, node: n, nic: nic, addr: netip.AddrPortFrom(netip.AddrFrom4(addr), wire.Port), timerAt: units.Never}
		if nic.PCIe > 0 {
			n.host.addBus()
		}
	}
}

func (s *sim) addPorts() {
	s.ports = make([]port, 2*len(s.m.Links))
	counts := make([]int, len(s.nodes))
	for id := range model.Port(len(s.ports)) {
		from, _ := s.m.Ends(id)
		p := &s.ports[id]
		p.init(&s.nodes[from], &s.ports[id.Reverse()], &s.m.Links[id.Link()], s.m.PortName(id))
		counts[from]++
		p.number = counts[from]
	}
	for i := range s.ports {
		p := &s.ports[i]
		if p.peerNode, p.toNIC = p.peer.node, p.peer.isNIC; !p.toNIC {
			p.latency += s.m.Switch.Latency
		}
	}
}

func (p *port) init(n *node, peer *port, link *model.Link, name string) {
	s := n.sim
	*p = port{
		sim: s, node: n, peer: peer, peerNode: n, link: link, name: name, isNIC: n.host != nil, classes: make([]class, len(s.priorities)),
		latency: link.Latency(), byteTime: 1e12 / link.Rate.Bytes(),
		alpha: link.Alpha, headroom: int64(link.Headroom), frameLoss: link.FrameLoss(),
	}
	// Telemetry counts frames, so it gives the rate that is left for them.
	frame := float64(s.wire.MTU + s.wire.Header + model.TelemetryLen)
	p.lossy, p.hopRate = p.frameLoss != nil, uint32(math.Round(link.Rate.Bytes()*frame/(frame+float64(s.wire.Gap))/cc.RateUnit))
	if p.isNIC {
		if p.headroom = int64(s.m.NeededHeadroom(link)); s.wire.Dialect == model.NS3 {
			p.rotation = &rotation{port: p, timerAt: units.Never}
		}
		if bus := n.host.nic.PCIe; bus > 0 { // a frame that comes over the bus holds up a pause for longer
			p.headroom += int64(link.Rate.Carries(bus.Takes(s.m.Wire.Frame())))
		}
	}
	for i, priority := range s.priorities {
		c := &p.classes[i]
		*c = class{port: p, index: uint8(i), lossless: s.m.Switch.Lossless.Has(priority), kmin: math.MaxInt64}
		if p.isNIC {
			c.senders = &senderQueue{}
		} else if link.ECN != (model.ECN{}) && (c.lossless || n.lossyAlpha > 0) {
			if c.kmin, c.kmax = int64(link.ECN.Kmin), int64(link.ECN.Kmax); s.m.Switch.LearnECN {
				c.learner, p.watched = &learner{scale: 1}, true
			}
		}
	}
}

// addBus makes the PCIe bus a link, so that the NIC's receive buffer pauses as a
// switch does. Loopback traffic has a link of its own into that buffer.
func (h *host) addBus() {
	link := &model.Link{Rate: h.nic.PCIe}
	pair := func(name string) *port {
		var ports [2]port
		for i := range ports {
			ports[i].init(h.node, &ports[1-i], link, h.name()+">"+name)
			ports[i].toNIC = true
			h.sim.internal = append(h.sim.internal, &ports[i])
		}
		return &ports[0]
	}
	h.bus, h.loopback = pair("PCIe"), pair("loopback")
	h.bus.isNIC, h.bus.isBus, h.bus.peer.isBus, h.busByteTime = false, true, true, h.bus.byteTime
}
