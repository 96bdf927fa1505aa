package sim

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/units"
	"github.com/farwire/farwire/internal/roce/transport"
)

// This file finds the cause of each drop, pause and unfinished flow.

type dropKey struct {
	cause DropCause
	port  *port
}

func (s *sim) drop(pkt *packet, cause DropCause, on *port) {
	if pkt.kind >= pauseFrame {
		s.result.PausesLost++
		s.free(pkt)
		return
	}
	d := s.drops[dropKey{cause, on}]
	if d == nil {
		d = &Drops{Cause: cause, Link: on.name, First: s.now}
		s.drops[dropKey{cause, on}] = d
	}
	d.Packets++
	pkt.conn.lastDrop = d
	s.free(pkt)
}

func (c *class) name() string {
	if s := c.port.sim; len(s.priorities) > 1 {
		return fmt.Sprintf("%s:%d", c.port.name, s.priorities[c.index])
	}
	return c.port.name
}

type tree struct {
	Tree
	members map[*class]bool
}

func (s *sim) newTree(root, cause string) *tree {
	t := &tree{Tree: Tree{Root: root, Cause: cause, First: s.now}, members: map[*class]bool{}}
	s.trees = append(s.trees, t)
	return t
}

// pauseMemory is how long after a resume a queue's backlog is still put down to the pause.
const pauseMemory = 100 * units.Microsecond

// blame returns the tree that a long queue belongs to: that of whoever paused
// it, or else one of its own.
func (c *class) blame() *tree {
	p, s := c.port, c.port.sim
	if state := c.pfc; state != nil && state.heldBy != nil && (c.isPaused() || s.now-state.resumedAt < pauseMemory+4*p.latency) {
		return state.heldBy
	}
	if c.rootOf != nil {
		return c.rootOf
	}
	c.rootOf, p.watched = s.newTree(c.name(), c.whyLong()), true
	for pkt := c.queue.head; pkt != nil; pkt = pkt.next {
		pkt.conn.feed(c.rootOf)
	}
	return c.rootOf
}

func (c *class) whyLong() string {
	p := c.port
	switch {
	case p.isBus:
		return fmt.Sprintf("slow receiver: more arrives than the %v of the host's PCIe bus", p.link.Rate)
	case p.replayed:
		return "the link stalls to send damaged frames again"
	case !p.toNIC:
		return fmt.Sprintf("more traffic is routed over the link than its %v", p.link.Rate)
	}
	for pkt := c.queue.head; pkt != nil; pkt = pkt.next {
		if pkt.kind == dataPacket && pkt.conn.sender.host != c.queue.head.conn.sender.host {
			return fmt.Sprintf("incast: more is sent to %s than the %v of its link", p.peerNode.host.name(), p.link.Rate)
		}
	}
	return fmt.Sprintf("traffic for %s arrives faster than the %v of its link", p.peerNode.host.name(), p.link.Rate)
}

func (s *sim) notePause(c *class) {
	t := c.pfc.heldBy
	s.result.Pauses++
	if t.Pauses++; !t.members[c] {
		t.members[c], t.Queues = true, append(t.Queues, c.name())
	}
	if c.queue.head != nil {
		c.queue.head.conn.hold(t)
	}
	for conn := range c.waiting {
		conn.hold(t)
	}
	s.logPause(c, true)
}

func (s *sim) noteResume(c *class) {
	c.accountPause()
	s.logPause(c, false)
}

func (c *class) accountPause() {
	state, now := c.pfc, c.port.sim.now
	state.resumedAt = now
	state.total += now - state.since
	state.heldBy.Paused += now - state.since
}

func (s *sim) logPause(c *class, paused bool) {
	if s.options.PauseLog {
		s.result.PauseLog = append(s.result.PauseLog, PauseEvent{s.now, c.port.node.id, c.port.number, paused})
	}
}

// waiting yields the connections in line in a NIC's class.
func (c *class) waiting(yield func(*connection) bool) {
	if r := c.port.rotation; r != nil {
		for _, conn := range r.conns {
			if conn.class == c.index && conn.hasWork && !r.hasLost(conn) && !yield(conn) {
				return
			}
		}
	}
	if c.senders == nil {
		return
	}
	for i := c.senders.Head(); i < c.senders.Tail() && yield(*c.senders.At(i)); i++ {
	}
}

// findDeadlocks records the new cycles among queues that have been paused for age.
func (s *sim) findDeadlocks(age units.Time) {
	var stuck []*class
	for _, c := range s.pfcClasses {
		if !c.isPaused() || c.port.isNIC || age > 0 && s.now-c.pfc.since < age+4*c.port.latency {
			continue
		}
		if i, ok := s.deadlocked[c]; !ok || s.result.Deadlocks[i].At < c.pfc.since {
			stuck = append(stuck, c)
		}
	}
	if len(stuck) < 2 {
		return
	}
	waitsFor := map[*class][]*class{}
	for _, c := range stuck {
		for pkt := c.queue.head; pkt != nil; pkt = pkt.next {
			if feeder := pkt.ingress().upstream(); pkt.ingress().pausing && !slices.Contains(waitsFor[feeder], c) {
				waitsFor[feeder] = append(waitsFor[feeder], c)
			}
		}
	}
	for cycle := model.FindCycle(stuck, waitsFor); cycle != nil; cycle = model.FindCycle(stuck, waitsFor) {
		var d Deadlock
		for _, c := range cycle {
			d.Cycle, d.At = append(d.Cycle, c.name()), max(d.At, c.pfc.since)
			s.deadlocked[c] = len(s.result.Deadlocks)
			delete(waitsFor, c)
		}
		s.result.Deadlocks = append(s.result.Deadlocks, d)
	}
}

