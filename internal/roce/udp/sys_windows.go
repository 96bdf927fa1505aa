package udp

import (
	"syscall"

	"golang.org/x/sys/windows"
)

type handle = syscall.Handle

const (
	errAddrInUse        = windows.WSAEADDRINUSE
	errAddrNotAvailable = windows.WSAEADDRNOTAVAIL
	errMessageSize      = windows.WSAEMSGSIZE

	ipv6TrafficClass = 39 // IPV6_TCLASS
)
