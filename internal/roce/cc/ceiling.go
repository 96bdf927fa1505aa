package cc

import (
	"math"

	"github.com/farwire/farwire/internal/rdma"
)

const (
	// CUBIC's values (RFC 9438), so that we share a full queue evenly with it.
	cubicBeta = 0.7
	cubicC    = 0.4 // packets a second cubed
	renoStep  = 3 * (1 - cubicBeta) / (1 + cubicBeta)

	crowdedLoss = 0.08
	floodLoss   = 0.3 // congestion, whatever the delay says
	calmRounds  = 16
	fewPackets  = 4 // only a full queue takes the ceiling below this

	backedOff      = 0.85 // of the flight at the last cut
	leastEvidence  = 3    // losses that backing off did not stop
	mostRandomLoss = 0.15
	evidenceRounds = 256 // in which the evidence fades to about a third
)

// ceiling is the bound that congestive loss puts on the window. Loss is taken
// for congestion, unless it goes on at the same rate after the flow has backed
// off and the queue has shrunk.
type ceiling struct {
	size     float64 // 0 while there is none
	overflow float64 // the flight at the last cut
	cutAt    rdma.Time

	// The evidence for random loss, from rounds in which nothing can have overflowed.
	sent, lost, losses float64

	recentAcked, recentLost float64 // bytes, over the last few rounds and at least 64 packets

	calm  int8 // rounds since the cut in which the queue stood at the delay target
	hasty bool // the cut ended the start, whose bursts overflow a queue early
	// squeezed is set while other flows hold most of the queue. Additive steps
	// would take many seconds to win a share from a TCP flow that came first.
	squeezed   bool
	wasLimited bool // in the previous round
	settling   bool // the round holds packets from before the cut
	lastFlight int  // of the previous round
}

// onLoss reports whether the loss lowered the ceiling.
func (c *ceiling) onLoss(loss Loss, r *round, flight float64, full bool, packet float64) bool {
	c.recentLost += float64(loss.Bytes)
	if c.flooded() {
		full, c.sent, c.lost, c.losses = true, 0, 0, 0
	}
	if c.settling || (loss.SentAt != 0 && loss.SentAt < c.cutAt) {
		return false
	}
	r.lost += loss.Bytes
	r.losses++
	if c.explains(float64(r.lost), max(flight, float64(r.acked+r.lost)), packet) {
		return false
	}
	size := flight * cubicBeta
	if !full {
		if size = max(size, fewPackets*packet); size >= flight {
			return false
		}
	}
	c.learn(r, flight, full, packet)
	c.calm = 0
	c.size, c.overflow, c.cutAt, c.settling = max(size, leastPackets*packet), flight, loss.Now, true
	return true
}

func (c *ceiling) flooded() bool {
	return c.recentLost > floodLoss*(c.recentLost+c.recentAcked)
}

// explains reports whether random loss accounts for that many bytes lost of
// those sent, within three standard deviations.
func (c *ceiling) explains(lost, sent, packet float64) bool {
	if !c.lossy(packet) {
		return false
	}
	each := c.lost / c.losses
	expected := sent * c.randomLoss()
	doubt := expected / math.Sqrt(c.losses)
	return lost <= expected+doubt+3*math.Sqrt(expected*each)+each
}

func (c *ceiling) randomLoss() float64 { return min(c.lost/c.sent, mostRandomLoss) }

// lossy reports whether there is enough random loss to hold TCP to a window
// like ours. Then nothing is gained by behaving like it.
func (c *ceiling) lossy(packet float64) bool {
	packets := c.overflow / packet
	return c.losses >= leastEvidence && c.randomLoss()*packets*packets > 0.25
}

func (c *ceiling) learn(r *round, flight float64, full bool, packet float64) {
	sent := float64(r.acked + r.lost)
	if full || flight > max(backedOff*c.overflow, fewPackets*packet) || flight < fewPackets*packet {
		return
	}
	c.sent += sent
	c.lost += float64(r.lost)
	c.losses += float64(r.losses)
}

func (c *ceiling) endRound(now rdma.Time, r *round, full bool, packet float64) {
	c.lastFlight, c.wasLimited = r.flight, r.limited
	c.recentAcked += float64(r.acked)
	if fade := max(64*packet, 4*float64(r.acked)) / (c.recentAcked + c.recentLost); fade < 1 {
		c.recentAcked, c.recentLost = c.recentAcked*fade, c.recentLost*fade
	}
	if c.size == 0 {
		return
	}
	if c.settling {
		c.settling = false
	} else {
		c.learn(r, min(c.size, float64(r.flight)+packet), full, packet)
	}
	const kept = 1 - 1.0/evidenceRounds
	c.sent, c.lost, c.losses = c.sent*kept, c.lost*kept, c.losses*kept
	if r.limited && float64(r.flight)+2*packet > c.size/2 {
		c.size = min(c.raised(now, packet), 2*c.size)
	}
}

// unneeded notes a round in which the buffer held the queue that the flow aims
// for. After enough of them, delay can steer alone.
func (c *ceiling) unneeded() {
	if c.calm++; c.calm >= calmRounds {
		c.size, c.calm, c.settling = 0, 0, false
	}
}

// raised returns the ceiling for the next round.
func (c *ceiling) raised(now rdma.Time, packet float64) float64 {
	if c.lossy(packet) || (c.hasty && c.size >= fewPackets*packet) {
		return c.size + max(c.size/16, c.size-c.overflow, renoStep*packet)
	}
	// Where many flows have a packet or two each, Reno's step would swamp the
	// queue. The smaller one balances cuts at a loss rate of crowdedLoss for a
	// window of one packet, and a little more for smaller ones.
	packets := c.size / packet
	crowded := (1 - cubicBeta) * crowdedLoss * packets * max(packets, 1) / math.Sqrt(math.Sqrt(packets))
	step := min(renoStep, crowded) * packet
	if c.squeezed {
		step = max(step, c.size/32)
	}
	plateau := math.Cbrt(c.overflow / packet * (1 - cubicBeta) / cubicC)
	t := now.Sub(c.cutAt).Seconds() - plateau
	return max(c.size+step, min(c.overflow+cubicC*t*t*t*packet, 1.5*c.size))
}
