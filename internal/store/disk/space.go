package disk

import (
	"errors"
	"syscall"
)

// The ballast is given up when something else has filled the file system, so
// that trims and checkpoints can still be logged. Data never gets its room.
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
	err := asFull(change())
	if errors.Is(err, ErrFull) && d.dir.Remove(ballastName) == nil {
		d.ballasted.Store(false)
		err = asFull(change())
	}
	return err
}

// sparingBallast runs a change of some size, unless it would take the ballast's room.
func (d *Disk) sparingBallast(size int64, change func() error) error {
	if !d.ballasted.Load() {
		if _, free, err := d.dir.Space(); err == nil && free < size+ballastSize {
			return ErrFull
		}
	}
	return asFull(change())
}

func asFull(err error) error {
	if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) {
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
	n, _ := f.Read([][]byte{{0}}, ballastSize-1, true)
	d.ballasted.Store(n > 0 || f.Write([][]byte{make([]byte, ballastSize)}, 0) == nil)
}
