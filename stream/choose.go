package stream

import (
	"errors"
	"net/netip"

	rdmalink "github.com/farwire/farwire/internal/link"
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/verbs"
)

// candidates returns the devices that a dialler offers, best first.
func (c *Conn) candidates() []string {
	switch {
	case !c.terms.Dialer || c.terms.NoLinks:
		return nil
	case c.settings.Devices != nil:
		return c.settings.Devices
	}
	return rdmalink.Candidates(c)
}

// checkDevices finds mistakes in the names that the user gave. A device that is
// merely absent is no mistake, unless nothing else may carry the stream.
func (s *settings) checkDevices(local netip.Addr) error {
	if s.wishes.NoLinks || streams.drained.Load() {
		return nil
	}
	var failures []error
	for _, name := range s.Devices {
		d, err := devices.acquire(s.deviceKey(name, local))
		switch {
		case errors.Is(err, verbs.ErrInvalid):
			return err
		case err != nil:
			failures = append(failures, err)
		default:
			devices.release(d)
		}
	}
	if s.NoFallback && len(failures) > 0 && len(failures) == len(s.Devices) {
		return rdma.Errorf(ErrNoPath, "%v, and TCP is forbidden: %w", ErrNoPath, errors.Join(failures...))
	}
	return nil
}

func (s *settings) deviceKey(name string, local netip.Addr) deviceKey {
	return deviceKey{rdmalink.Locate(name, local, 0), s.Mode}
}
