package peers

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/command"
	"github.com/farwire/farwire/internal/store/slot"
)

// ErrDamaged means that every copy has answered, and none has a slot intact.
var ErrDamaged = errors.New("damaged in every copy")

var errShort = errors.New("its reply has the wrong length")

// Read fetches spans from one disk into data, and returns them unchecked. The
// tags last as long as x's reply.
func (p *Pool) Read(ctx context.Context, disk slot.DiskID, spans command.Spans, data []byte, x *Exchange) (slot.Batch, error) {
	x.Out, x.In = nil, data
	reply, err := p.Do(ctx, command.Command{Op: command.Read, Disk: disk, Body: spans}, x)
	if err == nil && !x.brought(reply, data) {
		err = p.blame(disk, command.Failed, errShort.Error())
	}
	return slot.Batch{Tags: reply.Body, Data: data}, err
}

// brought reports whether the reply to a Read has filled data, with a tag for each block.
func (x *Exchange) brought(reply command.Reply, data []byte) bool {
	return len(x.In) == len(data) && len(reply.Body) == len(data)/block.Size*slot.TagSize
}

// Scan returns the tags of a span on one disk, with zeroes for slots that are not valid.
func (p *Pool) Scan(ctx context.Context, disk slot.DiskID, span slot.Span) (slot.Batch, error) {
	reply, err := p.Ask(ctx, command.Command{Op: command.Scan, Disk: disk, Body: command.Spans(nil).Add(span)})
	if err == nil && len(reply.Body) != span.Count*slot.TagSize {
		err = p.blame(disk, command.Failed, errShort.Error())
	}
	return slot.Batch{Tags: reply.Body}, err
}

// Mend stores slots from another copy on one disk.
func (p *Pool) Mend(ctx context.Context, disk slot.DiskID, at slot.Place, b slot.Batch) error {
	x := NewExchange()
	defer x.Release()
	x.Out = b.Data
	_, err := p.Do(ctx, command.Command{Op: command.Mend, Disk: disk, At: at, Body: b.Tags}, x)
	return err
}

// Sources orders disks for reading: those that are up come first.
func (p *Pool) Sources(disks []slot.DiskID) []slot.DiskID {
	var up, down []slot.DiskID
	for _, disk := range disks {
		if p.Up(disk) {
			up = append(up, disk)
		} else {
			down = append(down, disk)
		}
	}
	return append(up, down...)
}

// Fetch fills b with intact slots from up to slot.PerCall places in one extent,
// trying each disk in turn, and mends the copies that it finds damaged. After a
// failure, the slots that it lacks have tags of zeroes.
func (p *Pool) Fetch(ctx context.Context, disks []slot.DiskID, places []slot.Place, b slot.Batch) error {
	clear(b.Tags)
	wanted := make([]int, len(places))
	for i := range wanted {
		wanted[i] = i
	}
	var failures []error
	damaged := map[slot.DiskID][]int{}
	for _, disk := range p.Sources(disks) {
		if len(wanted) == 0 {
			break
		}
		if left, err := p.fetchFrom(ctx, disk, places, wanted, b); err != nil {
			failures = append(failures, err)
		} else {
			wanted, damaged[disk] = left, left
		}
	}
	for disk, bad := range damaged {
		bad = slices.DeleteFunc(slices.Clone(bad), func(i int) bool { return b.Tag(i).Kind() == slot.None })
		for first, n := range Runs(bad, places) {
			if p.Mend(ctx, disk, places[first], b.Slice(first, n)) != nil {
				break // the next scrub tries again
			}
		}
	}
	if len(wanted) == 0 {
		return nil
	}
	failure := errors.Join(failures...)
	if failure == nil {
		failure = p.confirmDamage(ctx, disks, places, wanted)
	}
	if failure != nil {
		return fmt.Errorf("no copy of %v can be read: %w", places[wanted[0]], failure)
	}
	return fmt.Errorf("%v is %w", places[wanted[0]], ErrDamaged)
}

// confirmDamage has the nodes check the slots themselves: a fault on the way
// must not make anyone give data up for lost.
func (p *Pool) confirmDamage(ctx context.Context, disks []slot.DiskID, places []slot.Place, bad []int) error {
	for _, disk := range disks {
		for first, n := range Runs(bad, places) {
			tags, err := p.Scan(ctx, disk, slot.Span{Place: places[first], Count: n})
			if err != nil {
				return err
			}
			if slices.ContainsFunc(tags.Tags, func(b byte) bool { return b != 0 }) {
				return p.blame(disk, command.Failed, "its data is damaged on the way")
			}
		}
	}
	return nil
}

// fetchFrom returns the slots that are still wanted.
func (p *Pool) fetchFrom(ctx context.Context, disk slot.DiskID, places []slot.Place, wanted []int, b slot.Batch) (left []int, err error) {
	x := NewExchange()
	defer x.Release()
	spans := command.Spans(x.Body[:0])
	for first, n := range Runs(wanted, places) {
		spans = spans.Add(slot.Span{Place: places[first], Count: n})
	}
	data := p.Network.Get(len(wanted) * block.Size)
	defer p.Network.Put(data)
	got, err := p.Read(ctx, disk, spans, data, x)
	if err != nil {
		return nil, err
	}
	for j, i := range wanted {
		if got.Valid(j, places[i]) {
			copy(b.Tag(i), got.Tag(j))
			copy(b.Block(i), got.Block(j))
		} else {
			left = append(left, i)
		}
	}
	return left, nil
}

// Runs yields the start and length of each stretch of indices that is
// consecutive both in itself and in places.
func Runs(indices []int, places []slot.Place) func(yield func(first, n int) bool) {
	return func(yield func(first, n int) bool) {
		for rest := indices; len(rest) > 0; {
			first, n := rest[0], 1
			for n < len(rest) && rest[n] == first+n && places[first+n] == places[first].Plus(n) {
				n++
			}
			if !yield(first, n) {
				return
			}
			rest = rest[n:]
		}
	}
}

// Places lists the places of a span.
func Places(span slot.Span) []slot.Place {
	places := make([]slot.Place, span.Count)
	for i := range places {
		places[i] = span.Place.Plus(i)
	}
	return places
}

// Chunks yields the slots of an extent from one number up to another, a call's worth at a time.
func Chunks(id slot.ExtentID, from, to int) func(yield func(slot.Span) bool) {
	return func(yield func(slot.Span) bool) {
		for first := from; first < to; first += slot.PerCall {
			if !yield(slot.Span{Place: slot.At(id, first), Count: min(slot.PerCall, to-first)}) {
				return
			}
		}
	}
}
