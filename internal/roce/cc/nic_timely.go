package cc

import (
	"time"

	"github.com/farwire/farwire/internal/rdma"
)

// The values of Mittal et al., "TIMELY" (SIGCOMM 2015).
const (
	timelyWeight      = 0.875
	timelyBeta        = 0.8
	timelyLow         = 50 * time.Microsecond
	timelyHigh        = 500 * time.Microsecond
	timelyMinRTT      = 20 * time.Microsecond
	timelyGentleRises = 5
)

// Timely steers by the gradient of the round trip. Every Ack must have an RTT.
func Timely(params NICParams) Algorithm {
	return func(p Params) Controller { return &timely{nicRate: newNICRate(params, p)} }
}

type timely struct {
	nicRate
	round   horizon
	lastRTT time.Duration
	change  float64 // of the round trip, smoothed, in nanoseconds
	rises   int
}

func (t *timely) OnAck(ack Ack) {
	if !t.round.passed(&ack) || ack.RTT == 0 {
		return
	}
	if t.lastRTT != 0 {
		t.steer(ack.RTT)
	}
	t.lastRTT = ack.RTT
	t.round.set(&ack)
}

func (t *timely) steer(rtt time.Duration) {
	t.change += timelyWeight * (float64(rtt-t.lastRTT) - t.change)
	excess := t.change / float64(timelyMinRTT)
	if rtt > timelyHigh {
		excess = 1 - float64(timelyHigh)/float64(rtt)
	}
	switch {
	case rtt >= timelyLow && excess > 0:
		t.rate, t.rises = t.clamp(t.rate*(1-timelyBeta*excess)), 0
	case t.rises < timelyGentleRises:
		t.rate = t.clamp(t.rate + t.Step)
		t.rises++
	default:
		t.rate = t.clamp(t.rate + t.HyperStep)
	}
}

func (*timely) OnNotification(rdma.Time)          {}
func (t *timely) Limits(rdma.Time) (int, float64) { return t.limits() }
