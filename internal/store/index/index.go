// Package index maps the blocks of a volume to their slots.
//
// It is a radix tree of four levels whose pages hold 512 places, and so fill
// one slot each. Leaves hold no pointers. A leaf whose slots are consecutive
// collapses into one entry of its parent, and an empty page vanishes.
package index

import (
	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/slot"
)

const (
	fanoutBits = 9
	fanout     = 1 << fanoutBits
	topLevel   = 3 // leaves are level 0

	// Blocks is how many blocks an index can map.
	Blocks = 1 << (fanoutBits * (topLevel + 1))
)

type entries [fanout]slot.Place

// A page must fill a block exactly.
var _ [block.Size]byte = [fanout * 8]byte{}

type page struct {
	// In a leaf, each block's place. One level up, where each collapsed leaf starts.
	entries  *entries
	children *[fanout]*page // nil in a leaf
	used     int            // entries and children
	saved    slot.Place     // its stored copy; none if it has changed since
	captured bool           // unchanged since an Image took it, and shares its entries
}

// Index is not safe for concurrent use.
type Index struct {
	top    *page
	usage  map[slot.ExtentID]int
	blocks int64
	dirty  int
}

// New returns an index of no blocks.
func New() *Index { return &Index{usage: map[slot.ExtentID]int{}} }

// Mapped returns how many blocks have a slot.
func (x *Index) Mapped() int64 { return x.blocks }

// Dirty returns how many pages a checkpoint would write.
func (x *Index) Dirty() int { return x.dirty }

// Needs returns how many slots of an extent hold mapped blocks or saved pages.
func (x *Index) Needs(extent slot.ExtentID) int { return x.usage[extent] }

// reach is how many blocks one entry of a page covers.
func reach(level int) int64 { return 1 << (fanoutBits * level) }

func entryOf(number int64, level int) int { return int(number >> (fanoutBits * level) % fanout) }

// Find returns the place of r's first block, and how many of its blocks, at
// least one, follow on in consecutive slots or likewise have no place.
func (x *Index) Find(r slot.Range) (slot.Place, int64) {
	p := x.top
	if p == nil {
		return 0, r.Count
	}
	for level := topLevel; level > 0; level-- {
		i := entryOf(r.First, level)
		if p.children[i] == nil {
			within := r.First % reach(level)
			return p.entries[i].Plus(int(within)), min(r.Count, reach(level)-within)
		}
		p = p.children[i]
	}
	i := entryOf(r.First, 0)
	return p.entries[i], int64(p.entries.run(i, int(min(r.Count, fanout))))
}

// run counts the entries from i that follow on, up to limit.
func (e *entries) run(i, limit int) int {
	n := 1
	for n < limit && i+n < fanout && e[i+n] == e[i].Plus(n) {
		n++
	}
	return n
}

// Set maps r to the slots from at, or to nothing if at is no place.
func (x *Index) Set(r slot.Range, at slot.Place) {
	if r.Count > 0 && (x.top != nil || at != 0) {
		x.top = x.set(x.top, topLevel, r, at)
	}
}

// set changes a range that lies within p, and returns what is left of p.
func (x *Index) set(p *page, level int, r slot.Range, at slot.Place) *page {
	if p == nil {
		p = x.newPage(level)
	}
	x.touch(p)
	for r.Count > 0 {
		part := slot.Range{First: r.First, Count: min(r.Count, reach(level)-r.First%reach(level))}
		i := entryOf(r.First, level)
		p.used -= p.occupied(i)
		if level == 0 {
			x.countBlocks(p.entries[i], -1)
			x.countBlocks(at, 1)
			p.entries[i] = at
		} else {
			x.setChild(p, level, i, part, at)
		}
		p.used += p.occupied(i)
		r.First, r.Count, at = r.First+part.Count, r.Count-part.Count, at.Plus(int(part.Count))
	}
	if p.used == 0 {
		x.dirty--
		return nil
	}
	return p
}

func (x *Index) setChild(p *page, level, i int, r slot.Range, at slot.Place) {
	child := p.children[i]
	if start := p.entries[i]; start != 0 {
		child, p.entries[i] = x.newPage(0), 0
		for j := range child.entries {
			child.entries[j] = start.Plus(j)
		}
		child.used = fanout
	}
	if child != nil || at != 0 {
		child = x.set(child, level-1, r, at)
	}
	if level == 1 && child != nil && child.used == fanout && child.entries.run(0, fanout) == fanout {
		p.entries[i], child = child.entries[0], nil
		x.dirty--
	}
	p.children[i] = child
}

func (p *page) occupied(i int) int {
	if p.entries[i] != 0 || p.children != nil && p.children[i] != nil {
		return 1
	}
	return 0
}

func (x *Index) newPage(level int) *page {
	p := &page{entries: new(entries)}
	if level > 0 {
		p.children = new([fanout]*page)
	}
	x.dirty++
	return p
}

// touch readies p for a change. Its ancestors must be touched too.
func (x *Index) touch(p *page) {
	if p.saved != 0 {
		x.count(p.saved, -1)
		p.saved = 0
		x.dirty++
	}
	if p.captured {
		private := *p.entries
		p.entries, p.captured = &private, false
	}
}

func (x *Index) countBlocks(at slot.Place, n int) {
	if at != 0 {
		x.blocks += int64(n)
		x.count(at, n)
	}
}

func (x *Index) count(at slot.Place, n int) {
	if left := x.usage[at.Extent()] + n; left != 0 {
		x.usage[at.Extent()] = left
	} else {
		delete(x.usage, at.Extent())
	}
}
