package durable

import (
	"errors"
	"slices"
	"testing"
)

func TestWaitingSyncsAreMerged(t *testing.T) {
	var calls [][2]int
	began, release, results := make(chan struct{}), make(chan struct{}), make(chan error, 3)
	store := New(func(offset, length int) error {
		calls = append(calls, [2]int{offset, length})
		began <- struct{}{}
		<-release
		return nil
	}, false)
	persist := func(offset int) {
		if finished, _ := store.Persist(offset, 10, func(err error) { results <- err }); finished {
			t.Fatal("a slow sync finished at once")
		}
	}
	persist(50)
	<-began
	persist(100)
	persist(50)
	release <- struct{}{}
	if <-began; len(results) != 1 {
		t.Fatalf("%d requests were answered by a sync that began before them", len(results)-1)
	}
	close(release)
	if store.Wait(); len(results) != 3 || !slices.Equal(calls, [][2]int{{50, 10}, {50, 60}}) {
		t.Fatalf("%d results, from the syncs %v", len(results), calls)
	}
}

func TestFailureIsFinal(t *testing.T) {
	broken := errors.New("disk on fire")
	for _, quick := range []bool{false, true} {
		next := broken
		store := New(func(int, int) (err error) { err, next = next, nil; return err }, quick)
		for range 2 {
			result := make(chan error, 1)
			if finished, err := store.Persist(0, 1, func(err error) { result <- err }); finished {
				result <- err
			}
			if err := <-result; !errors.Is(err, broken) {
				t.Fatalf("quick %v: got %v", quick, err)
			}
		}
	}
}
