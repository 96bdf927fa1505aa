package peers

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/farwire/farwire/internal/store/command"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/slot"
)

// fencedCopy is what one disk holds of an extent that takes no more appends.
type fencedCopy struct {
	disk         slot.DiskID
	valid        []bool
	acknowledged int // the most that any of its slots vouches for
}

func (c fencedCopy) has(i int) bool { return i < len(c.valid) && c.valid[i] }

// Recover seals an extent without its writer, keeping all that was acknowledged.
//
// A write is acknowledged only when every copy has it, so fencing any one stops
// the writer. But a copy may have rotted, or its directory may have been put back
// from a backup, which leaves no flaw. So it takes the word of two disks, and
// keeps the longest prefix that they hold between them. With salvage it makes do
// with what answers, and passes over damage. Several callers may race: the first
// seal stands.
func (p *Pool) Recover(ctx context.Context, id slot.ExtentID, salvage bool) error {
	e, err := p.DB.ChangeExtent(ctx, id, func(e *meta.Extent) bool {
		changed := !e.Sealed && !e.Closing
		e.Closing = e.Closing || changed
		return changed
	})
	if err != nil || e.Sealed {
		return err
	}
	copies, err := p.fence(ctx, e, salvage)
	if err != nil {
		return err
	}
	length, acknowledged := 0, 0
	p.DB.View(func(s *meta.State) { acknowledged = s.Settled(e) }) // a file that was cut short has no flaw
	for _, c := range copies {
		acknowledged = max(acknowledged, c.acknowledged)
	}
	for slices.ContainsFunc(copies, func(c fencedCopy) bool { return c.has(length) }) || salvage && length < acknowledged {
		length++
	}
	if length < acknowledged {
		return fmt.Errorf("%v was acknowledged, but is %w that answers", slot.At(id, length), ErrDamaged)
	}
	replicas, err := p.level(ctx, id, copies, length, salvage)
	if err != nil {
		return err
	}
	_, err = p.DB.ChangeExtent(ctx, id, func(e *meta.Extent) bool {
		if e.Sealed {
			return false
		}
		e.Sealed, e.Closing, e.Length, e.Inferred = true, false, length, true
		if length > 0 && len(replicas) > 0 {
			// The other disks keep what they have, which counts once they have checked it.
			e.Filling = slices.DeleteFunc(e.Replicas, func(d slot.DiskID) bool { return slices.Contains(replicas, d) })
			e.Replicas = replicas
		}
		return true
	})
	return err
}

// fence returns the copies that it fenced, if they are enough to go on with.
func (p *Pool) fence(ctx context.Context, e meta.Extent, salvage bool) ([]fencedCopy, error) {
	all, failures := make([]fencedCopy, len(e.Replicas)), make([]error, len(e.Replicas))
	Each(e.Replicas, func(i int, disk slot.DiskID) { all[i], failures[i] = p.fenceCopy(ctx, disk, e.ID) })
	var copies []fencedCopy
	answers := 0
	for i, err := range failures {
		if err == nil {
			copies = append(copies, all[i])
		}
		if err == nil || Is(err, command.Missing) {
			answers++
		}
	}
	switch {
	case salvage, len(copies) >= 2, answers == len(e.Replicas):
	case answers < 2:
		return nil, fmt.Errorf("%d of the %d disks of extent %d answer, and one alone may be out of date: %w", answers, len(e.Replicas), e.ID, errors.Join(failures...))
	case len(copies) == 1 && slices.Contains(copies[0].valid, false):
		return nil, fmt.Errorf("the only copy of extent %d that answers has flaws, so another is needed: %w", e.ID, errors.Join(failures...))
	}
	return copies, nil
}

func (p *Pool) fenceCopy(ctx context.Context, disk slot.DiskID, id slot.ExtentID) (fencedCopy, error) {
	c := fencedCopy{disk: disk}
	reply, err := p.Ask(ctx, command.Command{Op: command.Fence, Disk: disk, At: slot.At(id, 0)})
	if err != nil {
		return c, err
	}
	for span := range Chunks(id, 0, reply.Slots) {
		tags, err := p.Scan(ctx, disk, span)
		if err != nil {
			return c, err
		}
		for i := range span.Count {
			c.valid = append(c.valid, tags.Tag(i).Kind() != slot.None)
			c.acknowledged = min(max(c.acknowledged, tags.Tag(i).Acknowledged()), slot.PerExtent)
		}
	}
	return c, nil
}

// level gives every copy the slots that it lacks, and returns their disks.
func (p *Pool) level(ctx context.Context, id slot.ExtentID, copies []fencedCopy, length int, salvage bool) (disks []slot.DiskID, err error) {
	for _, c := range copies {
		disks = append(disks, c.disk)
	}
	for _, c := range copies {
		for span := range Chunks(id, 0, length) {
			var lacking []slot.Place
			for _, at := range Places(span) {
				if !c.has(at.Slot()) {
					lacking = append(lacking, at)
				}
			}
			if len(lacking) == 0 {
				continue
			}
			if _, err := p.Restore(ctx, disks, lacking, func(at slot.Place, b slot.Batch) error {
				return p.Mend(ctx, c.disk, at, b)
			}); Is(err, command.Full) {
				break // its node fetches the rest when there is room
			} else if err != nil && (!salvage || !errors.Is(err, ErrDamaged)) {
				return nil, err
			}
		}
	}
	return disks, nil
}

// Restore fetches slots as Fetch does, and passes those that it got to store,
// even if it fails to get the rest. It returns how many it got.
func (p *Pool) Restore(ctx context.Context, disks []slot.DiskID, places []slot.Place, store func(slot.Place, slot.Batch) error) (int, error) {
	b := slot.NewBatch(len(places))
	failure := p.Fetch(ctx, disks, places, b)
	var got []int
	for i := range places {
		if b.Tag(i).Kind() != slot.None {
			got = append(got, i)
		}
	}
	for first, n := range Runs(got, places) {
		if err := store(places[first], b.Slice(first, n)); err != nil {
			return 0, err
		}
	}
	return len(got), failure
}
