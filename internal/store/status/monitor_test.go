package status

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/farwire/farwire/internal/store/kv"
	"github.com/farwire/farwire/internal/store/kv/kvtest"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/peers"
)

// silenced is a store whose reads can be made to hang.
type silenced struct {
	kv.Store
	silent atomic.Bool
	asked  atomic.Int64
}

func (s *silenced) Get(ctx context.Context, key string) (kv.Item, error) {
	if !s.silent.Load() {
		return s.Store.Get(ctx, key)
	}
	s.asked.Add(1)
	<-ctx.Done()
	return kv.Item{}, ctx.Err()
}

func TestScrapesShareOneBoundedSurvey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := &silenced{Store: kvtest.NewMemory()}
		if err := meta.Create(t.Context(), store); err != nil {
			t.Fatal(err)
		}
		db, err := meta.Open(t.Context(), store)
		if err != nil {
			t.Fatal(err)
		}
		defer db.Close()
		pool := peers.Front(db, nil)
		defer pool.Close()
		monitor := NewMonitor(pool)
		defer monitor.Close()
		store.silent.Store(true)
		start := time.Now()
		var all sync.WaitGroup
		for range 10 {
			all.Go(func() {
				if got := monitor.Report(); got.Health != Unavailable || got.Reasons[0] != context.DeadlineExceeded.Error() {
					t.Errorf("%s for %q", got.Health, got.Reasons)
				}
			})
		}
		if all.Wait(); time.Since(start) > monitorTimeout || store.asked.Load() != 1 {
			t.Errorf("ten reports took %v and %d requests", time.Since(start), store.asked.Load())
		}
	})
}
