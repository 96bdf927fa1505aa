package index

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/farwire/farwire/internal/store/slot"
	"github.com/farwire/farwire/test/testenv"
)

// history is a volume whose log is remembered.
type history struct {
	*shelf
	x     *Index
	want  model
	data  map[slot.Place]int64
	trims map[slot.Place]slot.Range

	tagsSurvive bool // in the pages that are gone
}

func newHistory() *history {
	return &history{shelf: newShelf(256), x: New(), want: model{}, data: map[slot.Place]int64{}, trims: map[slot.Place]slot.Range{}}
}

func (h *history) set(r slot.Range, at slot.Place) {
	h.x.Set(r, at)
	h.want.set(r, at)
}

func (h *history) write(block int64) {
	at := h.take(1)
	h.data[at] = block
	h.set(one(block), at)
}

func (h *history) trim(r slot.Range) {
	h.trims[h.take(1)] = r
	h.set(r, 0)
}

// repair loads a root without the slots that are gone. Those from sure on may not belong to it.
func (h *history) repair(t *testing.T, root Root, sure slot.Place, gone func(slot.Place) bool) *Index {
	t.Helper()
	left := *h.shelf
	left.pages = maps.Clone(h.pages)
	maps.DeleteFunc(left.pages, func(at slot.Place, _ []byte) bool { return gone(at) })
	x, damage, err := Load(root, &left)
	if err != nil {
		t.Fatal(err)
	} else if damage == nil {
		return x
	}
	for _, id := range slices.Sorted(maps.Keys(root.Usage)) {
		for at := slot.At(id, 0); at.Slot() < h.extentSlots && at < h.next; at++ {
			block, isData := h.data[at]
			switch r, isTrim := h.trims[at]; {
			case gone(at) && !h.tagsSurvive:
				damage.Unread(at)
			case isData:
				damage.Data(at, block, at < sure)
			case isTrim && at < sure:
				damage.Trim(at, r)
			case !isTrim:
				damage.Page(at)
			}
		}
	}
	damage.Repair()
	return x
}

func TestLostPagesAreMadeUpForExactlyWhileTheLogTellsAll(t *testing.T) {
	random, h := rand.New(rand.NewPCG(testenv.Seed(t), 0)), newHistory()
	var root Root
	for round := range int64(60) {
		for i := range int64(250) {
			if h.write(random.Int64N(20000)); i%50 == 0 {
				h.write(1<<30 + round*250 + i) // so that no extent, with its trims, is let go
				h.trim(slot.Range{First: random.Int64N(20000), Count: 3})
			}
		}
		root = h.save(t, h.x)
	}
	pages := slices.Collect(all(h.x.stored.pages))
	if pages[0].depth == 0 {
		t.Fatal("there is no directory to lose")
	}
	for i := 0; i < len(pages); i += 11 {
		h.want.check(t, "the repaired index", h.repair(t, root, h.next, func(at slot.Place) bool { return at == pages[i].at }))
	}
	h.tagsSurvive = true
	h.want.check(t, "an index of no pages", h.repair(t, root, h.next, func(at slot.Place) bool { return h.pages[at] != nil }))
}

func TestARepairedIndexHasEachBlockRightOrLost(t *testing.T) {
	bulky(t)
	random := rand.New(rand.NewPCG(testenv.Seed(t), 0))
	var right, lost int
	for range 100 {
		h, blocks := newHistory(), []int64{300, 3000}[random.IntN(2)]
		change := func() {
			switch n := random.IntN(2000); {
			case n < 5: // a stretch of trims whose extent is let go
				h.take(h.extentSlots - h.next.Slot())
				h.trim(slot.Range{First: random.Int64N(blocks), Count: 1 + random.Int64N(5)})
				h.take(h.extentSlots - h.next.Slot())
			case n < 100:
				h.trim(slot.Range{First: random.Int64N(blocks), Count: 1 + random.Int64N(5)})
			case n == 100:
				h.set(one(random.Int64N(blocks)), slot.Lost)
			default:
				h.write(random.Int64N(blocks))
			}
		}
		var root Root
		var sure slot.Place
		for range 1 + random.IntN(40) {
			for range random.IntN(300) {
				change()
			}
			sure, root = h.next, h.save(t, h.x)
		}
		want := maps.Clone(h.want)
		for range random.IntN(2) * 50 { // what a snapshot must not see
			change()
		}
		if sure -= slot.Place(random.IntN(2) * min(20, sure.Slot())); len(root.Usage) == 0 {
			continue
		}
		pages := slices.Collect(all(h.x.stored.pages))
		page, wholeExtent := pages[random.IntN(len(pages))].at, random.IntN(3) == 0
		x := h.repair(t, root, sure, func(at slot.Place) bool { return at == page || wholeExtent && at.Extent() == page.Extent() })
		for block := range blocks + 5 {
			switch at, _ := x.Find(one(block)); at {
			case want[block]:
				right++
			case slot.Lost:
				lost++
			default:
				t.Fatalf("block %d is in %v, not %v", block, at, want[block])
			}
		}
		h.load(t, h.save(t, x))
	}
	if t.Logf("%d blocks are right, and %d lost", right, lost); lost == 0 || right < lost {
		t.Error("the runs show too little")
	}
}

func TestALostPageOfFormatOneIsMadeUpFor(t *testing.T) {
	h := newHistory()
	h.extentSlots = 2048
	top, want := radixIndex(h.shelf, 3)
	root := Root{Radix: top, Mapped: int64(len(want)), Usage: map[slot.ExtentID]int{}}
	for block, at := range want {
		h.data[at] = block
		root.Usage[at.Extent()]++
	}
	for at := range h.pages {
		root.Usage[at.Extent()]++
	}
	for page := range h.pages {
		want.check(t, "the repaired index", h.repair(t, root, top, func(at slot.Place) bool { return at == page }))
	}
}
