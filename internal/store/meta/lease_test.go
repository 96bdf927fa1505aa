package meta

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestALeaseIsNotTrustedAfterASuspend(t *testing.T) {
	inNewCluster(t, func(t *testing.T, db *DB) {
		lease, err := db.Register(t.Context(), Disk{ID: 1})
		if err != nil {
			t.Fatal(err)
		}
		defer lease.Release(t.Context())
		// To the lease, a suspend is a wall clock that has run on alone.
		for _, jump := range []time.Duration{trustFor, time.Hour, -time.Hour} {
			if !lease.Held() {
				t.Fatal("the lease is not held")
			}
			renewed := *lease.renewed.Load()
			renewed.wall -= int64(jump)
			if lease.renewed.Store(&renewed); lease.Held() {
				t.Errorf("it is held after a jump of %v", jump)
			}
			time.Sleep(renewEvery)
			synctest.Wait()
		}
	})
}
