package stream

import (
	"cmp"
	"math"
	"net"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// socket keeps what a write needs, so that it allocates nothing.
type socket struct {
	raw     syscall.RawConn
	write   func(fd uintptr) bool
	ask     func(fd uintptr)
	buffers [][]byte
	written int
	sent    bool
}

func (s *socket) prepare(tcp *net.TCPConn) {
	if s.raw != nil {
		return
	}
	s.raw, _ = tcp.SyscallConn() // it fails only for a nil connection
	s.write = func(fd uintptr) bool {
		s.written, _ = unix.Writev(int(fd), s.buffers)
		return true
	}
	s.ask = func(fd uintptr) { s.sent = unsent(int(fd)) == 0 }
}

// tryWrite writes what the kernel takes at once, and returns how much.
func (s *socket) tryWrite(tcp *net.TCPConn, buffers [][]byte) int {
	s.prepare(tcp)
	s.buffers, s.written = buffers, 0
	_ = s.raw.Write(s.write) // the blocking write that follows meets any error again
	s.buffers = nil
	return max(s.written, 0)
}

// allSent reports whether the kernel has sent all output at least once.
func (s *socket) allSent(tcp *net.TCPConn) bool {
	s.prepare(tcp)
	return s.raw.Control(s.ask) == nil && s.sent
}

func unsent(fd int) uint32 {
	bytes, _ := unix.IoctlGetUint32(fd, unix.SIOCOUTQNSD) // an emulator may lack it
	return bytes
}

// awaitSent returns when allSent would be true.
func awaitSent(tcp *net.TCPConn) error {
	raw, _ := tcp.SyscallConn()
	setOption(tcp, unix.TCP_NOTSENT_LOWAT, 1) // the socket is writable only when nothing is unsent
	defer setOption(tcp, unix.TCP_NOTSENT_LOWAT, 0)
	var failure error
	err := raw.Write(func(fd uintptr) bool {
		// The kernel wakes only those who have found the socket unwritable.
		poll := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLOUT}}
		for _, err := unix.Poll(poll, 0); err == unix.EINTR; {
			_, err = unix.Poll(poll, 0)
		}
		if poll[0].Revents&(unix.POLLERR|unix.POLLHUP) != 0 {
			failure = net.ErrClosed
		}
		return poll[0].Revents != 0 || unsent(int(fd)) == 0
	})
	return cmp.Or(err, failure)
}

// setOption is for tuning, which an older kernel may refuse.
func setOption(tcp *net.TCPConn, option, value int) {
	raw, _ := tcp.SyscallConn()
	_ = raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, option, value) })
}

// tuneForLoss keeps the first few timeouts of a connection with little in flight from doubling.
func tuneForLoss(tcp *net.TCPConn) { setOption(tcp, unix.TCP_THIN_LINEAR_TIMEOUTS, 1) }

// retransmitEagerly keeps TCP from backing off beyond a second, from Linux 6.15. That would
// also make it give up within 15 s, so checkLeg is left to decide when.
func retransmitEagerly(tcp *net.TCPConn, eager bool) {
	longestPause, patience := 120_000, 0 // the kernel's defaults, in milliseconds
	if eager {
		longestPause, patience = 1000, math.MaxInt32
	}
	setOption(tcp, unix.TCP_USER_TIMEOUT, patience)
	setOption(tcp, unix.TCP_RTO_MAX_MS, longestPause)
}

func readTCPState(tcp *net.TCPConn) (s tcpState) {
	raw, _ := tcp.SyscallConn()
	// A socket that cannot be asked is closed, and the reader knows.
	_ = raw.Control(func(fd uintptr) {
		info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
		if err != nil {
			return
		}
		s.pending, s.lossy = info.Unacked > 0 || info.Notsent_bytes > 0, info.Total_retrans > 0
		// A host that has no room but answers probes is not silent.
		if info.Unacked > 0 && info.Retransmits > 0 && info.Snd_wnd > 0 || info.Probes > 1 {
			s.silence = time.Duration(info.Last_ack_recv) * time.Millisecond
			s.stalled = s.pending && (info.Retransmits > 1 || info.Probes > 1)
		}
		if info.Min_rtt != math.MaxUint32 { // which stands for no sample
			s.roundTrip = time.Duration(info.Min_rtt) * time.Microsecond
		}
	})
	return s
}
