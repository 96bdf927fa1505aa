package roce

import (
	"errors"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/internal/rdma"
)

// mapFrom is the size from which memory is mapped: the garbage collector would
// count a large region in full, touched or not.
const mapFrom = 1 << 20

func allocate(size int) (buf []byte, free func() error, err error) {
	if size < mapFrom {
		return heapAllocate(size), nil, nil
	}
	buf, err = unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	if err != nil {
		return nil, nil, rdma.Errorf(rdma.ErrLimit, "the host cannot give %d bytes of memory: %w", size, err)
	}
	return buf, func() error { return unix.Munmap(buf) }, nil
}

// probeMemory reports whether data is mapped, and writable if need be, without
// risking a fault.
func probeMemory(data []byte, write bool) bool {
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
