package sim

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/farwire/farwire/internal/fabric/units"
)

const (
	// When there are this many samples, every other one goes and the interval doubles.
	maxSamples    = 400
	firstInterval = units.Microsecond
	plottedLines  = 6
	watchedQueues = 4096
	notableQueue  = 8 << 10
	deadlockAge   = 200 * units.Microsecond
	stallPatience = units.Millisecond
)

// monitor looks at the fabric at intervals, to sample it and to see if it is stuck.
type monitor struct {
	sim      *sim
	interval units.Time
	samples  int

	queues    map[*class][]float64
	flows     []*flow // the largest, of different connections
	delivered [][]float64
	paused    []float64
}

func (m *monitor) start(s *sim) {
	m.sim, m.interval, m.queues = s, firstInterval, map[*class][]float64{}
	s.at(s.result.Begin, m)
	if !s.options.Series {
		return
	}
	bySize := make([]*flow, len(s.flows))
	for i := range s.flows {
		bySize[i] = &s.flows[i]
	}
	slices.SortStableFunc(bySize, func(a, b *flow) int { return cmp.Compare(b.Size, a.Size) })
	for _, f := range bySize {
		sharing := func(other *flow) bool { return f.Connection != 0 && other.Connection == f.Connection }
		if len(m.flows) < plottedLines && !slices.ContainsFunc(m.flows, sharing) {
			m.flows = append(m.flows, f)
		}
	}
	m.delivered = make([][]float64, len(m.flows))
}

func (m *monitor) fire(*packet) {
	s := m.sim
	if s.options.Series {
		m.sample()
	}
	next := s.now + m.interval
	if m.samples++; m.samples == maxSamples {
		m.thin()
	}
	s.findDeadlocks(deadlockAge)
	if s.stalled = s.calendar.isEmpty() || s.isStuck(); !s.stalled {
		s.at(next, m)
	}
}

func (m *monitor) sample() {
	s := m.sim
	paused := 0
	for c := range s.classes {
		if c.isPaused() {
			paused++
		}
		if c.peak < notableQueue || c.port.isNIC {
			continue
		}
		if line, known := m.queues[c]; known {
			m.queues[c] = append(line, float64(c.bytes))
		} else if len(m.queues) < watchedQueues {
			m.queues[c] = append(make([]float64, m.samples), float64(c.bytes))
		}
	}
	m.paused = append(m.paused, float64(paused))
	for i, f := range m.flows {
		var bytes units.Size
		if f.conn != nil {
			bytes = f.conn.arrived
		}
		m.delivered[i] = append(m.delivered[i], float64(bytes))
	}
}

func (m *monitor) thin() {
	halve := func(line []float64) []float64 {
		for i := range len(line) / 2 {
			line[i] = line[2*i]
		}
		return line[:len(line)/2]
	}
	m.samples, m.interval, m.paused = m.samples/2, m.interval*2, halve(m.paused)
	for c, line := range m.queues {
		m.queues[c] = halve(line)
	}
	for i, line := range m.delivered {
		m.delivered[i] = halve(line)
	}
}

// series returns the samples, with those of the first of these queues that have any.
func (m *monitor) series(longest []*class) Series {
	series := Series{Interval: m.interval, Paused: m.paused}
	for _, c := range longest {
		if line := m.queues[c]; line != nil && len(series.Queues) < plottedLines {
			series.Queues = append(series.Queues, Line{c.name(), line})
		}
	}
	// Packets come in clumps, so a rate is taken over several samples.
	const smoothing = 4
	for i, f := range m.flows {
		total, nodes := m.delivered[i], m.sim.m.Nodes
		rates := make([]float64, len(total))
		for j := 1; j < len(total); j++ {
			span := min(j, smoothing)
			rates[j] = float64(units.Size(total[j] - total[j-span]).Per(units.Time(span) * m.interval))
		}
		series.Rates = append(series.Rates, Line{fmt.Sprintf("%s to %s", nodes[f.From].Name, nodes[f.To].Name), rates})
	}
	return series
}

// classes yields every class of every port.
func (s *sim) classes(yield func(*class) bool) {
	for i := range len(s.ports) + len(s.internal) {
		var p *port
		if i < len(s.ports) {
			p = &s.ports[i]
		} else {
			p = s.internal[i-len(s.ports)]
		}
		for j := range p.classes {
			if !yield(&p.classes[j]) {
				return
			}
		}
	}
}
