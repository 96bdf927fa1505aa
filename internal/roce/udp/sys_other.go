//go:build !linux

package udp

import (
	"net"
	"net/netip"
	"runtime"
	"syscall"
)

var listenTuned = listenPortable

// dontFragment holds each system's IP_DONTFRAG and IPV6_DONTFRAG.
var dontFragment = map[string]struct{ ipv4, ipv6 int }{
	"darwin":  {28, 62},
	"freebsd": {67, 62},
	"windows": {14, 14},
}

func portableOptions(ipv4 bool) []option {
	names, ok := dontFragment[runtime.GOOS]
	switch {
	case !ok:
		return nil
	case ipv4:
		return []option{{syscall.IPPROTO_IP, names.ipv4, 1}}
	}
	return []option{{syscall.IPPROTO_IPV6, names.ipv6, 1}}
}

func pathMTU(_ *net.UDPConn, source netip.Addr) (int, error) { return interfaceMTU(source) }
