package slot

import (
	"encoding/hex"
	"testing"
)

func TestASlotIsValidOnlyIntactAndInItsPlace(t *testing.T) {
	b, at := NewBatch(1), At(77, 5)
	if b.Valid(0, 0) || b.Valid(0, at) {
		t.Error("a hole is valid")
	}
	copy(b.Data, "some data")
	b.Tag(0).Set(at, Data, 1<<32-1, 4, b.Data)
	if tag := b.Tag(0); !b.Valid(0, at) || tag.Kind() != Data || tag.Block() != 1<<32-1 || tag.Acknowledged() != 4 {
		t.Fatalf("the tag is %x", tag)
	}
	if got := hex.EncodeToString(b.Tags[:12]); got != "ffffffff0000000104000000" {
		t.Errorf("the tag starts %s", got)
	}
	if b.Valid(0, At(77, 6)) || b.Valid(0, At(78, 5)) || b.Valid(0, At(77+1<<12, 5)) {
		t.Error("the slot is valid elsewhere")
	}
	for _, part := range [][]byte{b.Tags, b.Data} {
		for i := range part {
			if part[i] ^= 1 << (i % 8); b.Valid(0, at) {
				t.Fatalf("damage at byte %d of %d passes", i, len(part))
			}
			part[i] ^= 1 << (i % 8)
		}
	}
}
