package meta

import (
	"context"
	"crypto/rand"
	"errors"
	"sync"
	"time"

	"github.com/farwire/farwire/internal/store/kv"
	"github.com/farwire/farwire/internal/store/wait"
)

// Kinds of error, for errors.Is.
var (
	ErrUnreadable = errors.New("the metadata cannot be read")
	ErrNoCluster  = errors.New("etcd holds no such cluster; start a node first, or check --etcd and --cluster")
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
	changed chan struct{}
	broken  error
}

// Create makes a cluster in the store, unless it has one.
func Create(ctx context.Context, store kv.Store) error {
	_, err := transact(ctx, store, func(t *tx) error {
		if !t.get(clusterKey, new(Cluster)) {
			t.put(clusterKey, Cluster{Format, rand.Text()})
		}
		return nil
	})
	return err
}

// Open loads the metadata and follows it until Close.
func Open(ctx context.Context, store kv.Store) (*DB, error) {
	// One key first, so that an etcd that is down is soon found out.
	_, err := transact(ctx, store, func(t *tx) error {
		if !t.get(clusterKey, new(Cluster)) {
			return ErrNoCluster
		}
		return nil
	})
	db := &DB{store: store, stopped: make(chan struct{}), changed: make(chan struct{})}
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

func (db *DB) load(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	items, revision, err := db.store.List(ctx)
	if err != nil {
		return err
	}
	state := newState()
	for _, item := range items {
		if err := state.apply(item); err != nil {
			return err
		}
	}
	state.Revision = revision
	db.mu.Lock()
	defer db.mu.Unlock()
	if db.state != nil && (state.Cluster != db.state.Cluster || revision < db.state.Revision) {
		db.broken = errors.Join(ErrUnreadable, errors.New("etcd has lost its data or gone back in time"))
	} else {
		db.state = state
	}
	db.announceLocked()
	return db.broken
}

func (db *DB) follow(ctx context.Context) {
	defer close(db.stopped)
	for ctx.Err() == nil {
		// Whatever ended the watch, compaction included, loading afresh cures it.
		_ = db.store.Watch(ctx, db.revision(), db.apply)
		for wait.For(ctx, retryPause) && db.load(ctx) != nil {
		}
	}
}

func (db *DB) apply(items []kv.Item) {
	db.mu.Lock()
	defer db.mu.Unlock()
	for _, item := range items {
		if db.broken == nil {
			db.broken = db.state.apply(item)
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

// update runs a transaction, and waits for the copy to show what it saw and did.
func (db *DB) update(ctx context.Context, body func(*tx) error) error {
	if err := db.Err(); err != nil {
		return err
	}
	revision, err := transact(ctx, db.store, body)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, requestTimeout, errors.New("etcd has stopped sending changes"))
	defer cancel()
	return db.Await(ctx, func(s *State) bool { return s.Revision >= revision })
}
