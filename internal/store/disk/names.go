package disk

import (
	"context"
	"errors"
	"io/fs"

	"github.com/farwire/farwire/internal/store/slot"
)

// Create makes an empty extent, unless it exists or allow objects. No Fence or
// Remove of it comes between the two. A fenced extent takes no Append.
func (d *Disk) Create(ctx context.Context, id slot.ExtentID, fenced bool, allow func() error) error {
	unlock, err := d.lockName(ctx, id)
	if err != nil {
		return err
	}
	defer unlock()
	if _, exists := d.Size(id); exists {
		return nil
	}
	if err := allow(); err != nil {
		return err
	}
	name := fileName(id, fenced)
	err = d.withRoom(func() error {
		handle, err := d.dir.Open(name, true)
		if err != nil {
			return err
		}
		return handle.Close()
	})
	if err == nil {
		err = d.check(d.dir.Sync())
	}
	if err != nil {
		return err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.files[id] = &file{name: name, fenced: fenced}
	return nil
}

// Fence durably stops appends to an extent, makes what it holds durable, and
// returns how many whole slots that is.
func (d *Disk) Fence(ctx context.Context, id slot.ExtentID) (slots int, err error) {
	unlock, err := d.lockName(ctx, id)
	if err != nil {
		return 0, err
	}
	defer unlock()
	f, err := d.acquire(id)
	if err != nil {
		return 0, err
	}
	defer d.release(f)
	d.mu.Lock()
	for f.fenced = true; f.appending > 0; {
		d.settled.Wait()
	}
	from, to, slots := f.name, fileName(id, true), int(f.size/slot.Size)
	d.mu.Unlock()

	if from != to {
		if err := d.withRoom(func() error { return d.dir.Rename(from, to) }); err != nil {
			return 0, err
		}
		d.mu.Lock()
		f.name = to
		d.mu.Unlock()
		if err := d.check(d.dir.Sync()); err != nil {
			return 0, err
		}
	}
	return slots, d.sync(f)
}

// Remove deletes an extent if unwanted says so. No Create of it comes between the two.
func (d *Disk) Remove(ctx context.Context, id slot.ExtentID, unwanted func() bool) error {
	unlock, err := d.lockName(ctx, id)
	if err != nil {
		return err
	}
	defer unlock()
	if !unwanted() {
		return nil
	}
	d.mu.Lock()
	f := d.files[id]
	if f == nil {
		d.mu.Unlock()
		return nil
	}
	delete(d.files, id)
	for f.users > 0 {
		d.settled.Wait()
	}
	d.used -= f.size
	handle := f.handle
	delete(d.open, f)
	d.mu.Unlock()
	if handle != nil {
		handle.Close()
	}
	if err := d.dir.Remove(f.name); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// vanishedLocked forgets an extent whose file someone has deleted, so that it is copied again.
func (d *Disk) vanishedLocked(id slot.ExtentID, err error) error {
	if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	d.used -= d.files[id].size
	delete(d.files, id)
	return ErrMissing
}
