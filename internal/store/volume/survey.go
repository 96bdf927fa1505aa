package volume

import (
	"slices"

	"github.com/farwire/farwire/internal/store/index"
	"github.com/farwire/farwire/internal/store/peers"
	"github.com/farwire/farwire/internal/store/slot"
)

// A survey either asks which extents have a copy, or has every slot checked.
const glance, thorough = false, true

// survey finds the blocks that cannot be read. It waits for no disk, and so gives
// up for good only what no disk can bring back. The rest is noted as absent.
func (s *salvager) survey(everySlot bool) {
	v := s.v
	v.mu.Lock()
	used := slices.Sorted(v.index.Extents())
	v.mu.Unlock()
	gone := map[slot.ExtentID]*slotSet{}
	for _, id := range used {
		bad, found := s.check(id, everySlot)
		if v.Err() != nil {
			return
		}
		if found && len(s.awaited(id, 0)) == len(s.holders(id)) {
			gone[id] = bad
		} else if found {
			v.mu.Lock()
			v.absent[id] = bad
			v.noteLossLocked()
			v.mu.Unlock()
		}
	}
	if len(gone) > 0 {
		v.eachRun(func(at slot.Place) bool { _, found := gone[at.Extent()]; return found }, func(run index.Run) {
			for _, part := range partsIn(gone, run) {
				v.index.Set(part, slot.Lost)
				v.noteLossLocked()
			}
			if v.writer != nil {
				delete(v.tidier.stuck, run.Place.Extent())
			}
		})
	}
}

// check returns the slots of an extent that no disk that answers has intact.
func (s *salvager) check(id slot.ExtentID, everySlot bool) (bad *slotSet, found bool) {
	if s.probe(id, s.awaited(id, 0)); len(s.awaited(id, 0)) == 0 {
		return nil, true
	}
	_, slots := s.extent(id)
	for span := range peers.Chunks(id, 0, slots) {
		if !everySlot || s.v.Err() != nil {
			break
		}
		b, err := s.scanWithin(0, span)
		for i := 0; i < span.Count && err == nil; i++ {
			if b.Tag(i).Kind() == slot.None {
				if bad == nil {
					bad = new(slotSet)
				}
				bad.add(span.Place.Slot() + i)
			}
		}
	}
	return bad, bad != nil
}

// noteLossLocked has a checkpoint made at once.
func (v *Volume) noteLossLocked() {
	if v.writer != nil {
		v.log.unsaved, v.log.pressed = v.log.unsaved+1, true
		v.tidier.wake.Raise()
	}
}
