package sim

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/units"
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
)

type flow struct {
	model.Flow
	result *FlowResult
	index  int
	path   pathFigures

	awaited    int // flows that must finish before it starts
	dependants []*flow
	conn       *connection // nil until it starts
	unposted   units.Size
	heldBy     []*tree
	failure    error
}

const (
	// A flow is cut into messages of this many packets, so that the memory they
	// all share stays in the processor's cache.
	messagePackets = 256
	defaultDepth   = 4096
	// firstSourcePort starts the range that RoCE NICs draw from.
	firstSourcePort = 49152
)

func (s *sim) addFlows() {
	s.flows, s.result.Flows = make([]flow, len(s.m.Flows)), make([]FlowResult, len(s.m.Flows))
	largest := units.Size(0)
	for i := range s.flows {
		f := &s.flows[i]
		f.Flow, f.result, f.index = s.m.Flows[i], &s.result.Flows[i], i
		f.Message, f.Depth = cmp.Or(f.Message, units.Size(messagePackets*s.wire.MTU)), cmp.Or(f.Depth, defaultDepth)
		if f.SourcePort == 0 {
			f.SourcePort, f.DestPort = uint16(firstSourcePort+s.random.IntN(1<<16-firstSourcePort)), wire.Port
		}
		if f.path = s.measure(f.From, f.To); s.nodes[f.From].host.nic.HiddenFence {
			f.Depth = 1
		}
		f.unposted, f.result.Ideal = f.Size, s.ideal(f)
		largest = max(largest, min(f.Message, f.Size))
		for _, before := range f.After {
			s.flows[before].dependants = append(s.flows[before].dependants, f)
		}
		if f.awaited = cmp.Or(f.AfterCount, len(f.After)); f.awaited == 0 {
			s.result.Begin = min(s.result.Begin, f.Start)
			// It comes after all else that happens at that moment, as in ns-3.
			s.expect(f.Start, func() { s.expect(s.now, func() { s.start(f) }) })
		}
	}
	s.region = make([]byte, largest)
}

func (s *sim) start(f *flow) {
	f.result.Started, f.result.Start = true, s.now
	c := s.shared[f.Connection]
	if c == nil || c.closed {
		var err error
		if c, err = s.connect(f); err != nil {
			f.failure = err
			return
		}
		if c.shared {
			s.shared[f.Connection] = c
		}
	}
	s.active++
	f.conn, *c.flows.Push() = c, f
	c.post()
	c.sender.host.settle(nil)
}

// post gives the QP as many messages as its flows allow to be outstanding.
func (c *connection) post() {
	for c.posting < c.flows.Tail() {
		f := *c.flows.At(c.posting)
		if c.outstanding >= f.Depth {
			return
		}
		size, id := min(f.unposted, f.Message), uint64(f.index)<<1
		if f.unposted -= size; f.unposted == 0 {
			id |= 1
			c.posting++
		}
		s := c.sim
		s.spans[0] = rdma.Span{Length: int(size), Key: c.sender.host.key}
		request := [1]rdma.SendWR{{ID: id, Op: rdma.OpWrite, Length: uint32(size), RKey: c.receiver.host.key, Spans: s.spans[:]}}
		if _, err := c.sender.qp.PostSend(s.clock(), request[:], false); err != nil {
			c.fail(err)
			return
		}
		c.outstanding++
	}
}

func (s *sim) complete(done *rdma.Completion) {
	f := &s.flows[done.ID>>1]
	c := f.conn
	switch {
	case c.closed:
		return
	case done.Err != nil:
		c.fail(done.Err)
		return
	}
	if c.outstanding--; done.ID&1 != 0 {
		s.finish(f)
	}
	if c.post(); !c.shared && !c.closed && c.flows.Len() == 0 {
		c.close()
	}
}

func (s *sim) finish(f *flow) {
	c := f.conn
	c.flows.Pop()
	s.active--
	s.finished++
	f.result.Finished, f.result.Time = true, s.now-f.result.Start
	c.chargeRetransmits(f)
	for _, next := range f.dependants {
		if next.awaited--; next.awaited == 0 {
			s.expect(s.now+next.Start, func() { s.start(next) })
		}
	}
}

func (c *connection) chargeRetransmits(f *flow) {
	total := c.sender.qp.Stats(c.sim.clock()).Retransmits
	f.result.Retransmits, c.retransmits = int64(total-c.retransmits), total
}

func (c *connection) fail(cause error) {
	for ; c.flows.Len() > 0; c.flows.Pop() {
		f := *c.flows.Front()
		f.failure = fmt.Errorf("its QP gave up at %v", c.sim.now)
		if !errors.Is(cause, rdma.ErrUnreachable) {
			f.failure = cause
		}
		c.chargeRetransmits(f)
		c.sim.active--
	}
	c.posting = c.flows.Tail()
	c.close()
}
