package status

import (
	"context"
	"fmt"
	"time"

	"github.com/farwire/farwire/internal/store/peers"
	"github.com/farwire/farwire/internal/store/wait"
)

const (
	monitorTimeout = 2 * time.Second
	reportLasts    = 2 * time.Second
)

// Monitor is Ask for callers that come often and cannot wait long, such as
// Prometheus. They share one survey, and none is made unless somebody asks.
type Monitor struct {
	pool *peers.Pool
	ctx  context.Context
	stop context.CancelFunc

	turn wait.Places // guards the rest
	last Cluster
	at   time.Time
}

// NewMonitor returns a monitor, which must be closed before the pool.
func NewMonitor(pool *peers.Pool) *Monitor {
	m := &Monitor{pool: pool, turn: make(wait.Places, 1)}
	m.ctx, m.stop = context.WithCancel(context.Background())
	return m
}

// Report returns a recent report, which the caller must not change.
func (m *Monitor) Report() Cluster {
	if err := m.turn.Take(m.ctx); err != nil {
		return Unreachable(err)
	}
	defer m.turn.Leave()
	if time.Since(m.at) >= reportLasts {
		ctx, cancel := context.WithTimeoutCause(m.ctx, monitorTimeout, fmt.Errorf("no answer in %v", monitorTimeout))
		defer cancel()
		m.last = Ask(ctx, m.pool)
		m.at = time.Now()
	}
	return m.last
}

// Close returns when the pool is no longer in use.
func (m *Monitor) Close() {
	m.stop()
	_ = m.turn.Take(context.Background()) // and keeps it
}
