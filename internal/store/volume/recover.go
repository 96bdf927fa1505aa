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

// open prepares the index, and then has what is lost looked for and listed.
func (v *Volume) open(prepare func(*salvager) error) error {
	var s *salvager
	if v.Salvage {
		s = newSalvager(v)
	}
	if err := prepare(s); err != nil {
		return withAdvice(err)
	}
	if s != nil {
		s.survey(glance)
	}
	v.running.Go(func() {
		if s != nil {
			s.survey(thorough)
		}
		close(v.surveyed)
		v.logLoss()
	})
	return nil
}

// recover seals what the last writer left open, loads the checkpoint and
// replays the log after it.
func (v *Volume) recover(s *salvager) error {
	if open := v.writer.Volume.Open; open != 0 {
		err := v.persist(v.deadline(), func() error {
			if err := v.Pool.Recover(v.ctx, open, v.Salvage); err != nil && !errors.Is(err, meta.ErrNotFound) {
				return err
			}
			_, err := v.writer.Rotate(v.ctx, 0, nil)
			return err
		})
		if err != nil {
			return err
		}
		if s != nil {
			s.checkTail(open)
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
	if err := v.load(root, s); err != nil {
		return err
	}
	slices.Sort(ids)
	v.log.next = root.Log
	for _, id := range ids {
		e, _ := v.db.Extent(id)
		for span := range peers.Chunks(id, max(root.Log, slot.At(id, 0)).Slot(), e.Length) {
			if err := v.replay(span, s); err != nil {
				return err
			}
		}
		v.log.next = slot.At(id+1, 0)
	}
	return nil
}

func withAdvice(err error) error {
	if _, fromNode := errors.AsType[*peers.Error](err); fromNode || isGone(err) {
		return fmt.Errorf("%w\nBring the missing nodes back. If they are lost, --salvage goes on with what is left, and lists what is lost", err)
	}
	return err
}

// scan returns the tags of a span, which a node has checked, and whole slots
// where they are trims or that node's copy is damaged. With ErrDamaged it
// returns the rest.
func (v *Volume) scan(disks []slot.DiskID, span slot.Span) (b slot.Batch, err error) {
	for _, disk := range v.Pool.Sources(disks) {
		if b, err = v.Pool.Scan(v.ctx, disk, span); err == nil {
			break
		}
	}
	if err != nil {
		return b, err
	} else if len(disks) == 0 {
		return slot.Batch{Tags: make([]byte, span.Count*slot.TagSize)}, fmt.Errorf("%v is %w", span.Place, peers.ErrDamaged)
	}
	var wanted []slot.Place
	for i := range span.Count {
		if kind := b.Tag(i).Kind(); kind == slot.None || kind == slot.Trims {
			wanted = append(wanted, span.Place.Plus(i))
		}
	}
	if len(wanted) == 0 {
		return b, nil
	}
	whole := slot.NewBatch(len(wanted))
	b.Data, err = make([]byte, span.Count*block.Size), v.Pool.Fetch(v.ctx, disks, wanted, whole)
	for j, at := range wanted {
		copy(b.Tag(int(at-span.Place)), whole.Tag(j))
		copy(b.Block(int(at-span.Place)), whole.Block(j))
	}
	return b, err
}

func (v *Volume) replay(span slot.Span, s *salvager) (err error) {
	var b slot.Batch
	if s != nil {
		b, err = s.scan(span)
	} else {
		err = v.persist(v.deadline(), func() (err error) {
			e, exists := v.db.Extent(span.Place.Extent())
			if !exists {
				return meta.ErrFenced // only another writer can have let it be deleted
			}
			b, err = v.scan(e.Replicas, span)
			return err
		})
	}
	remains := s.remainsOf(span) // only a salvager gets this far with damage
	for i := 0; i < span.Count && err == nil; i++ {
		if at := span.Place.Plus(i); b.Tag(i).Kind() == slot.None {
			v.replayDamaged(remains.guess(at))
		} else {
			err = v.replaySlot(at, b.Tag(i), trimsOf(b, i))
		}
	}
	return err
}

// trimsOf returns the block of a slot of trims, or else nil.
func trimsOf(b slot.Batch, i int) []byte {
	if b.Tag(i).Kind() != slot.Trims {
		return nil
	}
	return b.Block(i)
}

// replayDamaged marks as lost whatever a slot that is damaged in every copy may have changed.
func (v *Volume) replayDamaged(guesses []guess) {
	v.log.unsaved, v.log.pressed, v.untraced = v.log.unsaved+1, true, v.untraced || len(guesses) == 0
	for _, g := range guesses {
		if g.kind == slot.Data {
			v.index.Set(slot.Range{First: g.block, Count: 1}, slot.Lost)
		}
		for _, r := range g.trims { // a hole is one either way
			for _, run := range slices.Collect(v.index.Runs(r)) {
				v.index.Set(run.Range, slot.Lost)
			}
		}
	}
}

func (v *Volume) replaySlot(at slot.Place, tag slot.Tag, data []byte) error {
	set := func(r slot.Range, to slot.Place) error {
		if !fits(r, meta.MaxSize/block.Size) {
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

func fits(r slot.Range, blocks int64) bool {
	return r.First >= 0 && r.Count >= 0 && r.Count <= blocks-r.First
}
