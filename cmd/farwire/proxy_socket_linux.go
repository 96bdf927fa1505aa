package main

import (
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// undelivered reports whether a live connection has output that is not acknowledged.
func undelivered(tcp syscall.Conn, _ time.Duration) (pending bool) {
	raw, err := tcp.SyscallConn()
	return err == nil && raw.Control(func(fd uintptr) {
		info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
		pending = err == nil && info.State != unix.BPF_TCP_CLOSE && (info.Unacked > 0 || info.Notsent_bytes > 0)
	}) == nil && pending
}
