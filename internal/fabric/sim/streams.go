package sim

import "github.com/farwire/farwire/internal/fabric/model"

// streams draws the numbers that decide ns-3's ECN marks, so that a seed here
// gives the marks of that run number there. One mark more or less can move a mean
// by a tenth. Each number is the first of a new stream of L'Ecuyer's MRG32k3a.
type streams struct {
	states [2][3]uint64
	jumps  [2]matrix // from one stream to the next
}

type matrix [3][3]uint64

var (
	moduli = [2]uint64{1<<32 - 209, 1<<32 - 22853}
	steps  = [2]matrix{
		{{0, 1, 0}, {0, 0, 1}, {moduli[0] - 810728, 1403580, 0}},
		{{0, 1, 0}, {0, 0, 1}, {moduli[1] - 1370589, 0, 527612}},
	}
)

const (
	// Streams are 2^127 steps apart, and runs 2^76.
	streamBits, runBits = 127, 76
	// These many streams are taken before the traffic starts.
	streamsPerNode, streamsPerErrorModel = 6, 2
)

func newStreams(m *model.Model) *streams {
	taken := streamsPerNode*len(m.Nodes) + streamsPerErrorModel
	for _, l := range m.Links {
		if l.PacketLoss > 0 {
			taken += streamsPerErrorModel
		}
	}
	s := &streams{}
	for i, modulus := range moduli {
		s.states[i] = [3]uint64{1, 1, 1}
		for bit, power := 0, steps[i]; bit < streamBits+64; bit, power = bit+1, power.squared(modulus) {
			if bit >= runBits && m.Seed>>(bit-runBits)&1 != 0 {
				s.states[i] = power.times(s.states[i], modulus)
			}
			if bit >= streamBits && taken>>(bit-streamBits)&1 != 0 {
				s.states[i] = power.times(s.states[i], modulus)
			}
			if bit == streamBits {
				s.jumps[i] = power
			}
		}
	}
	return s
}

func (s *streams) next() float64 {
	var first [2]uint64
	for i, modulus := range moduli {
		first[i] = dot(steps[i][2], s.states[i], modulus)
		s.states[i] = s.jumps[i].times(s.states[i], modulus)
	}
	if first[0] <= first[1] {
		first[0] += moduli[0]
	}
	return float64(first[0]-first[1]) / float64(moduli[0]+1)
}

func dot(a, b [3]uint64, modulus uint64) uint64 {
	return (a[0]*b[0]%modulus + a[1]*b[1]%modulus + a[2]*b[2]%modulus) % modulus
}

func (m *matrix) times(v [3]uint64, modulus uint64) [3]uint64 {
	return [3]uint64{dot(m[0], v, modulus), dot(m[1], v, modulus), dot(m[2], v, modulus)}
}

func (m *matrix) squared(modulus uint64) (square matrix) {
	for column := range m {
		for row, value := range m.times([3]uint64{m[0][column], m[1][column], m[2][column]}, modulus) {
			square[row][column] = value
		}
	}
	return square
}
