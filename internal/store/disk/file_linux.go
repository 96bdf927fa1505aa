package disk

import (
	"errors"
	"os"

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
		n, err := unix.Preadv2(f.fd, parts, offset, unix.RWF_NOWAIT)
		if n == total(parts) {
			return n, nil
		}
		if err == nil || errors.Is(err, unix.EAGAIN) {
			return 0, ErrWouldWait
		}
	}
	if n, _ := unix.Preadv(f.fd, parts, offset); n == total(parts) {
		return n, nil
	}
	return f.plainFile.Read(parts, offset, wait)
}

func (f vectorFile) Write(parts [][]byte, offset int64) error {
	if n, _ := unix.Pwritev(f.fd, parts, offset); n == total(parts) {
		return nil
	}
	return f.plainFile.Write(parts, offset)
}

func (f vectorFile) Sync() error {
	for {
		if err := unix.Fdatasync(f.fd); !errors.Is(err, unix.EINTR) {
			return os.NewSyscallError("fdatasync", err)
		}
	}
}
