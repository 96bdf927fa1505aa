package index

import (
	"encoding/binary"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/slot"
)

// radixPage stores a page of format 1.
func (s *shelf) radixPage(entries map[int64]slot.Place) slot.Place {
	at, data := s.take(1), make([]byte, block.Size)
	for i, entry := range entries {
		binary.LittleEndian.PutUint64(data[8*i:], uint64(entry))
	}
	s.pages[at] = data
	return at
}

// radixIndex has a collapsed leaf, and some that are full of separate runs.
func radixIndex(s *shelf, leaves int64) (top slot.Place, want model) {
	const first = 3<<27 + 5<<18
	want, low := model{}, map[int64]slot.Place{511: s.take(512) | collapsed}
	want.set(slot.Range{First: first + 511*512, Count: 512}, low[511]&^collapsed)
	for i := range leaves {
		leaf := map[int64]slot.Place{}
		for j := range int64(512) {
			leaf[j] = s.take(2)
			want[first+i*512+j] = leaf[j]
		}
		low[i] = s.radixPage(leaf)
	}
	return s.radixPage(map[int64]slot.Place{3: s.radixPage(map[int64]slot.Place{5: s.radixPage(low)})}), want
}

func TestAnIndexOfFormatOneIsBuiltOnUntilItIsReplaced(t *testing.T) {
	for _, how := range []string{"by sweeps", "by collection"} {
		s := newShelf(2048)
		top, want := radixIndex(s, 10)
		x, _, err := Load(Root{Radix: top}, s)
		if err != nil || x.Dirty() {
			t.Fatalf("loading gave %v", err)
		}
		root, blocks := Root{Radix: top}, slices.Sorted(maps.Keys(want))
		for round := 0; root.Radix != 0; round++ {
			for i := range 300 {
				r, at := one(blocks[(round*300+i)*7%len(blocks)]), s.take(2)
				x.Set(r, at)
				want.set(r, at)
			}
			image := x.Capture(s.next)
			err := image.Save(s, map[slot.ExtentID]bool{top.Extent(): round == 3 && how == "by collection"})
			x.Release(image)
			if root = image.Root; err != nil || round == 0 && s.written != 1 || round > 50 {
				t.Fatalf("%s: after round %d, %d pages are written: %v", how, round, s.written, err)
			}
			s.keep(root)
			want.check(t, how, s.load(t, root))
		}
	}
}

func TestANewerPageIsRefused(t *testing.T) {
	x, s := New(), newShelf(100)
	x.Set(one(7), s.take(1))
	root := s.save(t, x)
	for _, data := range [][]byte{s.pages[s.next-1], root.Pages} {
		data[0]++
		if _, _, err := Load(root, s); err == nil || !strings.Contains(err.Error(), "upgrade farstore") {
			t.Errorf("loading gave %v", err)
		}
		data[0]--
	}
}

func FuzzLoad(f *testing.F) {
	e := newEncoder(10)
	for _, run := range []Run{runOf(10, 20, slot.At(5, 7)), runOf(25, 30, 0), runOf(30, 90, slot.Lost)} {
		e.add(run)
	}
	patch := &page{at: slot.At(1, 1), blocks: between(10, 90), since: 9}
	directory := &page{at: slot.At(1, 0), blocks: everything, depth: 1}
	f.Add(encodeDirectory([]*page{directory}), encodeDirectory([]*page{patch}), e.data, []byte{})
	f.Add([]byte{}, []byte{1, 0, 0x10, 0, 0, 0, 0, 0}, []byte{2, 0, 0x10, 0, 0, 0, 0, 0}, []byte{0, 0, 0x20, 0, 0, 0, 0, 0x80})
	f.Fuzz(func(t *testing.T, pages, first, second, third []byte) {
		root, s := Root{Pages: pages}, newShelf(100)
		if len(pages) == 0 {
			root.Radix = slot.At(1, 0)
		}
		for i, data := range [][]byte{first, second, third} {
			s.pages[slot.At(1, i)] = append(data, make([]byte, block.Size)...)[:block.Size]
		}
		x, damage, err := Load(root, s)
		if err != nil {
			return
		}
		if damage != nil {
			damage.Repair()
		}
		again := s.load(t, s.save(t, x))
		if again.Set(everything, 0); again.Mapped() != 0 || again.Lost() != 0 || len(again.usage) != 0 {
			t.Errorf("%d blocks are left", again.Mapped())
		}
	})
}
