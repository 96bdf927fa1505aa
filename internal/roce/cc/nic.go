package cc

import "math"

// This file holds what the rate-based algorithms of NICs share: NICDCQCN, Timely,
// HPCC and DCTCP. They need Params.LineRate, so only the simulator runs them.

// NICParams are the settings common to those algorithms. Rates are bytes a second.
type NICParams struct {
	MinRate         float64
	Step, HyperStep float64 // additive increases
	// Window is the bytes allowed in flight at line rate; 0 means Params.MaxWindow.
	// It shrinks with the rate, unless FixedWindow is set.
	Window      int
	FixedWindow bool
}

// nicRate is a rate with its bounds and its window.
type nicRate struct {
	NICParams
	rate, line float64
	most       int
}

func newNICRate(n NICParams, p Params) nicRate {
	return nicRate{NICParams: n, rate: p.LineRate, line: p.LineRate, most: p.MaxWindow}
}

// clamp keeps a rate within its bounds, and to whole bits a second.
func (n *nicRate) clamp(rate float64) float64 {
	return min(max(math.Floor(8*rate)/8, n.MinRate), n.line)
}

func (n *nicRate) limits() (window int, rate float64) {
	switch {
	case n.Window == 0:
		return n.most, n.rate
	case n.FixedWindow:
		return n.Window, n.rate
	}
	return max(int(float64(n.Window)*n.rate/n.line), 1), n.rate
}

// OnLoss does nothing: these algorithms were made for lossless fabrics.
func (*nicRate) OnLoss(Loss) {}

// horizon finds the first acknowledgement of a packet sent after some moment.
type horizon struct{ ahead int }

// set makes the moment that of ack.
func (h *horizon) set(ack *Ack) { h.ahead = ack.InFlight - ack.Bytes }

// passed must be given every acknowledgement.
func (h *horizon) passed(ack *Ack) bool {
	// Going back takes packets out of flight without acknowledging them.
	h.ahead = min(h.ahead, ack.InFlight) - ack.Bytes
	return h.ahead < 0
}
