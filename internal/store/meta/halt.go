package meta

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/farwire/farwire/internal/store/kv"
	"github.com/farwire/farwire/internal/store/wait"
)

// ErrBehind means that etcd has lost part of the cluster's history, or all.
var ErrBehind = errors.New("etcd is behind the disks")

type behindError struct{ cause string }

func (e *behindError) Is(target error) bool { return target == ErrBehind }

func (e *behindError) Error() string {
	return fmt.Sprintf("%v, so the cluster has stopped with its data untouched (%s); run `farstore recover`, or put the current etcd back", ErrBehind, e.cause)
}

// ErrEmptied is for a process that knew a cluster, of which etcd now has no trace.
var ErrEmptied error = &behindError{"etcd holds no such cluster; if that is news, check --etcd and --cluster"}

type recoveredError struct{}

func (recoveredError) Is(target error) bool { return target == ErrBehind }
func (recoveredError) Error() string {
	return "`farstore recover` has rebuilt the cluster's metadata; start this program again"
}

// succeeds says why a process that knew one record of the cluster cannot go on under another.
func (c Cluster) succeeds(known Cluster) error {
	switch {
	case c.ID == "" || known.ID != "" && c.ID != known.ID:
		return ErrEmptied
	case c.Halted != "":
		return &behindError{c.Halted}
	case known.ID != "" && c.Era > known.Era:
		return recoveredError{}
	}
	return nil
}

func wentBack(from, to int64) string {
	return fmt.Sprintf("it has gone back from revision %d to %d", from, to)
}

// stepBackLocked says why a listing cannot have come after the copy, if so.
func (db *DB) stepBackLocked(items []kv.Item, revision int64) (cause string) {
	if revision < db.state.Revision {
		return wentBack(db.state.Revision, revision)
	}
	for _, item := range items {
		if item.Revision <= db.state.Revision && db.items[item.Key].Revision != item.Revision {
			return keyWentBack(item.Key, item.Revision)
		}
	}
	return ""
}

func keyWentBack(key string, to int64) string {
	return fmt.Sprintf("its key %q has gone back to revision %d", key, to)
}

// staleRead says whether a transaction read anything older than the copy had shown before it.
func (db *DB) staleRead(seen map[string]int64, before int64) (cause string) {
	db.mu.RLock()
	defer db.mu.RUnlock()
	for key, revision := range seen {
		if shown := db.items[key].Revision; revision != 0 && revision < shown && shown <= before {
			return keyWentBack(key, revision)
		}
	}
	return ""
}

// halt stops this process's use of the metadata, and then every other's.
func (db *DB) halt(ctx context.Context, cause string) error {
	db.mu.Lock()
	known := db.state.Cluster
	if db.broken == nil {
		db.broken = &behindError{cause}
		db.announceLocked()
	}
	db.mu.Unlock()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), requestTimeout)
	defer cancel()
	// If this fails, a node that is ahead comes round to it again.
	_, _ = transact(ctx, db.store, func(t *tx) error {
		var c Cluster
		if t.get(clusterKey, &c) && c.ID == known.ID && c.Era <= known.Era && c.Halted == "" {
			c.Halted = cause
			t.put(clusterKey, c)
		}
		return nil
	})
	return db.Err()
}

const strandedPoll = 250 * time.Millisecond

// AwaitRecovery shows a node to `farstore recover`, until ctx ends or etcd holds
// a cluster that is not halted, and is either the node's own or in use.
func AwaitRecovery(ctx context.Context, store kv.Store, self Disk, cluster string) {
	var lease kv.LeaseID
	show := func(ctx context.Context) (err error) {
		if lease != 0 {
			if err := store.Renew(ctx, lease); !errors.Is(err, kv.ErrLeaseGone) {
				return err
			}
		}
		if lease, err = store.Grant(ctx, LeaseTime); err != nil {
			return err
		}
		_, err = transact(ctx, store, func(t *tx) error {
			t.get(key(stranded, self.ID), new(Disk)) // so that a late commit cannot undo a newer one
			t.putLeased(key(stranded, self.ID), self, lease)
			return nil
		})
		if err != nil {
			lease = 0
		}
		return err
	}
	isOver := func() bool {
		c, err := readCluster(ctx, store)
		if err != nil || c.ID == "" || c.Halted != "" || c.ID == cluster {
			return err == nil && c.ID == cluster && c.Halted == ""
		}
		inUse, _ := holdsAny(ctx, store, volumes, extents)
		return inUse || c.Era > 0
	}
	for wait.For(ctx, strandedPoll) && !isOver() {
		request, cancel := context.WithTimeout(ctx, requestTimeout)
		_ = show(request) // tried again soon
		cancel()
	}
	if lease != 0 {
		request, cancel := context.WithTimeout(context.WithoutCancel(ctx), renewEvery)
		defer cancel()
		_ = store.Revoke(request, lease) // or it lapses
	}
}

func readCluster(ctx context.Context, store kv.Store) (c Cluster, err error) {
	_, err = transact(ctx, store, func(t *tx) error {
		c = Cluster{}
		t.get(clusterKey, &c)
		return nil
	})
	return c, err
}

// holdsAny reports whether one of the tables has a key.
func holdsAny(ctx context.Context, store kv.Store, tables ...string) (bool, error) {
	items, _, err := list(ctx, store)
	for _, item := range items {
		for _, table := range tables {
			if strings.HasPrefix(item.Key, table+"/") {
				return true, nil
			}
		}
	}
	return false, err
}
