package udp

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	gsoSegments = 128
	// tosLead is by how many sends another TOS must outnumber a socket's own to
	// replace it. Until then it goes in a control message.
	tosLead = 8
)

var localhost = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// sender writes to the bound socket and to the send-only ones.
type sender struct {
	sockets []sendSocket
	local   netip.Addr
	blocked func(fd int) // called when a socket's buffer is full

	gso         bool
	maxSegments int

	zones    zones
	to       netip.AddrPort // what name holds
	name     sockaddr
	nameSize uint32

	control     [12]uint64 // source, TOS and segment size; aligned
	controlSize int
	headers     [plainSegments]mmsghdr
	iovs        [plainSegments]unix.Iovec
}

type sendSocket struct {
	fd       int
	tos      uint8
	otherTOS int
}

func (s *sendSocket) setTOS(tos uint8) {
	s.tos, s.otherTOS = tos, 0
	offer(s.fd, tosOption(true, tos), tosOption(false, tos))
}

// add takes over fd, and sets its sending options.
func (s *sender) add(fd int) error {
	s.sockets = append(s.sockets, sendSocket{fd: fd})
	s.sockets[len(s.sockets)-1].setTOS(0) // a shared socket may have had another user
	offer(fd, option{unix.SOL_SOCKET, unix.SO_SNDBUF, DefaultBuffer})
	if s.local.Is6() {
		if err := dontFragment6.set(fd); err != nil {
			return err
		}
	}
	return dontFragment4.set(fd)
}

// useGSO switches segmentation on, unless the kernel is so old that it would
// ignore the request and send each batch as one datagram.
func (s *sender) useGSO() {
	if _, err := unix.GetsockoptInt(s.sockets[0].fd, unix.IPPROTO_UDP, unix.UDP_SEGMENT); err == nil {
		s.gso, s.maxSegments = true, gsoSegments
	}
}

func (s *sender) MaxSegments() int { return s.maxSegments }
func (s *sender) CountsIDs() bool  { return s.gso }

func (s *sender) Send(b Batch) (int, error) {
	size, count := b.shape()
	if count > s.maxSegments || len(b.Data) > MaxBatchBytes {
		return 0, oversizeError(b, s.maxSegments)
	}
	if !b.To.IsValid() || b.To.Port() == 0 {
		return 0, fmt.Errorf("send to %v: %w", b.To, ErrUnreachable)
	}
	socket := &s.sockets[0]
	if b.SourcePort > 0 {
		socket = &s.sockets[b.SourcePort%len(s.sockets)]
	}
	s.prepare(socket, &b)

	var sent int
	var errno syscall.Errno
	if count > 1 && !s.gso {
		sent, errno = s.sendEach(socket.fd, &b, size, count)
	} else {
		if count > 1 {
			binary.NativeEndian.PutUint16(s.addControl(unix.IPPROTO_UDP, unix.UDP_SEGMENT, 2), uint16(size))
		}
		errno = s.sendWhole(socket.fd, b.Data)
	}
	switch errno {
	case 0:
		return count, nil
	case unix.EAGAIN:
		s.blocked(socket.fd)
		return sent, ErrWouldBlock
	}
	return sent, s.explain(errno, b)
}

// prepare sets the destination, and only such control messages as are needed.
func (s *sender) prepare(socket *sendSocket, b *Batch) {
	if b.To != s.to {
		s.to, s.nameSize = b.To, s.name.set(b.To, &s.zones)
	}
	s.controlSize = 0
	switch {
	case !s.local.IsUnspecified() || !b.From.IsValid():
	case b.From == b.To.Addr() && (b.From == localhost || b.From == netip.IPv6Loopback()):
		// The only routes whose source is certain. Any other may change unseen.
	case b.From.Is4():
		info := s.addControl(unix.IPPROTO_IP, unix.IP_PKTINFO, unix.SizeofInet4Pktinfo)
		*(*unix.Inet4Pktinfo)(unsafe.Pointer(&info[0])) = unix.Inet4Pktinfo{Spec_dst: b.From.As4()}
	default:
		zone := b.From.Zone()
		if zone == "" {
			zone = b.To.Addr().Zone()
		}
		info := s.addControl(unix.IPPROTO_IPV6, unix.IPV6_PKTINFO, unix.SizeofInet6Pktinfo)
		*(*unix.Inet6Pktinfo)(unsafe.Pointer(&info[0])) = unix.Inet6Pktinfo{Addr: b.From.As16(), Ifindex: s.zones.index(zone)}
	}
	switch {
	case b.TOS == socket.tos:
		socket.otherTOS = max(socket.otherTOS-1, 0)
	case socket.otherTOS == tosLead:
		socket.setTOS(b.TOS)
	default:
		socket.otherTOS++
		o := tosOption(b.To.Addr().Is4(), b.TOS)
		binary.NativeEndian.PutUint32(s.addControl(o.level, o.name, 4), uint32(o.value))
	}
}

