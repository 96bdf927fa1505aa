package stream

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/verbs"
)

var schemes = []string{"shm", "ibv", "roce"}

func schemeOf(name string) string {
	scheme, _, _ := strings.Cut(name, ":")
	return scheme
}

// isBare reports whether name leaves the choice of address or NIC to us.
func isBare(name string) bool {
	base, _, _ := strings.Cut(name, "?")
	return strings.TrimRight(base, ":/") == schemeOf(name)
}

func ipOf(addr net.Addr) netip.Addr { return addr.(*net.TCPAddr).AddrPort().Addr().Unmap() }

// nics lists the host's RDMA NICs, once: that loads libibverbs.
var nics = sync.OnceValue(func() []verbs.Info {
	return slices.DeleteFunc(verbs.Devices(), func(info verbs.Info) bool { return schemeOf(info.Name) != "ibv" })
})

// candidates returns the devices that a dialler offers, best first. Within a host
// it leaves out NICs, since loopback through one congests its bus.
func (c *Conn) candidates() []string {
	remote := ipOf(c.RemoteAddr())
	switch {
	case !c.terms.Dialer || c.terms.NoLinks:
		return nil
	case c.settings.Devices != nil:
		return c.settings.Devices
	case remote.IsLoopback() || remote == ipOf(c.LocalAddr()):
		return []string{"shm:", "roce:"}
	case len(nics()) > 0:
		return []string{"ibv:", "roce:"}
	}
	return []string{"roce:"}
}

// deviceFor returns the device with which a listener answers an offer.
func (s *settings) deviceFor(scheme string) (string, error) {
	name := scheme + ":"
	if s.Devices == nil {
		return name, nil
	}
	at := slices.IndexFunc(s.Devices, func(name string) bool { return schemeOf(name) == scheme })
	if at < 0 {
		return name, rdma.Errorf(errors.ErrUnsupported, "the listener does not allow this device")
	}
	return s.Devices[at], nil
}

// locate fills in a bare name for a stream whose TCP connection has this address.
func locate(name string, local netip.Addr) string {
	if !isBare(name) {
		return name
	}
	options := ""
	if at := strings.IndexByte(name, '?'); at >= 0 {
		options = name[at:]
	}
	switch schemeOf(name) {
	case "roce":
		return "roce://" + netip.AddrPortFrom(local, 0).String() + options
	case "ibv":
		for _, nic := range nics() {
			if slices.Contains(nic.Addrs, local.WithZone("")) {
				return nic.Name + options
			}
		}
	}
	return schemeOf(name) + ":" + options
}

// checkDevices finds mistakes in the names that the user gave. A device that is
// merely absent is no mistake, unless nothing else may carry the stream.
func (s *settings) checkDevices(local netip.Addr) error {
	if s.wishes.NoLinks || streams.drained.Load() {
		return nil
	}
	if local.IsUnspecified() {
		local = netip.AddrFrom4([4]byte{127, 0, 0, 1})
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
	return deviceKey{locate(name, local), s.Mode}
}

// vet returns the address to use for the peer's UDP device. Unless the user has
// named an address for ours, that must be the host that TCP has reached: else a
// peer could aim our packets at a third party.
func (c *Conn) vet(name string, offered netip.AddrPort) (netip.AddrPort, error) {
	remote := ipOf(c.RemoteAddr())
	switch {
	case schemeOf(name) != "roce":
	case offered.Addr() == remote.WithZone(""):
		return netip.AddrPortFrom(remote, offered.Port()), nil
	case isBare(name):
		return offered, rdma.Errorf(errors.ErrUnsupported,
			"a device at %v was offered over TCP from %v; unless NAT is the cause, name each end's device with its address",
			offered.Addr(), remote)
	}
	return offered, nil
}
