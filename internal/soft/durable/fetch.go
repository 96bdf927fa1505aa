package durable

import (
	"time"

	"github.com/farwire/farwire/internal/host/pages"
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/soft/memory"
)

// writePatience is how long a device waits for pages to become writable. That mostly
// takes microseconds, far less than setting a request aside, but nothing says
// beforehand whether it will wait for the disk.
const writePatience = 200 * time.Microsecond

// Backing returns what a device must know of the file behind the region, or nil if
// the region has no need of that.
func (s *Store) Backing(access rdma.Access, check func(offset, length int) error) *memory.Backing {
	switch {
	case access&rdma.OnDemand == 0:
		return nil
	case s.quick:
		return &memory.Backing{Check: check}
	}
	return &memory.Backing{Check: check, Fetch: s.fetch}
}

func (s *Store) fetch(data []byte, write bool, done func(error)) (finished bool, err error) {
	if !write && pages.Resident(data) {
		return true, nil
	}
	result, gaveUp := make(chan error), make(chan struct{})
	s.fetches.Go(func() {
		var err error
		if !pages.Populate(data, write) {
			err = memory.ErrUnmapped
		}
		select {
		case result <- err:
		case <-gaveUp:
			done(err)
		}
	})
	if write {
		patience := time.NewTimer(writePatience)
		defer patience.Stop()
		select {
		case err := <-result:
			return true, err
		case <-patience.C:
		}
	}
	close(gaveUp)
	return false, nil
}
