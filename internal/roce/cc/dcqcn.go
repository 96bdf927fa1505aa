package cc

import (
	"math"
	"time"

	"github.com/farwire/farwire/internal/rdma"
)

// The values of Zhu et al., "Congestion Control for Large-Scale RDMA
// Deployments" (SIGCOMM 2015). Rates are bytes a second.
const (
	dcqcnPeriod       = 55 * time.Microsecond
	dcqcnByteCounter  = 10_000_000
	dcqcnFastStages   = 5
	dcqcnGain         = 1.0 / 256
	dcqcnAdditiveStep = 40e6 / 8
	dcqcnHyperStep    = 200e6 / 8
)

const (
	dcqcnLeastRate   = 1e6 / 8
	dcqcnGuessedRate = 10e9 / 8 // with neither a line rate nor a round trip to go by
	// After this many periods the rate has closed on its target, and the rest
	// of a long silence can be taken in one step.
	dcqcnExactPeriods = 24
)

// DCQCN is standard mode's default: a rate that CNPs cut and time restores,
// under a window that losses cut. It does not pace at full rate.
func DCQCN(p Params) Controller {
	return &dcqcn{window: newLossWindow(p), lineRate: p.LineRate, alpha: 1}
}

type dcqcn struct {
	window   lossWindow
	lineRate float64
	flight   int           // at the last round trip sample
	rtt      time.Duration // that sample

	rate, target float64 // rate is 0 while unpaced
	full         float64 // the rate at which pacing ends
	alpha        float64
	tickedAt     rdma.Time // the start of the current period; 0 before the first CNP
	bytes        int       // towards the next byte stage

	timeStage, byteStage int
}

func (d *dcqcn) OnAck(ack Ack) {
	d.window.onAck(ack.Bytes)
	if ack.RTT > 0 {
		d.flight, d.rtt = ack.InFlight, ack.RTT
	}
	if d.rate == 0 {
		return
	}
	if d.bytes += ack.Bytes; d.bytes >= dcqcnByteCounter {
		d.catchUp(ack.Now)
		d.bytes = 0
		d.byteStage++
		d.increase(1)
	}
}

func (d *dcqcn) OnLoss(loss Loss) { d.window.onLoss(loss) }

func (d *dcqcn) OnNotification(now rdma.Time) {
	if d.tickedAt != 0 {
		d.catchUp(now)
	}
	if d.rate == 0 {
		d.full = d.fullRate()
		d.rate = d.full
	}
	d.target = d.rate
	d.rate = max(d.rate*(1-d.alpha/2), dcqcnLeastRate)
	d.alpha += dcqcnGain * (1 - d.alpha)
	d.tickedAt, d.bytes, d.timeStage, d.byteStage = now, 0, 0, 0
}

func (d *dcqcn) Limits(now rdma.Time) (int, float64) {
	if d.rate != 0 {
		d.catchUp(now)
	}
	return d.window.size, d.rate
}

// fullRate is the line rate or, behind a socket, the rate the connection had reached.
func (d *dcqcn) fullRate() float64 {
	switch {
	case d.lineRate > 0:
		return d.lineRate
	case d.rtt > 0:
		return max(float64(max(d.flight, d.window.packet))/d.rtt.Seconds(), 2*dcqcnLeastRate)
	}
	return dcqcnGuessedRate
}

// catchUp runs the periods that have ended since the last call.
func (d *dcqcn) catchUp(now rdma.Time) {
	elapsed := time.Duration(now - d.tickedAt)
	if elapsed < dcqcnPeriod {
		return
	}
	periods := elapsed / dcqcnPeriod
	d.tickedAt += rdma.Time(periods * dcqcnPeriod)
	d.alpha *= math.Pow(1-dcqcnGain, float64(periods))
	for range min(periods, dcqcnExactPeriods) {
		d.timeStage++
		d.increase(1)
	}
	if rest := periods - dcqcnExactPeriods; rest > 0 {
		d.increase(float64(rest))
	}
}

// increase takes that many steps of the current stage.
func (d *dcqcn) increase(steps float64) {
	if d.rate == 0 {
		return
	}
	var step float64
	switch both := min(d.timeStage, d.byteStage); {
	case both >= dcqcnFastStages:
		step = dcqcnHyperStep * float64(both-dcqcnFastStages+1)
	case max(d.timeStage, d.byteStage) >= dcqcnFastStages:
		step = dcqcnAdditiveStep
	}
	// Over many steps the rate trails its target by a constant distance.
	d.rate += (steps - 1) * step
	d.target += steps * step
	d.rate = (d.rate + min(d.target, d.full)) / 2
	d.target = min(d.target, d.full)
	if d.rate >= d.full*(1-dcqcnGain/4) && d.timeStage >= dcqcnFastStages {
		d.rate = 0
	}
}
