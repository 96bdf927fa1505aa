// Package memory is a device's table of keys: regions, windows and the checks
// that keep every access inside one. It does no I/O.
package memory

import (
	"errors"
	"math/rand/v2"
	"sync"

	"github.com/farwire/farwire/internal/rdma"
)

// Domain identifies a protection domain.
type Domain uint64

// Why an access is refused. They are fixed values because a peer can cause them.
var (
	ErrUnknownKey = errors.New("the key is unknown, revoked or of another protection domain")
	ErrRange      = errors.New("the range is outside the key's memory")
	ErrRights     = errors.New("the key lacks that right")
	ErrUnmapped   = errors.New("the range is not mapped, or not writable")
	ErrRevoked    = errors.New("the memory was deregistered, revoked or unmapped while in use")
)

// Region is what a key opens: a memory region, or a window on one.
type Region struct {
	data         []byte
	holes        []Hole // of the memory region, even in a window
	base         uint64
	domain       Domain
	key          uint32
	access       rdma.Access
	generation   uint32 // changes when the key is revoked, which kills its Buffers
	open         bool
	windowType   int     // 0 for a memory region
	parent       *Region // of a bound window
	parentOffset int
	boundQP      any // of a bound type 2 window
	windows      int // bound to this region

	// Persist makes a range durable, if the region has RemoteFlushPersistent. If that is
	// finished on return, it gives the result. Otherwise another goroutine calls done with it.
	Persist func(offset, length int, done func(error)) (finished bool, err error)
	// Owner is a carrier's own record of a memory region, or nil.
	Owner any
	// Backing is set if the region maps a file.
	Backing *Backing
}

// Key returns the present key.
func (r *Region) Key() uint32 { return r.key }

// Access returns the rights that the key grants.
func (r *Region) Access() rdma.Access { return r.access }

// Table holds a device's keys. A key's top 24 bits find its Region.
type Table struct {
	regions map[uint32]*Region
	random  *rand.Rand
	// Consecutive requests mostly use the same keys.
	lastLocal, lastRemote *Region

	// Probe, if set, says whether memory of an OnDemand region can be touched.
	Probe func(data []byte, write bool) bool
	// Readers, if set, is read-locked by all who use the table or its views at once.
	Readers *sync.RWMutex
}

// NewTable returns an empty table that draws its keys from random.
func NewTable(random *rand.Rand) *Table {
	none := &Region{}
	return &Table{regions: map[uint32]*Region{}, random: random, lastLocal: none, lastRemote: none}
}

// View returns a table with the same keys, for another goroutine to look them up in.
func (t *Table) View() *Table { return new(*t) }

// exclude waits for the other readers to pause, as Bind and Invalidate change what they read.
func (t *Table) exclude() {
	if t.Readers != nil {
		t.Readers.RUnlock()
		t.Readers.Lock()
	}
}

func (t *Table) readmit() {
	if t.Readers != nil {
		t.Readers.Unlock()
		t.Readers.RLock()
	}
}

func (t *Table) add(r *Region) *Region {
	for r.key>>8 == 0 || t.regions[r.key>>8] != nil {
		r.key = t.random.Uint32()
	}
	t.regions[r.key>>8] = r
	return r
}

// Register adds a memory region whose first byte has the address base.
func (t *Table) Register(domain Domain, data []byte, base uint64, access rdma.Access) *Region {
	return t.add(&Region{data: data, base: base, domain: domain, access: access, open: true})
}

// Remove deletes a region or window. No Buffer reaches its memory afterwards.
func (t *Table) Remove(r *Region) error {
	if err := r.checkUnbound(); err != nil {
		return err
	}
	r.revoke()
	if t.regions[r.key>>8] == r {
		delete(t.regions, r.key>>8)
	}
	return nil
}

// Reregister changes a memory region but for its key. No Buffer reaches its old
// memory afterwards.
func (r *Region) Reregister(domain Domain, data []byte, base uint64, access rdma.Access) error {
	if err := r.checkUnbound(); err != nil {
		return err
	}
	if len(data) == 0 || len(r.data) == 0 || &data[0] != &r.data[0] {
		r.Backing = nil
	}
	r.revoke()
	r.data, r.base, r.domain, r.access, r.open = data, base, domain, access, true
	return nil
}

func (r *Region) checkUnbound() error {
	if r.windows > 0 {
		return rdma.Errorf(rdma.ErrBusy, "%d memory windows are bound to the region; invalidate or close them first", r.windows)
	}
	return nil
}

