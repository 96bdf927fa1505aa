package index

import (
	"errors"
	"maps"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/slot"
	"github.com/farwire/farwire/test/testenv"
)

// shelf hands out places as a log would, and keeps pages.
type shelf struct {
	next          slot.Place
	extentSlots   int
	pages         map[slot.Place][]byte
	written       int
	low, refusing bool
}

// newShelf has IDs of the most bits, far apart.
func newShelf(extentSlots int) *shelf {
	return &shelf{next: slot.At(1<<42, 0), extentSlots: extentSlots, pages: map[slot.Place][]byte{}}
}

func (s *shelf) take(n int) slot.Place {
	if s.next.Slot()+n > s.extentSlots {
		s.next = slot.At(s.next.Extent()+100_003, 0)
	}
	s.next += slot.Place(n)
	return s.next - slot.Place(n)
}

func (s *shelf) Write(places []slot.Place, pages []byte) error {
	if s.refusing {
		return errors.New("refused")
	}
	for i := range places {
		places[i] = s.take(1)
		s.pages[places[i]] = slices.Clone(pages[i*block.Size:][:block.Size])
	}
	s.written += len(places)
	return nil
}

func (s *shelf) Read(places []slot.Place, pages []byte) (lost []int, err error) {
	for i, at := range places {
		if copy(pages[i*block.Size:], s.pages[at]) == 0 {
			lost = append(lost, i)
		}
	}
	return lost, nil
}

func (s *shelf) Low() bool { return s.low }

// keep deletes the extents that a root does not use.
func (s *shelf) keep(root Root) {
	maps.DeleteFunc(s.pages, func(at slot.Place, _ []byte) bool { return root.Usage[at.Extent()] == 0 })
}

func (s *shelf) save(t testing.TB, x *Index) Root {
	t.Helper()
	image := x.Capture(s.next)
	defer x.Release(image)
	if err := image.Save(s, nil); err != nil {
		t.Fatal(err)
	}
	return image.Root
}

// load checks the root's counts too.
func (s *shelf) load(t testing.TB, root Root) *Index {
	t.Helper()
	x, damage, err := Load(root, s)
	if err != nil || damage != nil {
		t.Fatalf("loading gave %v, with damage: %v", err, damage != nil)
	}
	if wrong := x.top.miscounted(); wrong != nil {
		t.Fatalf("a node has the wrong size or form: %+v", wrong)
	}
	usage := maps.Clone(x.usage)
	for id, pages := range x.stored.usage {
		usage[id] += pages
	}
	if !maps.Equal(usage, root.Usage) || x.Mapped() != root.Mapped || x.Lost() != root.Lost {
		t.Fatalf("the index has %d blocks and %d lost in %v, and its root says %+v", x.Mapped(), x.Lost(), usage, root)
	}
	return x
}

// miscounted returns a node whose size is wrong, or that should be a list.
func (n *node) miscounted() *node {
	if n == nil {
		return nil
	}
	size := int64(len(n.runs))
	if n.places != nil {
		size = n.starts(0, leafBlocks)
	}
	for i := 0; n.children != nil && i < fanout; i++ {
		if wrong := n.children[i].miscounted(); wrong != nil {
			return wrong
		}
		size += n.children[i].count()
	}
	if size != n.size || size == 0 || n.runs == nil && size <= shortList || len(n.runs) > longList {
		return n
	}
	return nil
}

func (x *Index) storedPages() (pages int) {
	for _, n := range x.stored.usage {
		pages += n
	}
	return pages
}

func bulky(t *testing.T) {
	if testenv.Race {
		t.Skip("slow with the race detector, and has one goroutine")
	}
}

