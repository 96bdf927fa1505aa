package disk

import (
	"errors"
	"syscall"
)

// The ballast is given up when something else has filled the file system, so
// that trims can still be logged.
const (
	ballastName = "ballast"
	ballastSize = 1 << 20
)

// Space is in bytes.
type Space struct {
	Total, Free, Used int64
	// Reserve is kept for trims, checkpoints and garbage collection.
	Reserve int64
}

// Low reports whether the disk should be given no new data.
func (s Space) Low() bool { return s.Free < s.Reserve }

// Space reports a disk that cannot be measured as full.
func (d *Disk) Space() Space {
	var s Space
	if total, free, err := d.dir.Space(); err == nil {
		s.Total, s.Free = total, free
	}
	d.mu.Lock()
	s.Used = d.used
	d.mu.Unlock()
	if d.capacity > 0 {
		s.Total, s.Free = min(s.Total, d.capacity), min(s.Free, max(d.capacity-s.Used, 0))
	}
	s.Reserve = max(min(s.Total/16, 1<<30), min(s.Total/4, 64<<20), 1)
	return s
}

// withRoom runs a change again without the ballast if there is no room for it.
func (d *Disk) withRoom(change func() error) error {
	isFull := func(err error) bool { return errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) }
	err := change()
	if isFull(err) && d.dir.Remove(ballastName) == nil {
		err = change()
	}
	if isFull(err) {
		return ErrFull
	}
	return err
}

// KeepBallast puts the ballast back if there is room. The disk works without it.
func (d *Disk) KeepBallast() {
	if d.Space().Low() {
		return
	}
	f, err := d.dir.Open(ballastName, true)
	if err != nil {
		return
	}
	defer f.Close()
	if n, _ := f.Read([][]byte{{0}}, ballastSize-1, true); n == 0 {
		_ = f.Write([][]byte{make([]byte, ballastSize)}, 0)
	}
}
