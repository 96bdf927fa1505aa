// Package disk keeps a node's copies of extents, one file each. It stores and
// syncs slots, and leaves checking them to its callers.
package disk

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/farwire/farwire/internal/store/slot"
	"github.com/farwire/farwire/internal/store/wait"
)

// Kinds of error, for errors.Is.
var (
	ErrMissing = errors.New("it has no copy of the extent")
	ErrFenced  = errors.New("the extent has been fenced")
	ErrFull    = errors.New("its disk is full")
	ErrFailed  = errors.New("its disk has failed")
)

const (
	openSuffix   = ".extent"
	fencedSuffix = ".fenced"
	maxOpenFiles = 512
	nameLocks    = 64
)

// Disk is safe for concurrent use.
type Disk struct {
	dir       Dir
	label     Label
	capacity  int64
	failed    chan struct{}
	ballasted atomic.Bool
	// One is held while an extent's file is made, renamed or removed.
	naming [nameLocks]wait.Places

	mu      sync.Mutex
	settled sync.Cond // a write or a sync has ended
	files   map[slot.ExtentID]*file
	open    map[*file]bool
	used    int64
	failure error
}

// file is guarded by the disk's lock.
type file struct {
	name   string
	size   int64
	fenced bool
	handle File // nil while closed
	users  int

	appending    int
	syncing      bool
	asked, acked uint64 // how many syncs were wanted, and have been covered
}

// Open takes a directory of the cluster, or labels an empty one. It lets
// extents take capacity bytes, or the whole file system if that is zero.
func Open(dir Dir, cluster string, capacity int64) (*Disk, error) {
	label, err := ReadLabel(dir)
	switch {
	case err != nil:
	case label.ID == 0:
		label = newLabel(cluster)
		err = WriteNote(dir, labelName, label)
	case label.Cluster != cluster:
		err = fmt.Errorf("%w: it belongs to cluster %s, and etcd holds cluster %s; check --etcd and --dir", ErrRefused, label.Cluster, cluster)
	case label.Failure != "":
		err = fmt.Errorf("%w (%s); replace the disk, or empty the directory", ErrFailed, label.Failure)
	}
	if err != nil {
		return nil, err
	}
	d := &Disk{dir: dir, label: label, capacity: capacity, failed: make(chan struct{}), open: map[*file]bool{}}
	d.settled.L = &d.mu
	for i := range d.naming {
		d.naming[i] = make(wait.Places, 1)
	}
	if d.files, err = listExtents(dir); err != nil {
		return nil, err
	}
	for _, f := range d.files {
		d.used += f.size
	}
	if label.Format < Format { // its files stay as they are, and it gains a journal
		d.label.Format = Format
		if err := d.withRoom(func() error { return WriteNote(dir, labelName, d.label) }); err != nil {
			return nil, err
		}
	}
	d.KeepBallast()
	// The last process may have died between changing a name and syncing it.
	return d, dir.Sync()
}

func listExtents(dir Dir) (map[slot.ExtentID]*file, error) {
	names, err := dir.List()
	files := map[slot.ExtentID]*file{}
	for name, size := range names {
		digits, fenced := strings.CutSuffix(name, fencedSuffix)
		id, err := strconv.ParseUint(strings.TrimSuffix(digits, openSuffix), 10, 64)
		if err == nil && name == fileName(slot.ExtentID(id), fenced) {
			files[slot.ExtentID(id)] = &file{name: name, size: size, fenced: fenced}
		}
	}
	return files, err
}

// Written lists in order the extents of a directory that hold anything.
func Written(dir Dir) ([]slot.ExtentID, error) {
	files, err := listExtents(dir)
	maps.DeleteFunc(files, func(_ slot.ExtentID, f *file) bool { return f.size == 0 })
	return slices.Sorted(maps.Keys(files)), err
}

func fileName(id slot.ExtentID, fenced bool) string {
	if fenced {
		return fmt.Sprintf("%012d%s", id, fencedSuffix)
	}
	return fmt.Sprintf("%012d%s", id, openSuffix)
}

// ID returns the disk's ID.
func (d *Disk) ID() slot.DiskID { return d.label.ID }

// Close closes the files, which nobody may be using.
func (d *Disk) Close() {
	d.mu.Lock()
	defer d.mu.Unlock()
	for f := range d.open {
		d.closeLocked(f)
	}
}

// Extents lists the disk's extents in order.
func (d *Disk) Extents() []slot.ExtentID {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Sorted(maps.Keys(d.files))
}

// Size returns the bytes in an extent's file, and whether there is one.
func (d *Disk) Size(id slot.ExtentID) (int64, bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if f := d.files[id]; f != nil {
		return f.size, true
	}
	return 0, false
}

// Failed is closed when the disk is taken out. It then serves only reads.
func (d *Disk) Failed() <-chan struct{} { return d.failed }

// Err returns why the disk was taken out.
func (d *Disk) Err() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.failure
}

// check takes the disk out for good if err is not nil. After a failed sync the
// kernel may show data that it has dropped, and let later syncs succeed.
func (d *Disk) check(err error) error {
	if err == nil {
		return nil
	}
	d.mu.Lock()
	first := d.failure == nil
	if first {
		d.failure = fmt.Errorf("%w: %w", ErrFailed, err)
	}
	d.mu.Unlock()
	if first {
		label := d.label
		label.Failure = err.Error()
		_ = WriteNote(d.dir, labelName, label) // a failing disk may not take it; etcd is told too
		close(d.failed)
	}
	return d.Err()
}

func (d *Disk) acquire(id slot.ExtentID) (*file, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	f := d.files[id]
	if f == nil {
		return nil, ErrMissing
	}
	if f.handle == nil {
		for other := range d.open {
			if len(d.open) < maxOpenFiles {
				break
			}
			if other.users == 0 {
				d.closeLocked(other)
			}
		}
		handle, err := d.dir.Open(f.name, false)
		if err != nil {
			return nil, d.vanishedLocked(id, err)
		}
		f.handle, d.open[f] = handle, true
	}
	f.users++
	return f, nil
}

func (d *Disk) release(f *file) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if f.users--; f.users == 0 {
		d.settled.Broadcast()
	}
}

func (d *Disk) closeLocked(f *file) {
	if f.handle != nil {
		f.handle.Close()
		f.handle = nil
		delete(d.open, f)
	}
}

// lockName returns the function that unlocks.
func (d *Disk) lockName(ctx context.Context, id slot.ExtentID) (func(), error) {
	lock := d.naming[id%nameLocks]
	if err := lock.Take(ctx); err != nil {
		return nil, err
	}
	if err := d.Err(); err != nil {
		lock.Leave()
		return nil, err
	}
	return lock.Leave, nil
}
