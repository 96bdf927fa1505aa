//go:build linux && amd64

package main

import (
	"io"
	"os"
	"syscall"
	"unsafe"
)

// A sock makes raw system calls on a nonblocking descriptor. With wait=poll it
// parks in the netpoller; otherwise the runtime never sees the descriptor.
type sock struct {
	fd    int
	file  *os.File
	conn  syscall.RawConn
	relax func()
}

func (r *run) sock(fd int) *sock {
	check(syscall.SetNonblock(fd, true))
	s := &sock{fd: fd, relax: r.relax()}
	if r.params["wait"] == "poll" {
		s.file = os.NewFile(uintptr(fd), "sock")
		s.conn = must(s.file.SyscallConn())
	}
	return s
}

func (s *sock) Close() error {
	if s.file != nil {
		return s.file.Close()
	}
	return syscall.Close(s.fd)
}

func (s *sock) try(trap uintptr, p unsafe.Pointer, n int) (int, syscall.Errno) {
	got, _, e := syscall.RawSyscall6(trap, uintptr(s.fd), uintptr(p), uintptr(n), 0, 0, 0)
	return int(got), e
}

// spin repeats a call until it does not return EAGAIN.
func (s *sock) spin(trap uintptr, p unsafe.Pointer, n int) int {
	for {
		got, e := s.try(trap, p, n)
		if e != syscall.EAGAIN {
			checkErrno(e)
			return got
		}
		s.relax()
	}
}

// recv is spin for reads, parking when wait=poll.
func (s *sock) recv(trap uintptr, p unsafe.Pointer, n int) int {
	if s.conn == nil {
		return s.spin(trap, p, n)
	}
	var got int
	var e syscall.Errno
	check(s.conn.Read(func(uintptr) bool { got, e = s.try(trap, p, n); return e != syscall.EAGAIN }))
	checkErrno(e)
	return got
}

func (s *sock) Read(b []byte) (int, error) {
	if n := s.recv(syscall.SYS_RECVFROM, unsafe.Pointer(&b[0]), len(b)); n > 0 {
		return n, nil
	}
	return 0, io.EOF
}

func (s *sock) Write(b []byte) (int, error) {
	for off := 0; off < len(b); {
		off += s.spin(syscall.SYS_SENDTO, unsafe.Pointer(&b[off]), len(b)-off)
	}
	return len(b), nil
}
