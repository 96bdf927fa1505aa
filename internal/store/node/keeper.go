package node

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/slot"
)

// keeper looks after the cluster: it deletes the extents that nothing needs,
// and has the others copied where they are short.
//
// It acts on the running node with the lowest ID. That is no election: all it
// does is safe for two to do at once, from copies of any age.
type keeper struct {
	*Node
	absent    map[slot.DiskID]time.Time
	ownerless map[slot.ExtentID]time.Time // open extents, since they were first seen so
}

func newKeeper(n *Node) *keeper { return &keeper{Node: n} }

// survey is what one pass has to do.
type survey struct {
	disks     map[slot.DiskID]meta.Disk
	running   map[slot.DiskID]bool
	gone      map[slot.DiskID]bool // away too long, or replaced
	unneeded  []slot.ExtentID
	abandoned []slot.ExtentID // open, short of copies, and long without a writer
	misplaced []meta.Extent
	retired   []slot.DiskID
	again     time.Duration

	promised map[slot.DiskID]int64 // bytes that a disk is to copy
	room     map[slot.DiskID]int64 // on the disks that can take copies
}

func (k *keeper) pass(ctx context.Context) (time.Duration, error) {
	var v *survey
	k.DB.View(func(s *meta.State) { v = k.survey(s) })
	if err := k.DB.Err(); v == nil || err != nil {
		return 0, err
	}
	var failure error
	note := func(err error) {
		if !errors.Is(err, meta.ErrChanged) && !errors.Is(err, meta.ErrNotFound) {
			failure = cmp.Or(failure, err)
		}
	}
	for _, id := range v.unneeded {
		if err := k.DB.DeleteExtent(ctx, id); err != nil {
			return 0, err
		}
	}
	for _, e := range v.misplaced {
		if k.place(ctx, v, &e) {
			note(k.DB.ReplaceExtent(ctx, e))
		}
	}
	for _, id := range v.abandoned {
		note(k.pool.Recover(ctx, id, false))
	}
	for _, id := range v.retired {
		note(k.DB.ForgetDisk(ctx, id))
	}
	return v.again, failure
}

// survey returns nil on a node whose turn it is not.
func (k *keeper) survey(s *meta.State) *survey {
	v := &survey{disks: maps.Clone(s.Disks), running: maps.Clone(s.Live), gone: map[slot.DiskID]bool{}}
	absent := map[slot.DiskID]time.Time{}
	for id := range s.Disks {
		if !s.Live[id] {
			absent[id] = cmp.Or(k.absent[id], time.Now())
			v.gone[id] = s.Replaced(id) || v.passed(absent[id], k.RebuildAfter)
		}
	}
	if k.absent = absent; !s.Live[k.ID()] || slices.Min(slices.Collect(maps.Keys(s.Live))) != k.ID() {
		k.ownerless = nil
		return nil
	}
	pinned, holds, ownerless := s.Pinned(0), map[slot.DiskID]bool{}, map[slot.ExtentID]time.Time{}
	v.promised = map[slot.DiskID]int64{}
	for id, e := range s.Extents {
		for _, d := range e.Replicas {
			holds[d] = true
		}
		for _, d := range e.Filling {
			holds[d] = true
			v.promised[d] += int64(e.Length) * slot.Size
		}
		_, owned := s.Owners[e.Volume]
		switch {
		case !pinned[id] && !s.InLog(e):
			v.unneeded = append(v.unneeded, id)
		case len(v.apart(e.Replicas)) == e.Copies && len(e.Replicas) == e.Copies && len(e.Filling) == 0:
		case e.Sealed:
			v.misplaced = append(v.misplaced, e)
		case !owned:
			if ownerless[id] = cmp.Or(k.ownerless[id], time.Now()); v.passed(ownerless[id], meta.LeaseTime) {
				v.abandoned = append(v.abandoned, id)
			}
		}
	}
	k.ownerless = ownerless
	for id, d := range s.Disks {
		if !s.Live[id] && !holds[id] && (!d.Usable() || s.Replaced(id)) {
			v.retired = append(v.retired, id)
		}
	}
	return v
}

// passed reports whether a wait is over, and if not has a pass run when it is.
func (v *survey) passed(since time.Time, wait time.Duration) bool {
	left := wait - time.Since(since)
	if left > 0 {
		v.again = min(cmp.Or(v.again, left), left)
	}
	return left <= 0
}

// keep returns those of the disks whose copies count.
func (v *survey) keep(disks []slot.DiskID) []slot.DiskID {
	return slices.DeleteFunc(slices.Clone(disks), func(id slot.DiskID) bool { return !v.disks[id].Usable() || v.gone[id] })
}

// apart is keep, with one disk for each failure domain. Disks come to share one
// when their nodes are moved or given another.
func (v *survey) apart(disks []slot.DiskID) (kept []slot.DiskID) {
	for _, id := range v.keep(disks) {
		i := slices.IndexFunc(kept, func(other slot.DiskID) bool { return v.disks[other].Domain == v.disks[id].Domain })
		if i < 0 {
			kept = append(kept, id)
		} else if !v.running[kept[i]] {
			kept[i] = id
		}
	}
	return kept
}

// place decides where a sealed extent should be, and reports whether that is
// a change. A copy is given up only when enough others are whole and running.
func (k *keeper) place(ctx context.Context, v *survey, e *meta.Extent) bool {
	isAway := func(id slot.DiskID) bool { return !v.running[id] }
	kept := v.apart(e.Replicas)
	if running := slices.DeleteFunc(slices.Clone(kept), isAway); len(running) >= e.Copies {
		e.Replicas, e.Filling = running[:e.Copies], nil
		return true
	}
	filling := v.keep(e.Filling)
	if len(kept) >= e.Copies {
		filling = nil
	}
	for len(kept)+len(filling) < e.Copies {
		target := k.target(ctx, v, *e, slices.Concat(kept, filling))
		if target == 0 {
			v.again = min(cmp.Or(v.again, time.Minute), time.Minute) // room may appear unannounced
			break
		}
		filling = append(filling, target)
	}
	changed := !slices.Equal(filling, e.Filling)
	e.Filling = filling
	return changed
}

// target returns the emptiest disk outside the domains of those that are taken, or zero.
func (k *keeper) target(ctx context.Context, v *survey, e meta.Extent, taken []slot.DiskID) (best slot.DiskID) {
	if v.room == nil {
		v.room = map[slot.DiskID]int64{}
		candidates := v.keep(slices.Collect(maps.Keys(v.running)))
		replies, failures := k.pool.PingAll(ctx, candidates)
		for i, id := range candidates {
			if failures[i] != nil {
				v.again = retryPause
			} else if !replies[i].Low {
				v.room[id] = replies[i].Free - v.promised[id]
			}
		}
	}
	size := int64(e.Length) * slot.Size
	for id, room := range v.room {
		sameDomain := func(other slot.DiskID) bool { return v.disks[other].Domain == v.disks[id].Domain }
		if room > max(size, v.room[best]) && !slices.Contains(e.Replicas, id) && !slices.ContainsFunc(taken, sameDomain) {
			best = id
		}
	}
	if best != 0 {
		v.room[best] -= size
	}
	return best
}
