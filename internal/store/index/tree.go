package index

import (
	"iter"
	"slices"

	"github.com/farwire/farwire/internal/store/slot"
)

const (
	leafBits   = 9
	leafBlocks = 1 << leafBits
	fanoutBits = 5
	fanout     = 1 << fanoutBits
	topLevel   = 5 // leaves are level 0

	// A list of more runs than longList bursts, and becomes a list again when it
	// is down to shortList. So each large node has many runs to share its cost.
	longList, shortList = 192, 128
)

// tree is a radix tree in which a part with few runs is just a list of them.
type tree struct {
	top *node
	// Nodes born before the generation shared belong to a frozen copy too.
	generation, shared uint64
}

// node has runs, children or places.
type node struct {
	runs     []entry
	children *[fanout]*node
	places   *[leafBlocks]slot.Place
	size     int64 // in runs
	born     uint64
}

// entry is a Run in 16 bytes.
type entry struct {
	first, last uint32
	at          slot.Place
}

func entryOf(first, end int64, at slot.Place) entry { return entry{uint32(first), uint32(end - 1), at} }

func (e entry) start() int64                   { return int64(e.first) }
func (e entry) end() int64                     { return int64(e.last) + 1 }
func (e entry) placeOf(block int64) slot.Place { return e.at.Plus(int(block - e.start())) }

// reachBits gives how many blocks a node spans.
func reachBits(level int) uint { return uint(leafBits+fanoutBits*level) % 64 }

// startOf returns the first block of the node that spans a block.
func startOf(block int64, level int) int64 { return block >> reachBits(level) << reachBits(level) }

func endOf(block int64, level int) int64 { return startOf(block, level) + 1<<reachBits(level) }

func childOf(block int64, level int) uint64 { return uint64(block) >> reachBits(level-1) % fanout }

func (n *node) count() int64 {
	if n == nil {
		return 0
	}
	return n.size
}

// search returns the first of the runs that ends after a block's start.
func (n *node) search(block int64) int {
	low, high := 0, len(n.runs)
	for low < high {
		if middle := (low + high) / 2; n.runs[middle].end() <= block {
			low = middle + 1
		} else {
			high = middle
		}
	}
	return low
}

// freeze returns a copy that another goroutine may read until thaw.
func (t *tree) freeze() tree {
	t.generation++
	t.shared = t.generation
	return tree{top: t.top}
}

func (t *tree) thaw() { t.shared = 0 }

func (t *tree) find(r slot.Range) (slot.Place, int64) {
	n, level := t.top, topLevel
	for ; n != nil && n.children != nil; level-- {
		n = n.children[childOf(r.First, level)]
	}
	if n != nil && n.places != nil {
		i := int(r.First % leafBlocks)
		return n.places[i], int64(n.following(i, int(min(r.Count, leafBlocks))))
	}
	end := endOf(r.First, level)
	if n != nil {
		if i := n.search(r.First); i < len(n.runs) {
			e := n.runs[i]
			if e.start() <= r.First {
				return e.placeOf(r.First), min(r.Count, e.end()-r.First)
			}
			end = e.start()
		}
	}
	return 0, min(r.Count, end-r.First)
}

// following counts the places from i that follow on, up to limit.
func (n *node) following(i, limit int) int {
	count := 1
	for count < limit && i+count < leafBlocks && n.places[i+count] == n.places[i].Plus(count) {
		count++
	}
	return count
}

// within yields the runs in r in order, without holes. Some could be joined.
func (t *tree) within(r slot.Range) iter.Seq[Run] {
	return func(yield func(Run) bool) { t.top.walk(topLevel, r.First, r.End(), yield) }
}

// walk visits blocks that lie within n, and reports whether to go on.
func (n *node) walk(level int, first, end int64, yield func(Run) bool) bool {
	switch {
	case n == nil || first >= end:
	case n.children != nil:
		for ; first < end; first = endOf(first, level-1) {
			if !n.children[childOf(first, level)].walk(level-1, first, min(end, endOf(first, level-1)), yield) {
				return false
			}
		}
	case n.places != nil:
		for first < end {
			i := int(first % leafBlocks)
			run := runOf(first, first+int64(n.following(i, int(end-first))), n.places[i])
			if first = run.End(); run.Place != 0 && !yield(run) {
				return false
			}
		}
	default:
		for _, e := range n.runs[n.search(first):] {
			from := max(first, e.start())
			if from >= end {
				break
			}
			if !yield(runOf(from, min(end, e.end()), e.placeOf(from))) {
				return false
			}
		}
	}
	return true
}

func (t *tree) set(r slot.Range, at slot.Place) {
	if r.Count > 0 {
		t.top = t.change(t.top, topLevel, r.First, r.End(), at)
	}
}

// swap sets one block, and returns where it was. In a crowded leaf, which is
// what random writes mostly meet, that takes one descent.
func (t *tree) swap(block int64, at slot.Place) (old slot.Place) {
	n, r := t.top, slot.Range{First: block, Count: 1}
	for level := topLevel; n != nil && n.children != nil; level-- {
		n = n.children[childOf(block, level)]
	}
	// A node that is not shared has no ancestor that is.
	if n != nil && n.places != nil && n.born >= t.shared {
		i, size := int(block%leafBlocks), n.size
		old = n.places[i]
		if n.setPlaces(i, 1, at); n.size == size {
			return old
		}
		n.places[i], n.size = old, size
	} else if old, _ = t.find(r); old == at {
		return old
	}
	t.set(r, at)
	return old
}