func TestAnImageIsSavedWhileTheIndexChanges(t *testing.T) {
	random := rand.New(rand.NewPCG(testenv.Seed(t), 0))
	x, s, want := New(), newShelf(slot.PerExtent), model{}
	for i := range 3000 {
		r := one(random.Int64N(4096) << (i % 2 * 16))
		x.Set(r, slot.At(1, i))
		want.set(r, slot.At(1, i))
	}
	image, saved := x.Capture(s.next), make(chan error)
	go func() { saved <- image.Save(s, nil) }()
	for i := range 3000 {
		x.Set(one(random.Int64N(4096)<<(i%2*16)), slot.At(2, i))
	}
	if err := <-saved; err != nil {
		t.Fatal(err)
	}
	want.check(t, "the image", s.load(t, image.Root))
}

type model map[int64]slot.Place

func (m model) set(r slot.Range, at slot.Place) {
	for i := range r.Count {
		if m[r.First+i] = at.Plus(int(i)); at == 0 {
			delete(m, r.First+i)
		}
	}
}

// check finds every run, and so every hole too.
func (m model) check(t *testing.T, what string, x *Index) {
	t.Helper()
	var found int64
	for first := int64(0); first < Blocks; {
		at, n := x.Find(between(first, Blocks))
		for i := int64(0); at != 0 && i < n; i, found = i+1, found+1 {
			if m[first+i] != at.Plus(int(i)) {
				t.Fatalf("%s has block %d in %v, not %v", what, first+i, at.Plus(int(i)), m[first+i])
			}
		}
		first += n
	}
	if found != int64(len(m)) || x.Mapped()+x.Lost() != found {
		t.Fatalf("%s has %d blocks and counts %d and %d lost; want %d", what, found, x.Mapped(), x.Lost(), len(m))
	}
}

func one(block int64) slot.Range { return slot.Range{First: block, Count: 1} }

// randomRange favours the borders of nodes, and places where runs crowd.
func randomRange(random *rand.Rand) slot.Range {
	r := one([]int64{0, 1<<14 - 1024, 1<<29 - 1024, Blocks - 4096}[random.IntN(4)] + random.Int64N(2048))
	switch n := random.IntN(1000); {
	case n < 2:
		r.Count += random.Int64N(1500)
	case n < 50:
		r.Count += random.Int64N(20)
	case n < 600:
		r.First = random.Int64N([]int64{1 << 17, Blocks}[n%2])
	}
	return r
}

func TestIndexAgreesWithAMapThroughCheckpointsAndEvictions(t *testing.T) {
	bulky(t)
	random := rand.New(rand.NewPCG(testenv.Seed(t), 0))
	x, s, want := New(), newShelf(2048), model{}
	change := func(most int) {
		for range random.IntN(most) {
			r, at := randomRange(random), []slot.Place{0, 0, slot.Lost, 1, 1, 1, 1, 1}[random.IntN(8)]
			if at == 1 {
				at = s.take(int(r.Count))
			}
			x.Set(r, at)
			want.set(r, at)
		}
	}
	deepest := 0
	for round := range 150 {
		change([]int{3, 100, 400, 2500}[random.IntN(4)])
		if round%70 == 69 {
			x.Set(between(3000, Blocks-3000), 0)
			maps.DeleteFunc(want, func(block int64, _ slot.Place) bool { return block >= 3000 && block < Blocks-3000 })
		}
		victims := map[slot.ExtentID]bool{}
		for _, id := range slices.Sorted(maps.Keys(x.stored.usage)) {
			victims[id] = id != s.next.Extent() && random.IntN(20) == 0
		}
		for next := int64(0); next < Blocks; {
			var runs []Run
			runs, next = x.Select(next, func(at slot.Place) bool { return victims[at.Extent()] })
			for _, run := range runs {
				at := s.take(int(run.Count))
				x.Set(run.Range, at)
				want.set(run.Range, at)
			}
		}
		image, then := x.Capture(s.next), maps.Clone(want)
		change(100)
		s.low, s.refusing = random.IntN(4) == 0, random.IntN(8) == 0
		err := image.Save(s, victims)
		change(10)
		if x.Release(image); err != nil {
			continue
		}
		for id, leave := range victims {
			if leave && image.Usage[id] > 0 {
				t.Fatalf("%d slots are left in an evicted extent", image.Usage[id])
			}
		}
		s.keep(image.Root)
		loaded := s.load(t, image.Root)
		then.check(t, "the loaded index", loaded)
		if round%10 == 0 {
			if want.check(t, "the index", x); x.top.miscounted() != nil {
				t.Fatal("a node has the wrong size or form")
			}
			x, want = loaded, then
		}
		for p := range all(x.stored.pages) {
			deepest = max(deepest, p.depth)
		}
	}
	x.Set(everything, 0)
	s.refusing = true
	if root := s.save(t, x); x.top != nil || len(root.Usage)+len(root.Pages) != 0 || x.Dirty() || deepest == 0 {
		t.Errorf("an emptied index has the root %+v, after directories %d deep", root, deepest)
	}
}

