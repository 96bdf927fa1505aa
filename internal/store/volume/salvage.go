package volume

import (
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/farwire/farwire/internal/store/command"
	"github.com/farwire/farwire/internal/store/index"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/peers"
	"github.com/farwire/farwire/internal/store/slot"
	"github.com/farwire/farwire/internal/store/wait"
)

// salvager reads what is left of a volume. It waits for a disk as I/O would,
// but once only, and then does without it.
type salvager struct {
	v       *Volume
	failing map[slot.DiskID]time.Time // since when
	lacking map[copyOf][]slot.DiskID  // the replicas at the time: once they change, it may have been copied
}

type copyOf struct {
	extent slot.ExtentID
	disk   slot.DiskID
}

// newSalvager starts the wait for all the silent disks together.
func newSalvager(v *Volume) *salvager {
	s := &salvager{v: v, failing: map[slot.DiskID]time.Time{}, lacking: map[copyOf][]slot.DiskID{}}
	var disks []slot.DiskID
	v.db.View(func(state *meta.State) { disks = slices.Sorted(maps.Keys(state.Disks)) })
	began := time.Now()
	for _, disk := range v.silent(disks) {
		s.failing[disk] = began
	}
	return s
}

// holders lists the disks that may have a copy of an extent, whether or not they answer.
func (s *salvager) holders(id slot.ExtentID) (disks []slot.DiskID) {
	s.v.db.View(func(state *meta.State) {
		e := state.Extents[id]
		disks = slices.DeleteFunc(slices.Concat(e.Replicas, e.Filling), func(disk slot.DiskID) bool {
			then, lacked := s.lacking[copyOf{id, disk}]
			return lacked && slices.Equal(then, e.Replicas) || state.Disks[disk].ID == 0 || !state.Live[disk] && state.Replaced(disk)
		})
	})
	return disks
}

// awaited lists the holders that have not been silent for too long.
func (s *salvager) awaited(id slot.ExtentID, patience time.Duration) []slot.DiskID {
	return slices.DeleteFunc(s.holders(id), func(disk slot.DiskID) bool {
		since, failing := s.failing[disk]
		return failing && time.Since(since) >= patience
	})
}

// probe finds out which disks have an extent.
func (s *salvager) probe(id slot.ExtentID, disks []slot.DiskID) {
	failures, began := make([]error, len(disks)), time.Now()
	e, _ := s.v.db.Extent(id)
	peers.Each(disks, func(i int, disk slot.DiskID) {
		_, failures[i] = s.v.Pool.Scan(s.v.ctx, disk, slot.Span{Place: slot.At(id, 0), Count: 1})
	})
	for i, disk := range disks {
		_, failing := s.failing[disk]
		switch err := failures[i]; {
		case err == nil:
			delete(s.failing, disk)
		case peers.Is(err, command.Missing):
			delete(s.failing, disk)
			// The node may know of a move that this process has yet to hear of.
			_, err := s.v.db.ChangeExtent(s.v.ctx, id, func(*meta.Extent) bool { return false })
			if err == nil || errors.Is(err, meta.ErrNotFound) {
				s.lacking[copyOf{id, disk}] = e.Replicas
			}
		case !failing:
			s.failing[disk] = began
		}
	}
}

// insist repeats try until every disk that is still awaited has answered it.
func (s *salvager) insist(id slot.ExtentID, patience time.Duration, try func([]slot.DiskID) error) error {
	for deadline := s.v.deadline(); ; {
		disks := s.awaited(id, patience)
		err := try(disks)
		if err == nil || errors.Is(err, peers.ErrDamaged) {
			return nil
		}
		s.probe(id, disks)
		silent := slices.ContainsFunc(disks, func(disk slot.DiskID) bool { return !s.failing[disk].IsZero() })
		if !silent && time.Now().After(deadline) && slices.Equal(disks, s.awaited(id, patience)) {
			return s.v.gaveUp(err) // the fault is on the way, and no reason to give data up
		}
		if s.v.Err() != nil || slices.Equal(disks, s.awaited(id, patience)) && !wait.For(s.v.ctx, retryPause) {
			return s.v.Err()
		}
	}
}

