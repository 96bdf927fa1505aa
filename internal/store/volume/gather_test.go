package volume

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestGatheringWaitsOnlyWhileItPays(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var g gatherer
		woken := make(chan struct{}, 1)
		wake := func() { woken <- struct{}{} }
		if g.landed(1, time.Millisecond); g.holds(1, wake) {
			t.Error("a lone writer is held")
		}
		if g.landed(32, time.Millisecond); !g.holds(31, wake) || g.holds(32, wake) {
			t.Error("a group is not held until it is whole")
		}
		began := time.Now()
		for range 1000 {
			for g.landed(32, time.Millisecond); g.holds(16, wake); {
				<-woken
			}
		}
		if waited := time.Since(began); waited == 0 || waited > 6*time.Millisecond {
			t.Errorf("1,000 appends of 1 ms waited %v for writers that never came", waited)
		}
	})
}
