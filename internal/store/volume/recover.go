package volume

import (
	"errors"
	"fmt"
	"slices"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/peers"
	"github.com/farwire/farwire/internal/store/slot"
)

// recover seals what the last writer left open, loads the checkpoint and
// replays the log after it.
func (v *Volume) recover() error {
	if open := v.writer.Volume.Open; open != 0 {
		err := v.persist(v.deadline(), func() error {
			if err := v.Pool.Recover(v.ctx, open, v.Salvage); err != nil && !errors.Is(err, meta.ErrNotFound) {
				return err
			}
			_, err := v.writer.Rotate(v.ctx, 0, nil)
			return err
		})
		if err != nil {
			return withAdvice(err)
		}
	}
	var root meta.Root
	var ids []slot.ExtentID
	v.db.View(func(s *meta.State) {
		root = s.Roots[v.writer.Volume.ID]
		for id, e := range s.Extents {
			if e.Volume == v.writer.Volume.ID && s.InLog(e) {
				ids = append(ids, id)
			}
		}
	})
	if err := v.load(root); err != nil {
		return withAdvice(err)
	}
	slices.Sort(ids)
	v.log.next = root.Log
	for _, id := range ids {
		e, _ := v.db.Extent(id)
		for span := range peers.Chunks(id, max(root.Log, slot.At(id, 0)).Slot(), e.Length) {
			if err := v.replay(span); err != nil {
				return withAdvice(err)
			}
		}
		v.log.next = slot.At(id+1, 0)
	}
	return nil
}

func withAdvice(err error) error {
	if _, fromNode := errors.AsType[*peers.Error](err); fromNode || errors.Is(err, peers.ErrDamaged) {
		return fmt.Errorf("%w\nBring the missing nodes back. If they are lost, --salvage goes on with what is left, and may lose recent writes", err)
	}
	return err
}

// replay takes only the tags, which a node has checked, and whole slots where
// they are trims or that node's copy is damaged.
func (v *Volume) replay(span slot.Span) error {
	var tags slot.Batch
	err := v.persist(v.deadline(), func() (err error) {
		e, _ := v.db.Extent(span.Place.Extent())
		err = meta.ErrFenced // only another writer can have let it be deleted
		for _, disk := range v.Pool.Sources(e.Replicas) {
			if tags, err = v.Pool.Scan(v.ctx, disk, span); err == nil {
				break
			}
		}
		return err
	})
	if err != nil {
		return err
	}
	whole := slot.NewBatch(1)
	for i := range span.Count {
		at, tag := span.Place.Plus(i), tags.Tag(i)
		if tag.Kind() == slot.None || tag.Kind() == slot.Trims {
			tag = whole.Tag(0)
			err := v.persist(v.deadline(), func() error { return v.fetch([]slot.Place{at}, whole) })
			if errors.Is(err, peers.ErrDamaged) && v.Salvage {
				v.Logger.Warn("a write is lost", "cause", err)
				v.log.unsaved++
			} else if err != nil {
				return err
			}
		}
		if err := v.replaySlot(at, tag, whole.Data); err != nil {
			return err
		}
	}
	return nil
}

func (v *Volume) replaySlot(at slot.Place, tag slot.Tag, data []byte) error {
	set := func(r slot.Range, to slot.Place) error {
		if r.First < 0 || r.Count < 0 || r.Count > meta.MaxSize/block.Size-r.First {
			return fmt.Errorf("%v names blocks beyond the largest volume", at)
		}
		v.index.Set(r, to)
		return nil
	}
	switch tag.Kind() {
	case slot.None, slot.Page:
		return nil
	case slot.Data:
		v.log.unsaved++
		return set(slot.Range{First: tag.Block(), Count: 1}, at)
	case slot.Trims:
		v.log.unsaved++
		for i := range slot.RangesPerSlot {
			if err := set(slot.GetRange(data, i), 0); err != nil {
				return err
			}
		}
		return nil
	}
	return fmt.Errorf("%v is of kind %d, which this program does not know; upgrade farstore", at, tag.Kind())
}
