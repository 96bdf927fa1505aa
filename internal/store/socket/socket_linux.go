package socket

import (
	"io"
	"net"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Socket makes its system calls behind the scheduler's back, which it may since
// they never block. An ordinary call wakes the runtime's monitor thread, and
// that costs more than a small request does. One goroutine may read at a time,
// and one write.
type Socket struct {
	raw syscall.RawConn

	// The callbacks are made once and work through fields, so as not to allocate.
	readOnce, writeOnce func(fd uintptr) bool
	into                []byte
	read, written       uintptr
	readErr             syscall.Errno
	vectors             []unix.Iovec
}

// New returns nil unless conn is a bare socket.
func New(conn net.Conn) *Socket {
	bare, ok := conn.(syscall.Conn)
	if !ok {
		return nil
	}
	raw, err := bare.SyscallConn()
	if err != nil {
		return nil
	}
	s := &Socket{raw: raw}
	s.readOnce = func(fd uintptr) bool {
		s.read, _, s.readErr = unix.RawSyscall(unix.SYS_READ, fd, uintptr(unsafe.Pointer(&s.into[0])), uintptr(len(s.into)))
		return s.readErr != unix.EAGAIN
	}
	s.writeOnce = func(fd uintptr) bool {
		if n, _, errno := unix.RawSyscall(unix.SYS_WRITEV, fd, uintptr(unsafe.Pointer(&s.vectors[0])), uintptr(len(s.vectors))); errno == 0 {
			s.written = n
		}
		return true
	}
	return s
}

// Read is that of the connection. p must not be empty.
func (s *Socket) Read(p []byte) (int, error) {
	s.into = p
	switch err := s.raw.Read(s.readOnce); {
	case err != nil:
		return 0, err
	case s.readErr != 0:
		return 0, os.NewSyscallError("read", s.readErr)
	case s.read == 0:
		return 0, io.EOF
	}
	return int(s.read), nil
}

// WriteSome writes without waiting, and returns the rest. A failure leaves all,
// for an ordinary write to report. No part may be empty.
func (s *Socket) WriteSome(parts net.Buffers) net.Buffers {
	s.vectors, s.written = s.vectors[:0], 0
	for _, part := range parts {
		vector := unix.Iovec{Base: &part[0]}
		vector.SetLen(len(part))
		s.vectors = append(s.vectors, vector)
	}
	if len(parts) == 0 || s.raw.Write(s.writeOnce) != nil {
		return parts
	}
	for n := int(s.written); n > 0; parts = parts[1:] {
		if n < len(parts[0]) {
			parts[0] = parts[0][n:]
			break
		}
		n -= len(parts[0])
	}
	return parts
}
