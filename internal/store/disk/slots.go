package disk

import (
	"errors"
	"sync"

	"github.com/farwire/farwire/internal/store/slot"
)

// A vector interleaves tags and blocks, so that the kernel does the only copy.
type vector [2 * slot.PerCall][]byte

var vectors = sync.Pool{New: func() any { return new(vector) }}

func (v *vector) of(b slot.Batch) [][]byte {
	for i := range b.Len() {
		v[2*i], v[2*i+1] = b.Tag(i), b.Block(i)
	}
	return v[:2*b.Len()]
}

func (v *vector) release(b slot.Batch) {
	clear(v[:2*b.Len()])
	vectors.Put(v)
}

func offset(at slot.Place) int64 { return int64(at.Slot()) * slot.Size }

// Read reads up to slot.PerCall slots. Those that the file lacks, or the device
// cannot read, get a tag of zeroes. Unless told to wait, it may fail with ErrWouldWait.
func (d *Disk) Read(at slot.Place, b slot.Batch, wait bool) error {
	f, err := d.acquire(at.Extent())
	if err != nil {
		return err
	}
	defer d.release(f)
	return f.read(at, b, wait)
}

func (f *file) read(at slot.Place, b slot.Batch, wait bool) error {
	v := vectors.Get().(*vector)
	n, err := f.handle.Read(v.of(b), offset(at), wait)
	v.release(b)
	if errors.Is(err, ErrWouldWait) {
		return err
	}
	whole := n / slot.Size
	rest := b.Slice(whole, b.Len()-whole)
	clear(rest.Tags)
	clear(rest.Data)
	if err != nil && rest.Len() > 1 {
		return f.read(at.Plus(whole+1), rest.Slice(1, rest.Len()-1), true)
	}
	return nil
}

// Append durably stores up to slot.PerCall slots, unless the extent is fenced.
// Appends may come in any order, and more than once.
func (d *Disk) Append(at slot.Place, b slot.Batch) error {
	f, err := d.acquire(at.Extent())
	if err != nil {
		return err
	}
	defer d.release(f)
	d.mu.Lock()
	if f.fenced {
		d.mu.Unlock()
		return ErrFenced
	}
	f.appending++
	d.mu.Unlock()
	err = d.write(f, at, b)
	d.mu.Lock()
	f.appending--
	d.settled.Broadcast()
	d.mu.Unlock()
	if err != nil {
		return err
	}
	return d.sync(f)
}

// Uncache lets the kernel reuse the memory that holds an extent up to a place.
func (d *Disk) Uncache(upTo slot.Place) {
	f, err := d.acquire(upTo.Extent())
	if err != nil {
		return
	}
	defer d.release(f)
	if cached, ok := f.handle.(interface{ uncache(length int64) }); ok && upTo.Slot() > 0 {
		cached.uncache(offset(upTo))
	}
}

// Mend is like Append for slots taken from another copy, and ignores a fence.
func (d *Disk) Mend(at slot.Place, b slot.Batch) error {
	f, err := d.acquire(at.Extent())
	if err != nil {
		return err
	}
	defer d.release(f)
	if err := d.write(f, at, b); err != nil {
		return err
	}
	return d.sync(f)
}

// Settle cuts off whatever lies beyond a sealed length, and makes the rest durable.
func (d *Disk) Settle(id slot.ExtentID, slots int) error {
	f, err := d.acquire(id)
	if err != nil {
		return err
	}
	defer d.release(f)
	if size, _ := d.Size(id); size > int64(slots)*slot.Size {
		if err := f.handle.Truncate(int64(slots) * slot.Size); err != nil {
			return err
		}
		d.mu.Lock()
		d.resizeLocked(f, int64(slots)*slot.Size)
		d.mu.Unlock()
	}
	return d.sync(f)
}

func (d *Disk) resizeLocked(f *file, size int64) {
	d.used += size - f.size
	f.size = size
}

func (d *Disk) write(f *file, at slot.Place, b slot.Batch) error {
	end := offset(at.Plus(b.Len()))
	d.mu.Lock()
	growth, err := end-f.size, d.failure
	if err == nil && d.exceedsCapacityLocked(b, growth) {
		err = ErrFull
	}
	d.mu.Unlock()
	if err != nil {
		return err
	}
	v := vectors.Get().(*vector)
	defer v.release(b)
	err = d.grow(b, growth, func() error { return f.handle.Write(v.of(b), offset(at)) })
	// A write that failed may have lengthened the file all the same.
	d.mu.Lock()
	d.resizeLocked(f, max(f.size, end))
	d.mu.Unlock()
	if errors.Is(err, ErrFull) {
		return err
	}
	return d.check(err)
}

// sync makes earlier writes durable. Callers share a sync, and only one runs
// at a time, as the kernel reports a failure to just one.
func (d *Disk) sync(f *file) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	f.asked++
	for mine := f.asked; f.acked < mine && d.failure == nil; {
		if f.syncing {
			d.settled.Wait()
			continue
		}
		covered := f.asked
		f.syncing = true
		d.mu.Unlock()
		_ = d.check(f.handle.Sync()) // now in d.failure
		d.mu.Lock()
		f.syncing, f.acked = false, covered
		d.settled.Broadcast()
	}
	return d.failure
}
