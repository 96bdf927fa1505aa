package meta

import (
	"context"
	"crypto/rand"
	"errors"
	"maps"
	"slices"

	"github.com/farwire/farwire/internal/store/kv"
	"github.com/farwire/farwire/internal/store/slot"
)

// Limits of one request that are within etcd's defaults.
const (
	writesPerCommit = 100
	bytesPerCommit  = 256 << 10
)

// Remains is what etcd holds, whatever has become of it.
type Remains struct {
	Catalog
	*State // zero but for its maps if there is no cluster
}

// Examine reads etcd without judging it.
func Examine(ctx context.Context, store kv.Store) (r Remains, err error) {
	// One key first, so that an etcd that is down is soon found out.
	if _, err := readCluster(ctx, store); err != nil {
		return r, err
	}
	items, revision, err := list(ctx, store)
	if err != nil {
		return r, err
	}
	state, byKey, err := decode(items, revision)
	return Remains{catalogOf(byKey, revision), state}, err
}

// Revival is a cluster's next era.
type Revival struct {
	Base    Catalog
	Adopted []Adoption
	Excused []slot.DiskID // disks that may join although Base does not include their positions
	LastID  uint64        // the highest that anyone has seen
}

// Adoption is a volume that was made on an etcd that had gone back.
type Adoption struct {
	Volume Volume
	Root   Root
}

func (r Revival) catalog(base *State) Catalog {
	c, era := r.Base.clone(), after(r.LastID)
	for _, a := range r.Adopted {
		c.put(namedKey(volumes, a.Volume.Name), a.Volume)
		c.put(key(roots, a.Volume.ID), a.Root)
	}
	for _, id := range r.Excused {
		m := base.Marks[id]
		if len(m.Runs) > 0 || m.Excused == 0 {
			m.Counter = base.Counter
		}
		c.put(key(marks, id), Mark{Counter: m.Counter, Excused: era})
	}
	c.put(counterKey, era)
	c.put(clusterKey, Cluster{Format: Format, ID: base.Cluster.ID, Era: era, Upgraded: base.Cluster.Upgraded})
	return c
}

var errRival = errors.New("another `farstore recover` has changed etcd meanwhile; run this one again")

// Revive makes etcd, as it was examined, hold the revival. The cluster is halted
// from the first commit to the last, so this may be interrupted and begun again.
func Revive(ctx context.Context, store kv.Store, examined Remains, r Revival, progress func(done, all int)) error {
	base, err := r.Base.State()
	if err != nil {
		return err
	}
	held, err := transact(ctx, store, func(t *tx) error {
		var now Cluster
		t.get(clusterKey, &now)
		if was := examined.Cluster; now.ID != was.ID || now.Era != was.Era || now.Rewriting != was.Rewriting {
			return errRival
		}
		t.put(clusterKey, Cluster{Format: Format, ID: base.Cluster.ID, Era: now.Era, Halted: "a recovery has not finished", Rewriting: rand.Text()})
		return nil
	})
	if err != nil {
		return err
	}
	target := r.catalog(base)
	current, err := Examine(ctx, store)
	if err != nil {
		return err
	}
	changes := target.Since(current.Catalog).Records
	delete(changes, clusterKey)
	keys := append(slices.Sorted(maps.Keys(changes)), clusterKey)
	changes[clusterKey] = target.Records[clusterKey]
	for done := 0; done < len(keys); progress(done, len(keys)) {
		var writes []kv.Write
		for size := 0; done < len(keys) && len(writes) < writesPerCommit; done++ {
			w := kv.Write{Key: keys[done], Value: changes[keys[done]]}
			if size += len(w.Value); size > bytesPerCommit && len(writes) > 0 {
				break
			}
			if isDeleted(w.Key, w.Value) {
				w.Value = nil
			}
			writes = append(writes, w)
		}
		request, cancel := context.WithTimeout(ctx, requestTimeout)
		_, ok, err := store.Commit(request, map[string]int64{clusterKey: held}, writes)
		if cancel(); err != nil {
			return err
		} else if !ok {
			return errRival
		}
	}
	return nil
}
