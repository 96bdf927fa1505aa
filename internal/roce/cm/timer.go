package cm

import (
	"cmp"
	"container/heap"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
)

const (
	// Resending early makes a lost message cheap; a duplicate does no harm.
	firstInterval = 50 * time.Millisecond
	maxInterval   = 500 * time.Millisecond
	// serviceTimeout, 4.3 s, is what our MRA asks for. It can be short, since
	// every repeat of the peer's message earns another.
	serviceTimeout = 20
)

// retry is the progress of a connection's present step.
type retry struct {
	start    rdma.Time
	deadline rdma.Time // when the step fails
	due      rdma.Time // when the timer fires, or time-wait ends
	interval time.Duration
	tries    int
	heard    bool // the peer has sent something, in any step
	position int  // in the timer heap, plus 1
}

// NextDeadline returns when HandleTimeout next has work, or rdma.Never.
func (m *Manager) NextDeadline() rdma.Time {
	next := rdma.Never
	if len(m.timers) > 0 {
		next = m.timers[0].due
	}
	if m.waiting.len() > 0 {
		next = min(next, m.waiting.first().due)
	}
	return next
}

// HandleTimeout resends and expires whatever is due.
func (m *Manager) HandleTimeout(now rdma.Time) {
	for len(m.timers) > 0 && m.timers[0].due <= now && m.outbox.len() < maxOutbox {
		m.timers[0].handleTimeout(now)
	}
	for m.waiting.len() > 0 && m.waiting.first().due <= now {
		m.forgetOldest()
	}
}

func (c *Conn) handleTimeout(now rdma.Time) {
	switch c.state {
	case held:
		c.handleHoldTimeout(now)
		return
	case requestReceived, replyReceived:
		c.abandon(now, wire.CMReasonNoResources, nil, errUnanswered)
		return
	}
	// Time for which this process was not running is not the peer's silence.
	if c.due < c.deadline {
		c.deadline = c.deadline.Add(now.Sub(c.due))
	}
	if now < c.deadline {
		c.m.Counters.Resent++
		c.m.transmit(c.Path, &c.last)
		c.backOff(now)
		return
	}
	err := c.timedOut(now)
	if c.state == closing {
		c.end(now, err)
	} else {
		c.giveUp(now, err)
	}
}

// await sends a message, and repeats it until the state changes.
func (c *Conn) await(now rdma.Time, msg wire.CMMessage) {
	c.send(msg)
	c.start, c.deadline, c.interval, c.tries = now, now.Add(c.timeout()), firstInterval, 0
	c.backOff(now)
}

func (c *Conn) timeout() time.Duration {
	if c.Type == rdma.UD {
		return cmp.Or(c.Local.Timeout, resolveTimeout)
	}
	return cmp.Or(c.Local.Timeout, DefaultTimeout)
}

func (c *Conn) backOff(now rdma.Time) {
	// Jitter keeps a burst of dials that overflowed a buffer from doing so again.
	jitter := time.Duration(c.m.random.Int64N(int64(c.interval / 4)))
	c.schedule(min(now.Add(c.interval+jitter), c.deadline))
	c.interval = min(2*c.interval, maxInterval)
	c.tries++
}

func (c *Conn) awaitApplication(now rdma.Time) { c.schedule(now.Add(patience)) }

func (c *Conn) sendMRA(subject wire.CMSubject) {
	c.send(wire.CMMessage{Kind: wire.CMMRA, Subject: subject, ServiceTimeout: serviceTimeout})
}

// handleMRA gives the peer's application the time that it asks for. Resending
// goes on, because the answer may be lost and a REJ comes again only if asked.
func (c *Conn) handleMRA(now rdma.Time, msg *wire.CMMessage) bool {
	awaited := c.state == requestSent && msg.Subject == wire.CMAboutReq || c.state == replySent && msg.Subject == wire.CMAboutRep
	if !awaited {
		return false
	}
	c.remoteID, c.heard = msg.LocalID, true
	asked := 4096 * time.Nanosecond << msg.ServiceTimeout
	c.deadline = max(c.deadline, min(now.Add(max(asked, c.timeout())), c.start.Add(patience)))
	return true
}

func (m *Manager) enterTimeWait(now rdma.Time, c *Conn) {
	c.schedule(rdma.Never)
	c.due = now.Add(timeWait)
	if m.waiting.len() == maxTimeWait {
		m.forgetOldest()
	}
	m.waiting.push(c)
}

func (m *Manager) forgetOldest() {
	c, _ := m.waiting.pop()
	m.forget(c)
}

func (m *Manager) forget(c *Conn) {
	delete(m.byID, c.localID)
	delete(m.byRequest, c.request)
}

// schedule sets the connection's one timer; rdma.Never stops it.
func (c *Conn) schedule(due rdma.Time) {
	if c.position != 0 {
		heap.Remove(&c.m.timers, c.position-1)
	}
	if c.due = due; due != rdma.Never {
		heap.Push(&c.m.timers, c)
	}
}

type timerHeap []*Conn

func (h timerHeap) Len() int           { return len(h) }
func (h timerHeap) Less(i, j int) bool { return h[i].due < h[j].due }

func (h timerHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].position, h[j].position = i+1, j+1
}

func (h *timerHeap) Push(x any) {
	*h = append(*h, x.(*Conn))
	x.(*Conn).position = len(*h)
}

func (h *timerHeap) Pop() any {
	last := len(*h) - 1
	c := (*h)[last]
	(*h)[last], c.position = nil, 0
	*h = (*h)[:last]
	return c
}
