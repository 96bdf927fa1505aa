package meta

import (
	"context"
	"fmt"

	"github.com/farwire/farwire/internal/store/kv"
	"github.com/farwire/farwire/internal/store/slot"
)

// Register announces a node until the lease is released. A disk that was
// draining goes on draining.
func (db *DB) Register(ctx context.Context, d Disk) (*Lease, error) {
	claim := func(t *tx, lease kv.LeaseID) error {
		var old Disk
		t.get(key(disks, d.ID), &old)
		d.Draining, d.Failure, d.Scrubs = old.Draining, old.Failure, old.Scrubs
		if d != old {
			t.put(key(disks, d.ID), d)
		}
		t.get(key(live, d.ID), new(bool)) // so that a late commit cannot undo a newer one
		t.putLeased(key(live, d.ID), true, lease)
		return nil
	}
	return db.hold(ctx, claim, claim, nil)
}

// ChangeDisk alters a disk's record.
func (db *DB) ChangeDisk(ctx context.Context, id slot.DiskID, change func(*Disk)) error {
	return db.update(ctx, func(t *tx) error {
		var d Disk
		if !t.get(key(disks, id), &d) {
			return fmt.Errorf("disk %v %w", id, ErrNotFound)
		}
		change(&d)
		t.put(key(disks, id), d)
		return nil
	})
}

// ForgetDisk removes the record of a disk whose node is not running.
func (db *DB) ForgetDisk(ctx context.Context, id slot.DiskID) error {
	return db.update(ctx, func(t *tx) error {
		if t.get(key(disks, id), new(Disk)) && !t.get(key(live, id), new(bool)) {
			t.remove(key(disks, id))
		}
		return nil
	})
}
