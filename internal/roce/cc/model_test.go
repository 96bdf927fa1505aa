package cc

import (
	"math"
	"math/rand/v2"
	"time"

	"github.com/farwire/farwire/internal/rdma"
)

const (
	us = time.Microsecond
	ms = time.Millisecond

	mbps = 1e6 / 8
	gbps = 1e9 / 8

	paceBurst = 250 * us
)

// bottleneck is a drop-tail queue that flows share, in virtual time.
type bottleneck struct {
	rate      float64
	buffer    time.Duration
	packet    int           // scenarios at high rates use large ones, to run quickly
	markAbove time.Duration // 0 for no ECN
	markRamp  time.Duration // over which the chance of a mark rises to 1
	loss      float64
	jitter    time.Duration // the mean extra delay of an acknowledgement
	stallGap  time.Duration // the mean time between stalls of 1 to 10 ms; 0 for none
	fabric    bool          // senders know the line rate, and pace packet by packet

	random          *rand.Rand
	now, idleAt     rdma.Time
	stallAt         rdma.Time
	flows           []*flow
	events          eventHeap
	sent, overflows int
	queued          time.Duration // summed over the packets sent
}

type flow struct {
	Controller
	rtt     time.Duration
	skew    time.Duration // of its clock
	stopped bool

	flight, delivered int
	pacedAcks, acks   int
	flightSum         int
	lost              []rdma.Time // when packets not yet found lost were sent
	sendAt, lastAck   rdma.Time
	timerSet          bool
	onWire            int           // packets that will be acknowledged
	timeouts          int           // in a row
	sample            time.Duration // the last round trip
}

type eventKind uint8

const (
	ackEvent eventKind = iota
	paceEvent
	timeoutEvent
)

type event struct {
	at, sentAt rdma.Time
	flow       *flow
	kind       eventKind
	marked     bool
}

// eventHeap does without container/heap, whose boxing would triple the tests' time.
type eventHeap []event

func (h *eventHeap) push(e event) {
	*h = append(*h, e)
	for s, i := *h, len(*h)-1; i > 0 && s[i].at < s[(i-1)/2].at; i = (i - 1) / 2 {
		s[i], s[(i-1)/2] = s[(i-1)/2], s[i]
	}
}

func (h *eventHeap) pop() event {
	s := *h
	first := s[0]
	s[0], s = s[len(s)-1], s[:len(s)-1]
	for i, child := 0, 1; child < len(s); i, child = child, 2*child+1 {
		if child+1 < len(s) && s[child+1].at < s[child].at {
			child++
		}
		if s[i].at <= s[child].at {
			break
		}
		s[i], s[child] = s[child], s[i]
	}
	*h = s
	return first
}

func (b *bottleneck) seed(seed uint64) *bottleneck {
	b.random = rand.New(rand.NewPCG(seed, 0))
	b.now = rdma.Time(time.Hour) + rdma.Time(b.random.Int64N(int64(time.Second)))
	return b
}

func (b *bottleneck) add(algorithm Algorithm, rtt time.Duration) *flow {
	params := Params{PacketSize: b.packet, MaxWindow: 1 << 30}
	if b.fabric {
		params.LineRate = b.rate
	}
	f := &flow{Controller: algorithm(params), rtt: rtt, timerSet: true}
	b.flows = append(b.flows, f)
	b.events.push(event{at: b.now.Add(b.upTo(rtt)), flow: f, kind: paceEvent})
	return f
}

func (b *bottleneck) upTo(d time.Duration) time.Duration {
	return time.Duration(b.random.Float64() * float64(d))
}

// outcome describes one stretch of a run.
type outcome struct {
	shares     []float64 // of the bottleneck's rate
	total      float64
	jain       float64
	overflowed float64 // the share of packets
	queue      time.Duration
}

func (b *bottleneck) run(d time.Duration) outcome {
	b.sent, b.overflows, b.queued = 0, 0, 0
	for _, f := range b.flows {
		f.delivered, f.acks, f.pacedAcks, f.flightSum = 0, 0, 0, 0
	}
	end := b.now.Add(d)
	for len(b.events) > 0 && b.events[0].at < end {
		e := b.events.pop()
		b.now = e.at
		b.handle(e)
		b.send(e.flow)
	}
	b.now = end
	o := outcome{overflowed: float64(b.overflows) / float64(b.sent), queue: b.queued / time.Duration(max(b.sent, 1))}
	var squares float64
	for _, f := range b.flows {
		share := float64(f.delivered) / d.Seconds() / b.rate
		o.shares = append(o.shares, share)
		o.total += share
		squares += share * share
	}
	o.jain = o.total * o.total / squares / float64(len(b.flows))
	return o
}

