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
	now    func() rdma.Time
	onNews func()
	tap    atomic.Pointer[Tap]

	mu               sync.Mutex
	series           []*series
	qpSeries         int // held by QPs
	spikes, failures recorder
	newsAt           rdma.Time
}

// maxQPSeries bounds the histograms of a device's QPs to 3 MiB.
const maxQPSeries = 512

// NewMonitor returns a Monitor that calls onNews after an incident, and every few
// seconds while there is traffic. onNews must not block or call back.
func NewMonitor(onNews func()) *Monitor {
	epoch := time.Now()
	return &Monitor{onNews: onNews, now: func() rdma.Time { return rdma.Time(1).Add(time.Since(epoch)) }}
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
	if !addTo(m.series, s) {
		m.series = append(m.series, newSeries(s))
	}
	if !addTo(*own, s) && m.qpSeries < maxQPSeries {
		m.qpSeries++
		*own = append(*own, newSeries(s))
	}
}

func (m *Monitor) release(own []*series) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.qpSeries -= len(own)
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
	wall, now := time.Now(), m.now()
	for _, i := range all {
		kept = append(kept, i.report(wall.Add(i.now.Sub(now))))
	}
	return kept, spikes, failures
}
