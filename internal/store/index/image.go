package index

import (
	"iter"
	"maps"
	"slices"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/slot"
)

// Log keeps pages. It is given up to slot.PerCall at a time.
type Log interface {
	// Read fills pages, and returns the numbers of those that cannot be had.
	Read(places []slot.Place, pages []byte) (lost []int, err error)
	// Write fills in where the pages went.
	Write(places []slot.Place, pages []byte) error
	// Low reports whether only what is needed should be written.
	Low() bool
}

// Image is an index at one moment. The index may change while it is saved.
type Image struct {
	Root // whole once it is saved

	tree    tree
	changed []change
	stored  stored
	saved   bool

	log     Log
	waiting []*page // for places
	buffer  []byte  // what those hold
}

// Capture copies nothing but the usage: a node is copied if it changes. The
// index must reflect the log up to next. Each image must be released before
// another is captured.
func (x *Index) Capture(next slot.Place) *Image {
	m := &Image{tree: x.freeze(), changed: x.changed, stored: *x.stored}
	m.Root = Root{Since: max(next, x.stored.since), Usage: maps.Clone(x.usage), Mapped: x.mapped, Lost: x.lost}
	x.changed, m.stored.pages = nil, slices.Clip(m.stored.pages)
	return m
}

// Release ends the use of an image. If it has been saved, the next builds on it:
// a commit that seemed to fail may yet have let go of the pages that it dropped.
func (x *Index) Release(m *Image) {
	if x.thaw(); m.saved {
		x.stored = new(m.stored)
	} else {
		x.changed = append(m.changed, x.changed...)
	}
}

// Save writes what has changed, and moves the pages that lie in some extents.
func (m *Image) Save(log Log, leave map[slot.ExtentID]bool) error {
	s, runs := &m.stored, m.tree.top.count()
	m.log, m.changed = log, merge(m.changed)
	// A radix tree cannot be moved page by page.
	whole := runs <= int64(len(m.changed))+pageRuns || slices.Contains(m.changed, changeOf(everything)) ||
		slices.ContainsFunc(s.radixPages, func(at slot.Place) bool { return leave[at.Extent()] })
	var err error
	if !whole {
		if whole, err = m.move(leave); err != nil {
			return err
		}
	}
	if whole {
		if *s = (stored{}); runs > 0 {
			err = m.cover(0, runs)
		}
	} else {
		err = m.patchAndSweep()
	}
	if err == nil {
		err = m.writeDirectories()
	}
	if err != nil {
		return err
	}
	s.tally()
	for id, pages := range s.usage {
		m.Usage[id] += pages
	}
	if s.since, m.Radix, m.saved = m.Since, s.radix, true; len(s.pages) > 0 {
		m.Pages = slices.Clone(encodeDirectory(s.pages))
	}
	return nil
}

// merge sorts changes, and joins those that touch.
func merge(changes []change) []change {
	slices.Sort(changes)
	merged := changes[:0]
	for _, c := range changes {
		if last := len(merged) - 1; last >= 0 && c.blocks().First <= merged[last].blocks().End() {
			merged[last] = changeOf(hull(merged[last].blocks(), c.blocks()))
		} else {
			merged = append(merged, c)
		}
	}
	return merged
}

// move copies the pages in some extents, and reports whether it could not read one.
func (m *Image) move(leave map[slot.ExtentID]bool) (unreadable bool, err error) {
	if len(leave) == 0 {
		return false, nil
	}
	var moving []*page
	m.stored.pages = revise(m.stored.pages, func(p *page) *page {
		if !leave[p.at.Extent()] {
			return p
		}
		if p.depth > 0 {
			return directoryOf(p.children, p.depth)
		}
		moving = append(moving, new(*p))
		return moving[len(moving)-1]
	})
	slices.Reverse(moving)
	for group := range slices.Chunk(moving, slot.PerCall) {
		open := slices.IndexFunc(group, func(p *page) bool { return p.at == m.stored.open })
		m.waiting, m.buffer = group, make([]byte, len(group)*block.Size)
		if lost, err := m.log.Read(placesOf(group), m.buffer); err != nil || len(lost) > 0 {
			m.waiting, m.buffer = nil, nil
			return true, err
		}
		if err := m.flush(); err != nil {
			return false, err
		}
		if open >= 0 {
			m.stored.open = group[open].at
		}
	}
	return false, nil
}

func placesOf(pages []*page) []slot.Place {
	places := make([]slot.Place, len(pages))
	for i, p := range pages {
		places[i] = p.at
	}
	return places
}