func (b *bottleneck) handle(e event) {
	f := e.flow
	switch e.kind {
	case paceEvent:
		f.timerSet = false
	case timeoutEvent:
		if f.onWire == 0 && len(f.lost) > 0 && f.lost[len(f.lost)-1] == e.sentAt {
			f.timeouts++
			b.findLosses(f, rdma.Never, true)
		}
	case ackEvent:
		ack := Ack{
			Now: b.now.Add(f.skew), SentAt: e.sentAt.Add(f.skew), RTT: b.now.Sub(e.sentAt),
			Bytes: b.packet, InFlight: f.flight, Limited: !f.stopped,
		}
		if e.marked {
			ack.Marked = b.packet
		}
		f.OnAck(ack)
		f.acks++
		f.sample = ack.RTT
		f.flightSum += f.flight
		if _, rate := f.Limits(ack.Now); rate > 0 {
			f.pacedAcks++
		}
		f.flight -= b.packet
		f.delivered += b.packet
		f.onWire--
		f.timeouts = 0
		b.findLosses(f, e.sentAt, false)
	}
}

func (b *bottleneck) findLosses(f *flow, before rdma.Time, timeout bool) {
	n := 0
	for n < len(f.lost) && f.lost[n] < before {
		n++
	}
	if n > 0 {
		f.OnLoss(Loss{Now: b.now.Add(f.skew), SentAt: f.lost[n-1].Add(f.skew), Bytes: n * b.packet, Run: n, Timeout: timeout})
		f.flight -= n * b.packet
		f.lost = f.lost[n:]
	}
}

func (b *bottleneck) send(f *flow) {
	window, rate := f.Limits(b.now.Add(f.skew))
	for !f.stopped && (f.flight == 0 || f.flight+b.packet <= window) {
		if rate > 0 && !b.paceAllows(f, rate) {
			break
		}
		b.transmit(f)
	}
	if f.onWire == 0 && len(f.lost) > 0 {
		wait := (3 * max(f.rtt, f.sample)) << min(f.timeouts, 6)
		b.events.push(event{at: b.now.Add(wait + b.upTo(wait/4)), sentAt: f.lost[len(f.lost)-1], flow: f, kind: timeoutEvent})
	}
}

func (b *bottleneck) paceAllows(f *flow, rate float64) bool {
	burst := paceBurst
	if b.fabric {
		burst = 0
	}
	if f.timerSet {
		return false
	}
	if f.sendAt > b.now.Add(burst) {
		f.timerSet = true
		b.events.push(event{at: f.sendAt, flow: f, kind: paceEvent})
		return false
	}
	f.sendAt = max(f.sendAt, b.now).Add(seconds(float64(b.packet) / rate))
	return true
}

func (b *bottleneck) transmit(f *flow) {
	f.flight += b.packet
	b.sent++
	if b.stallGap > 0 && b.now >= b.stallAt {
		b.idleAt = max(b.idleAt, b.now).Add(ms + b.upTo(9*ms))
		b.stallAt = b.idleAt.Add(b.upTo(2 * b.stallGap))
	}
	service := seconds(float64(b.packet) / b.rate)
	queue := max(b.idleAt.Sub(b.now), 0)
	b.queued += queue
	// A little chance in the limit keeps flows from locking into phase with the queue.
	if queue > b.buffer-b.upTo(2*service) {
		b.overflows++
		f.lost = append(f.lost, b.now)
		return
	}
	b.idleAt = b.now.Add(queue + service)
	if b.random.Float64() < b.loss {
		f.lost = append(f.lost, b.now)
		return
	}
	arrival := b.idleAt.Add(f.rtt)
	if b.jitter > 0 && b.random.IntN(8) == 0 {
		arrival = arrival.Add(time.Duration(b.random.ExpFloat64() * float64(b.jitter)))
	}
	f.lastAck = max(f.lastAck+1, arrival)
	f.onWire++
	b.events.push(event{at: f.lastAck, sentAt: b.now, flow: f, marked: b.markAbove > 0 && queue > b.markAbove+b.upTo(b.markRamp)})
}

// cubic is the competitor: TCP by RFC 9438, with a slow start that ends on rising delay.
type cubic struct {
	fixedWindow
	packet             float64
	window, peak, reno float64 // packets
	least              time.Duration
	epoch              rdma.Time
	plateau            float64
}

func newCubic(p Params) Controller {
	return &cubic{packet: float64(p.PacketSize), window: 10, least: noSample}
}

func (c *cubic) Limits(rdma.Time) (int, float64) { return int(c.window * c.packet), 0 }

func (c *cubic) OnAck(ack Ack) {
	c.least = min(c.least, ack.RTT)
	if c.epoch == 0 {
		if c.window++; ack.RTT > c.least+min(max(c.least/8, 4*ms), 16*ms) {
			c.epoch, c.peak, c.reno = ack.Now, c.window, c.window
		}
		return
	}
	c.reno += 0.53 / c.window
	t := (ack.Now.Sub(c.epoch) + c.least).Seconds() - c.plateau
	goal := min(max(c.peak+0.4*t*t*t, c.window), 1.5*c.window)
	c.window = max(c.window+(goal-c.window)/c.window, c.reno)
}

func (c *cubic) OnLoss(loss Loss) {
	if loss.SentAt < c.epoch {
		return
	}
	c.epoch, c.peak = loss.Now, c.window
	c.window = max(0.7*c.window, 2)
	c.reno, c.plateau = c.window, math.Cbrt(0.3*c.peak/0.4)
}
