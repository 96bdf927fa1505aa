package pmem

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/internal/rdma"
)

// labelFile keeps the label of a served file.
type labelFile struct {
	path   string
	served *os.File
	label  label
	exists bool
	whole  bool // both its slots are, so either may be torn
}

// load adds to the label's doubt whatever has happened to the file since.
func (f *labelFile) load() error {
	b, err := os.ReadFile(f.path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	stored, whole, err := parseLabel(f.path, b)
	if err != nil {
		return err
	}
	now, err := stampOf(f.served)
	f.label, f.exists, f.whole = stored.label, true, whole
	f.label.Doubt = max(f.label.Doubt, stored.File.judge(now))
	f.label.Late = min(f.label.Late+stored.File.lateness(now), maxDelay)
	return err
}

// restamp records the present state of a file that has a label.
func (f *labelFile) restamp(closed bool) error {
	if !f.exists {
		return nil
	}
	return f.save(f.label, closed)
}

// save replaces the label durably, and whole or not at all.
func (f *labelFile) save(l label, closed bool) error {
	now, err := stampOf(f.served)
	now.Saved = max(time.Now().UnixNano(), now.Modified) // a file server's clock may be ahead
	if now.Closed = closed; err == nil {
		err = f.write(encodeSlot(l, now))
	}
	if f.whole = err == nil; err != nil {
		return rdma.Errorf(ErrStorage, "saving the mirror's label: %w", err)
	}
	f.label, f.exists = l, true
	return nil
}

func (f *labelFile) write(slot []byte) error {
	if f.whole {
		if err := writeSlots(f.path, 0, slot); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	err := writeSlots(f.path+".new", os.O_CREATE|os.O_TRUNC, slot)
	if err == nil {
		err = os.Rename(f.path+".new", f.path)
	}
	if err == nil {
		err = syncParent(f.path)
	}
	return err
}

// writeSlots does the first slot last, as that is the one that counts.
func writeSlots(path string, flags int, slot []byte) error {
	f, err := os.OpenFile(path, os.O_WRONLY|unix.O_DSYNC|flags, 0o600)
	if err != nil {
		return err
	}
	if _, err = f.WriteAt(slot, slotSize); err == nil {
		_, err = f.WriteAt(slot, 0)
	}
	return errors.Join(err, f.Close())
}

func stampOf(f *os.File) (stamp, error) {
	var s unix.Statx_t
	err := unix.Statx(int(f.Fd()), "", unix.AT_EMPTY_PATH, unix.STATX_BASIC_STATS|unix.STATX_BTIME, &s)
	nanoseconds := func(t unix.StatxTimestamp) int64 { return t.Sec*1e9 + int64(t.Nsec) }
	return stamp{Inode: s.Ino, Size: s.Size, Born: nanoseconds(s.Btime), Modified: nanoseconds(s.Mtime), Changed: nanoseconds(s.Ctime)},
		os.NewSyscallError("statx", err)
}

func syncParent(path string) error {
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}
