package volume

import (
	"slices"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/command"
	"github.com/farwire/farwire/internal/store/peers"
	"github.com/farwire/farwire/internal/store/slot"
)

// guess is what a slot seems to have been. A damaged one serves only to say
// which blocks are lost, and never as data.
type guess struct {
	kind  slot.Kind
	block int64
	trims []slot.Range
}

// guessFrom gives the kind None if a slot makes no sense in a volume of so many blocks.
func guessFrom(tag slot.Tag, data []byte, blocks int64) (g guess) {
	switch tag.Kind() {
	case slot.Page:
		g.kind = slot.Page
	case slot.Data:
		if tag.Block() < blocks {
			g.kind, g.block = slot.Data, tag.Block()
		}
	case slot.Trims:
		for i := range slot.RangesPerSlot {
			if r := slot.GetRange(data, i); r.Count > 0 && fits(r, blocks) {
				g.kind, g.trims = slot.Trims, append(g.trims, r)
			}
		}
	}
	return g
}

// agreed returns what all the guesses say, leaving out any trims.
func agreed(guesses []guess) guess {
	if len(guesses) == 0 || slices.ContainsFunc(guesses, func(g guess) bool { return g.kind != guesses[0].kind || g.block != guesses[0].block }) {
		return guess{}
	}
	return guess{kind: guesses[0].kind, block: guesses[0].block}
}

// remains is each copy of a span as it lies on its disk. They are read when first needed.
type remains struct {
	s      *salvager
	span   slot.Span
	copies []slot.Batch
	read   bool
}

func (s *salvager) remainsOf(span slot.Span) *remains { return &remains{s: s, span: span} }

func (r *remains) load() {
	v := r.s.v
	data, x := v.Get(r.span.Count*block.Size), peers.NewExchange()
	defer v.Put(data)
	defer x.Release()
	// A disk that goes on failing leaves the slots without a trace, which is reported.
	_ = r.s.insist(r.span.Place.Extent(), v.Timeout, func(disks []slot.DiskID) error {
		r.copies = nil
		for _, disk := range disks {
			got, err := v.Pool.Read(v.ctx, disk, command.Spans(nil).Add(r.span), data, x)
			if err != nil {
				return err
			}
			r.copies = append(r.copies, slot.Batch{Tags: slices.Clone(got.Tags), Data: slices.Clone(data)})
		}
		return nil
	})
}

// guess returns all that a damaged slot may have been.
func (r *remains) guess(at slot.Place) (guesses []guess) {
	if !r.read {
		r.read = true
		r.load()
	}
	blocks := (r.s.v.Size() + block.Size - 1) / block.Size
	for _, c := range r.copies {
		one := c.Slice(int(at-r.span.Place), 1)
		exact := undoFlip(one, at)
		switch g := guessFrom(one.Tag(0), one.Data, blocks); {
		case g.kind == slot.None:
		case exact:
			return []guess{g}
		case one.Tag(0).Acknowledged() <= at.Slot():
			guesses = append(guesses, g)
		}
	}
	return guesses
}

// undoFlip looks for one wrong bit among those that name blocks, and puts it right.
func undoFlip(one slot.Batch, at slot.Place) bool {
	parts := [][]byte{one.Tags}
	if one.Tag(0).Kind() == slot.Trims {
		parts = append(parts, one.Data)
	}
	for _, part := range parts {
		for bit := range 8 * len(part) {
			if part[bit/8] ^= 1 << (bit % 8); one.Valid(0, at) {
				return true
			}
			part[bit/8] ^= 1 << (bit % 8)
		}
	}
	return false
}