// change sets blocks that lie within n, and returns what takes n's place.
func (t *tree) change(n *node, level int, first, end int64, at slot.Place) *node {
	if n == nil || end-first == 1<<reachBits(level) {
		if at == 0 {
			return nil
		}
		return &node{runs: []entry{entryOf(first, end, at)}, size: 1, born: t.generation}
	}
	if n.born < t.shared {
		n = t.clone(n)
	}
	switch {
	case n.children != nil:
		for from := first; from < end; from = endOf(from, level-1) {
			child := &n.children[childOf(from, level)]
			n.size -= (*child).count()
			if next := t.change(*child, level-1, from, min(end, endOf(from, level-1)), at.Plus(int(from-first))); next != *child {
				*child = next
			}
			n.size += (*child).count()
		}
	case n.places != nil:
		n.setPlaces(int(first%leafBlocks), int(end-first), at)
	default:
		if n.setRuns(first, end, at); n.size > longList {
			t.burst(n, level)
		}
	}
	return t.shrunk(n, level, first)
}

// shrunk returns what takes the place of the node that spans a block.
func (t *tree) shrunk(n *node, level int, block int64) *node {
	if n.count() == 0 {
		return nil
	}
	if n.runs == nil && n.size <= shortList {
		return t.list(n, level, startOf(block, level))
	}
	return n
}

func (t *tree) clone(n *node) *node {
	private := &node{runs: slices.Clone(n.runs), size: n.size, born: t.generation}
	if n.children != nil {
		private.children = new(*n.children)
	}
	if n.places != nil {
		private.places = new(*n.places)
	}
	return private
}

func (n *node) setPlaces(i, count int, at slot.Place) {
	n.size -= n.starts(i, i+count)
	for j := range count {
		n.places[i+j] = at.Plus(j)
	}
	n.size += n.starts(i, i+count)
}

// starts counts the runs that start at the places from first to last.
func (n *node) starts(first, last int) (count int64) {
	for i := first; i <= min(last, leafBlocks-1); i++ {
		if n.places[i] != 0 && (i == 0 || n.places[i] != n.places[i-1].Plus(1)) {
			count++
		}
	}
	return count
}

func (n *node) setRuns(first, end int64, at slot.Place) {
	// The runs from i up to j overlap or touch the blocks.
	i := n.search(first - 1)
	j := i
	for j < len(n.runs) && n.runs[j].start() <= end {
		j++
	}
	parts := make([]entry, 0, 3)
	if i < j && n.runs[i].start() < first {
		parts = append(parts, entryOf(n.runs[i].start(), first, n.runs[i].at))
	}
	if at != 0 {
		parts = join(parts, entryOf(first, end, at))
	}
	if i < j && n.runs[j-1].end() > end {
		parts = join(parts, entryOf(end, n.runs[j-1].end(), n.runs[j-1].placeOf(end)))
	}
	// Left to itself, a slice would double and never shrink.
	if size := len(n.runs) - (j - i) + len(parts); size > cap(n.runs) || cap(n.runs) > size+size/2+2 {
		resized := slices.Grow([]entry(nil), size+size/4)
		n.runs = append(append(append(resized, n.runs[:i]...), parts...), n.runs[j:]...)
	} else {
		n.runs = slices.Replace(n.runs, i, j, parts...)
	}
	n.size = int64(len(n.runs))
}

// join appends an entry, or lengthens the last if it follows on.
func join(runs []entry, e entry) []entry {
	if last := len(runs) - 1; last >= 0 && runs[last].end() == e.start() && runs[last].placeOf(e.start()) == e.at {
		runs[last].last = e.last
		return runs
	}
	return append(runs, e)
}

// burst turns a list into places or children.
func (t *tree) burst(n *node, level int) {
	runs := n.runs
	n.runs, n.size = nil, 0
	if level == 0 {
		n.places = new([leafBlocks]slot.Place)
		for _, e := range runs {
			n.setPlaces(int(e.first%leafBlocks), int(e.end()-e.start()), e.at)
		}
		return
	}
	n.children = new([fanout]*node)
	for _, e := range runs {
		for from := e.start(); from < e.end(); from = endOf(from, level-1) {
			child := &n.children[childOf(from, level)]
			*child = t.change(*child, level-1, from, min(e.end(), endOf(from, level-1)), e.placeOf(from))
		}
	}
	for _, child := range n.children {
		n.size += child.count()
	}
}

func (t *tree) list(n *node, level int, first int64) *node {
	runs := make([]entry, 0, shortList)
	n.walk(level, first, endOf(first, level), func(r Run) bool {
		runs = join(runs, entryOf(r.First, r.End(), r.Place))
		return true
	})
	return &node{runs: slices.Clone(runs), size: int64(len(runs)), born: t.generation}
}
