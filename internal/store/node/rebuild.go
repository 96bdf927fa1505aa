package node

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/internal/store/disk"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/peers"
	"github.com/farwire/farwire/internal/store/slot"
	"github.com/farwire/farwire/internal/store/wait"
)

// here lists the extents that the disk holds or is to copy, in order.
func (n *Node) here() (list []meta.Extent) {
	n.DB.View(func(s *meta.State) {
		for _, e := range s.Extents {
			if e.On(n.ID()) {
				list = append(list, e)
			}
		}
	})
	slices.SortFunc(list, func(a, b meta.Extent) int { return cmp.Compare(a.ID, b.ID) })
	return list
}

// rebuild copies the extents that the disk has been given, or has lost, the
// most endangered first.
func (n *Node) rebuild(ctx context.Context) (_ time.Duration, failure error) {
	work := slices.DeleteFunc(n.here(), func(e meta.Extent) bool {
		size, _ := n.disk.Size(e.ID)
		whole := size >= int64(e.Length)*slot.Size || n.lostIn(e.ID) > 0
		return !e.Sealed || n.disk.Err() != nil || whole && !slices.Contains(e.Filling, n.ID())
	})
	reachable := map[slot.ExtentID]int{}
	for _, e := range work {
		for _, other := range e.Replicas {
			if n.pool.Up(other) {
				reachable[e.ID]++
			}
		}
	}
	slices.SortStableFunc(work, func(a, b meta.Extent) int { return cmp.Compare(reachable[a.ID], reachable[b.ID]) })
	for _, e := range work {
		if err := n.fill(ctx, e.ID); !errors.Is(err, meta.ErrChanged) {
			failure = cmp.Or(failure, err)
		}
	}
	return 0, failure
}

// fill makes the copy whole, and then has it counted. The sweeper cannot take
// it meanwhile: it goes by the same record, which must not have changed.
func (n *Node) fill(ctx context.Context, id slot.ExtentID) error {
	e, _ := n.DB.Extent(id)
	if !e.On(n.ID()) {
		return nil
	}
	// Checking a copy is not throttled, only fetching: so a rebuild resumes.
	_, err := n.repair(ctx, e, func(_, fetched int) time.Duration {
		n.rebuilt.Add(int64(fetched) * block.Size)
		return timeFor(fetched, n.RebuildRate)
	})
	switch {
	case !slices.Contains(e.Filling, n.ID()):
		return err
	case err == nil:
		e.Replicas = append(slices.Clone(e.Replicas), n.ID())
	case errors.Is(err, disk.ErrFull):
		n.Logger.Warn("no room for a copy, which is left to other nodes", "extent", e.ID)
	default:
		return err
	}
	e.Filling = without(e.Filling, n.ID())
	return n.DB.ReplaceExtent(ctx, e)
}

func without(disks []slot.DiskID, id slot.DiskID) []slot.DiskID {
	return slices.DeleteFunc(slices.Clone(disks), func(d slot.DiskID) bool { return d == id })
}

func timeFor(slots int, rate int64) time.Duration {
	return time.Duration(int64(slots) * block.Size * int64(time.Second) / rate)
}

// sources leaves out the disks that have been replaced. A slot that only they
// had, even one of garbage, would keep the copy from ever being counted.
func (n *Node) sources(e meta.Extent) (disks []slot.DiskID) {
	n.DB.View(func(s *meta.State) {
		disks = slices.DeleteFunc(without(e.Replicas, n.ID()), func(id slot.DiskID) bool { return !s.Live[id] && s.Replaced(id) })
	})
	if len(disks) == 0 && slices.Contains(e.Filling, n.ID()) {
		return e.Replicas // a copy of nothing must not count
	}
	return disks
}

// pacer says how long a chunk should take, given its slots read and fetched.
type pacer func(read, fetched int) time.Duration

// repair makes the disk's copy of a sealed extent whole and durable.
func (n *Node) repair(ctx context.Context, e meta.Extent, pace pacer) (fetched int, err error) {
	if err = n.disk.Create(ctx, e.ID, true, func() error { return n.witness.shown(ctx) }); err == nil {
		fetched, err = n.mend(ctx, e, e.Length, pace)
	}
	if err == nil {
		err = n.disk.Settle(e.ID, slot.PerExtent)
	}
	return fetched, n.unlessDropped(e.ID, err)
}

// mend reads the first slots of the disk's copy, and fetches from the others
// whatever is absent or damaged. A slot that only an absent node may have is a
// failure, but does not keep the rest from being copied.
func (n *Node) mend(ctx context.Context, e meta.Extent, slots int, pace pacer) (fetched int, failure error) {
	all := slot.Batch{Tags: make([]byte, slot.PerCall*slot.TagSize), Data: call.Heap{}.Get(call.MaxBulk)}
	defer call.Heap{}.Put(all.Data)
	store := func(at slot.Place, b slot.Batch) error {
		if slices.Contains(e.Filling, n.ID()) && n.disk.Space().Low() {
			return disk.ErrFull // the reserve is not for new copies
		}
		return n.disk.Mend(at, b)
	}
	sources, lost := n.sources(e), 0
	for span := range peers.Chunks(e.ID, 0, slots) {
		start, b := time.Now(), all.Slice(0, span.Count)
		if err := n.disk.Read(span.Place, b, true); err != nil {
			return fetched, err
		}
		bad := slices.DeleteFunc(peers.Places(span), func(at slot.Place) bool { return b.Valid(int(at-span.Place), at) })
		got, err := n.pool.Restore(ctx, sources, bad, store)
		fetched += got
		switch _, remote := errors.AsType[*peers.Error](err); {
		case err == nil, errors.Is(err, peers.ErrDamaged):
			lost += len(bad) - got
		case remote && len(bad)-got < span.Count: // all of a chunk means that no source answers
			failure = cmp.Or(failure, err)
		default:
			return fetched, err
		}
		if !wait.For(ctx, pace(span.Count, got)-time.Since(start)) {
			return fetched, ctx.Err()
		}
	}
	if n.noteLost(e.ID, lost); lost > 0 {
		n.Logger.Error("blocks are damaged in every copy", "extent", e.ID, "blocks", lost)
	}
	return fetched, failure
}

// unlessDropped turns the failure of work that is no longer wanted into ErrChanged.
func (n *Node) unlessDropped(id slot.ExtentID, err error) error {
	if e, _ := n.DB.Extent(id); err != nil && !errors.Is(err, disk.ErrFailed) && !e.On(n.ID()) {
		return meta.ErrChanged
	}
	return err
}

func (n *Node) noteLost(id slot.ExtentID, slots int) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.lost[id] = slots; slots == 0 {
		delete(n.lost, id)
	}
}

func (n *Node) lostIn(id slot.ExtentID) int {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.lost[id]
}
