package index

import (
	"slices"
	"sort"
)

// fill sets runs that are in order, sooner than set would. The tree must not be frozen.
func (t *tree) fill(runs []Run) {
	if len(runs) > 0 {
		t.top = t.fillNode(t.top, topLevel, runs)
	}
}

// fillNode sets runs that lie within n, and returns what takes n's place.
func (t *tree) fillNode(n *node, level int, runs []Run) *node {
	first := runs[0].First
	if n == nil && len(runs) <= longList {
		return t.listOf(runs)
	} else if n == nil {
		n = &node{born: t.generation}
	}
	if n.children == nil && n.places == nil && len(n.runs)+len(runs) > longList {
		t.burst(n, level)
	}
	for ; n.places != nil && len(runs) > 0; runs = runs[1:] {
		n.setPlaces(int(runs[0].First%leafBlocks), int(runs[0].Count), runs[0].Place)
	}
	for len(runs) > 0 {
		run, count := runs[0], 0
		if n != nil && n.children != nil {
			count = sort.Search(len(runs), func(i int) bool { return runs[i].End() > endOf(run.First, level-1) })
		}
		if count == 0 {
			n, runs = t.change(n, level, run.First, run.End(), run.Place), runs[1:]
			continue
		}
		child := &n.children[childOf(run.First, level)]
		n.size -= (*child).count()
		*child, runs = t.fillNode(*child, level-1, runs[:count]), runs[count:]
		n.size += (*child).count()
	}
	return t.shrunk(n, level, first)
}

func (t *tree) listOf(runs []Run) *node {
	list := make([]entry, 0, longList)
	for _, run := range runs {
		if run.Place != 0 {
			list = join(list, entryOf(run.First, run.End(), run.Place))
		}
	}
	if len(list) == 0 {
		return nil
	}
	return &node{runs: slices.Clone(list), size: int64(len(list)), born: t.generation}
}

// recount works out the usage of a tree that has been filled.
func (x *Index) recount() {
	for run := range x.within(everything) {
		x.count(run.Place, run.Count)
	}
}
