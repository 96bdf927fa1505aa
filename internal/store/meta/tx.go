package meta

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"github.com/farwire/farwire/internal/store/kv"
)

// tx is one attempt at a transaction. It commits only if nothing that it read
// has changed. Its first failure overrides whatever the body concludes.
type tx struct {
	ctx    context.Context
	store  kv.Store
	seen   map[string]int64
	writes []kv.Write
	err    error
}

// get reads a key as it was before the transaction, and reports whether it exists.
func (t *tx) get(key string, record any) bool {
	if t.err != nil {
		return false
	}
	ctx, cancel := context.WithTimeout(t.ctx, requestTimeout)
	defer cancel()
	var item kv.Item
	if item, t.err = t.store.Get(ctx, key); t.err != nil {
		return false
	}
	t.seen[key] = item.Revision
	if item.Value == nil {
		return false
	}
	if err := json.Unmarshal(item.Value, record); err != nil {
		t.err = fmt.Errorf("%w: key %q: %w", ErrUnreadable, key, err)
	}
	return t.err == nil
}

func (t *tx) put(key string, record any) { t.putLeased(key, record, 0) }

func (t *tx) putLeased(key string, record any, lease kv.LeaseID) {
	value, err := json.Marshal(record)
	if err != nil {
		t.err = err
	}
	t.writes = append(t.writes, kv.Write{Key: key, Value: value, Lease: lease})
}

// remove deletes a key, which must exist.
func (t *tx) remove(key string) {
	if !slices.ContainsFunc(t.writes, func(w kv.Write) bool { return w.Key == removedKey }) {
		t.put(removedKey, true)
	}
	t.writes = append(t.writes, kv.Write{Key: key})
}

func (t *tx) nextID() uint64 {
	var counter uint64
	t.get(counterKey, &counter)
	counter = after(counter)
	t.put(counterKey, counter)
	return counter
}

// lastClockID leaves room in a place for the IDs after a clock that is far ahead.
const lastClockID = 1 << 42

// after returns the next ID. IDs follow the clock in milliseconds, so that a
// counter which has gone back still gives none twice.
func after(last uint64) uint64 {
	return max(last+1, uint64(min(max(time.Now().UnixMilli(), 0), lastClockID)))
}

// transact runs body until it has seen one moment, and returns the revision
// of the last change that it saw or made.
func transact(ctx context.Context, store kv.Store, body func(*tx) error) (int64, error) {
	for {
		t := &tx{ctx: ctx, store: store, seen: map[string]int64{}}
		refusal := body(t)
		if t.err != nil {
			return 0, t.err
		}
		if refusal != nil {
			t.writes = nil
		}
		var revision int64
		for _, seen := range t.seen {
			revision = max(revision, seen)
		}
		if len(t.writes) == 0 && len(t.seen) <= 1 {
			return revision, refusal
		}
		request, cancel := context.WithTimeout(ctx, requestTimeout)
		committed, ok, err := store.Commit(request, t.seen, t.writes)
		cancel()
		switch {
		case err != nil:
			return 0, err
		case ok && len(t.writes) > 0:
			return committed, nil
		case ok:
			return revision, refusal
		}
	}
}
