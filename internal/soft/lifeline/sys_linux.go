package lifeline

import (
	"net"
	"time"

	"golang.org/x/sys/unix"
)

// limitSilence bounds the wait for an acknowledgement, which keepalives do not.
// The milliseconds end in 791, by which the drop-in library knows the sockets that
// a forked child must close.
func limitSilence(fd uintptr, limit time.Duration) {
	const mark = 791
	// Without it, a silent host is only noticed later.
	_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(limit.Milliseconds())-1000+mark)
}

// allAcknowledged reports whether the peer's kernel has all that was sent.
func allAcknowledged(conn *net.TCPConn) bool {
	queued := -1
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { queued, err = unix.IoctlGetInt(int(fd), unix.SIOCOUTQ) })
		return err == nil && queued == 0
	}
	return false
}
