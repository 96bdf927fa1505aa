package node

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/farwire/farwire/internal/store/disk"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/slot"
)

// sweeper deletes the extents that are no longer this disk's, and cuts the rest
// to the lengths at which their writers sealed them. It waits until most disks
// have vouched for the revision that says so.
type sweeper struct {
	*Node
	sentences map[slot.ExtentID]sentence
}

type sentence struct {
	keep     int // slots, or dropped
	revision int64
}

const dropped = -1

func newSweeper(n *Node) *sweeper { return &sweeper{Node: n} }

// judge returns the sentences that have been vouched for.
func (w *sweeper) judge() (due []slot.ExtentID) {
	// Files first, as the copy has shown each one's record before it was made.
	sizes := map[slot.ExtentID]int64{}
	for _, id := range w.disk.Extents() {
		sizes[id], _ = w.disk.Size(id)
	}
	earlier := w.sentences
	w.sentences = map[slot.ExtentID]sentence{}
	w.DB.View(func(s *meta.State) {
		vouched := s.Vouched()
		for _, id := range slices.Sorted(maps.Keys(sizes)) {
			e, verdict := s.Extents[id], sentence{dropped, s.Recorded}
			if e.On(w.ID()) {
				if verdict.keep = e.Length; !e.Sealed || e.Inferred || sizes[id] <= int64(e.Length)*slot.Size {
					continue
				}
			}
			if old, ok := earlier[id]; ok && old.keep == verdict.keep {
				verdict = old
			}
			if w.sentences[id] = verdict; verdict.revision <= vouched {
				due = append(due, id)
			}
		}
	})
	return due
}

func (w *sweeper) pass(ctx context.Context) (time.Duration, error) {
	if w.disk.Err() != nil {
		return 0, nil
	}
	defer w.disk.KeepBallast()
	due := w.judge()
	for _, id := range due {
		// If the catalog has no room, it gets that of this extent.
		if err := w.witness.upTo(ctx, w.sentences[id].revision); err != nil && !errors.Is(err, disk.ErrFull) {
			return 0, err
		}
		if err := w.carryOut(ctx, id); err != nil {
			return 0, err
		}
	}
	return 0, nil
}

func (w *sweeper) carryOut(ctx context.Context, id slot.ExtentID) error {
	if keep := w.sentences[id].keep; keep != dropped {
		return w.disk.Settle(id, keep)
	}
	w.noteLost(id, 0)
	return w.disk.Remove(ctx, id, func() bool {
		e, _ := w.DB.Extent(id)
		return !e.On(w.ID()) && w.DB.Err() == nil
	})
}
