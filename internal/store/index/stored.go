package index

import (
	"iter"
	"slices"

	"github.com/farwire/farwire/internal/store/slot"
)

// Root is what must be kept of a checkpoint to load it.
type Root struct {
	Radix slot.Place // the top page of an index of format 1, which lies beneath the pages
	Pages []byte     // a directory of them
	Since slot.Place // no change that it lacks lies earlier in the log

	// These tell what lost pages held.
	Usage        map[slot.ExtentID]int // by blocks and pages
	Mapped, Lost int64
}

// How many times its least size the stored index may be.
const (
	long    = 2 // beyond this, checkpoints sweep in proportion to their changes
	bloated = 4 // beyond this, they are made just to sweep
)

// foldAt keeps a root small: so many pages of one depth get a directory.
const foldAt = 32

// stored is what a checkpoint has left in the log. It never changes.
type stored struct {
	radix      slot.Place
	radixPages []slot.Place
	pages      []*page
	since      slot.Place

	// The last patch and its blocks, if it has room to take in the next.
	open       slot.Place
	openBlocks []change

	usage   map[slot.ExtentID]int
	radixIn map[slot.ExtentID]bool
	weight  int64 // in runs, with no page counted as less than pageRuns
	swept   int64 // where the last cover ends
}

// all yields the pages in order, each directory before its children.
func all(pages []*page) iter.Seq[*page] {
	return func(yield func(*page) bool) { visit(pages, yield) }
}

func visit(pages []*page, yield func(*page) bool) bool {
	for _, p := range pages {
		if !yield(p) || !visit(p.children, yield) {
			return false
		}
	}
	return true
}

// tally works out the last group of fields.
func (s *stored) tally() {
	s.usage, s.weight = map[slot.ExtentID]int{}, int64(len(s.radixPages))*pageRuns
	s.radixIn = map[slot.ExtentID]bool{}
	for _, at := range s.radixPages {
		s.usage[at.Extent()]++
		s.radixIn[at.Extent()] = true
	}
	for p := range all(s.pages) {
		s.usage[p.at.Extent()]++
		s.weight += int64(max(p.runs, pageRuns))
		if p.isCover() {
			s.swept = p.blocks.End() % Blocks
		}
	}
}

// exceeds reports whether s is over some multiple of what so many runs need.
func (s *stored) exceeds(times, runs int64) bool { return s.weight > times*(runs+pageRuns) }

// revise returns pages with each replaced by what change makes of it, newest
// first. It may give nil. A directory that changes loses its place.
func revise(pages []*page, change func(*page) *page) []*page {
	revised := make([]*page, 0, len(pages))
	for _, p := range slices.Backward(pages) {
		if p.depth > 0 {
			if children := revise(p.children, change); len(children) == 0 {
				continue
			} else if !slices.Equal(children, p.children) {
				p = directoryOf(children, p.depth)
			}
		}
		if p = change(p); p != nil {
			revised = append(revised, p)
		}
	}
	slices.Reverse(revised)
	return revised
}

func directoryOf(children []*page, depth int) *page {
	d := &page{blocks: children[0].blocks, since: children[0].since, depth: depth, children: children}
	for _, p := range children {
		d.blocks, d.since = hull(d.blocks, p.blocks), min(d.since, p.since)
	}
	return d
}

func hull(a, b slot.Range) slot.Range { return between(min(a.First, b.First), max(a.End(), b.End())) }

// fold puts the pages at the end into directories, and then those likewise.
func fold(pages []*page) []*page {
	end := len(pages)
	for depth := range maxDepth {
		first := end
		for first > 0 && pages[first-1].depth == depth {
			first--
		}
		var directories []*page
		rest := pages[first:end]
		for len(rest) >= foldAt {
			n := min(len(rest), perDirectory)
			directories, rest = append(directories, directoryOf(rest[:n], depth+1)), rest[n:]
		}
		pages, end = slices.Concat(pages[:first], directories, rest, pages[end:]), first+len(directories)
	}
	return pages
}

// dropHidden forgets the pages that later covers override.
func (s *stored) dropHidden() {
	var hidden tree
	isHidden := func(r slot.Range) bool {
		for run := range hidden.within(r) {
			r.Count -= run.Count
		}
		return r.Count == 0
	}
	s.pages = revise(s.pages, func(p *page) *page {
		if p.depth == 0 && isHidden(p.blocks) {
			return nil
		}
		if p.isCover() {
			hidden.set(p.blocks, slot.Lost)
		}
		return p
	})
	if isHidden(everything) {
		s.radix, s.radixPages = 0, nil
	}
}