// addControl appends a control message, and returns the room for its value.
func (s *sender) addControl(level, kind, size int) []byte {
	room := (*[unsafe.Sizeof(s.control)]byte)(unsafe.Pointer(&s.control))[s.controlSize:]
	h := (*unix.Cmsghdr)(unsafe.Pointer(&room[0]))
	h.Level, h.Type = int32(level), int32(kind)
	h.SetLen(unix.CmsgLen(size))
	s.controlSize += unix.CmsgSpace(size)
	return room[unix.CmsgLen(0):][:size]
}

func (s *sender) setHeader(i int, data []byte) {
	h, iov := &s.headers[i], &s.iovs[i]
	iov.Base = unsafe.SliceData(data)
	iov.SetLen(len(data))
	h.Name, h.Namelen = (*byte)(unsafe.Pointer(&s.name)), s.nameSize
	h.Iov, h.Control = iov, (*byte)(unsafe.Pointer(&s.control))
	h.SetIovlen(1)
	h.SetControllen(s.controlSize)
}

func (s *sender) sendWhole(fd int, data []byte) (errno syscall.Errno) {
	if s.controlSize == 0 {
		_, _, errno = syscall.RawSyscall6(unix.SYS_SENDTO, uintptr(fd), uintptr(unsafe.Pointer(unsafe.SliceData(data))), uintptr(len(data)),
			unix.MSG_DONTWAIT, uintptr(unsafe.Pointer(&s.name)), uintptr(s.nameSize))
		return errno
	}
	s.setHeader(0, data)
	_, _, errno = syscall.RawSyscall(unix.SYS_SENDMSG, uintptr(fd), uintptr(unsafe.Pointer(&s.headers[0])), unix.MSG_DONTWAIT)
	return errno
}

func (s *sender) sendEach(fd int, b *Batch, size, count int) (sent int, errno syscall.Errno) {
	for i := range count {
		s.setHeader(i, b.segment(i, size))
	}
	// After a partial send, the next call reports the reason.
	for sent < count {
		n, _, errno := syscall.RawSyscall6(unix.SYS_SENDMMSG, uintptr(fd), uintptr(unsafe.Pointer(&s.headers[sent])),
			uintptr(count-sent), unix.MSG_DONTWAIT, 0, 0)
		if errno != 0 {
			return sent, errno
		}
		sent += int(n)
	}
	return sent, 0
}

// explain names the cause of a failed send. EINVAL has many, and GSO is given
// up only when the route, the source and the size are all in order.
func (s *sender) explain(errno syscall.Errno, b Batch) error {
	s.to, s.zones = netip.AddrPort{}, nil // an interface may have been replaced
	if !s.local.IsUnspecified() {
		b.From = s.local
	}
	size, count := b.shape()
	if !s.gso || count == 1 || (errno != unix.EINVAL && errno != unix.EIO) {
		return sendError(errno, b.From, b.To)
	}
	_, mtu, err := Route(b.To.Addr(), b.From)
	headers := 40 + 8
	if b.To.Addr().Is4() {
		headers = 20 + 8
	}
	switch {
	case errors.Is(err, ErrSourceGone), errors.Is(err, ErrUnreachable):
		return err
	case err == nil && headers+size > mtu:
		return sendError(unix.EMSGSIZE, b.From, b.To)
	case errno == unix.EIO || count <= plainSegments:
		s.gso = false
	}
	s.maxSegments = plainSegments
	return ErrOffloadRefused
}
