// Package index maps the blocks of a volume to their slots.
//
// Its unit is the run: blocks that lie in consecutive slots. So its cost, in
// memory and stored, follows what has been written and not how far apart.
//
// It is stored as a list of pages, of which later ones override earlier ones. A
// patch has the runs that changed between two checkpoints. A cover has all the
// runs of some range. When the list grows long, checkpoints also write covers,
// sweeping round the volume, and the pages that those hide are dropped.
package index

import (
	"iter"
	"maps"

	"github.com/farwire/farwire/internal/store/slot"
)

// Blocks is how many blocks an index can map.
const Blocks = 1 << 32

var everything = slot.Range{Count: Blocks}

// Run is blocks that lie in consecutive slots, or are all holes or all lost.
type Run struct {
	slot.Range
	Place slot.Place
}

func between(first, end int64) slot.Range { return slot.Range{First: first, Count: end - first} }

func runOf(first, end int64, at slot.Place) Run { return Run{between(first, end), at} }

// Index is not safe for concurrent use.
type Index struct {
	tree
	usage        map[slot.ExtentID]int // by blocks
	mapped, lost int64

	stored  *stored
	changed []change // since the last image that was adopted
}

// change is a range's first block in the high half and its last in the low, so that they sort.
type change uint64

func changeOf(r slot.Range) change  { return change(r.First)<<32 | change(r.End()-1) }
func (c change) blocks() slot.Range { return between(int64(c>>32), int64(uint32(c))+1) }

// New returns an index of no blocks.
func New() *Index { return &Index{usage: map[slot.ExtentID]int{}, stored: &stored{}} }

// Mapped returns how many blocks have a slot.
func (x *Index) Mapped() int64 { return x.mapped }

// Lost returns how many blocks are at slot.Lost.
func (x *Index) Lost() int64 { return x.lost }

// Dirty reports whether a checkpoint has anything to write.
func (x *Index) Dirty() bool {
	return len(x.changed) > 0 || x.stored.exceeds(bloated, x.top.count())
}

// Extents yields those that hold mapped blocks.
func (x *Index) Extents() iter.Seq[slot.ExtentID] { return maps.Keys(x.usage) }

// BlocksIn returns how many slots of an extent hold mapped blocks.
func (x *Index) BlocksIn(extent slot.ExtentID) int { return x.usage[extent] }

// Needs returns how many slots of an extent hold mapped blocks or saved pages.
func (x *Index) Needs(extent slot.ExtentID) int { return x.usage[extent] + x.stored.usage[extent] }

// CostOfLeaving returns about how many slots it takes to move all that is in an extent.
func (x *Index) CostOfLeaving(extent slot.ExtentID) int {
	if x.stored.radixIn[extent] {
		return x.usage[extent] + int(x.top.count()/pageRuns) + 1
	}
	return x.Needs(extent)
}

// Find returns the place of r's first block, and how many of its blocks, at
// least one, follow on in consecutive slots or likewise have no place.
func (x *Index) Find(r slot.Range) (slot.Place, int64) { return x.find(r) }

// Runs yields the runs in r in order, without holes. The index must not change meanwhile.
func (x *Index) Runs(r slot.Range) iter.Seq[Run] { return x.within(r) }

// Set maps r to the slots from at, or to nothing if at is no place, or to slot.Lost.
func (x *Index) Set(r slot.Range, at slot.Place) {
	if !x.put(r, at) {
		return
	}
	switch last := len(x.changed) - 1; {
	case last == 0 && x.changed[0] == changeOf(everything):
	case last >= 0 && x.changed[last].blocks().End() == r.First:
		x.changed[last] = changeOf(between(x.changed[last].blocks().First, r.End()))
	case int64(last) > x.top.count()+pageRuns: // so the list never outgrows the index
		x.changed = []change{changeOf(everything)}
	default:
		x.changed = append(x.changed, changeOf(r))
	}
}

// put is Set for what is stored already. It reports whether anything changed.
func (x *Index) put(r slot.Range, at slot.Place) (changed bool) {
	if r.Count == 1 {
		old := x.swap(r.First, at)
		x.count(at, 1)
		x.count(old, -1)
		return old != at
	}
	for old := range x.within(r) {
		x.count(old.Place, -old.Count)
		changed = true
	}
	if changed = changed || at != 0 && r.Count > 0; changed {
		x.count(at, r.Count)
		x.set(r, at)
	}
	return changed
}

func (x *Index) count(at slot.Place, n int64) {
	switch at {
	case 0:
	case slot.Lost:
		x.lost += n
	default:
		x.mapped += n
		if x.usage[at.Extent()] += int(n); n < 0 && x.usage[at.Extent()] == 0 {
			delete(x.usage, at.Extent())
		}
	}
}

// runsPerStep keeps a step short, as the caller holds a lock.
const runsPerStep = 16384

// Select is one step in finding the runs whose first place passes a test.
// Start from 0, and go on from next until that is Blocks.
func (x *Index) Select(from int64, wanted func(slot.Place) bool) (runs []Run, next int64) {
	seen := 0
	for run := range x.within(between(from, Blocks)) {
		if seen++; seen > runsPerStep {
			return runs, run.First
		}
		if wanted(run.Place) {
			runs = append(runs, run)
		}
	}
	return runs, Blocks
}
