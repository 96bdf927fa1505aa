package cc

import (
	"time"

	"github.com/farwire/farwire/internal/rdma"
)

// Hop is what a switch port writes into a packet as it sends it.
type Hop struct {
	At     uint32 // nanoseconds; it wraps
	Sent   uint32 // bytes before this packet; it wraps
	Queued uint32 // bytes behind it
	Rate   uint32 // units of RateUnit
}

// RateUnit is the unit of Hop.Rate, in bytes a second: 100 kb/s.
const RateUnit = 12500

// Telemetric is a Controller that reads what switches report.
type Telemetric interface {
	// OnTelemetry gives the hops that the next Ack echoes. They stay valid until then.
	OnTelemetry(hops []Hop)
}

// HPCCParams are the knobs of Li et al., "HPCC" (SIGCOMM 2019).
type HPCCParams struct {
	NICParams
	BaseRTT        time.Duration
	Target         float64 // the share of a link to use
	AdditiveStages int     // rounds of additive increase before a multiplicative one
	OncePerRound   bool    // do not react to each acknowledgement
	RatePerHop     bool    // keep a rate for each hop, and take the least
	SkipEmpty      bool    // within a round, ignore hops without a queue
}

// HPCC sets its rate from the load of the busiest hop. Its Controller is Telemetric.
func HPCC(params HPCCParams) Algorithm {
	return func(p Params) Controller {
		h := &hpcc{nicRate: newNICRate(params.NICParams, p), params: params}
		for i := range h.loads {
			h.loads[i] = hpccLoad{use: 1, reference: p.LineRate}
		}
		return h
	}
}

// maxHops is the most hops that HPCC reads.
const maxHops = 8

type hpcc struct {
	nicRate
	params    HPCCParams
	round     horizon
	echoed    []Hop
	lastCount int
	last      [maxHops]Hop
	loads     [maxHops]hpccLoad // only the first, unless there is a rate for each hop
}

type hpccLoad struct {
	use       float64
	reference float64 // the rate at the end of the last round
	stage     int
}

func (h *hpcc) OnTelemetry(hops []Hop) { h.echoed = hops[:min(len(hops), maxHops)] }

func (h *hpcc) OnAck(ack Ack) {
	hops := h.echoed
	h.echoed = nil
	newRound := h.round.passed(&ack)
	if newRound {
		h.round.set(&ack)
	}
	switch {
	case len(hops) != h.lastCount: // the first report, or a new route
		h.lastCount = copy(h.last[:], hops)
	case newRound || !h.params.OncePerRound:
		h.steer(hops, newRound)
	}
}

func (h *hpcc) steer(hops []Hop, newRound bool) {
	var worstUse, worstSpan float64
	least, heard := h.line, false
	for i, hop := range hops {
		before := &h.last[i]
		span := float64(int32(hop.At - before.At))
		if span <= 0 || h.params.SkipEmpty && !newRound && hop.Queued == 0 {
			least = min(least, h.loads[i].reference)
			continue
		}
		queueRate := float64(min(hop.Queued, before.Queued)) / h.params.BaseRTT.Seconds()
		if h.Window > 0 {
			queueRate = float64(min(hop.Queued, before.Queued)) * h.line / float64(h.Window)
		}
		use := (float64(hop.Sent-before.Sent)*1e9/span + queueRate) / (float64(hop.Rate) * RateUnit)
		*before, heard = hop, true
		if h.params.RatePerHop {
			least = min(least, h.update(&h.loads[i], use, span, newRound))
		} else if use > worstUse {
			worstUse, worstSpan = use, span
		}
	}
	switch {
	case !heard:
	case h.params.RatePerHop:
		h.rate = least
	default:
		h.rate = h.update(&h.loads[0], worstUse, worstSpan, newRound)
	}
}

// update takes a use measured over span nanoseconds, and returns the rate it allows.
func (h *hpcc) update(l *hpccLoad, use, span float64, newRound bool) float64 {
	l.use += (use - l.use) * min(span/float64(h.params.BaseRTT), 1)
	rate, stage := l.reference+h.Step, l.stage+1
	if excess := l.use / h.params.Target; excess >= 1 || l.stage >= h.params.AdditiveStages {
		rate, stage = l.reference/excess+h.Step, 0
	}
	if rate = h.clamp(rate); newRound {
		l.reference, l.stage = rate, stage
	}
	return rate
}

func (*hpcc) OnNotification(rdma.Time)          {}
func (h *hpcc) Limits(rdma.Time) (int, float64) { return h.limits() }