// blocked returns the paused queue in which each connection has a packet or waits
// for its turn. A queue in a deadlock comes before any other.
func (s *sim) blocked() map[*connection]*class {
	in := map[*connection]*class{}
	for _, c := range s.pfcClasses {
		if !c.isPaused() {
			continue
		}
		_, deadlocked := s.deadlocked[c]
		note := func(conn *connection) bool {
			if deadlocked || in[conn] == nil {
				in[conn] = c
			}
			return true
		}
		for pkt := c.queue.head; pkt != nil; pkt = pkt.next {
			note(pkt.conn)
		}
		c.waiting(note)
	}
	return in
}

// isStuck reports whether pauses hold every flow, with nothing to come that could end them.
func (s *sim) isStuck() bool {
	if s.expected > 0 || s.m.Switch.WatchdogDetect > 0 || s.now < s.movingUntil+stallPatience {
		return false
	}
	blocked := s.blocked()
	for i := range s.flows {
		if f := &s.flows[i]; f.conn != nil && !f.result.Finished && f.failure == nil {
			if c := blocked[f.conn]; c == nil || s.now-c.pfc.since < stallPatience+4*c.port.latency {
				return false
			}
		}
	}
	return true
}

func (s *sim) explain(f *flow, blocked map[*connection]*class) string {
	var causes []string
	switch {
	case f.failure != nil:
		causes = append(causes, f.failure.Error())
	case f.conn == nil && f.awaited > 0:
		unfinished := slices.IndexFunc(f.After, func(i int) bool { return !s.flows[i].result.Finished })
		return fmt.Sprintf("it waits for flow %d, which did not finish", f.After[max(unfinished, 0)])
	case f.conn == nil:
		return fmt.Sprintf("it would start after the time limit of %v", s.m.Limit)
	case !s.stalled:
		causes = append(causes, fmt.Sprintf("the time limit of %v came first", s.m.Limit))
	}
	if c := blocked[f.conn]; c != nil {
		if i, ok := s.deadlocked[c]; ok && s.result.Deadlocks[i].At >= c.pfc.since {
			return strings.Join(append(causes, "its packets are in the PFC deadlock of "+strings.Join(s.result.Deadlocks[i].Cycle, ", ")), "; ")
		}
		causes = append(causes, fmt.Sprintf("%s is paused by the congestion at %s (%s)", c.name(), c.pfc.heldBy.Root, c.pfc.heldBy.Cause))
	}
	if f.conn != nil && f.conn.lastDrop != nil {
		causes = append(causes, fmt.Sprintf("it lost packets on %s (%s)", f.conn.lastDrop.Link, f.conn.lastDrop.Cause))
		if s.wire.Dialect == model.NS3 && s.stalled {
			causes = append(causes, "ns-3's hosts have no retransmission timer")
		}
	}
	return strings.Join(causes, "; ")
}

// listedQueues is how many queues a Result names.
const listedQueues = 10

func (s *sim) conclude() *Result {
	r := &s.result
	if r.End = max(s.now, r.Begin); s.stalled {
		s.findDeadlocks(0)
	}
	s.concludeFlows()
	var queues []*class
	for c := range s.classes {
		if r.Marks += c.marks; c.isPaused() {
			c.accountPause()
		}
		if !c.port.isNIC && c.peak > 0 {
			queues = append(queues, c)
		}
	}
	slices.SortStableFunc(queues, func(a, b *class) int { return cmp.Compare(b.peak, a.peak) })
	for _, c := range queues[:min(len(queues), listedQueues)] {
		q := Queue{Name: c.name(), Peak: units.Size(c.peak), Marks: c.marks}
		if c.pfc != nil {
			q.Paused = c.pfc.total
		}
		r.Queues = append(r.Queues, q)
	}
	r.Series = s.monitor.series(queues)
	for _, t := range s.trees {
		if t.Pauses > 0 {
			r.Trees = append(r.Trees, t.Tree)
		}
	}
	slices.SortStableFunc(r.Trees, func(a, b Tree) int { return cmp.Compare(b.Pauses, a.Pauses) })
	for d := range maps.Values(s.drops) {
		r.Drops = append(r.Drops, *d)
	}
	slices.SortFunc(r.Drops, func(a, b Drops) int {
		return cmp.Or(cmp.Compare(b.Packets, a.Packets), cmp.Compare(a.Link, b.Link), cmp.Compare(a.Cause, b.Cause), cmp.Compare(a.First, b.First))
	})
	for i := range s.nodes {
		if h := s.nodes[i].host; h != nil && h.engine != nil {
			r.CNPs += int64(h.engine.Counters[transport.CNPsSent])
			r.Retransmits += int64(h.engine.Counters[transport.Retransmits])
		}
	}
	// A copy lets go of the simulator's memory.
	result := *r
	return &result
}

func (s *sim) concludeFlows() {
	blocked := s.blocked()
	for i := range s.flows {
		f := &s.flows[i]
		if !f.result.Finished {
			f.result.Cause = s.explain(f, blocked)
		}
		for _, t := range f.heldBy {
			if !slices.Contains(f.conn.feeds, t) && t.Root != s.m.Nodes[f.To].Name {
				t.Victims = append(t.Victims, i)
			}
		}
	}
}
