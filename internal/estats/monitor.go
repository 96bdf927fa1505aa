// Package estats finds out why RDMA is slow or broken. It does no I/O.
//
// A back end gives each QP a Probe, and tells it what happens under the lock that
// guards the QP. The probe times a sample of requests, counts what goes wrong, and
// adds up how long each thing holds the sender back. A Reading copies that out, and
// becomes a report with a diagnosis once the lock is released.
//
// Nothing here has a timer: the recent past moves on when something happens or
// someone looks.
package estats

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/farwire/farwire/internal/rdma"
)

// Monitor is what the probes of one device share. A nil Monitor switches them off.
type Monitor struct {
	wall   func() time.Time
	now    func() rdma.Time
	onNews func()
	tap    atomic.Pointer[Tap]
	thrift atomic.Uint32 // doublings of the interval between a QP's samples
	probes atomic.Int32  // that are open

	mu               sync.Mutex
	series           []*series
	qpSeries         int // held by QPs
	spikes, failures recorder
	newsAt           rdma.Time
	closed, reported Work
	roundStart       rdma.Time
	roundSamples     int
}

// maxQPSeries bounds the histograms of a device's QPs to 384 KiB.
const maxQPSeries = 64

// NewMonitor returns a Monitor that reads the time from wall, and calls onNews after an incident, and every few
// seconds while there is traffic. onNews must not block or call back.
func NewMonitor(wall func() time.Time, onNews func()) *Monitor {
	epoch := wall()
	return &Monitor{wall: wall, onNews: onNews, now: func() rdma.Time { return rdma.Time(1).Add(wall().Sub(epoch)) }}
}

// UseClock makes now the clock, for a back end that passes its own times to probes.
// It must come before the first probe.
func (m *Monitor) UseClock(now func() rdma.Time) {
	if m != nil {
		m.now = now
	}
}

// add files a sample under the device, and under its QP while there is room.
func (m *Monitor) add(own *[]*series, s *sample) {
	m.mu.Lock()
	defer m.mu.Unlock()
	_, now := s.ends()
	m.paceLocked(now)
	if !addTo(m.series, s) {
		m.series = append(m.series, newSeries(s))
	}
	if !addTo(*own, s) && m.qpSeries < maxQPSeries {
		m.qpSeries++
		*own = append(*own, newSeries(s))
	}
}

// Each QP is sampled every millisecond, or as much as 1,024 times less often if that
// keeps the device to about roundSamples in each roundLength.
const (
	roundSamples, roundLength = 1024, 100 * time.Millisecond
	maxThrift                 = 10
)

func (m *Monitor) interval() time.Duration { return time.Millisecond << m.thrift.Load() }

func (m *Monitor) paceLocked(now rdma.Time) {
	m.roundSamples++
	switch thrift, age := m.thrift.Load(), now.Sub(m.roundStart); {
	case m.roundSamples > roundSamples && age < roundLength:
		m.thrift.Store(min(thrift+1, maxThrift))
	case age >= roundLength:
		if m.roundSamples < roundSamples/4 {
			m.thrift.Store(max(thrift, 1) - 1)
		}
	default:
		return
	}
	m.roundStart, m.roundSamples = now, 0
}

func (m *Monitor) release(own []*series, done Work) {
	m.probes.Add(-1)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.qpSeries, m.closed = m.qpSeries-len(own), m.closed.Plus(done)
}

// Work returns that of all the QPs that the device has had, given a way to add up the
// open ones. No count ever falls, though a QP that closes meanwhile is missed.
func (m *Monitor) Work(open func() Work) Work {
	if m == nil {
		return open()
	}
	m.mu.Lock()
	w := m.closed
	m.mu.Unlock()
	w = w.Plus(open())
	m.mu.Lock()
	defer m.mu.Unlock()
	r := &m.reported
	*r = Work{max(r.Requests, w.Requests), max(r.RequestBytes, w.RequestBytes), max(r.Receives, w.Receives), max(r.ReceiveBytes, w.ReceiveBytes)}
	return *r
}

func (m *Monitor) notePeriod(now rdma.Time) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if now.Sub(m.newsAt) >= periodLength {
		m.newsAt = now
		m.onNews()
	}
}

// Latencies returns the histograms of all the QPs that the device has had.
func (m *Monitor) Latencies() []Latency {
	if m == nil {
		return nil
	}
	m.mu.Lock()
	all := copySeries(m.series)
	m.mu.Unlock()
	return reportSeries(all)
}

// Incidents returns what the flight recorder holds, oldest first, and how many
// incidents there have been of each kind, kept or not.
func (m *Monitor) Incidents() (kept []Incident, spikes, failures uint64) {
	if m == nil {
		return nil, 0, 0
	}
	m.mu.Lock()
	all := slices.Concat(m.spikes.kept, m.failures.kept)
	spikes, failures = m.spikes.count, m.failures.count
	m.mu.Unlock()
	slices.SortStableFunc(all, func(a, b *incident) int { return int(a.now - b.now) })
	wall, now := m.wall(), m.now()
	for _, i := range all {
		kept = append(kept, i.report(wall.Add(i.now.Sub(now))))
	}
	return kept, spikes, failures
}
