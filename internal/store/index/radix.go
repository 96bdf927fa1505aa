package index

import (
	"encoding/binary"

	"github.com/farwire/farwire/internal/store/slot"
)

// An index of format 1 is a radix tree whose pages hold 512 places: of blocks
// in a leaf, and of pages above. It is read, and never written.
const (
	radixBits  = 9
	radixDepth = 3
	// collapsed marks an entry just above the leaves as the start of 512 blocks.
	collapsed = 1 << 63
)

func (l *loader) readRadix() error {
	if l.stored.radix == 0 {
		return nil
	}
	for level := []*page{{at: l.stored.radix, blocks: everything, depth: radixDepth}}; len(level) > 0; {
		if err := l.read(level, l.readRadixPage); err != nil {
			return err
		}
		var below []*page
		for _, p := range level {
			l.stored.radixPages, below = append(l.stored.radixPages, p.at), append(below, p.children...)
		}
		level = below
	}
	return nil
}

func (l *loader) readRadixPage(p *page, data []byte) error {
	if data == nil {
		l.damage.lose(p)
		return nil
	}
	reach := int64(1) << (radixBits * p.depth)
	l.runs = l.runs[:0]
	for i := range int64(1 << radixBits) {
		entry := slot.Place(binary.LittleEndian.Uint64(data[8*i:]))
		blocks := slot.Range{First: p.blocks.First + i*reach, Count: reach}
		switch at := entry &^ collapsed; {
		case entry == 0:
		case !possible(at, 1) || blocks.End() > Blocks:
			return errMalformed
		case entry == at && p.depth > 0:
			p.children = append(p.children, &page{at: at, blocks: blocks, depth: p.depth - 1})
		case entry == at, p.depth == 1 && possible(at, reach):
			l.runs = append(l.runs, Run{blocks, at})
		default:
			return errMalformed
		}
	}
	l.fill(l.runs)
	return nil
}
