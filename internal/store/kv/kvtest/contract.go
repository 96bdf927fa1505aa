package kvtest

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/store/kv"
)

type contract struct {
	*testing.T
	kv.Store
	compact func(revision int64)
}

// Contract checks an empty store for all that package meta relies on.
// compact has the store forget its history before a revision.
func Contract(t *testing.T, store kv.Store, compact func(revision int64)) {
	c := contract{t, store, compact}
	c.commits()
	c.watches()
	c.leases()
}

func (c contract) must(err error) {
	c.Helper()
	if err != nil {
		c.Fatal(err)
	}
}

func (c contract) commit(want bool, seen map[string]int64, writes ...kv.Write) int64 {
	c.Helper()
	revision, ok, err := c.Commit(c.Context(), seen, writes)
	if err != nil || ok != want {
		c.Fatalf("a commit on condition %v gave %v, %v; want %v", seen, ok, err, want)
	}
	return revision
}

func (c contract) expect(key, value string, revision int64) {
	c.Helper()
	item, err := c.Get(c.Context(), key)
	if err != nil || item.Key != key || string(item.Value) != value || item.Revision != revision {
		c.Fatalf("got %+v, %v; want %s=%q at revision %d", item, err, key, value, revision)
	}
}

func put(key, value string) kv.Write { return kv.Write{Key: key, Value: []byte(value)} }

func (c contract) commits() {
	c.expect("a", "", 0)
	first := c.commit(true, map[string]int64{"a": 0}, put("a", "1"), put("b/c", "2"))
	c.commit(false, map[string]int64{"a": 0}, put("a", "3"))
	c.commit(false, map[string]int64{"a": first, "absent": first}, put("a", "3"))
	c.commit(true, map[string]int64{"a": first, "b/c": first})
	c.expect("a", "1", first)
	second := c.commit(true, map[string]int64{"a": first}, kv.Write{Key: "a"})
	c.expect("a", "", 0)
	items, revision, err := c.List(c.Context())
	if err != nil || second <= first || revision < second || len(items) != 1 || items[0].Key != "b/c" || items[0].Revision != first {
		c.Fatalf("listed %+v at revision %d, %v", items, revision, err)
	}
}

// watch returns the changes after a revision, up to one for which last is true.
func (c contract) watch(after int64, last func(kv.Item) bool) (changes []kv.Item, err error) {
	ctx, cancel := context.WithTimeout(c.Context(), time.Minute)
	defer cancel()
	err = c.Watch(ctx, after, func(items []kv.Item) {
		if changes = append(changes, items...); slices.ContainsFunc(items, last) {
			cancel()
		}
	})
	if errors.Is(ctx.Err(), context.Canceled) {
		err = nil
	}
	return changes, err
}

func (c contract) watches() {
	start := c.commit(true, nil, put("w", "0"))
	both := c.commit(true, nil, put("w", "1"), put("x", "1"))
	deleted := c.commit(true, nil, kv.Write{Key: "w"})
	got, err := c.watch(start, func(i kv.Item) bool { return i.Value == nil })
	if err != nil || len(got) != 3 || got[0].Revision != both || got[1].Key != "x" || got[2].Key != "w" || got[2].Revision != deleted {
		c.Fatalf("watched %+v, %v", got, err)
	}
	c.compact(deleted)
	if got, err := c.watch(start, func(kv.Item) bool { return true }); err == nil {
		c.Fatalf("a watch from before the compaction skipped to %+v", got)
	}
	c.expect("x", "1", both)
}

func (c contract) leases() {
	long, err := c.Grant(c.Context(), time.Hour)
	c.must(err)
	c.commit(true, nil, kv.Write{Key: "revoked", Value: []byte("1"), Lease: long})
	c.must(c.Renew(c.Context(), long))
	c.must(c.Revoke(c.Context(), long))
	c.expect("revoked", "", 0)
	_, _, err = c.Commit(c.Context(), nil, []kv.Write{{Key: "late", Value: []byte("1"), Lease: long}})
	if renewal := c.Renew(c.Context(), long); !errors.Is(err, kv.ErrLeaseGone) || !errors.Is(renewal, kv.ErrLeaseGone) {
		c.Fatalf("using a revoked lease gave %v and %v", err, renewal)
	}

	// On a slow machine a short lease may be gone before it is used.
	for ttl := time.Second; ; ttl *= 2 {
		start := time.Now()
		short, err := c.Grant(c.Context(), ttl)
		c.must(err)
		revision, _, err := c.Commit(c.Context(), nil, []kv.Write{{Key: "lapses", Value: []byte("1"), Lease: short}})
		if errors.Is(err, kv.ErrLeaseGone) {
			continue
		}
		c.must(err)
		_, err = c.watch(revision, func(i kv.Item) bool { return i.Key == "lapses" && i.Value == nil })
		if err != nil || time.Since(start) < ttl {
			c.Fatalf("a lease of %v ended after %v, %v", ttl, time.Since(start), err)
		}
		return
	}
}
