package volume

import (
	"testing"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/index"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/slot"
)

// The package's other tests need a cluster, and are in package sim.
func FuzzReplay(f *testing.F) {
	const mapped = 1000
	b := slot.NewBatch(1)
	slot.PutRange(b.Data, 1, slot.Range{First: 5, Count: 600})
	for kind := slot.None; kind <= slot.Page+1; kind++ {
		b.Tag(0).Set(slot.At(2, 0), kind, 7, 0, b.Data)
		f.Add(append(b.Tags[:slot.TagSize:slot.TagSize], b.Data[:32]...))
	}
	f.Fuzz(func(t *testing.T, stored []byte) {
		b := slot.NewBatch(1)
		copy(b.Data, stored[copy(b.Tags, stored):])
		v := &Volume{index: index.New(), log: new(log)}
		v.index.Set(slot.Range{Count: mapped}, slot.At(1, 0))
		v.replayDamaged([]guess{guessFrom(b.Tag(0), b.Data, index.Blocks)})
		if v.replaySlot(slot.At(2, 0), b.Tag(0), b.Data) != nil {
			return
		}
		const limit = meta.MaxSize / block.Size
		beyond, _ := v.index.Find(slot.Range{First: limit, Count: 1})
		if n := v.index.Mapped(); beyond != 0 || n < 0 || n > mapped+1 || n != int64(v.index.Needs(1)+v.index.Needs(2)) {
			t.Errorf("the index maps %d blocks", n)
		}
	})
}
