package sim

import (
	"errors"
	"io/fs"
	"maps"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/farwire/farwire/internal/store/disk"
)

const sector = 512

// drive is a file system on a device. At a power cut each unsynced sector is
// either old or new, a file has any length that it has had since its last sync
// or one between, and only the first few unsynced changes of names survive.
type drive struct {
	*dice

	mu       sync.Mutex
	names    map[string]*inode
	journal  []map[string]*inode // the names at the last sync, and after each change since
	size     int64
	taken    int64 // by something other than the store
	syncTime time.Duration
	failSync bool
	read     int64 // bytes
}

type inode struct {
	data, synced []byte
	dirty        map[int]bool // sectors
}

func newDrive(d *dice) *drive {
	return &drive{dice: d, names: map[string]*inode{}, journal: []map[string]*inode{{}}, size: 1 << 30, syncTime: time.Millisecond}
}

func (d *drive) set(change func(*drive)) {
	d.mu.Lock()
	defer d.mu.Unlock()
	change(d)
}

func resize(b []byte, size int) []byte {
	return append(b[:min(len(b), size)], make([]byte, max(size-len(b), 0))...)
}

func (f *inode) flush(size int, lands func() bool) {
	f.synced = resize(f.synced, size)
	for _, s := range slices.Sorted(maps.Keys(f.dirty)) {
		if end := min((s+1)*sector, size, len(f.data)); s*sector < end && lands() {
			copy(f.synced[s*sector:], f.data[s*sector:end])
		}
	}
	clear(f.dirty)
}

func (d *drive) powerCut() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.names = maps.Clone(d.journal[d.n(len(d.journal))])
	d.journal = []map[string]*inode{maps.Clone(d.names)}
	for _, f := range d.names {
		short, long := min(len(f.data), len(f.synced)), max(len(f.data), len(f.synced))
		odds := []int{0, 90, 100}[d.n(3)]
		f.flush([]int{short, long, short + d.n(long-short+1)}[d.n(3)], func() bool { return d.n(100) < odds })
		f.data = slices.Clone(f.synced)
	}
}

// extents returns the names of the extent files, in order.
func (d *drive) extents() []string {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.DeleteFunc(slices.Sorted(maps.Keys(d.names)), func(name string) bool { return !strings.HasPrefix(name, "0") })
}

func (d *drive) extentBytes() (total int) {
	names := d.extents()
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, name := range names {
		if f := d.names[name]; f != nil {
			total += len(f.data)
		}
	}
	return total
}

// rot flips a bit at an offset, or anywhere if that is negative.
func (d *drive) rot(name string, offset int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if f := d.names[name]; f != nil && len(f.data) > max(offset, 0) {
		if offset < 0 {
			offset = d.n(len(f.data))
		}
		f.data[offset] ^= 4
		if offset < len(f.synced) {
			f.synced[offset] = f.data[offset]
		}
	}
}

func (d *drive) freeLocked() int64 {
	free := d.size - d.taken
	for _, f := range d.names {
		free -= int64(len(f.data))
	}
	return max(free, 0)
}

// mount is a drive as one process sees it.
type mount struct {
	*drive
	process *process
}

var errDead = errors.New("the process is dead")

func (m mount) do(op func() error) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.process.dead() {
		return errDead
	}
	return op()
}

func (m mount) rename(op func() error) error {
	return m.do(func() error {
		defer func() { m.journal = append(m.journal, maps.Clone(m.names)) }()
		return op()
	})
}

func (m mount) List() (sizes map[string]int64, err error) {
	sizes = map[string]int64{}
	return sizes, m.do(func() error {
		for name, f := range m.names {
			sizes[name] = int64(len(f.data))
		}
		return nil
	})
}

func (m mount) Open(name string, create bool) (disk.File, error) {
	h := handle{mount: m}
	err := m.do(func() error {
		if m.names[name] == nil && create {
			m.names[name] = &inode{dirty: map[int]bool{}}
			m.journal = append(m.journal, maps.Clone(m.names))
		}
		if h.inode = m.names[name]; h.inode == nil {
			return fs.ErrNotExist
		}
		return nil
	})
	return h, err
}

func (m mount) Rename(from, to string) error {
	return m.rename(func() error {
		if m.names[from] == nil {
			return fs.ErrNotExist
		}
		m.names[to] = m.names[from]
		delete(m.names, from)
		return nil
	})
}

func (m mount) Remove(name string) error {
	return m.rename(func() error {
		if m.names[name] == nil {
			return fs.ErrNotExist
		}
		delete(m.names, name)
		return nil
	})
}

func (m mount) sync(op func()) error {
	var takes time.Duration
	m.set(func(d *drive) { takes = d.syncTime })
	time.Sleep(takes/2 + m.duration(takes))
	return m.do(func() error {
		if m.failSync {
			m.failSync = false
			return syscall.EIO
		}
		op()
		return nil
	})
}

func (m mount) Sync() error {
	return m.sync(func() { m.journal = m.journal[len(m.journal)-1:] })
}

func (m mount) Space() (total, free int64, err error) {
	err = m.do(func() error { total, free = m.size, m.freeLocked(); return nil })
	return total, free, err
}

type handle struct {
	mount
	*inode
}

func (h handle) Read(parts [][]byte, offset int64, wait bool) (n int, err error) {
	if !wait && h.n(4) == 0 {
		return 0, disk.ErrWouldWait
	}
	err = h.do(func() error {
		for _, part := range parts {
			n += copy(part, h.data[min(int(offset)+n, len(h.data)):])
		}
		h.read += int64(n)
		return nil
	})
	return n, err
}

func (h handle) Write(parts [][]byte, offset int64) error {
	return h.do(func() error {
		start, end := int(offset), int(offset)
		for _, part := range parts {
			end += len(part)
		}
		if int64(end-len(h.data)) > h.freeLocked() {
			return syscall.ENOSPC
		}
		h.data = resize(h.data, max(end, len(h.data)))
		for s := start / sector; s*sector < end; s++ {
			h.dirty[s] = true
		}
		for _, part := range parts {
			start += copy(h.data[start:], part)
		}
		return nil
	})
}

func (h handle) Truncate(size int64) error {
	return h.do(func() error { h.data = resize(h.data, int(size)); return nil })
}

func (h handle) Sync() error {
	return h.sync(func() { h.flush(len(h.data), func() bool { return true }) })
}

func (handle) Close() error { return nil }
