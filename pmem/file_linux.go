package pmem

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/verbs"
)

// openFile locks, reserves and maps a file. If it fails, the file is as it was.
func openFile(path string, size int64) (*storage, error) {
	if err := checkSize(size); err != nil {
		return nil, err
	}
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	created := errors.Is(err, fs.ErrNotExist)
	if created && size == 0 {
		return nil, invalid("%s does not exist; give a size to create it", path)
	} else if created {
		f, err = os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	}
	if err != nil {
		return nil, err
	}
	size, empty, err := claim(f, size)
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	s, err := prepare(f, size, empty)
	switch {
	case err == nil:
		return s, nil
	case created:
		err = errors.Join(err, os.Remove(path))
	case empty:
		err = errors.Join(err, f.Truncate(0))
	}
	return nil, errors.Join(err, f.Close())
}

func checkSize(size int64) error {
	const limit int64 = min(maxSize, math.MaxInt)
	if size < 0 || size > limit {
		return invalid("the size is %d; allowed: 1 to %d", size, limit)
	}
	return nil
}

// claim locks the file, and returns the size to serve.
func claim(f *os.File, want int64) (size int64, empty bool, err error) {
	if err := unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		return 0, false, rdma.Errorf(verbs.ErrBusy, "another server is already serving %s; stop it first", f.Name())
	} else if err != nil {
		return 0, false, fmt.Errorf("locking %s: %w", f.Name(), err)
	}
	info, err := f.Stat()
	if err != nil {
		return 0, false, err
	}
	size, empty = cmp.Or(want, info.Size()), info.Size() == 0
	switch {
	case !info.Mode().IsRegular():
		err = invalid("%s is not a regular file", f.Name())
	case size == 0:
		err = invalid("%s is empty; give a size", f.Name())
	case !empty && size != info.Size():
		err = invalid("%s has %d bytes, not %d; give its own size, or name another file", f.Name(), info.Size(), size)
	default:
		err = checkSize(size)
	}
	return size, empty, err
}

func prepare(f *os.File, size int64, empty bool) (*storage, error) {
	path, err := filepath.EvalSymlinks(f.Name())
	if err == nil {
		path, err = filepath.Abs(path)
	}
	if err != nil {
		return nil, err
	}
	labels := &labelFile{path: path + labelSuffix, served: f}
	if !empty {
		if err = labels.load(); err == nil {
			err = labels.restamp(false) // before reserve changes the file's times
		}
	} else if err = os.Remove(labels.path); err == nil || errors.Is(err, fs.ErrNotExist) {
		// The label of a lost file must never vouch for this blank one.
		err = syncParent(path)
		overwriteInPlace(f)
	}
	if err != nil {
		return nil, err
	}
	var host unix.Statfs_t
	if err = unix.Fstatfs(int(f.Fd()), &host); err == nil {
		err = reserve(f, size, &host)
	}
	if err != nil {
		return nil, fmt.Errorf("reserving %d bytes for %s: %w", size, f.Name(), err)
	}
	if err := labels.restamp(false); err != nil {
		return nil, err
	}
	s := &storage{label: labels.label}
	if err := s.mapFile(f, int(size), &host); err != nil {
		return nil, fmt.Errorf("mapping %s: %w", f.Name(), err)
	}
	w, err := newWatch(f, path, int(size))
	if err != nil {
		return nil, errors.Join(fmt.Errorf("watching %s: %w", f.Name(), err), unix.Munmap(s.data))
	}
	s.watcher = w
	s.saveLabel = func(l label) error {
		if err := w.checkPath(); err != nil {
			return rdma.Errorf(ErrStorage, "%w", err) // the label there may be another server's by now
		}
		return labels.save(l, false)
	}
	s.close = func(sound bool) error {
		err := errors.Join(unix.Munmap(s.data), f.Sync())
		if err == nil && sound && w.inspect(true) == nil {
			err = labels.restamp(true)
		}
		return errors.Join(err, w.close(), f.Close())
	}
	return s, nil
}

// overwriteInPlace keeps Btrfs from needing new blocks for each write. Other file
// systems refuse the flag.
func overwriteInPlace(f *os.File) {
	const noCopyOnWrite = 0x00800000
	if flags, err := unix.IoctlGetUint32(int(f.Fd()), unix.FS_IOC_GETFLAGS); err == nil {
		_ = unix.IoctlSetPointerInt(int(f.Fd()), unix.FS_IOC_SETFLAGS, int(flags|noCopyOnWrite))
	}
}

// reserve gives the file all its blocks, durably.
func reserve(f *os.File, size int64, host *unix.Statfs_t) error {
	var file unix.Stat_t
	if err := unix.Fstat(int(f.Fd()), &file); err != nil {
		return err
	}
	// A failing fallocate would first fill the disk, to everyone's harm.
	if free := host.Bavail * uint64(host.Bsize); host.Blocks > 0 && uint64(max(size-file.Blocks*512, 0)) > free {
		return fmt.Errorf("%w: only %d bytes are free", unix.ENOSPC, free)
	}
	err := error(unix.EINTR)
	for errors.Is(err, unix.EINTR) {
		err = unix.Fallocate(int(f.Fd()), 0, 0, size)
	}
	if errors.Is(err, unix.EOPNOTSUPP) {
		if err = f.Truncate(size); err == nil && file.Blocks*512 < size {
			_, err = io.Copy(io.NewOffsetWriter(f, 0), io.NewSectionReader(f, 0, size))
		}
	}
	if err != nil {
		return err
	}
	return f.Sync()
}

func (s *storage) mapFile(f *os.File, size int, host *unix.Statfs_t) (err error) {
	const protection = unix.PROT_READ | unix.PROT_WRITE
	fd := int(f.Fd())
	s.sync = s.syncPages
	if s.data, err = unix.Mmap(fd, 0, size, protection, unix.MAP_SHARED_VALIDATE|unix.MAP_SYNC); err == nil {
		if s.medium = MediumDAX; writeBack != nil {
			s.sync = func(offset, length int) error { writeBack(s.data[offset : offset+length]); return nil }
		}
		return nil
	}
	if s.data, err = unix.Mmap(fd, 0, size, protection, unix.MAP_SHARED); err != nil {
		return err
	}
	if kind := uint32(host.Type); kind == unix.TMPFS_MAGIC || kind == unix.RAMFS_MAGIC {
		s.medium, s.sync = MediumMemory, func(int, int) error { return nil } // nothing lies behind the pages
		return nil
	}
	s.medium = MediumDisk
	// After a failed sync the cache holds pages that look clean but are not on disk.
	_ = unix.Fadvise(fd, 0, 0, unix.FADV_DONTNEED)
	// Read-ahead makes large folios, and a small write would then sync a whole one.
	_ = unix.Madvise(s.data, unix.MADV_RANDOM)
	return nil
}

// writeBack sends the cache lines of some bytes to memory. It is nil on processors
// where that is left to the kernel.
var writeBack func(data []byte)

func (s *storage) syncPages(offset, length int) error {
	start := offset - offset%os.Getpagesize()
	return os.NewSyscallError("msync", unix.Msync(s.data[start:offset+length], unix.MS_SYNC))
}