// fetch returns the numbers of the slots that it could not get.
func (s *salvager) fetch(places []slot.Place, b slot.Batch) (lost []int, err error) {
	err = byExtent(places, b, func(id slot.ExtentID, places []slot.Place, b slot.Batch) error {
		return s.insist(id, s.v.Timeout, func(disks []slot.DiskID) error { return s.v.Pool.Fetch(s.v.ctx, disks, places, b) })
	})
	for i := range places {
		if b.Tag(i).Kind() == slot.None {
			lost = append(lost, i)
		}
	}
	return lost, err
}

// scan gives a tag of zeroes for a slot that it could not get.
func (s *salvager) scan(span slot.Span) (slot.Batch, error) { return s.scanWithin(s.v.Timeout, span) }

func (s *salvager) scanWithin(patience time.Duration, span slot.Span) (b slot.Batch, err error) {
	err = s.insist(span.Place.Extent(), patience, func(disks []slot.DiskID) (err error) {
		b, err = s.v.scan(disks, span)
		return err
	})
	return b, err
}

// checkTail warns if nobody can say how far the last writer's extent went.
func (s *salvager) checkTail(id slot.ExtentID) {
	if s.probe(id, s.awaited(id, 0)); len(s.awaited(id, 0)) == 0 {
		s.v.untraced = true
	}
}

// extent returns a record, and how many of its slots were acknowledged. If it is
// gone, that may have been any number.
func (s *salvager) extent(id slot.ExtentID) (e meta.Extent, slots int) {
	s.v.db.View(func(state *meta.State) {
		if e, slots = state.Extents[id], slot.PerExtent; e.ID != 0 {
			slots = state.Settled(e)
		}
	})
	return e, slots
}

// repair works out from the slots' tags what lost pages of the index held.
func (s *salvager) repair(root meta.Root, damage *index.Damage) error {
	v := s.v
	v.Logger.Warn("pages of the index are lost, so all the data is read to make up for them", "pages", damage.Pages, "extents", len(root.Usage))
	sure, ends := s.history(root)
	for _, id := range slices.Sorted(maps.Keys(root.Usage)) {
		e, slots := s.extent(id)
		end, known := ends[e.Volume]
		for span := range peers.Chunks(id, 0, slots) {
			b, err := s.scan(span)
			if err != nil {
				return err
			}
			remains := s.remainsOf(span)
			for i, at := range peers.Places(span) {
				g := guessFrom(b.Tag(i), trimsOf(b, i), index.Blocks)
				if g.kind == slot.None {
					g = agreed(remains.guess(at))
				}
				switch beyond := known && at >= end; {
				case g.kind == slot.Page, g.kind == slot.None && beyond:
					damage.Page(at)
				case beyond:
				case g.kind == slot.None:
					damage.Unread(at)
				case g.kind == slot.Data:
					damage.Data(at, g.block, at < sure[e.Volume])
				case at < sure[e.Volume]:
					for _, r := range g.trims {
						damage.Trim(at, r)
					}
				}
			}
		}
	}
	if damage.Repair(); v.log != nil {
		v.log.pressed = true
	}
	return nil
}

// history returns how far a root surely follows the log of each volume, and
// where it surely ends. Only a root of format 1 leaves a stretch between them.
func (s *salvager) history(root meta.Root) (sure, ends map[meta.VolumeID]slot.Place) {
	v, ends := s.v, map[meta.VolumeID]slot.Place{}
	if maps.Copy(ends, root.History); v.writer != nil {
		ends[v.writer.Volume.ID] = root.Log
	}
	sure = maps.Clone(ends)
	newest := map[slot.ExtentID]slot.Place{}
	for run := range v.index.Runs(slot.Range{Count: index.Blocks}) {
		newest[run.Place.Extent()] = max(newest[run.Place.Extent()], run.Place.Plus(int(run.Count)))
	}
	for id, end := range newest {
		e, _ := v.db.Extent(id)
		sure[e.Volume] = max(sure[e.Volume], end)
	}
	if e, exists := v.db.Extent(root.Page.Extent()); exists {
		if _, known := ends[e.Volume]; !known {
			ends[e.Volume] = root.Page
		}
	}
	return sure, ends
}
