package meta

import (
	"context"
	"crypto/rand"
	"time"

	"github.com/farwire/farwire/internal/store/kv"
	"github.com/farwire/farwire/internal/store/slot"
)

// Writer is the right to change a volume. Once another has raised the epoch,
// every method fails with ErrFenced. Each may be repeated after an error.
type Writer struct {
	*Lease
	Volume Volume // as it was when the epoch was raised
}

// Acquire becomes a volume's writer, once the last one has left or lapsed.
// After its own lease has lapsed, vouch must show that etcd has not gone back.
func (db *DB) Acquire(ctx context.Context, name, who string, vouch func(context.Context) error) (*Writer, error) {
	w, me := new(Writer), Owner{Who: who, Token: rand.Text()}
	first := func(t *tx, lease kv.LeaseID) (err error) {
		if w.Volume, err = t.volume(name); err != nil {
			return err
		}
		if owner := (Owner{}); t.get(key(owners, w.Volume.ID), &owner) {
			return inUse(name, owner)
		}
		w.Volume.Epoch++
		t.put(namedKey(volumes, name), w.Volume)
		t.putLeased(key(owners, w.Volume.ID), me, lease)
		return nil
	}
	again := func(t *tx, lease kv.LeaseID) error {
		_, err := w.current(t)
		t.get(key(owners, w.Volume.ID), new(Owner)) // so that a late commit cannot undo a newer one
		t.putLeased(key(owners, w.Volume.ID), me, lease)
		return err
	}
	db.awaitFree(ctx, name)
	var err error
	if w.Lease, err = db.hold(ctx, first, again, vouch); err != nil {
		return nil, err
	}
	return w, nil
}

// Owns reports whether v is this writer's volume, still at its epoch.
func (w *Writer) Owns(v Volume) bool { return v.ID == w.Volume.ID && v.Epoch == w.Volume.Epoch }

func (w *Writer) current(t *tx) (Volume, error) {
	if v, err := t.volume(w.Volume.Name); err == nil && w.Owns(v) {
		return v, nil
	}
	return Volume{}, ErrFenced
}

// Rotate seals the open extent and, given replicas, opens another on them.
// The writer's last extent is sealed at end. Any other is one whose opening
// seemed to fail, and so is empty.
func (w *Writer) Rotate(ctx context.Context, end slot.Place, replicas []slot.DiskID) (opened slot.ExtentID, err error) {
	err = w.db.update(ctx, func(t *tx) error {
		v, err := w.current(t)
		if err != nil {
			return err
		}
		var e Extent
		if v.Open != 0 && t.get(key(extents, v.Open), &e) && (e.ID == end.Extent() || !e.Sealed) {
			// If a node has sealed it meanwhile, that length may include
			// slots that were never acknowledged. They are cut off.
			e.Sealed, e.Closing, e.Length, e.Inferred = true, false, 0, false
			if e.ID == end.Extent() {
				e.Length = end.Slot()
			}
			t.put(key(extents, e.ID), e)
		}
		v.Open = 0
		if len(replicas) > 0 {
			v.Open = slot.ExtentID(t.nextID())
			t.put(key(extents, v.Open), Extent{ID: v.Open, Volume: v.ID, Copies: v.Copies, Replicas: replicas})
		}
		opened = v.Open
		t.put(namedKey(volumes, v.Name), v)
		return nil
	})
	return opened, err
}

// Checkpoint commits a root.
func (w *Writer) Checkpoint(ctx context.Context, root Root) error {
	return w.db.update(ctx, func(t *tx) error {
		_, err := w.current(t)
		t.get(key(roots, w.Volume.ID), new(Root)) // so that a late commit cannot undo a newer one
		t.put(key(roots, w.Volume.ID), root)
		return err
	})
}

// TakeSnapshot gives the last root to a snapshot that was asked for before
// that root was captured, unless the request has been withdrawn.
func (w *Writer) TakeSnapshot(ctx context.Context, asked Snapshot) error {
	return w.db.update(ctx, func(t *tx) error {
		v, err := w.current(t)
		if s, missing := t.snapshot(asked.Name); missing == nil && s == asked {
			s.Root, s.Size, s.Created = new(Root), v.Size, time.Now().UnixNano()
			t.get(key(roots, v.ID), s.Root)
			s.Root.Log = 0
			t.put(namedKey(snapshots, s.Name), s)
		}
		return err
	})
}
