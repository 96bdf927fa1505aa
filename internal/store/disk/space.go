package disk

import (
	"errors"
	"syscall"

	"github.com/farwire/farwire/internal/store/slot"
)

// The ballast is given up when something else has filled the file system, so
// that trims and checkpoints can still be logged.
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

// spared returns how much of the last room a batch must leave. Data leaves it
// all, and trims leave half for the checkpoints that free their slots again.
func spared(b slot.Batch, last int64) (room int64) {
	for i := range b.Len() {
		switch b.Tag(i).Kind() {
		case slot.Data:
			return last
		case slot.Trims:
			room = last / 2
		}
	}
	return room
}

// exceedsCapacityLocked treats the end of the capacity as the ballast's room.
func (d *Disk) exceedsCapacityLocked(b slot.Batch, growth int64) bool {
	return d.capacity > 0 && growth > 0 && d.used+growth+spared(b, min(ballastSize, d.capacity/16)) > d.capacity
}

// grow runs the change that stores a batch, unless it would take room that must be spared.
func (d *Disk) grow(b slot.Batch, growth int64, change func() error) error {
	room := spared(b, ballastSize)
	if growth <= 0 || room == 0 {
		return d.withRoom(change)
	}
	sparing := func() error {
		if !d.ballasted.Load() {
			if _, free, err := d.dir.Space(); err == nil && free < growth+room {
				return ErrFull
			}
		}
		return asFull(change())
	}
	if room == ballastSize {
		return sparing()
	}
	return d.withRoom(sparing)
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
