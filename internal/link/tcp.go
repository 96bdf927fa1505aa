package link

import (
	"net"
	"net/netip"

	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
)

// IP returns the host of a TCP address.
func IP(addr net.Addr) netip.Addr { return addr.(*net.TCPAddr).AddrPort().Addr().Unmap() }

func withinHost(tcp net.Conn) bool {
	remote := IP(tcp.RemoteAddr())
	return remote.IsLoopback() || remote == IP(tcp.LocalAddr())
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
