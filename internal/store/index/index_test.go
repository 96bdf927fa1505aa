package index

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/slot"
	"github.com/farwire/farwire/internal/testenv"
)

// shelf hands out places as a log would, and keeps pages.
type shelf struct {
	next  slot.Place
	pages map[slot.Place][]byte
}

func newShelf() *shelf { return &shelf{slot.At(1, 0), map[slot.Place][]byte{}} }

func (s *shelf) take(n int) slot.Place {
	if s.next.Slot()+n > 4096 {
		s.next = slot.At(s.next.Extent()+1, 0)
	}
	s.next += slot.Place(n)
	return s.next - slot.Place(n)
}

func (s *shelf) write(places []slot.Place, pages []byte) error {
	for i := range places {
		places[i] = s.take(1)
		s.pages[places[i]] = slices.Clone(pages[i*block.Size:][:block.Size])
	}
	return nil
}

func (s *shelf) read(places []slot.Place, pages []byte) error {
	for i, at := range places {
		copy(pages[i*block.Size:], s.pages[at])
	}
	return nil
}

func contents(x *Index) map[int64]slot.Place {
	all := map[int64]slot.Place{}
	for first := int64(0); first < Blocks; {
		at, n := x.Find(slot.Range{First: first, Count: Blocks - first})
		for i := int64(0); at != 0 && i < n; i++ {
			all[first+i] = at.Plus(int(i))
		}
		first += n
	}
	return all
}

func TestIndexAgreesWithAMapThroughCheckpointsAndEvictions(t *testing.T) {
	random := rand.New(rand.NewPCG(testenv.Seed(t), 0))
	x, s, want := New(), newShelf(), map[int64]slot.Place{}
	change := func() {
		r := slot.Range{First: []int64{0, 1<<18 - 1024, 1<<27 - 1024, 1<<32 - 4096}[random.IntN(4)], Count: 1 + random.Int64N([]int64{2, 40, 1500}[random.IntN(3)])}
		r.First += random.Int64N(2048)
		var at slot.Place
		if random.IntN(3) > 0 {
			at = s.take(int(r.Count))
		}
		x.Set(r, at)
		for i := range r.Count {
			if want[r.First+i] = at.Plus(int(i)); at == 0 {
				delete(want, r.First+i)
			}
		}
	}
	for range 40 {
		for range random.IntN(12) {
			change()
		}
		image, then := x.Capture(), maps.Clone(want)
		change()
		if err := image.Save(s.write); err != nil {
			t.Fatal(err)
		}
		if change(); random.IntN(4) > 0 { // else it failed to commit
			x.Adopt(image)
		}
		loaded, err := Load(image.Top, s.read)
		if err != nil || !maps.Equal(contents(loaded), then) || !maps.Equal(loaded.usage, image.Usage) || loaded.Mapped() != int64(len(then)) {
			t.Fatalf("the loaded index is not the one captured: %v", err)
		}
		if !maps.Equal(contents(x), want) || x.Mapped() != int64(len(want)) {
			t.Fatal("the index differs from the map")
		}
		victim := s.next.Extent() - 1 - slot.ExtentID(random.IntN(int(s.next.Extent())))
		for next := int64(0); next < Blocks && victim > 0; {
			var runs []Run
			runs, next = x.Evict(map[slot.ExtentID]bool{victim: true}, next)
			for _, run := range runs {
				at := s.take(int(run.Count))
				x.Set(run.Range, at)
				for i := range run.Count {
					want[run.First+i] = at.Plus(int(i))
				}
			}
		}
		if x.Needs(victim) != 0 {
			t.Fatalf("%d slots are left in an evicted extent", x.Needs(victim))
		}
	}
	x.Set(slot.Range{Count: Blocks}, 0)
	if x.top != nil || len(x.usage) != 0 || x.Dirty() != 0 || x.Mapped() != 0 {
		t.Errorf("an emptied index is %+v", x)
	}
}

func TestEvictionGoesInSteps(t *testing.T) {
	x, found, steps := New(), 0, 0
	for i := range 200 {
		x.Set(slot.Range{First: int64(i) * 5000, Count: 1}, slot.At(1, i))
	}
	for next := int64(0); next < Blocks; steps++ {
		var runs []Run
		runs, next = x.Evict(map[slot.ExtentID]bool{1: true}, next)
		found += len(runs)
	}
	if found != 200 || steps != 4 {
		t.Errorf("found %d blocks in %d steps", found, steps)
	}
}

func TestRunsCollapseAndOnlyChangedPagesAreSaved(t *testing.T) {
	x, s := New(), newShelf()
	for i := range 4096 {
		x.Set(slot.Range{First: int64(i), Count: 1}, s.take(1))
	}
	for _, want := range []int{topLevel, 0} {
		image, before := x.Capture(), len(s.pages)
		if err := image.Save(s.write); err != nil || len(s.pages)-before != want || x.Dirty() != want {
			t.Fatalf("saved %d pages, with %d dirty, %v; want %d", len(s.pages)-before, x.Dirty(), err, want)
		}
		x.Adopt(image)
	}
}

func TestOverwritingAllocatesNothing(t *testing.T) {
	x, i := New(), 0
	if allocations := testing.AllocsPerRun(1000, func() {
		r := slot.Range{First: int64(i * 7 % fanout), Count: 1}
		x.Set(r, slot.At(1, i))
		x.Find(r)
		i++
	}); allocations != 0 {
		t.Errorf("%v allocations for each block", allocations)
	}
}

func FuzzLoad(f *testing.F) {
	f.Add([]byte{1, 0, 0x10, 0, 0, 0, 0, 0}, []byte{2, 0, 0x10, 0, 0, 0, 0, 0}, []byte{0, 0, 0x20, 0, 0, 0, 0, 0x80})
	f.Fuzz(func(t *testing.T, top, middle, low []byte) {
		x, err := Load(slot.At(1, 0), func(places []slot.Place, pages []byte) error {
			clear(pages)
			for i, at := range places {
				copy(pages[i*block.Size:][:block.Size], [][]byte{top, middle, low}[at.Slot()%3])
			}
			return nil
		})
		if err == nil {
			if x.Set(slot.Range{Count: Blocks}, 0); x.Mapped() != 0 {
				t.Errorf("%d blocks are left", x.Mapped())
			}
		}
	})
}
