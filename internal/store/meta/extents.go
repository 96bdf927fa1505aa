package meta

import (
	"context"
	"fmt"

	"github.com/farwire/farwire/internal/store/slot"
)

// Extent returns a record from the copy.
func (db *DB) Extent(id slot.ExtentID) (e Extent, exists bool) {
	db.View(func(s *State) { e, exists = s.Extents[id] })
	return e, exists
}

// Disk returns a record from the copy, and whether its node is running.
func (db *DB) Disk(id slot.DiskID) (d Disk, running bool) {
	db.View(func(s *State) { d, running = s.Disks[id], s.Live[id] })
	return d, running
}

// ChangeExtent shows change the newest record, writes it back if change
// returns true, and returns it.
func (db *DB) ChangeExtent(ctx context.Context, id slot.ExtentID, change func(*Extent) bool) (e Extent, err error) {
	err = db.update(ctx, func(t *tx) error {
		e = Extent{}
		if !t.get(key(extents, id), &e) {
			return fmt.Errorf("extent %d %w", id, ErrNotFound)
		}
		e.revision = t.seen[key(extents, id)]
		if change(&e) {
			t.put(key(extents, id), e)
		}
		return nil
	})
	return e, err
}

// ReplaceExtent writes back a record that came from the copy and was then
// altered. It fails with ErrChanged unless the original is still the newest.
func (db *DB) ReplaceExtent(ctx context.Context, e Extent) error {
	return db.update(ctx, func(t *tx) error {
		if !t.get(key(extents, e.ID), new(Extent)) || t.seen[key(extents, e.ID)] != e.revision {
			return ErrChanged
		}
		t.put(key(extents, e.ID), e)
		return nil
	})
}

// DeleteExtent removes an extent that is neither pinned nor in a log.
func (db *DB) DeleteExtent(ctx context.Context, id slot.ExtentID) error {
	return db.update(ctx, func(t *tx) error {
		if t.get(key(extents, id), new(Extent)) {
			t.remove(key(extents, id))
		}
		return nil
	})
}
