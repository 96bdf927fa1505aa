// Package kv is the little of etcd that the store needs, so that tests can
// run without it.
package kv

import (
	"context"
	"errors"
	"time"
)

// ErrLeaseGone means that a lease has expired or was revoked.
var ErrLeaseGone = errors.New("the lease has expired")

// LeaseID names a lease. Zero is none.
type LeaseID int64

// Item is a key as it was last changed.
type Item struct {
	Key      string
	Value    []byte // nil if the key is absent
	Revision int64  // of the change; Get gives zero for an absent key
}

// Write sets a key, or deletes it if Value is nil.
type Write struct {
	Key   string
	Value []byte
	Lease LeaseID // the key goes when this does
}

// Store is a linearisable store of keys. After an error, a Commit may still
// take effect at any later time at which its conditions hold.
type Store interface {
	Get(ctx context.Context, key string) (Item, error)
	// List returns every key as of one revision.
	List(ctx context.Context) (items []Item, revision int64, err error)
	// Commit makes all the writes if each key in seen still has that revision.
	Commit(ctx context.Context, seen map[string]int64, writes []Write) (revision int64, ok bool, err error)
	// Watch passes on every change after a revision, in order and never
	// splitting a commit, until it fails or ctx ends. It fails, and never
	// resumes, whenever the server may no longer be the one that was listed.
	Watch(ctx context.Context, after int64, apply func([]Item)) error
	// Grant makes a lease that lasts at least ttl from this call and from each Renew.
	Grant(ctx context.Context, ttl time.Duration) (LeaseID, error)
	Renew(ctx context.Context, lease LeaseID) error
	Revoke(ctx context.Context, lease LeaseID) error
}

// Condition is what the servers of a store say of themselves.
type Condition struct {
	Used, Quota int64    // in bytes, of the one nearest to its quota; zero if unknown
	Alarm       error    // why they refuse writes
	Absent      []string // those that are silent or cut off
}

// Inspector is a Store whose servers can be asked how they are.
type Inspector interface {
	Inspect(ctx context.Context) Condition
}
