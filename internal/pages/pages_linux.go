// Package pages asks the kernel about this process's memory.
package pages

import (
	"errors"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Probe reports whether data is mapped, and writable if need be, without
// risking a fault.
func Probe(data []byte, write bool) bool {
	advice := unix.MADV_POPULATE_READ
	if write {
		advice = unix.MADV_POPULATE_WRITE
	}
	start := uintptr(unsafe.Pointer(unsafe.SliceData(data)))
	into := start % uintptr(os.Getpagesize())
	_, _, errno := unix.Syscall(unix.SYS_MADVISE, start-into, into+uintptr(len(data)), uintptr(advice))
	if errors.Is(errno, unix.EINVAL) && !canPopulate() {
		// Before Linux 5.14 we can tell only whether it is mapped.
		_, _, errno = unix.Syscall(unix.SYS_MADVISE, start-into, into+uintptr(len(data)), unix.MADV_WILLNEED)
	}
	return errno == 0
}

func canPopulate() bool {
	_, _, errno := unix.Syscall(unix.SYS_MADVISE, 0, 0, unix.MADV_POPULATE_READ)
	return errno == 0
}
