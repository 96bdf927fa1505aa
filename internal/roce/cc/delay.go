package cc

import (
	"math"
	"time"

	"github.com/farwire/farwire/internal/rdma"
)

const (
	// A flow at r bytes a second aims for a queueing delay of sqrt(scale/r)
	// seconds. Flows that share a queue therefore settle on one rate, whatever
	// their round trips. Hosts are noisy and work in batches, so behind a
	// socket the scale is generous: 180 µs at 4 GB/s, 10 ms at 10 Mb/s.
	socketScale = 128
	// With a known line rate, a lone flow aims for a queue of this many bytes.
	fabricQueue = 32 << 10

	initialPackets = 32
	initialFlight  = 10e-6    // seconds at line rate, if that is more
	leastPackets   = 1.0 / 64 // a round trip

	gain        = 0.5     // the share of the error that a round corrects
	deepestCut  = 0.3     // of the window, in a round
	boostAfter  = 3       // rounds of steps in one direction, after which they double
	boostedStep = 1.0 / 8 // of the window, at most

	// Marks on every packet count as the delay at which a flow aims for 1/1000
	// of the reference rate.
	markRateShare = 1e-3
	socketRate    = 8e9 // the reference rate behind a socket
	markMemory    = 64  // rounds after a mark in which steps stay gentle

	// Beside TCP a flow aims for this many times the others' queue. Half of the
	// queue would take 2, but a latecomer mistakes some of theirs for the path.
	rivalFactor = 2.5
	// With less of the queue than this, the ceiling rises faster than TCP's window.
	leastShare = 0.4

	// Below this round trip, acknowledgements pace better than a host's timers.
	paceAbove = 500 * time.Microsecond
)

// Delay is extended mode's default: a window driven by queueing delay and ECN,
// under a ceiling that only congestive loss lowers. docs/internals/congestion.md explains it.
func Delay(p Params) Controller {
	d := &delay{
		packet: float64(p.PacketSize), most: float64(p.MaxWindow), lineRate: p.LineRate,
		starting: true, slice: longestSlice, round: newRound(0),
	}
	d.window = min(max(initialPackets*d.packet, initialFlight*p.LineRate), d.most)
	if p.LineRate > 0 && p.BaseRTT > 0 {
		// There is nothing to probe for, and a queue that is there already cannot
		// be taken for part of the path.
		full := p.LineRate*p.BaseRTT.Seconds() + d.packet
		d.most = min(d.most, full+max(d.fabricQueue()/2, full/4))
		d.window, d.starting = min(full, d.most), false
		d.path.sample(0, p.BaseRTT)
	}
	d.sampled, d.ceiling.recentAcked = d.window, d.window
	d.publish()
	return d
}

// delay keeps sizes in bytes, and delays in seconds where they are floats.
type delay struct {
	limit int     // what Limits returns,
	pace  float64 // worked out by publish

	packet, most, lineRate float64

	window   float64
	sampled  float64       // the window under which this round's packets were sent
	rtt      float64       // of the last round; 0 before the first sample
	marks    float64       // the smoothed share of bytes marked
	slice    time.Duration // see round.rtt
	streak   int16         // rounds of growth, or if negative of shrinking
	gentle   int16         // rounds left of markMemory
	starting bool          // doubling every round

	round   round
	path    path
	ceiling ceiling
}

func (d *delay) Limits(rdma.Time) (int, float64) { return d.limit, d.pace }

func (d *delay) OnAck(ack Ack) {
	r := &d.round
	r.acked += ack.Bytes
	r.marked += ack.Marked
	r.flight = max(r.flight, ack.InFlight)
	r.limited = r.limited || ack.Limited
	if ack.RTT > 0 {
		d.sample(ack)
	}
	if d.starting && ack.Limited {
		d.starting = r.marked == 0
		d.resize(d.window + min(float64(ack.Bytes-ack.Marked), d.window))
	}
	if d.roundIsOver(ack) {
		d.endRound(ack.Now)
	}
	if ack.Now >= d.path.due && d.rtt > 0 {
		d.path.advance(ack.Now, d.queue(), d.ownTarget(), ack.Limited)
		d.publish()
	}
}

func (d *delay) sample(ack Ack) {
	sentAt := ack.Now.Add(-ack.RTT)
	d.path.sample(sentAt, ack.RTT)
	d.round.longest = max(d.round.longest, ack.RTT)
	if !d.path.disturbed(sentAt) {
		d.round.sample(ack.Now, ack.RTT, d.slice)
	}
}

func (d *delay) roundIsOver(ack Ack) bool {
	if ack.SentAt != 0 {
		return ack.SentAt >= d.round.start
	}
	return ack.Now.Sub(d.round.start).Seconds() >= d.rtt
}

func (d *delay) endRound(now rdma.Time) {
	rtt, measured := d.round.rtt()
	if measured {
		d.rtt = rtt
		if d.slice = 0; d.lineRate == 0 { // a NIC has no jitter, and its slower paths must count
			d.slice = min(seconds(d.ownTarget()), longestSlice)
		}
	}
	d.path.endRound(d.round.longest)
	d.ceiling.endRound(now, &d.round, d.path.nearlyFull(0), d.packet)
	window := d.window
	if measured {
		window = d.steer()
	}
	d.sampled = d.window
	d.round = newRound(now)
	d.resize(window)
}

