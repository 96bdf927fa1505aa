package meta

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/farwire/farwire/internal/store/kv"
	"github.com/farwire/farwire/internal/store/wait"
)

// Kinds of error, for errors.Is.
var (
	ErrUnreadable = errors.New("the metadata cannot be read")
	ErrNoCluster  = errors.New("etcd holds no such cluster; start a node first, check --etcd and --cluster, or if etcd has lost its data run `farstore recover`")
	ErrNotFound   = errors.New("does not exist")
	ErrExists     = errors.New("exists already")
	ErrInvalid    = errors.New("not allowed")
	ErrInUse      = errors.New("is attached")
	ErrFenced     = errors.New("another writer has taken the volume over, or it was deleted")
	ErrChanged    = errors.New("the record has changed")
)

const (
	requestTimeout = 5 * time.Second
	listTimeout    = time.Minute
	retryPause     = 200 * time.Millisecond
)

// DB reads and changes the metadata. Its copy lags behind etcd, but never
// goes back, and shows every change that was made through it.
type DB struct {
	store   kv.Store
	stop    context.CancelFunc
	stopped chan struct{}

	mu      sync.RWMutex
	state   *State
	items   map[string]kv.Item // as etcd has them
	changed chan struct{}
	broken  error
}

// Open loads the metadata and follows it until Close.
func Open(ctx context.Context, store kv.Store) (*DB, error) {
	// One key first, so that an etcd that is down is soon found out.
	cluster, err := readCluster(ctx, store)
	switch {
	case err != nil:
	case cluster == Cluster{}:
		err = ErrNoCluster
	case cluster.Format == 1:
		err = upgrade(ctx, store)
	}
	db := &DB{store: store, state: newState(), stopped: make(chan struct{}), changed: make(chan struct{})}
	if err == nil {
		err = db.load(ctx)
	}
	if err != nil {
		return nil, err
	}
	ctx, db.stop = context.WithCancel(context.WithoutCancel(ctx))
	go db.follow(ctx)
	return db, nil
}

// Close stops following the metadata.
func (db *DB) Close() {
	db.stop()
	<-db.stopped
}

func list(ctx context.Context, store kv.Store) ([]kv.Item, int64, error) {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	return store.List(ctx)
}

func decode(items []kv.Item, revision int64) (*State, map[string]kv.Item, error) {
	state, byKey := newState(), make(map[string]kv.Item, len(items))
	for _, item := range items {
		if err := state.apply(item); err != nil {
			return nil, nil, err
		}
		byKey[item.Key] = item
	}
	state.Revision = revision
	return state, byKey, nil
}

// load replaces the copy, unless etcd has gone back since the last.
func (db *DB) load(ctx context.Context) error {
	items, revision, err := list(ctx, db.store)
	if err != nil {
		return err
	}
	state, byKey, err := decode(items, revision)
	db.mu.Lock()
	if err == nil {
		err = state.Cluster.succeeds(db.state.Cluster)
	}
	if cause := db.stepBackLocked(items, revision); err == nil && cause != "" {
		db.mu.Unlock()
		return db.halt(ctx, cause)
	}
	defer db.mu.Unlock()
	if db.broken = cmp.Or(db.broken, err); db.broken == nil {
		db.state, db.items = state, byKey
	}
	db.announceLocked()
	return db.broken
}

func (db *DB) follow(ctx context.Context) {
	defer close(db.stopped)
	for ctx.Err() == nil && db.Err() == nil {
		// A watch ends whenever etcd may have become another, so each is followed by a look at the whole.
		_ = db.store.Watch(ctx, db.revision(), db.apply)
		for wait.For(ctx, retryPause) && db.Err() == nil && db.load(ctx) != nil {
		}
	}
}

func (db *DB) apply(items []kv.Item) {
	db.mu.Lock()
	defer db.mu.Unlock()
	for _, item := range items {
		if db.broken != nil {
			break
		}
		known := db.state.Cluster
		if db.broken = db.state.apply(item); db.broken == nil && item.Key == clusterKey {
			db.broken = db.state.Cluster.succeeds(known)
		}
		if db.items[item.Key] = item; item.Value == nil {
			delete(db.items, item.Key)
		}
	}
	db.announceLocked()
}

func (db *DB) announceLocked() {
	close(db.changed)
	db.changed = make(chan struct{})
}

func (db *DB) revision() (revision int64) {
	db.View(func(s *State) { revision = s.Revision })
	return revision
}

// View calls read, which must not block or use db, with the copy. It returns
// a channel that is closed at the next change.
func (db *DB) View(read func(*State)) <-chan struct{} {
	db.mu.RLock()
	defer db.mu.RUnlock()
	read(db.state)
	return db.changed
}

// Err reports whether the copy has stopped making sense. Nothing may be
// deleted on the word of a View until Err, called after it, has returned nil.
func (db *DB) Err() error {
	db.mu.RLock()
	defer db.mu.RUnlock()
	return db.broken
}

func never(*State) bool { return false }

// Failure waits until Err has something to report, or ctx ends.
func (db *DB) Failure(ctx context.Context) error { return db.Await(ctx, never) }

// Await waits until the copy passes a test, which View's rules bind.
func (db *DB) Await(ctx context.Context, test func(*State) bool) error {
	for {
		var passed bool
		changed := db.View(func(s *State) { passed = test(s) })
		if err := db.Err(); passed || err != nil {
			return err
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

var (
	errSuperseded = errors.New("the cluster's own record has changed")
	errNoChanges  = errors.New("etcd has stopped sending changes")
)

// update runs a transaction, and waits for the copy to show what it saw and did.
// However late it arrives, it takes no effect once the cluster has been halted.
func (db *DB) update(ctx context.Context, body func(*tx) error) error {
	db.mu.RLock()
	known, before, err := db.items[clusterKey].Revision, db.state.Revision, db.broken
	db.mu.RUnlock()
	if err != nil {
		return err
	}
	var last *tx
	revision, err := transact(ctx, db.store, func(t *tx) error {
		repeated := last != nil
		if last = t; !repeated {
			t.seen[clusterKey] = known
		} else if t.get(clusterKey, new(Cluster)); t.seen[clusterKey] != known {
			return errSuperseded
		}
		return body(t)
	})
	switch cause := db.staleRead(last.seen, before); {
	case cause != "":
		return db.halt(ctx, cause)
	case errors.Is(err, errSuperseded):
		return db.awaitBriefly(ctx, never) // the copy finds out how
	case err != nil:
		return err
	case len(last.writes) > 0 && revision <= before:
		return db.halt(ctx, wentBack(before, revision-1))
	}
	return db.awaitBriefly(ctx, func(s *State) bool { return s.Revision >= revision })
}

func (db *DB) awaitBriefly(ctx context.Context, test func(*State) bool) error {
	ctx, cancel := context.WithTimeoutCause(ctx, requestTimeout, errNoChanges)
	defer cancel()
	return db.Await(ctx, test)
}