func (r *Region) revoke() {
	if r.parent != nil {
		r.parent.windows--
	}
	r.data, r.holes, r.parent, r.boundQP, r.open = nil, nil, nil, nil, false
	r.generation++
}

func (t *Table) find(last **Region, domain Domain, key uint32) *Region {
	r := *last
	if r.key != key || !r.open {
		if r = t.regions[key>>8]; r == nil || r.key != key || !r.open {
			return nil
		}
		*last = r
	}
	if r.domain != domain {
		return nil
	}
	return r
}

// Remote checks a peer's access through qp. An empty range needs no valid key.
func (t *Table) Remote(domain Domain, qp any, key uint32, addr uint64, length uint32, need rdma.Access) (Buffer, error) {
	if length == 0 {
		return Buffer{}, nil
	}
	r := t.find(&t.lastRemote, domain, key)
	if r == nil || r.windowType == 2 && r.boundQP != qp {
		return Buffer{}, ErrUnknownKey
	}
	if r.access&rdma.OnDemand != 0 {
		if b, err := r.buffer(addr, uint64(length), need); err != nil || b.IsPaged() {
			return b, err // a probe could wait for the disk
		}
	}
	return t.buffer(r, addr, uint64(length), need)
}

// Extent is Remote for a Flush: it always checks the key, may cover all that the
// key opens, and gives the range in the memory region even through a window.
func (t *Table) Extent(domain Domain, qp any, key uint32, addr uint64, length uint32, whole bool, need rdma.Access) (Buffer, error) {
	r := t.find(&t.lastRemote, domain, key)
	if r == nil || r.windowType == 2 && r.boundQP != qp {
		return Buffer{}, ErrUnknownKey
	}
	size := uint64(length)
	if whole {
		addr, size = r.base, uint64(len(r.data))
	}
	b, err := r.buffer(addr, size, need)
	if err == nil && r.parent != nil {
		b.region, b.offset, b.generation = r.parent, b.offset+r.parentOffset, r.parent.generation
	}
	return b, err
}

// Local checks the spans of a work request, and stores them in list.
func (t *Table) Local(list *List, domain Domain, spans []rdma.Span, need rdma.Access) error {
	// Nearly every request has one span, in the region that the last one had.
	if r := t.lastLocal; len(spans) == 1 && r.key == spans[0].Key && r.open && r.domain == domain && r.windowType == 0 && r.access&(need|rdma.OnDemand) == need {
		if addr, length := spans[0].Addr, spans[0].Length; r.holds(addr, uint64(length)) {
			b := &list.first
			b.region, b.offset, b.length, b.generation, b.need = r, int(addr-r.base), length, r.generation, need
			list.rest, list.length = list.rest[:0], length
			return nil
		}
	}
	return t.localSpans(list, domain, spans, need)
}

func (t *Table) localSpans(list *List, domain Domain, spans []rdma.Span, need rdma.Access) error {
	list.Reset()
	for i := range spans {
		span := &spans[i]
		if span.Length == 0 {
			continue
		}
		var b Buffer
		err := ErrUnknownKey
		if r := t.find(&t.lastLocal, domain, span.Key); r != nil && r.windowType == 0 {
			b, err = t.buffer(r, span.Addr, uint64(span.Length), need)
		}
		if err != nil {
			return rdma.Errorf(err, "local span %d (%d bytes at %#x): %v", i, span.Length, span.Addr, err)
		}
		list.Add(b)
	}
	return nil
}

const writes = rdma.LocalWrite | rdma.RemoteWrite | rdma.RemoteAtomic

// buffer checks a range that is about to be touched.
func (t *Table) buffer(r *Region, addr, length uint64, need rdma.Access) (Buffer, error) {
	b, err := r.buffer(addr, length, need)
	if err == nil && r.access&rdma.OnDemand != 0 && t.Probe != nil && !t.Probe(r.data[b.offset:][:length], need&writes != 0) {
		return Buffer{}, ErrUnmapped
	}
	return b, err
}

func (r *Region) buffer(addr, length uint64, need rdma.Access) (Buffer, error) {
	if r.access&need != need {
		return Buffer{}, ErrRights
	}
	if !r.holds(addr, length) {
		return Buffer{}, ErrRange
	}
	return Buffer{region: r, offset: int(addr - r.base), length: int(length), generation: r.generation, need: need}, nil
}

func (r *Region) holds(addr, length uint64) bool {
	offset, size := addr-r.base, uint64(len(r.data))
	return addr >= r.base && offset <= size && length <= size-offset
}
