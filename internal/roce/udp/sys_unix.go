//go:build unix

package udp

import "syscall"

type handle = int

const (
	errAddrInUse        = syscall.EADDRINUSE
	errAddrNotAvailable = syscall.EADDRNOTAVAIL
	errMessageSize      = syscall.EMSGSIZE

	ipv6TrafficClass = syscall.IPV6_TCLASS
)
