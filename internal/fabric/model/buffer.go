package model

import (
	"math/bits"

	"github.com/farwire/farwire/internal/fabric/units"
)

// RS544 gathers this many bits for a codeword, and then takes a while to decode it.
const (
	CodewordBits = 5140
	fecDecoding  = 50 * units.Nanosecond
)

// Latency returns the time from a frame's last bit leaving to its having arrived.
func (l *Link) Latency() units.Time {
	if l.FEC {
		return l.Delay + l.Rate.Takes(CodewordBits)/8 + fecDecoding
	}
	return l.Delay
}

// NeededHeadroom returns the most that can arrive on l once a port decides to
// pause: a round trip's worth, the frame that crossed the threshold, one that
// holds up the pause, and one that the peer has begun.
func (m *Model) NeededHeadroom(l *Link) units.Size {
	return l.Rate.Carries(2*(l.Latency()+m.Switch.Latency)) + 3*m.Wire.Frame() + units.Size(m.Wire.Pause+m.Wire.Gap)
}

// Budget is how a switch divides its buffer.
type Budget struct {
	Reserved, Headroom units.Size
	Shared             units.Size // the rest; not positive if they do not fit
}

// Budgets returns the budget of each node that is a switch.
func (m *Model) Budgets() []Budget {
	classes := units.Size(bits.OnesCount8(uint8(m.Switch.Lossless)))
	if m.Wire.Dialect == NS3 {
		classes = 1
	}
	budgets := make([]Budget, len(m.Nodes))
	for i := range m.Links {
		l := &m.Links[i]
		for _, node := range [2]int{l.A, l.B} {
			budgets[node].Reserved += classes * m.Switch.Reserve
			budgets[node].Headroom += classes * l.Headroom
		}
	}
	for i := range budgets {
		b := &budgets[i]
		if m.Switch.HeadroomPool > 0 && classes > 0 {
			b.Headroom = m.Switch.HeadroomPool
		}
		b.Shared = m.Switch.Buffer - b.Reserved - b.Headroom
	}
	return budgets
}
