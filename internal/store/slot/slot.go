// Package slot defines the unit of an extent: one block and the tag that
// names and checks it. A slot is written once, and its place is never reused.
package slot

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"

	"github.com/farwire/farwire/internal/host/crc32c"
	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/call"
)

// Sizes in bytes, and limits in slots.
const (
	TagSize   = 16
	Size      = TagSize + block.Size
	PerCall   = call.MaxBulk / block.Size
	PerExtent = 1 << 16
)

// ExtentID names an extent. IDs start at 1 and rise in the order of creation.
type ExtentID uint64

// DiskID names a node's directory. It is random, so a wiped disk gets a new one.
type DiskID uint64

func (d DiskID) String() string { return fmt.Sprintf("%016x", uint64(d)) }

// Place is an extent and a slot in it. Places order as a volume's log does,
// and zero is no place.
type Place uint64

const slotBits = 20

// Lost is where an index has a block whose data is gone. No extent has it.
const Lost Place = 1 << 63

// At returns the place of a slot.
func At(extent ExtentID, slot int) Place { return Place(extent)<<slotBits | Place(slot) }

// Extent returns the extent that holds p.
func (p Place) Extent() ExtentID { return ExtentID(p >> slotBits) }

// Slot returns p's number within its extent.
func (p Place) Slot() int { return int(p & (1<<slotBits - 1)) }

// Plus returns the place n slots on. No place and Lost stay as they are.
func (p Place) Plus(n int) Place {
	if p&^Lost == 0 {
		return p
	}
	return p + Place(n)
}

func (p Place) String() string { return fmt.Sprintf("slot %d of extent %d", p.Slot(), p.Extent()) }

// Span is consecutive slots of one extent.
type Span struct {
	Place Place
	Count int
}

// Kind is what a slot holds.
type Kind uint8

// The kinds. A hole in a file reads as None, and so is never valid.
const (
	None  Kind = iota
	Data       // a block of a volume
	Trims      // ranges of blocks that became zeroes
	Page       // part of an index
)

// Tag is a slot's first TagSize bytes.
type Tag []byte

const kindShift = 56

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Kind returns what the slot holds.
func (t Tag) Kind() Kind { return Kind(t[7]) }

// Block returns which block of its volume a Data slot holds.
func (t Tag) Block() int64 { return int64(binary.LittleEndian.Uint64(t) & (1<<kindShift - 1)) }

// Acknowledged returns how many slots of the extent every copy had synced
// when this one was sent. It tells damage from a torn tail.
func (t Tag) Acknowledged() int { return int(binary.LittleEndian.Uint32(t[8:])) }

// The place is mixed in, so that a slot is valid nowhere else.
func (t Tag) checksum(at Place, data []byte) uint32 {
	return crc32.Update(crc32c.Sum(data), castagnoli, t[:12]) ^ uint32(at) ^ uint32(at>>32)
}

// Set fills in the tag.
func (t Tag) Set(at Place, kind Kind, number int64, acknowledged int, data []byte) {
	binary.LittleEndian.PutUint64(t, uint64(kind)<<kindShift|uint64(number))
	binary.LittleEndian.PutUint32(t[8:], uint32(acknowledged))
	binary.LittleEndian.PutUint32(t[12:], t.checksum(at, data))
}

// Batch is slots in memory, with the tags apart so that the blocks are contiguous.
type Batch struct{ Tags, Data []byte }

// NewBatch makes room for n slots.
func NewBatch(n int) Batch { return Batch{make([]byte, n*TagSize), make([]byte, n*block.Size)} }

// Len returns the number of slots.
func (b Batch) Len() int { return len(b.Tags) / TagSize }

// Tag returns the tag of slot i.
func (b Batch) Tag(i int) Tag { return b.Tags[i*TagSize : (i+1)*TagSize] }

// Block returns the block of slot i.
func (b Batch) Block(i int) []byte { return b.Data[i*block.Size : (i+1)*block.Size] }

// Slice returns n slots, starting with slot i.
func (b Batch) Slice(i, n int) Batch {
	return Batch{b.Tags[i*TagSize : (i+n)*TagSize], b.Data[i*block.Size : (i+n)*block.Size]}
}

// Valid reports whether slot i is intact and was written for this place.
func (b Batch) Valid(i int, at Place) bool {
	t := b.Tag(i)
	return t.Kind() != None && binary.LittleEndian.Uint32(t[12:]) == t.checksum(at, b.Block(i))
}

// Range is consecutive blocks of a volume.
type Range struct{ First, Count int64 }

// End returns the block after the last.
func (r Range) End() int64 { return r.First + r.Count }

// Overlaps reports whether the ranges share a block.
func (r Range) Overlaps(o Range) bool { return r.First < o.First+o.Count && o.First < r.First+r.Count }

const rangeSize = 16

// RangesPerSlot is how many ranges a Trims slot holds. Unused ones are empty.
const RangesPerSlot = block.Size / rangeSize

// PutRange stores range i of a Trims slot's block.
func PutRange(data []byte, i int, r Range) {
	binary.LittleEndian.PutUint64(data[i*rangeSize:], uint64(r.First))
	binary.LittleEndian.PutUint64(data[i*rangeSize+8:], uint64(r.Count))
}

// GetRange returns range i of a Trims slot's block.
func GetRange(data []byte, i int) Range {
	data = data[i*rangeSize:]
	return Range{int64(binary.LittleEndian.Uint64(data)), int64(binary.LittleEndian.Uint64(data[8:]))}
}
