// Package kvtest has a kv.Store in memory, and the contract that it shares with etcd.
package kvtest

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/farwire/farwire/internal/store/kv"
)

var errCompacted = errors.New("that revision has been compacted, or the store restored")

// Memory is a kv.Store.
type Memory struct {
	mu       sync.Mutex
	items    map[string]kv.Item
	leased   map[string]kv.LeaseID
	leases   map[kv.LeaseID]*lease
	granted  kv.LeaseID
	history  [][]kv.Item // the commits up to revision
	revision int64
	restores int
	changed  chan struct{}
}

type lease struct {
	ttl   time.Duration
	timer *time.Timer
}

// NewMemory returns an empty store.
func NewMemory() *Memory {
	return &Memory{items: map[string]kv.Item{}, leased: map[string]kv.LeaseID{}, leases: map[kv.LeaseID]*lease{}, changed: make(chan struct{})}
}

// Revisions returns the last revision, and how many are remembered.
func (m *Memory) Revisions() (last int64, kept int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.revision, len(m.history)
}

// Get implements kv.Store.
func (m *Memory) Get(_ context.Context, key string) (kv.Item, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	item := m.items[key]
	item.Key = key
	return item, nil
}

// List implements kv.Store.
func (m *Memory) List(context.Context) ([]kv.Item, int64, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(maps.Values(m.items)), m.revision, nil
}

// Commit implements kv.Store.
func (m *Memory) Commit(_ context.Context, seen map[string]int64, writes []kv.Write) (int64, bool, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for key, revision := range seen {
		if m.items[key].Revision != revision {
			return m.revision, false, nil
		}
	}
	if slices.ContainsFunc(writes, func(w kv.Write) bool { return w.Lease != 0 && m.leases[w.Lease] == nil }) {
		return 0, false, kv.ErrLeaseGone
	}
	m.writeLocked(writes)
	return m.revision, true, nil
}

func (m *Memory) writeLocked(writes []kv.Write) {
	if len(writes) == 0 {
		return
	}
	m.revision++
	var changes []kv.Item
	for _, w := range writes {
		item := kv.Item{Key: w.Key, Value: w.Value, Revision: m.revision}
		m.items[w.Key], m.leased[w.Key], changes = item, w.Lease, append(changes, item)
		if w.Value == nil {
			delete(m.items, w.Key)
			delete(m.leased, w.Key)
		}
	}
	m.history = append(m.history, changes)
	close(m.changed)
	m.changed = make(chan struct{})
}

// Watch implements kv.Store.
func (m *Memory) Watch(ctx context.Context, after int64, apply func([]kv.Item)) error {
	m.mu.Lock()
	restores := m.restores
	m.mu.Unlock()
	for {
		m.mu.Lock()
		start, changed := min(len(m.history)-int(m.revision-after), len(m.history)), m.changed
		if start < 0 || m.restores != restores {
			m.mu.Unlock()
			return errCompacted
		}
		changes := slices.Concat(m.history[start:]...)
		after = max(after, m.revision)
		m.mu.Unlock()
		if len(changes) > 0 {
			apply(changes)
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// Grant implements kv.Store.
func (m *Memory) Grant(_ context.Context, ttl time.Duration) (kv.LeaseID, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.granted++
	id := m.granted
	m.leases[id] = &lease{ttl, time.AfterFunc(ttl, func() { _ = m.Revoke(context.Background(), id) })}
	return id, nil
}

// Renew implements kv.Store.
func (m *Memory) Renew(_ context.Context, id kv.LeaseID) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	l := m.leases[id]
	if l == nil || !l.timer.Stop() {
		return kv.ErrLeaseGone
	}
	l.timer.Reset(l.ttl)
	return nil
}

// Revoke implements kv.Store.
func (m *Memory) Revoke(_ context.Context, id kv.LeaseID) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.leases[id] == nil {
		return kv.ErrLeaseGone
	}
	m.leases[id].timer.Stop()
	delete(m.leases, id)
	var deletes []kv.Write
	for key, holder := range m.leased {
		if holder == id {
			deletes = append(deletes, kv.Write{Key: key})
		}
	}
	m.writeLocked(deletes)
	return nil
}

// Compact forgets history before a revision, as etcd does by itself.
func (m *Memory) Compact(revision int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.history = m.history[max(len(m.history)-int(m.revision-revision)-1, 0):]
}
