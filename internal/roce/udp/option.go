package udp

import (
	"net"
	"runtime"
	"syscall"
)

// option is a socket option with an integer value.
type option struct{ level, name, value int }

// setOptions sets those of the options that the system has.
func setOptions(conn *net.UDPConn, options ...option) {
	control(conn, func(fd uintptr) {
		for _, o := range options {
			_ = syscall.SetsockoptInt(handle(fd), o.level, o.name, o.value)
		}
	})
}

// control calls f unless conn is closed.
func control(conn *net.UDPConn, f func(fd uintptr)) {
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(f)
	}
}

func tosOption(ipv4 bool, tos uint8) option {
	if ipv4 {
		return option{syscall.IPPROTO_IP, syscall.IP_TOS, int(tos)}
	}
	return option{syscall.IPPROTO_IPV6, ipv6TrafficClass, int(tos)}
}

func grantedBuffer(fd uintptr) int {
	size, err := syscall.GetsockoptInt(handle(fd), syscall.SOL_SOCKET, syscall.SO_RCVBUF)
	switch {
	case err != nil:
		return maxDatagram
	case runtime.GOOS == "linux":
		return size / 2 // Linux doubles it, to allow for its own overhead
	}
	return size
}
