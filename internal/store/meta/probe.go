package meta

import (
	"context"
	"sync"

	"github.com/farwire/farwire/internal/store/kv"
)

// Probe asks etcd how it is, and fails if it has no quorum or takes no writes.
func (db *DB) Probe(ctx context.Context) (c kv.Condition, err error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	var inspecting sync.WaitGroup
	if inspector, ok := db.store.(kv.Inspector); ok {
		inspecting.Go(func() { c = inspector.Inspect(ctx) })
	}
	_, err = db.store.Get(ctx, clusterKey)
	if inspecting.Wait(); err == nil {
		err = c.Alarm
	}
	return c, err
}
