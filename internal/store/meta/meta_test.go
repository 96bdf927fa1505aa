package meta

import (
	"encoding/json"
	"errors"
	"maps"
	"testing"

	"github.com/farwire/farwire/internal/store/kv"
	"github.com/farwire/farwire/internal/store/kv/kvtest"
	"github.com/farwire/farwire/internal/store/slot"
)

func TestBadRequestsChangeNothing(t *testing.T) {
	ctx, store := t.Context(), kvtest.NewMemory()
	if _, err := Open(ctx, store); !errors.Is(err, ErrNoCluster) {
		t.Errorf("an empty store gave %v", err)
	}
	if err := Create(ctx, store); err != nil {
		t.Fatal(err)
	}
	db, err := Open(ctx, store)
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close()
	if err := errors.Join(db.CreateVolume(ctx, "a", 8192, 3), db.AskSnapshot(ctx, "a@s")); err != nil {
		t.Fatal(err)
	}
	before, _ := store.Revisions()
	for want, failures := range map[error][]error{
		ErrExists:   {db.CreateVolume(ctx, "a", 512, 3), db.AskSnapshot(ctx, "a@s")},
		ErrNotFound: {db.Grow(ctx, "b", 512), db.DeleteVolume(ctx, "b"), db.AskSnapshot(ctx, "b@s"), db.DeleteSnapshot(ctx, "a@t"), db.Clone(ctx, "a@t", "b")},
		ErrInvalid: {
			db.CreateVolume(ctx, "../b", 512, 3), db.CreateVolume(ctx, "", 512, 3), db.CreateVolume(ctx, "b@c", 512, 3),
			db.CreateVolume(ctx, "b", 0, 3), db.CreateVolume(ctx, "b", 1000, 3), db.CreateVolume(ctx, "b", MaxSize+512, 3),
			db.CreateVolume(ctx, "b", 512, 0), db.Grow(ctx, "a", 4096), db.Grow(ctx, "a", 2*MaxSize), db.AskSnapshot(ctx, "a"),
		},
	} {
		for i, err := range failures {
			if !errors.Is(err, want) {
				t.Errorf("request %d gave %v, not %v", i, err, want)
			}
		}
	}
	if after, _ := store.Revisions(); after != before {
		t.Error("the metadata changed")
	}

	if _, _, err := store.Commit(ctx, nil, []kv.Write{{Key: clusterKey, Value: []byte(`{"format":3}`)}}); err != nil {
		t.Fatal(err)
	}
	_, fresh := Open(ctx, store)
	if running := db.Await(ctx, func(*State) bool { return false }); !errors.Is(running, ErrUnreadable) || !errors.Is(fresh, ErrUnreadable) {
		t.Errorf("a newer format gave %v and %v", running, fresh)
	}
}

func TestTheLargestVolumesRootFitsInEtcd(t *testing.T) {
	root := Root{Usage: Usage{}}
	for i := range slot.ExtentID(2 * MaxSize / (slot.PerExtent * 4096)) { // at half full
		root.Usage[1<<41+1<<20*i] = slot.PerExtent / 2
	}
	text, err := json.Marshal(root)
	var back Root
	if err := errors.Join(err, json.Unmarshal(text, &back)); err != nil || len(text) > 1500<<10 || !maps.Equal(back.Usage, root.Usage) {
		t.Errorf("it takes %d bytes, %v", len(text), err)
	}
}

func FuzzRecords(f *testing.F) {
	f.Add("roots/1", []byte(`{"page":1,"usage":"AQI="}`))
	f.Add("extents/2", []byte(`{"id":2,"replicas":[1]}`))
	f.Fuzz(func(t *testing.T, key string, value []byte) {
		s := newState()
		if err := s.apply(kv.Item{Key: key, Value: value}); err != nil && !errors.Is(err, ErrUnreadable) {
			t.Errorf("got %v", err)
		}
		s.Pinned(0)
	})
}
