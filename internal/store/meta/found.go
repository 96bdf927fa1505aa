package meta

import (
	"context"
	"crypto/rand"
	"errors"
	"time"

	"github.com/farwire/farwire/internal/store/kv"
	"github.com/farwire/farwire/internal/store/wait"
)

// Create makes a cluster in the store, unless it has one, or has lost one.
func Create(ctx context.Context, store kv.Store) error {
	if c, err := readCluster(ctx, store); err != nil || c.ID != "" {
		return err
	}
	if lost, err := holdsAny(ctx, store, stranded); err != nil {
		return err
	} else if lost {
		return &behindError{"other nodes wait for the cluster that it has lost"}
	}
	_, err := transact(ctx, store, func(t *tx) error {
		if !t.get(clusterKey, new(Cluster)) {
			t.put(clusterKey, Cluster{Format: Format, ID: rand.Text()})
		}
		return nil
	})
	return err
}

var errOlderRelease = errors.New("nodes or writers of an older release still run; stop them all, and the cluster is upgraded")

// upgrade takes records of format 1 to format 2. It allows for the leases of
// processes that were killed, which a restart of etcd prolongs.
func upgrade(ctx context.Context, store kv.Store) error {
	for deadline := time.Now().Add(3 * LeaseTime); ; {
		busy, err := holdsAny(ctx, store, live, owners)
		if err != nil {
			return err
		}
		done := true
		_, err = transact(ctx, store, func(t *tx) error {
			var c Cluster
			t.get(clusterKey, &c)
			if done = c.Format != 1 || !busy; c.Format == 1 && !busy {
				c.Format = Format
				t.get(counterKey, &c.Upgraded)
				t.put(clusterKey, c)
			}
			return nil
		})
		switch {
		case err != nil || done:
			return err
		case time.Now().After(deadline):
			return errOlderRelease
		case !wait.For(ctx, retryPause):
			return context.Cause(ctx)
		}
	}
}
