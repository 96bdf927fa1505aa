package stream

import (
	"sync"

	"github.com/farwire/farwire/stream/internal/slab"
	"github.com/farwire/farwire/verbs"
)

// domain is a protection domain, with the pool's slabs registered in it as they
// come into use, for local access only.
//
// What a link exposes must be closed to every other peer, and a NIC's keys can be
// guessed. So links share a domain only if the device has type 2 windows, which
// answer to one QP. Shared memory has them, but maps only plain regions, and
// registers for next to nothing.
type domain struct {
	pd *verbs.PD

	mu      sync.Mutex
	regions map[*slab.Slab]*verbs.MR
}

var domains = domainSet{all: map[*domain]struct{}{}}

type domainSet struct {
	mu  sync.Mutex
	all map[*domain]struct{}
}

// forget deregisters a slab that has left the pool.
func (s *domainSet) forget(dropped *slab.Slab) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for d := range s.all {
		d.mu.Lock()
		if mr := d.regions[dropped]; mr != nil {
			_ = mr.Close() // it has no windows, and so cannot be busy
			delete(d.regions, dropped)
		}
		d.mu.Unlock()
	}
}

func newDomain(dev *device) (*domain, error) {
	pd, err := dev.NewPD()
	if err != nil {
		return nil, err
	}
	d := &domain{pd: pd, regions: map[*slab.Slab]*verbs.MR{}}
	domains.mu.Lock()
	defer domains.mu.Unlock()
	domains.all[d] = struct{}{}
	return d, nil
}

// sharedDomain returns the domain for all of a device's links, or nil if they may not share.
func sharedDomain(dev *device) *domain {
	if traits := dev.Traits(); !traits.Type2Windows || traits.MapsRegions {
		return nil
	}
	d, _ := newDomain(dev) // if that fails, each link tries for itself, and says why
	return d
}

// span names the first length bytes of block.
func (d *domain) span(block *slab.Block, length int) (verbs.Span, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	mr := d.regions[block.Slab]
	if mr == nil {
		var err error
		if mr, err = d.pd.Register(block.Slab.Memory, verbs.LocalWrite); err != nil {
			return verbs.Span{}, err
		}
		d.regions[block.Slab] = mr
	}
	return mr.Span(block.Offset, length), nil
}

// close follows that of the domain's QPs and exposed regions, so nothing is busy.
func (d *domain) close() {
	domains.mu.Lock()
	delete(domains.all, d)
	domains.mu.Unlock()
	for _, mr := range d.regions {
		_ = mr.Close()
	}
	_ = d.pd.Close()
}
