package index

import (
	"encoding/binary"
	"fmt"
	"maps"
	"slices"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/slot"
)

// collapsed marks a stored entry as the start of 512 blocks, not a page.
const collapsed = 1 << 63

// Image is an index at one moment. The index may change while it is saved.
type Image struct {
	Top    slot.Place // known once it is saved
	Usage  map[slot.ExtentID]int
	Mapped int64

	levels [topLevel + 1][]capture
}

type capture struct {
	page    *page
	entries *entries
	link    *slot.Place // where its parent, or the image, names it
}

// Capture copies no leaf: one is copied if it changes. Only the latest image
// may be adopted.
func (x *Index) Capture() *Image {
	m := &Image{Usage: maps.Clone(x.usage), Mapped: x.blocks}
	if x.top != nil {
		m.capture(x.top, topLevel, &m.Top)
	}
	return m
}

func (m *Image) capture(p *page, level int, link *slot.Place) {
	if *link = p.saved; p.saved != 0 {
		return
	}
	p.captured = true
	stored := p.entries
	if level > 0 {
		stored = new(entries)
		for i, child := range p.children {
			if child != nil {
				m.capture(child, level-1, &stored[i])
			} else if p.entries[i] != 0 {
				stored[i] = p.entries[i] | collapsed
			}
		}
	}
	m.levels[level] = append(m.levels[level], capture{p, stored, link})
}

// Transfer moves up to slot.PerCall pages. One that writes fills in their places.
type Transfer func(places []slot.Place, pages []byte) error

// Save writes the pages that had changed, children before parents.
func (m *Image) Save(write Transfer) error {
	var pages []byte
	for _, level := range m.levels {
		for group := range slices.Chunk(level, slot.PerCall) {
			pages = pages[:0]
			for _, c := range group {
				for _, entry := range c.entries {
					pages = binary.LittleEndian.AppendUint64(pages, uint64(entry))
				}
			}
			places := make([]slot.Place, len(group))
			if err := write(places, pages); err != nil {
				return err
			}
			for i, c := range group {
				*c.link = places[i]
				m.Usage[places[i].Extent()]++
			}
		}
	}
	return nil
}

// Adopt notes where a saved image put the pages that have not changed since.
func (x *Index) Adopt(m *Image) {
	for _, level := range m.levels {
		for _, c := range level {
			if p := c.page; p.captured {
				p.saved, p.captured = *c.link, false
				x.count(p.saved, 1)
				x.dirty--
			}
		}
	}
}

type loader struct {
	*Index
	seen map[slot.Place]bool
	next []*page
}

// Load reads the index whose top page is at top.
func Load(top slot.Place, read Transfer) (*Index, error) {
	l := loader{Index: New(), seen: map[slot.Place]bool{}}
	if top == 0 {
		return l.Index, nil
	}
	l.top = l.expect(top, topLevel)
	buffer := make([]byte, slot.PerCall*block.Size)
	for level := topLevel; level >= 0; level-- {
		pages := l.next
		l.next = nil
		for group := range slices.Chunk(pages, slot.PerCall) {
			places := make([]slot.Place, len(group))
			for i, p := range group {
				places[i] = p.saved
			}
			if err := read(places, buffer[:len(group)*block.Size]); err != nil {
				return nil, err
			}
			for i, p := range group {
				if !l.decode(p, level, buffer[i*block.Size:]) {
					return nil, fmt.Errorf("the index page in %v is malformed", p.saved)
				}
			}
		}
	}
	l.dirty = 0
	return l.Index, nil
}

func (l *loader) expect(at slot.Place, level int) *page {
	p := l.newPage(level)
	p.saved, l.seen[at], l.next = at, true, append(l.next, p)
	l.count(at, 1)
	return p
}

func (l *loader) decode(p *page, level int, data []byte) bool {
	for i := range fanout {
		entry := slot.Place(binary.LittleEndian.Uint64(data[8*i:]))
		switch at := entry &^ collapsed; {
		case entry == 0:
			continue
		case at.Extent() == 0 || at.Slot() >= slot.PerExtent:
			return false
		case entry == at && level == 0:
			p.entries[i] = at
			l.countBlocks(at, 1)
		case entry == at && !l.seen[at]:
			p.children[i] = l.expect(at, level-1)
		case entry != at && level == 1:
			p.entries[i] = at
			l.countBlocks(at, fanout)
		default:
			return false
		}
		p.used++
	}
	return p.used > 0
}
