package soft

import (
	"errors"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/internal/soft/durable"
	"github.com/farwire/farwire/internal/soft/memory"
)

// Sharer is a Carrier whose peers can map memory that it has made.
type Sharer interface {
	// Share returns new zeroed memory, or nil to leave that to the device.
	Share(size int, access rdma.Access) Shared
}

// Shared is such memory. It is the Owner of its region's entry among the keys.
type Shared interface {
	Bytes() []byte
	// Withdraw takes it from the peers. It is called with the carrier's lock.
	Withdraw()
	Free() error
}

// region is a memory region or window.
type region struct {
	device  *Device
	entry   *memory.Region
	key     uint32
	free    func() error // may be nil
	durable []byte       // the memory that it has a sync for
}

func (p *PD) addRegion(add func(keys *memory.Table) *memory.Region) *region {
	d := p.device
	d.pause()
	defer d.resume()
	entry := add(d.keys)
	return &region{device: d, entry: entry, key: entry.Key()}
}

// Register implements device.PD.
func (p *PD) Register(buf []byte, base uint64, access rdma.Access) (device.MR, error) {
	if err := rdma.CheckVolatile(access); err != nil {
		return nil, err
	}
	return p.addRegion(func(keys *memory.Table) *memory.Region { return keys.Register(p.domain, buf, base, access) }), nil
}

// RegisterDurable implements device.DurablePD.
func (p *PD) RegisterDurable(buf []byte, base uint64, access rdma.Access, durability device.Durability) (device.MR, error) {
	store := durable.New(durability.Sync, durability.Quick)
	r := p.addRegion(func(keys *memory.Table) *memory.Region {
		entry := keys.Register(p.domain, buf, base, access)
		entry.Persist, entry.Backing = store.Persist, store.Backing(access, durability.Check)
		return entry
	})
	r.durable = buf
	r.free = func() error { store.Wait(); return nil }
	return r, nil
}

// Alloc implements device.PD.
func (p *PD) Alloc(size int, access rdma.Access) (_ device.MR, buf []byte, err error) {
	if err := rdma.CheckVolatile(access); err != nil {
		return nil, nil, err
	}
	var free func() error
	shared := p.device.share(size, access)
	if shared != nil {
		buf, free = shared.Bytes(), shared.Free
	} else if buf, free, err = allocate(size); err != nil {
		return nil, nil, err
	}
	r := p.addRegion(func(keys *memory.Table) *memory.Region {
		entry := keys.Register(p.domain, buf, 0, access)
		entry.Owner = shared
		return entry
	})
	r.free = free
	return r, buf, nil
}

func (d *Device) share(size int, access rdma.Access) Shared {
	for _, driver := range d.drivers {
		if sharer, ok := driver.carrier.(Sharer); ok {
			return sharer.Share(size, access)
		}
	}
	return nil
}

// heapAllocate returns zeroed Go memory, aligned to a cache line by the size
// classes of the allocator.
func heapAllocate(size int) []byte {
	const line = 64
	return make([]byte, (size+line-1)&^(line-1))[:size:size]
}

// NewMW implements device.PD.
func (p *PD) NewMW(windowType int) (device.MW, error) {
	return p.addRegion(func(keys *memory.Table) *memory.Region { return keys.NewWindow(p.domain, windowType) }), nil
}

// Entry implements core.Keyed.
func (r *region) Entry() *memory.Region { return r.entry }

// Keys implements device.MR.
func (r *region) Keys() (local, remote uint32) { return r.key, r.key }

// Key implements device.MW.
func (r *region) Key() uint32 { return r.key }

// Reregister implements device.Reregisterer.
func (r *region) Reregister(to device.PD, buf []byte, base uint64, access rdma.Access) error {
	if r.entry.Owner != nil {
		return rdma.Errorf(errors.ErrUnsupported, "peers may have mapped the region, so it cannot change; close it and make another")
	}
	// A region's sync knows only the memory that it was given for.
	synced := len(buf) > 0 && len(buf) == len(r.durable) && &buf[0] == &r.durable[0]
	if err := rdma.CheckVolatile(access); err != nil && !synced {
		return err
	}
	r.device.pause()
	defer r.device.resume()
	return r.entry.Reregister(to.(*PD).domain, buf, base, access)
}

// SetHoles implements device.Pierceable.
func (r *region) SetHoles(holes []memory.Hole) {
	r.device.pause()
	defer r.device.resume()
	r.device.keys.SetHoles(r.entry, holes)
}

// Close implements device.MR and device.MW. A carrier touches memory only under its
// lock, and checks the key each time.
func (r *region) Close() error {
	r.device.pause()
	err := r.device.keys.Remove(r.entry)
	if shared, ok := r.entry.Owner.(Shared); ok && err == nil {
		shared.Withdraw()
	}
	r.device.resume()
	if err != nil || r.free == nil {
		return err
	}
	return r.free()
}
