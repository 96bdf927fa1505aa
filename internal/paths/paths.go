// Package paths chooses the RDMA device that goes with a TCP connection.
package paths

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/verbs"
)

// Schemes are the kinds of device, best first.
var Schemes = []string{"shm", "ibv", "roce"}

// Scheme returns the part of a device's name before the colon.
func Scheme(name string) string {
	scheme, _, _ := strings.Cut(name, ":")
	return scheme
}

// isBare reports whether name leaves the choice of address or NIC to us.
func isBare(name string) bool {
	base, _, _ := strings.Cut(name, "?")
	return strings.TrimRight(base, ":/") == Scheme(name)
}

// Address returns the HOST, with any :PORT, that a roce: device's name gives. It
// is empty if the name leaves that to Locate.
func Address(name string) string {
	if isBare(name) {
		return ""
	}
	base, _, _ := strings.Cut(name, "?")
	return strings.TrimPrefix(strings.TrimPrefix(base, "roce:"), "//")
}

// IP returns the host of a TCP address.
func IP(addr net.Addr) netip.Addr { return addr.(*net.TCPAddr).AddrPort().Addr().Unmap() }

// nics lists the host's RDMA NICs, once: that loads libibverbs.
var nics = sync.OnceValue(func() []verbs.Info {
	return slices.DeleteFunc(verbs.Devices(), func(info verbs.Info) bool { return Scheme(info.Name) != "ibv" })
})

// Candidates returns the devices that a dialler offers, best first. Within a host
// it leaves out NICs, since loopback through one congests its bus.
func Candidates(conn net.Conn) []string {
	switch remote := IP(conn.RemoteAddr()); {
	case remote.IsLoopback() || remote == IP(conn.LocalAddr()):
		return []string{"shm:", "roce:"}
	case len(nics()) > 0:
		return []string{"ibv:", "roce:"}
	}
	return []string{"roce:"}
}

// Locate fills in a bare name for a TCP connection that has this address.
func Locate(name string, local netip.Addr) string {
	if !isBare(name) {
		return name
	}
	options := ""
	if at := strings.IndexByte(name, '?'); at >= 0 {
		options = name[at:]
	}
	switch Scheme(name) {
	case "roce":
		return "roce://" + netip.AddrPortFrom(local, 0).String() + options
	case "ibv":
		for _, nic := range nics() {
			if slices.Contains(nic.Addrs, local.WithZone("")) {
				return nic.Name + options
			}
		}
	}
	return Scheme(name) + ":" + options
}

// Vet returns the address to use for the peer's UDP device. Unless the user has
// named an address for ours, that must be the host that TCP has reached: else a
// peer could aim our packets at a third party.
func Vet(conn net.Conn, name string, offered netip.AddrPort) (netip.AddrPort, error) {
	remote := IP(conn.RemoteAddr())
	switch {
	case Scheme(name) != "roce":
	case offered.Addr() == remote.WithZone(""):
		return netip.AddrPortFrom(remote, offered.Port()), nil
	case isBare(name):
		return offered, rdma.Errorf(errors.ErrUnsupported,
			"a device at %v was offered over TCP from %v; unless NAT is the cause, name each end's device with its address",
			offered.Addr(), remote)
	}
	return offered, nil
}

// Mark sets TCP's traffic class, which not every system allows.
func Mark(tcp net.Conn, class uint8) error {
	switch {
	case class == 0:
		return nil
	case IP(tcp.LocalAddr()).Is4():
		return ipv4.NewConn(tcp).SetTOS(int(class &^ 3))
	}
	return ipv6.NewConn(tcp).SetTrafficClass(int(class &^ 3))
}
