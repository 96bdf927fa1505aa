package link

import (
	"errors"
	"net"
	"sync"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/verbs"
)

// maxDevices bounds a server that listens on every address, and opens one for each.
const maxDevices = 64

// Devices opens each device once, for all the links of a client or a server.
type Devices struct {
	Config verbs.Config
	Port   uint16 // for Locate

	mu     sync.Mutex
	byName map[string]*verbs.Device
}

// Open returns the named device, located for this TCP address.
func (s *Devices) Open(name string, local net.Addr) (*verbs.Device, error) {
	name = Locate(name, IP(local), s.Port)
	s.mu.Lock()
	defer s.mu.Unlock()
	if d := s.byName[name]; d != nil {
		return d, nil
	}
	if len(s.byName) == maxDevices {
		return nil, rdma.Errorf(verbs.ErrLimit, "%d devices are open already, one for each local address in use", maxDevices)
	}
	d, err := s.Config.Open(name)
	if err != nil {
		return nil, err
	}
	if s.byName == nil {
		s.byName = map[string]*verbs.Device{}
	}
	s.byName[name] = d
	return d, nil
}

// Close follows the end of every link.
func (s *Devices) Close() (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, d := range s.byName {
		err = errors.Join(err, d.Close())
	}
	return err
}
