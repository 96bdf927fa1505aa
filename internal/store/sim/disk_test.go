package sim

import (
	"errors"
	"io/fs"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/internal/store/disk"
	"github.com/farwire/farwire/internal/store/slot"
)

const driveSize = 1 << 30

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
	failSync bool  // the next one
	read     int64 // bytes

	id         slot.DiskID // once a node has opened it
	syncFailed bool
	misreads   int                    // how many reads in 100 fail
	harmed     map[slot.ExtentID]bool // while they were open
	backup     map[string]image
	everSynced map[slot.Place]bool // whatever became of them since
}

func newDrive(d *dice) *drive {
	return &drive{dice: d, names: map[string]*inode{}, journal: []map[string]*inode{{}}, size: driveSize, syncTime: time.Millisecond, harmed: map[slot.ExtentID]bool{}, everSynced: map[slot.Place]bool{}}
}

func (d *drive) set(change func(*drive)) {
	d.mu.Lock()
	defer d.mu.Unlock()
	change(d)
}

func (d *drive) powerCut() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.names = maps.Clone(d.journal[d.n(len(d.journal))])
	d.journal = []map[string]*inode{maps.Clone(d.names)}
	for _, name := range slices.Sorted(maps.Keys(d.names)) {
		d.names[name].powerCut(d.dice)
	}
}

// backUp copies the directory as it is at one instant.
func (d *drive) backUp() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.backup = map[string]image{}
	for name, f := range d.names {
		d.backup[name] = f.data.clone()
	}
}

// restore puts the backup in the directory's place. No node may be running.
func (d *drive) restore() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.names = map[string]*inode{}
	for name, old := range d.backup {
		d.names[name] = &inode{data: old.clone(), synced: old.clone()}
	}
	d.journal = []map[string]*inode{maps.Clone(d.names)}
}

// extentOf returns zero for a file that is no extent.
func extentOf(name string) slot.ExtentID {
	digits, kind, _ := strings.Cut(name, ".")
	if kind != "extent" && kind != "fenced" {
		return 0
	}
	id, _ := strconv.ParseUint(digits, 10, 64)
	return slot.ExtentID(id)
}

// extents returns the names of the extent files, in order.
func (d *drive) extents() []string {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.DeleteFunc(slices.Sorted(maps.Keys(d.names)), func(name string) bool { return extentOf(name) == 0 })
}

func (d *drive) extentBytes() (total int) {
	names := d.extents()
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, name := range names {
		if f := d.names[name]; f != nil {
			total += f.data.size
		}
	}
	return total
}

// rot flips a bit at an offset, or anywhere if that is negative.
func (d *drive) rot(name string, offset int) {
	d.spoil(name, offset, func(p *page, at int) { p.bytes[at] ^= 4 })
}

// lose makes a page unreadable until all of it is written again.
func (d *drive) lose(name string, offset int) {
	d.spoil(name, offset, func(p *page, _ int) { p.unreadable = true })
}

func (d *drive) spoil(name string, offset int, change func(p *page, at int)) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if f := d.names[name]; f != nil && f.data.size > max(offset, 0) {
		if offset < 0 {
			offset = d.n(f.data.size)
		}
		change(f.data.edit(offset/pageSize), offset%pageSize)
		if offset < f.synced.size {
			change(f.synced.edit(offset/pageSize), offset%pageSize)
		}
	}
}

func (d *drive) usedLocked() (used int64) {
	for _, f := range d.names {
		used += int64(f.data.size)
	}
	return used
}

func (d *drive) freeLocked() int64 { return max(d.size-d.taken-d.usedLocked(), 0) }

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
			sizes[name] = int64(f.data.size)
		}
		return nil
	})
}

func (m mount) Open(name string, create bool) (disk.File, error) {
	h := handle{mount: m, extent: extentOf(name)}
	err := m.do(func() error {
		if m.names[name] == nil && create {
			m.names[name] = new(inode)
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

func (m mount) sync(op func(failed bool)) error {
	var takes time.Duration
	m.set(func(d *drive) { takes = d.syncTime })
	time.Sleep(takes/2 + m.duration(takes))
	return m.do(func() error {
		if op(m.failSync); m.failSync {
			m.failSync, m.syncFailed = false, true
			return syscall.EIO
		}
		return nil
	})
}

func (m mount) Sync() error {
	return m.sync(func(failed bool) {
		if !failed {
			m.journal = m.journal[len(m.journal)-1:]
		}
	})
}

func (m mount) Space() (total, free int64, err error) {
	err = m.do(func() error { total, free = m.size, m.freeLocked(); return nil })
	return total, free, err
}

type handle struct {
	mount
	*inode
	extent slot.ExtentID
}

func (h handle) Read(parts [][]byte, offset int64, wait bool) (n int, err error) {
	if !wait && h.n(4) == 0 {
		return 0, disk.ErrWouldWait
	}
	err = h.do(func() (err error) {
		if h.misreads > 0 && h.n(100) < h.misreads {
			return syscall.EIO
		}
		for i := 0; i < len(parts) && err == nil; i++ {
			var got int
			got, err = h.data.read(parts[i], int(offset)+n)
			n += got
		}
		h.read += int64(n)
		return err
	})
	return n, err
}

// Write stores as much as there is room for.
func (h handle) Write(parts [][]byte, offset int64) error {
	return h.do(func() error {
		size := 0
		for _, part := range parts {
			size += len(part)
		}
		all := call.Heap{}.Get(size)[:0]
		defer call.Heap{}.Put(all)
		for _, part := range parts {
			all = append(all, part...)
		}
		room := max(int64(h.data.size)+h.freeLocked()-offset, 0)
		if h.write(all[:min(int64(size), room)], int(offset)); room < int64(size) {
			return syscall.ENOSPC
		}
		return nil
	})
}

func (h handle) Truncate(size int64) error {
	return h.do(func() error { h.truncate(int(size)); return nil })
}

func (h handle) Sync() error {
	return h.sync(func(failed bool) {
		for i := 0; i < len(h.dirty) && h.extent != 0 && !failed; i++ {
			h.everSynced[slot.At(h.extent, h.dirty[i])] = true
		}
		h.flush(failed)
	})
}

func (handle) Close() error { return nil }
