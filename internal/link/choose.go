// Package link picks the RDMA device that goes with a TCP connection, and brings up
// a QP on it, out of band or through the device's connection manager. It goes by
// the traits that devices report. What the QP carries, and what happens when it
// fails, is up to the caller.
package link

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
)

// CheckName refuses a name that stands for no kind of device.
func CheckName(name string) error {
	_, err := device.ParseName(name)
	return err
}

// Named returns what a device's name tells without opening it, which is nothing
// if CheckName refuses the name.
func Named(name string) device.Name {
	parsed, _ := device.ParseName(name)
	return parsed
}

var listings sync.Map // func() []device.Info, by scheme

// list returns the host's devices of a kind. It looks once, since that may load a library.
func list(kind device.Kind) []device.Info {
	listing, ok := listings.Load(kind.Scheme)
	if !ok {
		listing, _ = listings.LoadOrStore(kind.Scheme, sync.OnceValue(kind.List))
	}
	return listing.(func() []device.Info)()
}

// Candidates returns the devices that a dialler offers, best first. Within a host
// it leaves out NICs, since loopback through one congests its bus.
func Candidates(tcp net.Conn) (names []string) {
	near := withinHost(tcp)
	for _, kind := range slices.Backward(device.Kinds()) {
		if (near && !kind.Hardware || !near && !kind.SameHost) && len(list(kind)) > 0 {
			names = append(names, kind.Scheme+":")
		}
	}
	return names
}

// Admit returns the device with which a listener answers the offer of a scheme: the
// first of that kind among those allowed. No names, or just the empty one, allow
// every kind.
func Admit(tcp net.Conn, scheme string, allowed ...string) (string, error) {
	offered := Named(scheme)
	switch {
	case scheme == "" || offered.Scheme != scheme:
		return "", unsupported("the listener does not allow the device %.16q, which its version lacks", scheme)
	case offered.SameHost && !withinHost(tcp):
		return "", unsupported("the device %q cannot reach a listener on another host", scheme)
	}
	if len(allowed) == 0 || allowed[0] == "" {
		return scheme + ":", nil
	}
	var others []string
	for _, name := range allowed {
		if Named(name).Scheme == scheme {
			return name, nil
		}
		others = append(others, Named(name).Scheme)
	}
	return "", unsupported("the listener does not allow this device; it uses only %s:", strings.Join(others, ":, "))
}

// Locate fills in a name that leaves its address or NIC open, for a TCP connection
// at local. A UDP device takes the port too, where 0 picks a free one. A listener
// on every address has no connection yet, and gets the device for loopback.
func Locate(name string, local netip.Addr, port uint16) string {
	if local.IsUnspecified() {
		local = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	n := Named(name)
	switch {
	case n.Scheme == "" || n.Place != "":
		return name
	case n.UDP:
		n.Place = netip.AddrPortFrom(local, port).String()
	case n.Hardware:
		nics := list(n.Kind)
		if i := slices.IndexFunc(nics, func(nic device.Info) bool { return slices.Contains(nic.Addrs, local.WithZone("")) }); i >= 0 {
			nic := Named(nics[i].Name)
			n.Place, n.Options = nic.Place, strings.Trim(n.Options+"&"+nic.Options, "&")
		}
	}
	return n.String()
}

func unsupported(format string, args ...any) error {
	return rdma.Errorf(errors.ErrUnsupported, format, args...)
}
