package perf

import (
	"sync/atomic"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"
)

const longestTrip = time.Hour

// meter keeps a client's clock and counts. A test runs in phases, of which
// only the last is reported.
type meter struct {
	origin     time.Time
	now        time.Duration // since origin, at the last tick
	begin, end time.Duration // of this phase
	earlier    uint64        // messages in earlier phases
	messages   atomic.Uint64 // in all phases
	trips      *hdrhistogram.Histogram
	marks      []Mark
	nextMark   time.Duration
}

func newMeter() *meter {
	return &meter{origin: time.Now(), trips: hdrhistogram.New(1, int64(longestTrip), 3)}
}

// marksInPhase is enough for a plot.
const marksInPhase = 100

func (m *meter) tick() {
	if m.now >= m.nextMark { // by now the last tick's messages have been counted
		m.marks = append(m.marks, Mark{m.now - m.begin, m.messages.Load() - m.earlier})
		m.nextMark = m.now + (m.end-m.begin)/marksInPhase
	}
	m.now = time.Since(m.origin)
}

// start begins a phase. Nothing may be in flight.
func (m *meter) start(length time.Duration) {
	m.trips.Reset()
	m.tick()
	m.begin, m.end, m.earlier = m.now, m.now+length, m.messages.Load()
	m.marks, m.nextMark = make([]Mark, 0, 2*marksInPhase), m.now+length/marksInPhase
}

// running reports whether the phase had time left at the last tick.
func (m *meter) running() bool { return m.now < m.end }

// measure runs phase to warm up, and again for the given time.
func (m *meter) measure(length time.Duration, phase func() error) error {
	m.start(min(length/10, 200*time.Millisecond))
	if err := phase(); err != nil {
		return err
	}
	m.start(length)
	return phase()
}

// trip records a round trip that ended at the last tick.
func (m *meter) trip(began time.Duration) {
	_ = m.trips.RecordValue(int64(min(m.now-began, longestTrip))) // it is within range
}

// report describes the phase up to the last tick.
func (m *meter) report(r *Result) {
	r.Messages, r.Seconds = m.messages.Load()-m.earlier, (m.now - m.begin).Seconds()
	r.MessagesPerSecond = float64(r.Messages) / r.Seconds
	r.BytesPerSecond = r.MessagesPerSecond * float64(r.Size)
	r.RTTP50 = float64(m.trips.ValueAtQuantile(50)) / 1e3
	r.RTTP99 = float64(m.trips.ValueAtQuantile(99)) / 1e3
	r.Detail.Marks, r.Detail.Trips = m.marks, m.trips
	r.RTTMax = float64(m.trips.Max()) / 1e3
}