func TestSelectionGoesInSteps(t *testing.T) {
	x, found, steps := New(), 0, 0
	for i := range 3*runsPerStep + 1 {
		x.Set(one(int64(i)*5000), slot.At(1, i))
	}
	for next := int64(0); next < Blocks; steps++ {
		var runs []Run
		runs, next = x.Select(next, func(at slot.Place) bool { return at.Slot()%2 == 1 })
		found += len(runs)
	}
	if found != 3*runsPerStep/2 || steps != 4 {
		t.Errorf("found %d blocks in %d steps", found, steps)
	}
}

func heap() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func TestCostFollowsTheBlocksAndNotTheSpan(t *testing.T) {
	bulky(t)
	const blocks = 1 << 16
	random := rand.New(rand.NewPCG(testenv.Seed(t), 0))
	// thinned bursts nodes, and trims them to the fewest runs that keep them so.
	thinned := func(block func(group, i int64) int64) func(*Index, *shelf) {
		return func(x *Index, s *shelf) {
			for group := range int64(blocks / shortList) {
				for i := range int64(longList + 1) {
					x.Set(one(block(group, i)), s.take(2))
				}
				for i := int64(shortList + 1); i <= longList; i++ {
					x.Set(one(block(group, i)), 0)
				}
			}
		}
	}
	each := func(block func(i int64) int64) func(*Index, *shelf) {
		return func(x *Index, s *shelf) {
			for i := range int64(blocks) {
				x.Set(one(block(i)), s.take(1))
			}
		}
	}
	for _, c := range []struct {
		name           string
		write          func(*Index, *shelf)
		memory, stored float64 // bytes for a block
	}{
		{"in order", each(func(i int64) int64 { return i }), 0.5, 0.1},
		{"shuffled", each(func(i int64) int64 { return i * 40503 % blocks }), 20, 10},
		{"at random", each(func(int64) int64 { return random.Int64N(Blocks) }), 48, 12},
		{"evenly apart", each(func(i int64) int64 { return i << 16 }), 48, 12},
		{"thin leaves", thinned(func(group, i int64) int64 { return group<<23 + i }), 64, 12},
		{"thin branches", thinned(func(group, i int64) int64 { return group<<23 + i%fanout<<leafBits + i }), 64, 12},
		{"lone runs", thinned(func(group, i int64) int64 { return group<<23 + min(i, fanout-1)<<leafBits + i }), 64, 12},
	} {
		s, before := newShelf(slot.PerExtent), heap()
		x := New()
		c.write(x, s)
		memory := float64(heap()-before) / float64(x.Mapped())
		s.save(t, x)
		stored := float64(s.written*block.Size) / float64(x.Mapped())
		if t.Logf("%s: %.2f bytes a block in memory, %.2f stored", c.name, memory, stored); memory > c.memory || stored > c.stored {
			t.Errorf("%s costs more than %v in memory or %v stored", c.name, c.memory, c.stored)
		}
	}
}

