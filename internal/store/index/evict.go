package index

import "github.com/farwire/farwire/internal/store/slot"

// Run is blocks that lie in consecutive slots.
type Run struct {
	slot.Range
	Place slot.Place
}

// leavesPerStep keeps a step short, as the caller holds a lock.
const leavesPerStep = 64

type eviction struct {
	index   *Index
	victims map[slot.ExtentID]bool
	next    int64
	leaves  int
	runs    []Run
}

// Evict is one step in emptying some extents. It marks pages saved in them
// for the next checkpoint, and returns blocks in them for the caller to move.
// Start from 0, and go on from next until that is Blocks.
func (x *Index) Evict(victims map[slot.ExtentID]bool, from int64) (runs []Run, next int64) {
	e := eviction{index: x, victims: victims, next: from}
	if x.top != nil {
		e.visit(x.top, topLevel, 0)
	}
	if e.leaves < leavesPerStep {
		return e.runs, Blocks
	}
	return e.runs, e.next
}

// visit reports whether p was touched.
func (e *eviction) visit(p *page, level int, first int64) (touched bool) {
	touched = e.victims[p.saved.Extent()]
	if level == 0 {
		for i := 0; i < fanout; {
			n := p.entries.run(i, fanout)
			e.add(first+int64(i), n, p.entries[i])
			i += n
		}
		e.leaves, e.next = e.leaves+1, first+fanout
	}
	for i := 0; level > 0 && i < fanout && e.leaves < leavesPerStep; i++ {
		switch start := first + int64(i)*reach(level); {
		case start+reach(level) <= e.next:
		case p.children[i] != nil:
			touched = e.visit(p.children[i], level-1, start) || touched
		case p.entries[i] != 0:
			e.add(start, fanout, p.entries[i])
			e.leaves, e.next = e.leaves+1, start+fanout
		}
	}
	if touched {
		e.index.touch(p)
	}
	return touched
}

func (e *eviction) add(first int64, count int, at slot.Place) {
	if e.victims[at.Extent()] {
		e.runs = append(e.runs, Run{slot.Range{First: first, Count: int64(count)}, at})
	}
}