func (m *Image) patchAndSweep() error {
	s, runs := &m.stored, m.tree.top.count()
	written, err := m.patch()
	if err != nil {
		return err
	}
	// What a sweep frees lies among data, and so makes no room soon.
	switch low := m.log.Low(); {
	case s.exceeds(bloated, runs) && low:
		written = max(2*written, 16*pageRuns)
	case s.exceeds(bloated, runs):
		written = max(2*written, slot.PerCall*pageRuns)
	case s.exceeds(long, runs) && !low:
		written = 2 * max(written, pageRuns)
	default:
		return nil
	}
	if written >= runs {
		s.swept = 0
	}
	err = m.cover(s.swept, written)
	s.dropHidden()
	return err
}

// patch writes the changes, and returns how many runs they were.
func (m *Image) patch() (written int64, err error) {
	s := &m.stored
	if len(m.changed) == 0 {
		return 0, nil
	}
	changed, since := m.changed, max(s.since, 1)
	if s.open != 0 && len(s.openBlocks)+len(changed) <= pageRuns {
		s.pages = revise(s.pages, func(p *page) *page {
			if p.at != s.open {
				return p
			}
			changed, since = merge(slices.Concat(changed, s.openBlocks)), p.since
			return nil
		})
	}
	var e *encoder
	var blocks []change
	for run := range m.joined(changed, true) {
		if e != nil && e.full() {
			if err := m.add(e, e.end, since); err != nil {
				return 0, err
			}
			e = nil
		}
		if e == nil {
			e, blocks = newEncoder(run.First), blocks[:0]
		}
		e.add(run)
		blocks, written = append(blocks, changeOf(run.Range)), written+1
	}
	if err = m.add(e, e.end, since); err == nil {
		err = m.flush()
	}
	s.open, s.openBlocks = s.pages[len(s.pages)-1].at, blocks
	return written, err
}

// cover writes all that lies from a block on, until a page ends after so many runs.
func (m *Image) cover(first, runs int64) error {
	e, end := newEncoder(first), int64(Blocks)
	for run := range m.joined([]change{changeOf(between(first, Blocks))}, false) {
		if e.full() && runs <= 0 {
			end = run.First
			break
		}
		if e.full() {
			if err := m.add(e, run.First, 0); err != nil {
				return err
			}
			e = newEncoder(run.First)
		}
		e.add(run)
		runs--
	}
	if err := m.add(e, end, 0); err != nil {
		return err
	}
	return m.flush()
}

// joined yields the longest runs in some ranges.
func (m *Image) joined(ranges []change, withHoles bool) iter.Seq[Run] {
	return func(yield func(Run) bool) {
		var held Run
		next := func(run Run) bool {
			if held.Count > 0 && run.First == held.End() && run.Place == held.Place.Plus(int(held.Count)) {
				held.Count += run.Count
				return true
			}
			last := held
			held = run
			return last.Count == 0 || last.Place == 0 && !withHoles || yield(last)
		}
		for _, c := range ranges {
			from, end := c.blocks().First, c.blocks().End()
			for run := range m.tree.within(c.blocks()) {
				if from < run.First && !next(runOf(from, run.First, 0)) || !next(run) {
					return
				}
				from = run.End()
			}
			if from < end && !next(runOf(from, end, 0)) {
				return
			}
		}
		next(runOf(-1, 0, 0)) // which joins nothing
	}
}

func (m *Image) add(e *encoder, end int64, since slot.Place) error {
	p := &page{blocks: between(e.first, end), since: since, runs: e.runs}
	m.stored.pages = append(m.stored.pages, p)
	return m.write(p, e.data)
}

// write gives p its place, by the next flush at the latest.
func (m *Image) write(p *page, data []byte) error {
	m.waiting = append(m.waiting, p)
	m.buffer = append(append(m.buffer, data...), make([]byte, block.Size-len(data))...)
	if len(m.waiting) < slot.PerCall {
		return nil
	}
	return m.flush()
}

func (m *Image) flush() error {
	if len(m.waiting) == 0 {
		return nil
	}
	places := make([]slot.Place, len(m.waiting))
	err := m.log.Write(places, m.buffer)
	for i, p := range m.waiting {
		p.at = places[i]
	}
	m.waiting, m.buffer = nil, m.buffer[:0]
	return err
}

// writeDirectories writes those that have changed, children first.
func (m *Image) writeDirectories() error {
	m.stored.pages = fold(m.stored.pages)
	var changed [maxDepth + 1][]*page
	for p := range all(m.stored.pages) {
		if p.at == 0 {
			changed[p.depth] = append(changed[p.depth], p)
		}
	}
	for _, level := range changed {
		for _, p := range level {
			if err := m.write(p, encodeDirectory(p.children)); err != nil {
				return err
			}
		}
		if err := m.flush(); err != nil {
			return err
		}
	}
	return nil
}
