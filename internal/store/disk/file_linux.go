package disk

import (
	"errors"
	"os"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// vectorFile moves all the parts in one system call. When that does only some
// of the work, the plain way finds out why.
type vectorFile struct {
	plainFile
	fd int
}

func newOSFile(f *os.File) File { return vectorFile{plainFile{f}, int(f.Fd())} }

func total(parts [][]byte) (n int) {
	for _, part := range parts {
		n += len(part)
	}
	return n
}

func (f vectorFile) Read(parts [][]byte, offset int64, wait bool) (int, error) {
	if !wait {
		return f.readCached(parts, offset)
	}
	if n, _ := unix.Preadv(f.fd, parts, offset); n == total(parts) {
		return n, nil
	}
	return f.plainFile.Read(parts, offset, wait)
}

var iovecs = sync.Pool{New: func() any { return new([]unix.Iovec) }}

// readCached goes behind the scheduler's back, which it may since it does not
// block. An ordinary call wakes the runtime's monitor thread, which costs more.
func (f vectorFile) readCached(parts [][]byte, offset int64) (int, error) {
	list := iovecs.Get().(*[]unix.Iovec)
	defer iovecs.Put(list)
	*list = (*list)[:0]
	for _, part := range parts {
		vector := unix.Iovec{Base: unsafe.SliceData(part)}
		vector.SetLen(len(part))
		*list = append(*list, vector)
	}
	n, _, errno := unix.RawSyscall6(unix.SYS_PREADV2, uintptr(f.fd), uintptr(unsafe.Pointer(unsafe.SliceData(*list))), uintptr(len(parts)),
		uintptr(offset), uintptr(offset>>32), unix.RWF_NOWAIT) // 64-bit kernels ignore the high half
	if errno != 0 || int(n) != total(parts) {
		return 0, ErrWouldWait
	}
	return int(n), nil
}

func (f vectorFile) Write(parts [][]byte, offset int64) error {
	if n, _ := unix.Pwritev(f.fd, parts, offset); n == total(parts) {
		return nil
	}
	return f.plainFile.Write(parts, offset)
}

func (f vectorFile) uncache(length int64) {
	_ = unix.Fadvise(f.fd, 0, length, unix.FADV_DONTNEED) // it is only advice
}

func (f vectorFile) Sync() error {
	for {
		if err := unix.Fdatasync(f.fd); !errors.Is(err, unix.EINTR) {
			return os.NewSyscallError("fdatasync", err)
		}
	}
}
