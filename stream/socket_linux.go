package stream

import (
	"net"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// socket keeps what a write needs, so that it allocates nothing.
type socket struct {
	raw     syscall.RawConn
	write   func(fd uintptr) bool
	buffers [][]byte
	written int
}

// tryWrite writes what the kernel takes at once, and returns how much.
func (s *socket) tryWrite(tcp *net.TCPConn, buffers [][]byte) int {
	if s.raw == nil {
		s.raw, _ = tcp.SyscallConn() // it fails only for a nil connection
		s.write = func(fd uintptr) bool {
			s.written, _ = unix.Writev(int(fd), s.buffers)
			return true
		}
	}
	s.buffers, s.written = buffers, 0
	_ = s.raw.Write(s.write) // the blocking write that follows meets any error again
	s.buffers = nil
	return max(s.written, 0)
}

// unanswered reports whether the kernel holds output, and for how long the peer's
// host has ignored it. A host that has no room but answers probes is not silent.
func unanswered(tcp *net.TCPConn) (pending bool, silence time.Duration) {
	raw, err := tcp.SyscallConn()
	if err != nil {
		return false, 0
	}
	// A socket that cannot be asked is closed, and the reader knows.
	_ = raw.Control(func(fd uintptr) {
		info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
		if err != nil {
			return
		}
		pending = info.Unacked > 0 || info.Notsent_bytes > 0
		if info.Unacked > 0 && info.Retransmits > 0 && info.Snd_wnd > 0 || info.Probes > 1 {
			silence = time.Duration(info.Last_ack_recv) * time.Millisecond
		}
	})
	return pending, silence
}