func TestCheckpointsWriteInProportionToScatteredChanges(t *testing.T) {
	bulky(t)
	const blocks, changes, rounds = 200_000, 2000, 300
	random := rand.New(rand.NewPCG(testenv.Seed(t), 0))
	x, s := New(), newShelf(slot.PerExtent)
	for i := range int64(blocks) {
		x.Set(one(i*20011), s.take(1))
	}
	s.save(t, x)
	root, total := Root{}, 0
	for range rounds {
		for range changes {
			x.Set(one(random.Int64N(blocks)*20011), s.take(1))
		}
		s.written = 0
		if root = s.save(t, x); s.written > x.storedPages()/8 || x.storedPages()*block.Size > 32*blocks || len(root.Pages) > 2000 {
			t.Fatalf("%d changes took %d pages, of %d, with %d bytes in the root", changes, s.written, x.storedPages(), len(root.Pages))
		}
		total += s.written
	}
	if s.load(t, root); total*block.Size > 32*changes*rounds {
		t.Errorf("%d changes took %d pages", changes*rounds, total)
	}

	s.written, s.low = 0, true
	if s.save(t, x); s.written != 0 {
		t.Errorf("no change took %d pages", s.written)
	}
	before := x.storedPages()
	for i := range int64(500) {
		x.Set(one(i*20011), 0)
		s.save(t, x)
	}
	if grown := x.storedPages() - before; grown > 4 {
		t.Errorf("small checkpoints have added %d pages", grown)
	}
	x.Set(between(10_000*20011, Blocks), 0)
	for i := 0; x.Dirty() && i < 10; i++ {
		s.save(t, x)
	}
	if x.Dirty() || int64(x.storedPages()*block.Size) > 64*x.Mapped() {
		t.Errorf("%d blocks are left with %d pages", x.Mapped(), x.storedPages())
	}
}

func TestAnUnreadablePageIsWrittenAfreshWhenItMustMove(t *testing.T) {
	x, s := New(), newShelf(1000)
	for i := range int64(3000) {
		x.Set(one(i*2), s.take(1))
	}
	s.save(t, x)
	victim := s.next.Extent()
	clear(s.pages)
	image := x.Capture(s.take(1000))
	if err := image.Save(s, map[slot.ExtentID]bool{victim: true}); err != nil || s.load(t, image.Root).Mapped() != 3000 {
		t.Errorf("saving gave %v", err)
	}
}

func TestOverwritingAllocatesNothing(t *testing.T) {
	for _, apart := range []int64{1, 1 << 20} {
		x, i := New(), 0
		write := func() {
			r := one(int64(i*7%2048) * apart)
			x.Set(r, slot.At(1, i))
			x.Find(r)
			i++
		}
		for range 2048 {
			write()
		}
		if allocations := testing.AllocsPerRun(1000, write); allocations != 0 {
			t.Errorf("%v allocations for each block", allocations)
		}
	}
}

func BenchmarkRandomBlocks(b *testing.B) {
	const blocks = 1 << 18
	for name, apart := range map[string]int64{"dense": 1, "thin": 64} {
		x, s := New(), newShelf(slot.PerExtent)
		block := func(i int) slot.Range { return one(int64(i) * 162013 % blocks * apart) }
		for i := range blocks {
			x.Set(block(i), s.take(1))
		}
		b.Run(name+"/find", func(b *testing.B) {
			for i := 0; b.Loop(); i++ {
				x.Find(block(i))
			}
		})
		b.Run(name+"/set", func(b *testing.B) {
			for i := 0; b.Loop(); i++ {
				if x.Set(block(i), s.take(1)); i%slot.PerExtent == 0 {
					x.changed = nil
				}
			}
		})
	}
}

func BenchmarkLoad(b *testing.B) {
	const blocks = 1 << 18
	for name, apart := range map[string]int64{"dense": 1, "thin": 1024} {
		x, s := New(), newShelf(slot.PerExtent)
		for i := range int64(blocks) {
			x.Set(one(i*162013%blocks*apart), s.take(1))
		}
		root := s.save(b, x)
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				if _, _, err := Load(root, s); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
