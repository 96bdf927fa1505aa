package volume

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/command"
	"github.com/farwire/farwire/internal/store/index"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/peers"
	"github.com/farwire/farwire/internal/store/slot"
)

// ErrLost is the error of reading a block that a salvage has given up.
var ErrLost = errors.New("the block is lost; write or trim all of it to use it again")

// isGone reports whether trying a read again would be in vain.
func isGone(err error) bool { return errors.Is(err, peers.ErrDamaged) || errors.Is(err, ErrLost) }

// rangesLogged bounds the list in the log.
const rangesLogged = 100

// Loss is what a volume cannot read.
type Loss struct {
	Ranges []ByteRange // in order, and none touches the next
	// Untraced is set if this salvage lost recent writes without any trace of their
	// blocks. Those read as they did before.
	Untraced bool
}

// ByteRange is part of a volume.
type ByteRange struct{ Offset, Length int64 }

// slotSet is some of an extent's slots. A nil one is all of them.
type slotSet [slot.PerExtent / 8]byte

func (s *slotSet) add(i int)      { s[i/8] |= 1 << (i % 8) }
func (s *slotSet) has(i int) bool { return s == nil || s[i/8]>>(i%8)&1 != 0 }

// partsIn returns the parts of a run that lie in sets of slots.
func partsIn(sets map[slot.ExtentID]*slotSet, run index.Run) (parts []slot.Range) {
	set, exists := sets[run.Place.Extent()]
	for i := int64(0); exists && i < run.Count; i++ {
		switch last := len(parts) - 1; {
		case !set.has(run.Place.Slot() + int(i)):
		case last >= 0 && parts[last].End() == run.First+i:
			parts[last].Count++
		default:
			parts = append(parts, slot.Range{First: run.First + i, Count: 1})
		}
	}
	return parts
}

// eachRun calls do with the lock held, in order, for the runs whose place passes a test.
func (v *Volume) eachRun(wanted func(slot.Place) bool, do func(index.Run)) {
	for next := int64(0); next < index.Blocks; {
		var runs []index.Run
		v.mu.Lock()
		runs, next = v.index.Select(next, wanted)
		for _, run := range runs {
			do(run)
		}
		v.mu.Unlock()
	}
}

func (v *Volume) isAbsentLocked(id slot.ExtentID) bool {
	_, absent := v.absent[id]
	return absent
}

// upOf returns those of an extent's disks that are up.
func (v *Volume) upOf(e meta.Extent) []slot.DiskID {
	return slices.DeleteFunc(slices.Clone(e.Replicas), func(disk slot.DiskID) bool { return !v.Pool.Up(disk) })
}

// fetchAbsent waits for none of the disks that were given up.
func (v *Volume) fetchAbsent(e meta.Extent, places []slot.Place, b slot.Batch) error {
	up := v.upOf(e)
	err := v.Pool.Fetch(v.ctx, up, places, b)
	if err != nil && len(up) < len(e.Replicas) {
		return fmt.Errorf("the nodes of extent %d are away, and unless one returns, %w", e.ID, ErrLost)
	}
	return err
}

// recheckAbsent returns the absent extents of which some disk does not answer,
// and forgets the rest. A disk counts as up until it has been called in vain.
func (v *Volume) recheckAbsent() map[slot.ExtentID]*slotSet {
	v.mu.Lock()
	absent := maps.Clone(v.absent)
	v.mu.Unlock()
	var disks []slot.DiskID
	for id := range absent {
		e, _ := v.db.Extent(id)
		disks = append(disks, v.upOf(e)...)
	}
	disks = slices.Compact(slices.Sorted(slices.Values(disks)))
	silent := v.silent(disks)
	v.mu.Lock()
	defer v.mu.Unlock()
	for id := range absent {
		e, _ := v.db.Extent(id)
		away := func(disk slot.DiskID) bool { return !slices.Contains(disks, disk) || slices.Contains(silent, disk) }
		if !slices.ContainsFunc(e.Replicas, away) {
			delete(v.absent, id)
			delete(absent, id)
		}
	}
	return absent
}

// silent returns those of some disks that do not answer. It sends no ping,
// which a failed disk refuses although it serves reads.
func (v *Volume) silent(disks []slot.DiskID) []slot.DiskID {
	silent := make([]slot.DiskID, len(disks))
	peers.Each(disks, func(i int, disk slot.DiskID) {
		if _, err := v.Pool.Ask(v.ctx, command.Command{Op: command.Report, Disk: disk}); err != nil {
			silent[i] = disk
		}
	})
	return slices.DeleteFunc(silent, func(disk slot.DiskID) bool { return disk == 0 })
}

// Lost returns what salvages have found unreadable, and has not been written or
// trimmed since. After a salvage it waits until every block has been checked.
func (v *Volume) Lost(ctx context.Context) (loss Loss, err error) {
	select {
	case <-v.surveyed:
	case <-ctx.Done():
		return loss, context.Cause(ctx)
	}
	away := v.recheckAbsent()
	maps.DeleteFunc(away, func(id slot.ExtentID, some *slotSet) bool {
		e, _ := v.db.Extent(id)
		return some == nil && len(v.upOf(e)) > 0
	})
	v.mu.Lock()
	lost := v.index.Lost()
	v.mu.Unlock()
	if loss.Untraced = v.untraced; lost == 0 && len(away) == 0 {
		return loss, v.Err()
	}
	add := func(r slot.Range) {
		offset, end := r.First*block.Size, min(r.End()*block.Size, v.Size())
		if last := len(loss.Ranges) - 1; last >= 0 && loss.Ranges[last].Offset+loss.Ranges[last].Length == offset {
			loss.Ranges[last].Length += max(end-offset, 0)
		} else if offset < end {
			loss.Ranges = append(loss.Ranges, ByteRange{offset, end - offset})
		}
	}
	v.eachRun(func(at slot.Place) bool { _, found := away[at.Extent()]; return found || at == slot.Lost }, func(run index.Run) {
		if run.Place == slot.Lost {
			add(run.Range)
		}
		for _, part := range partsIn(away, run) {
			add(part)
		}
	})
	return loss, v.Err()
}

func (v *Volume) logLoss() {
	loss, err := v.Lost(v.ctx)
	if err != nil {
		return
	}
	if loss.Untraced {
		v.Logger.Error("writes since the last checkpoint may be lost with no trace of their blocks, which read as they did before; check the file system")
	}
	var total int64
	var list []string
	for i, r := range loss.Ranges {
		if total += r.Length; i < rangesLogged {
			list = append(list, fmt.Sprintf("%d-%d", r.Offset, r.Offset+r.Length-1))
		}
	}
	if unlisted := len(loss.Ranges) - len(list); unlisted > 0 {
		last := loss.Ranges[len(loss.Ranges)-1]
		list = append(list, fmt.Sprintf("and %d more up to %d", unlisted, last.Offset+last.Length-1))
	}
	if total > 0 {
		v.Logger.Error("blocks are lost, and reading them fails until they are written or trimmed", "bytes", total, "ranges", strings.Join(list, " "))
	} else if v.Salvage && !loss.Untraced {
		v.Logger.Info("the salvage has checked every block, and can read them all")
	}
}
