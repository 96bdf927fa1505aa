package cc

import "github.com/farwire/farwire/internal/rdma"

// DCTCP cuts its rate by the share of packets marked, which it smooths with gain.
// Every Ack must say what was Marked.
func DCTCP(params NICParams, gain float64) Algorithm {
	return func(p Params) Controller { return &dctcp{nicRate: newNICRate(params, p), gain: gain, alpha: 1} }
}

type dctcp struct {
	nicRate
	gain, alpha     float64
	round, recovery horizon
	recovering      bool
	acked, marked   int // bytes in this round
	started         bool
}

func (d *dctcp) OnAck(ack Ack) {
	d.acked += ack.Bytes
	d.marked += ack.Marked
	newRound := d.round.passed(&ack)
	if newRound {
		if d.started {
			d.alpha += d.gain * (float64(d.marked)/float64(max(d.acked, 1)) - d.alpha)
			d.acked, d.marked = 0, 0
		}
		d.started = true
		d.round.set(&ack)
	}
	d.recovering = d.recovering && !d.recovery.passed(&ack)
	switch {
	case d.recovering:
	case ack.Marked > 0:
		d.rate, d.recovering = d.clamp(d.rate*(1-d.alpha/2)), true
		d.recovery.set(&ack)
	case newRound:
		d.rate = d.clamp(d.rate + d.Step)
	}
}

func (*dctcp) OnNotification(rdma.Time)          {}
func (d *dctcp) Limits(rdma.Time) (int, float64) { return d.limits() }
