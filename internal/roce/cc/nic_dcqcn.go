package cc

import (
	"math"
	"time"

	"github.com/farwire/farwire/internal/rdma"
)

// NICDCQCNParams are the knobs of DCQCN as Mellanox NICs have it: no byte
// counter, and CNPs merged at the sender.
type NICDCQCNParams struct {
	NICParams
	AlphaPeriod    time.Duration
	DecreasePeriod time.Duration // CNPs within one make a single cut; 0 cuts for each
	IncreasePeriod time.Duration
	Gain           float64
	FastStages     int
	ClampTarget    bool // every cut lowers the target, and not only the first of a series
}

// NICDCQCN returns that algorithm.
func NICDCQCN(params NICDCQCNParams) Algorithm {
	return func(p Params) Controller {
		return &nicDCQCN{
			nicRate: newNICRate(params.NICParams, p), params: &params,
			target: p.LineRate, alpha: 1, cutAt: rdma.Never, raiseAt: rdma.Never,
		}
	}
}

type nicDCQCN struct {
	nicRate
	params        *NICDCQCNParams
	target, alpha float64
	stage         int

	firstAt        rdma.Time // the first CNP, from which the periods count
	alphaAt        rdma.Time // the start of alpha's current period
	cutAt, raiseAt rdma.Time
	started        bool
	notified       bool // in alpha's current period
}

// OnAck takes marks for CNPs, as extended mode sends none.
func (d *nicDCQCN) OnAck(ack Ack) {
	if ack.Marked > 0 {
		d.OnNotification(ack.Now)
	}
}

func (d *nicDCQCN) OnNotification(now rdma.Time) {
	if d.started {
		d.catchUp(now)
		d.updateAlpha(now)
		d.notified = true
	} else {
		d.started, d.firstAt, d.alphaAt = true, now, now
	}
	if period := d.params.DecreasePeriod; period == 0 {
		d.cut(now)
	} else {
		// The periods end a nanosecond after alpha's, so that a cut uses the new alpha.
		ended := max(now.Sub(d.firstAt)-1, 0) / period
		d.cutAt = d.firstAt.Add((ended+1)*period + 1)
	}
}

func (d *nicDCQCN) Limits(now rdma.Time) (int, float64) {
	d.catchUp(now)
	return d.limits()
}

func (d *nicDCQCN) catchUp(now rdma.Time) {
	for min(d.cutAt, d.raiseAt) <= now {
		if d.cutAt <= d.raiseAt {
			d.cut(d.cutAt)
		} else {
			d.raise()
		}
	}
}

func (d *nicDCQCN) updateAlpha(now rdma.Time) {
	periods := now.Sub(d.alphaAt) / d.params.AlphaPeriod
	if periods == 0 {
		return
	}
	kept := 1 - d.params.Gain
	if d.alpha *= kept; d.notified {
		d.alpha += d.params.Gain
	}
	if periods > 1 {
		d.alpha *= math.Pow(kept, float64(periods-1))
	}
	d.alphaAt, d.notified = d.alphaAt.Add(periods*d.params.AlphaPeriod), false
}

func (d *nicDCQCN) cut(at rdma.Time) {
	d.updateAlpha(at)
	if d.params.ClampTarget || d.stage > 0 {
		d.target = d.rate
	}
	d.rate = d.clamp(d.rate * (1 - d.alpha/2))
	d.stage, d.cutAt, d.raiseAt = 0, rdma.Never, at.Add(d.params.IncreasePeriod)
}

func (d *nicDCQCN) raise() {
	switch {
	case d.stage == d.params.FastStages:
		d.target = d.clamp(d.target + d.Step)
	case d.stage > d.params.FastStages:
		d.target = d.clamp(d.target + d.HyperStep)
	}
	d.rate = (d.rate + d.target) / 2
	d.stage++
	if d.raiseAt = d.raiseAt.Add(d.params.IncreasePeriod); d.line-d.rate < 1 {
		d.rate, d.raiseAt = d.line, rdma.Never
	}
}
