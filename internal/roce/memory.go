package roce

import (
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/internal/roce/transport"
	"github.com/farwire/farwire/internal/soft/durable"
	"github.com/farwire/farwire/internal/soft/memory"
)

// pd is a protection domain.
type pd struct {
	device *Device
	domain memory.Domain
}

// NewPD implements device.Device.
func (d *Device) NewPD() (device.PD, error) {
	d.lock()
	defer d.unlock()
	d.domains++
	return &pd{device: d, domain: d.domains}, nil
}

// Close implements device.PD.
func (p *pd) Close() error { return nil }

// region is a memory region or window.
type region struct {
	device  *Device
	entry   *memory.Region
	key     uint32
	free    func() error // may be nil
	durable []byte       // the memory that it has a sync for
}

func (p *pd) addRegion(add func(keys *memory.Table) *memory.Region) *region {
	d := p.device
	d.lock()
	defer d.unlock()
	entry := add(d.engine.Keys)
	return &region{device: d, entry: entry, key: entry.Key()}
}

func (p *pd) register(buf []byte, base uint64, access rdma.Access) *region {
	return p.addRegion(func(keys *memory.Table) *memory.Region { return keys.Register(p.domain, buf, base, access) })
}

// Register implements device.PD.
func (p *pd) Register(buf []byte, base uint64, access rdma.Access) (device.MR, error) {
	if err := rdma.CheckVolatile(access); err != nil {
		return nil, err
	}
	return p.register(buf, base, access), nil
}

// RegisterDurable implements device.DurablePD.
func (p *pd) RegisterDurable(buf []byte, base uint64, access rdma.Access, durability device.Durability) (device.MR, error) {
	store := durable.New(durability.Sync, durability.Quick)
	r := p.addRegion(func(keys *memory.Table) *memory.Region {
		entry := keys.Register(p.domain, buf, base, access)
		entry.Owner, entry.Backing = store, store.Backing(access, durability.Check)
		return entry
	})
	r.durable = buf
	r.free = func() error { store.Wait(); return nil }
	return r, nil
}

// persistLocked implements transport.Persister.
func (d *Device) persistLocked(qp *transport.QP, ticket uint64, r *memory.Region, offset, length int) (bool, error) {
	return r.Owner.(*durable.Store).Persist(offset, length, d.resumer(qp, ticket))
}

// fetchLocked implements transport.Fetcher.
func (d *Device) fetchLocked(qp *transport.QP, ticket uint64, buffer memory.Buffer, need rdma.Access) (bool, error) {
	return buffer.Fetch(need, d.resumer(qp, ticket))
}

func (d *Device) resumer(qp *transport.QP, ticket uint64) func(error) {
	return func(err error) {
		d.lock()
		defer d.sendAndUnlock()
		qp.Resume(d.now(), ticket, err)
	}
}

// Alloc implements device.PD.
func (p *pd) Alloc(size int, access rdma.Access) (device.MR, []byte, error) {
	if err := rdma.CheckVolatile(access); err != nil {
		return nil, nil, err
	}
	buf, free, err := allocate(size)
	if err != nil {
		return nil, nil, err
	}
	r := p.register(buf, 0, access)
	r.free = free
	return r, buf, nil
}

// NewMW implements device.PD.
func (p *pd) NewMW(windowType int) (device.MW, error) {
	return p.addRegion(func(keys *memory.Table) *memory.Region { return keys.NewWindow(p.domain, windowType) }), nil
}

// Keys implements device.MR.
func (r *region) Keys() (local, remote uint32) { return r.key, r.key }

// Key implements device.MW.
func (r *region) Key() uint32 { return r.key }

// Reregister implements device.Reregisterer.
func (r *region) Reregister(to device.PD, buf []byte, base uint64, access rdma.Access) error {
	// A region's sync knows only the memory that it was given for.
	synced := len(buf) > 0 && len(buf) == len(r.durable) && &buf[0] == &r.durable[0]
	if err := rdma.CheckVolatile(access); err != nil && !synced {
		return err
	}
	r.device.lock()
	defer r.device.unlock()
	return r.entry.Reregister(to.(*pd).domain, buf, base, access)
}

// SetHoles implements device.Pierceable.
func (r *region) SetHoles(holes []memory.Hole) {
	r.device.lock()
	defer r.device.unlock()
	r.device.engine.Keys.SetHoles(r.entry, holes)
}

// Close implements device.MR and device.MW. The engine touches memory only
// under the lock, and checks the key each time.
func (r *region) Close() error {
	r.device.lock()
	err := r.device.engine.Keys.Remove(r.entry)
	r.device.unlock()
	if err != nil || r.free == nil {
		return err
	}
	return r.free()
}

// heapAllocate returns zeroed Go memory, aligned to a cache line by the size
// classes of the allocator.
func heapAllocate(size int) []byte {
	const line = 64
	return make([]byte, (size+line-1)&^(line-1))[:size:size]
}

// ah is an address handle.
type ah struct{ route transport.Route }

// NewAH implements device.PD.
func (p *pd) NewAH(path rdma.Path) (device.AH, error) {
	_, route, err := p.device.resolve(path)
	if err != nil {
		return nil, err
	}
	return &ah{route}, nil
}

// Close implements device.AH.
func (*ah) Close() error { return nil }
