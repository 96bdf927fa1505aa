package soft

import (
	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/internal/host/pages"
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

var probeMemory = pages.Probe
