package kvtest

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/farwire/farwire/internal/store/kv"
)

// Backup is a Memory at one moment. The zero value is an empty one.
type Backup struct {
	items    map[string]kv.Item
	leased   map[string]kv.LeaseID
	ttls     map[kv.LeaseID]time.Duration
	revision int64
}

// Backup returns the store as it is now.
func (m *Memory) Backup() Backup {
	m.mu.Lock()
	defer m.mu.Unlock()
	b := Backup{maps.Clone(m.items), maps.Clone(m.leased), map[kv.LeaseID]time.Duration{}, m.revision}
	for id, l := range m.leases {
		b.ttls[id] = l.ttl
	}
	return b
}

// Restore goes back to a backup as etcd does: watches end, and leases start
// afresh. It then skips some revisions, as other programs' writes would.
func (m *Memory) Restore(b Backup, skip int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, l := range m.leases {
		l.timer.Stop()
	}
	clear(m.items)
	clear(m.leased)
	clear(m.leases)
	maps.Copy(m.items, b.items)
	maps.Copy(m.leased, b.leased)
	for _, id := range slices.Sorted(maps.Keys(b.ttls)) {
		m.leases[id] = &lease{b.ttls[id], time.AfterFunc(b.ttls[id], func() { _ = m.Revoke(context.Background(), id) })}
	}
	m.history, m.revision = nil, b.revision+skip
	m.restores++
	close(m.changed)
	m.changed = make(chan struct{})
}
