package udp

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
)

// Route returns the source address and the MTU, IP header included, of the
// path to peer. If source is valid the path starts there. It sends nothing.
func Route(peer, source netip.Addr) (netip.Addr, int, error) {
	peer, source = peer.Unmap(), source.Unmap()
	if !peer.IsValid() {
		return netip.Addr{}, 0, fmt.Errorf("route to no address: %w", ErrUnreachable)
	}
	var local *net.UDPAddr
	if source.IsValid() && !source.IsUnspecified() {
		if source.Is4() != peer.Is4() {
			return netip.Addr{}, 0, fmt.Errorf("route to %v from %v: %w (one is IPv4, the other IPv6)", peer, source, ErrUnreachable)
		}
		local = net.UDPAddrFromAddrPort(netip.AddrPortFrom(source, 0))
	}
	to := netip.AddrPortFrom(scoped(peer, source), rocePort)
	conn, err := net.DialUDP("udp", local, net.UDPAddrFromAddrPort(to))
	if err != nil {
		if local != nil && !isLocal(source) {
			return netip.Addr{}, 0, fmt.Errorf("route to %v from %v: %w", peer, source, ErrSourceGone)
		}
		return netip.Addr{}, 0, fmt.Errorf("route to %v: %w (%w)", peer, ErrUnreachable, errors.Unwrap(err))
	}
	defer conn.Close()
	source = conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap()
	mtu, err := pathMTU(conn, source)
	if err != nil {
		return netip.Addr{}, 0, fmt.Errorf("find the MTU of the route to %v: %w", peer, err)
	}
	return source, mtu, nil
}

// interfaceMTU stands in where the system does not tell a route's MTU.
func interfaceMTU(source netip.Addr) (int, error) {
	addrs, err := Addrs()
	for _, a := range addrs {
		// Windows gives its loopback interface no MTU.
		if a.IP == source && a.MTU > 0 {
			return a.MTU, nil
		}
	}
	return 1500, err
}

// scoped gives a link-local peer without a zone, as a GID is, that of source.
func scoped(peer, source netip.Addr) netip.Addr {
	if peer.Is6() && peer.IsLinkLocalUnicast() && peer.Zone() == "" {
		return peer.WithZone(source.Zone())
	}
	return peer
}

func isLocal(addr netip.Addr) bool {
	conn, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(addr, 0)))
	if err == nil {
		conn.Close()
	}
	return !errors.Is(err, errAddrNotAvailable)
}

// Addr is an address of this host.
type Addr struct {
	IP        netip.Addr // with a zone if it is link-local IPv6
	Interface string
	Index     int // of the interface
	MTU       int
}

// Addrs lists the addresses of the interfaces that are up, best first:
// routable, then loopback, then link-local, and IPv4 before IPv6.
func Addrs() ([]Addr, error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, fmt.Errorf("list network interfaces: %w", err)
	}
	// An interface without a carrier, such as an idle bridge, reaches nobody.
	slices.SortStableFunc(interfaces, func(a, b net.Interface) int {
		return cmp.Compare(b.Flags&net.FlagRunning, a.Flags&net.FlagRunning)
	})
	var addrs []Addr
	for _, ifi := range interfaces {
		if ifi.Flags&net.FlagUp == 0 {
			continue
		}
		prefixes, err := ifi.Addrs()
		if err != nil {
			return nil, fmt.Errorf("list the addresses of %s: %w", ifi.Name, err)
		}
		for _, prefix := range prefixes {
			if p, ok := prefix.(*net.IPNet); ok {
				ip, _ := netip.AddrFromSlice(p.IP)
				if ip = ip.Unmap(); ip.IsLinkLocalUnicast() {
					ip = ip.WithZone(ifi.Name)
				}
				addrs = append(addrs, Addr{IP: ip, Interface: ifi.Name, Index: ifi.Index, MTU: ifi.MTU})
			}
		}
	}
	slices.SortStableFunc(addrs, func(a, b Addr) int {
		return cmp.Or(cmp.Compare(rank(a.IP), rank(b.IP)), cmp.Compare(a.IP.BitLen(), b.IP.BitLen()))
	})
	return addrs, nil
}

func rank(ip netip.Addr) int {
	switch {
	case ip.IsLinkLocalUnicast():
		return 2
	case ip.IsLoopback():
		return 1
	}
	return 0
}