// steer returns the window for the next round.
func (d *delay) steer() float64 {
	target, queue := d.ownTarget(), d.queue()
	if d.starting {
		if d.round.marked == 0 && queue < target/2 {
			return d.window
		}
		d.starting = false
		return max(min(d.window, d.used()*(d.rtt-queue+target)/d.rtt), d.window/4)
	}
	if queue > 0.9*target && d.path.foreignQueue() < target/2 {
		d.ceiling.unneeded()
	}
	if d.lineRate == 0 {
		// Match a queue that others keep regardless of delay, as TCP does. A
		// fabric's RDMA class has no such flows.
		target = max(target, rivalFactor*d.path.foreignQueue())
		d.ceiling.squeezed = d.path.foreignQueue() > (1-leastShare)*queue && queue > target/rivalFactor
	}
	marks, damping := d.markDelay(target)
	step := gain * (target - queue - marks) / (d.rtt + target + damping)
	if step > 0 && !d.round.limited {
		d.streak = 0
		return d.window
	}
	step = min(max(d.boost(step, d.rtt/target), -deepestCut), 1)
	if step < 0 && !d.round.limited {
		// An unused window shrinks only while it is small enough to matter soon.
		return min(d.window, max(d.used()*(1+step), d.window*(1+step), initialPackets*d.packet))
	}
	return d.window * (1 + step)
}

// markDelay converts ECN marks to the queueing delay that they stand for, so
// that shares stay independent of the round trip. Marks come all or nothing, so
// it also returns a time to add to the round trip, to make steps smaller.
func (d *delay) markDelay(target float64) (marks, damping float64) {
	if d.round.marked > 0 {
		d.gentle = markMemory
	}
	if d.gentle == 0 {
		return 0, 0
	}
	d.gentle--
	share := min(float64(d.round.marked)/float64(max(d.round.acked, 1)), 1)
	d.marks += (share - d.marks) / 16
	reference := d.lineRate
	if reference == 0 {
		reference = socketRate
	}
	full := d.targetAt(reference * markRateShare)
	return full * share / (1.01 - d.marks), 4 * max(full, target)
}

// boost enlarges steps that keep their direction. On a long path the target is
// a tiny part of the round trip, and plain steps would take minutes to get anywhere.
func (d *delay) boost(step, most float64) float64 {
	const longest = 30
	if step > 0 {
		d.streak = min(max(d.streak, 0)+1, longest)
	} else {
		d.streak = max(min(d.streak, 0)-1, -longest)
	}
	doublings := int(max(d.streak, -d.streak)) - boostAfter
	if doublings <= 0 || math.Abs(step) >= boostedStep {
		return step
	}
	step *= max(min(math.Ldexp(1, doublings), most/2), 1)
	return min(max(step, -boostedStep), boostedStep)
}

// used is how much of its window the flow had in flight.
func (d *delay) used() float64 {
	if d.round.limited || d.round.flight == 0 {
		return d.sampled
	}
	return min(d.sampled, float64(d.round.flight))
}

func (d *delay) queue() float64 { return max(d.rtt-d.path.base.Seconds(), 0) }

func (d *delay) ownTarget() float64 { return d.targetAt(d.used() / d.rtt) }

func (d *delay) targetAt(rate float64) float64 {
	if d.lineRate > 0 {
		return d.fabricQueue() / math.Sqrt(d.lineRate*rate)
	}
	return math.Sqrt(socketScale / rate)
}

// fabricQueue is a few packets at least, as a queue moves by whole ones.
func (d *delay) fabricQueue() float64 { return max(fabricQueue, 2*fewPackets*d.packet) }

func (d *delay) OnLoss(loss Loss) {
	few := fewPackets * d.packet
	if loss.Timeout && d.window > few {
		// Silence says nothing about the size of a queue: the peer may have
		// paused. Start again, and leave the ceiling alone.
		d.starting, d.sampled = true, few
		d.round = newRound(loss.Now)
		d.resize(few)
		return
	}
	if loss.Timeout && d.ceiling.settling {
		d.starting = true
		d.resize(d.window / 2)
		return
	}
	flight := d.window
	if !d.round.limited && !d.ceiling.wasLimited {
		flight = min(flight, float64(max(d.round.flight, d.ceiling.lastFlight)))
		if flight <= few {
			return // too little in flight to be the cause, or for a cut to help
		}
	}
	if d.ceiling.onLoss(loss, &d.round, flight, d.path.nearlyFull(d.round.longest), d.packet) {
		d.ceiling.hasty, d.streak = d.starting, 0
		d.round = newRound(loss.Now)
		d.resize(d.window)
	}
}

// OnNotification takes a CNP for a mark on one packet.
func (d *delay) OnNotification(rdma.Time) { d.round.marked += int(d.packet) }

func (d *delay) resize(window float64) {
	if d.ceiling.size > 0 && window >= d.ceiling.size {
		window, d.starting = d.ceiling.size, false
	}
	d.window = min(max(window, leastPackets*d.packet), d.most)
	d.publish()
}

func (d *delay) publish() {
	d.limit, d.pace = int(d.window), 0
	if d.rtt == 0 {
		return
	}
	if d.path.draining {
		base := d.path.base.Seconds()
		// A little more than the queue goes, in case base includes some of it.
		kept := max(base-max(d.queue(), d.ownTarget()-d.queue())/4, base/2)
		d.limit = int(min(d.window, d.window*kept/d.rtt))
	}
	rate := d.window / d.rtt
	switch {
	case d.window < 2*d.packet && d.path.draining:
		d.pace = rate / 2
	case d.window < 2*d.packet:
		d.pace = rate
		if d.window > d.packet {
			d.limit = int(min(2*d.packet, d.most))
		}
	case d.lineRate == 0 && d.path.floor < paceAbove:
	case d.starting:
		d.pace = 2 * rate
	default:
		d.pace = 1.1 * rate
	}
}
