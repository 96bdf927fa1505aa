package memory

import (
	"slices"

	"github.com/farwire/farwire/internal/rdma"
)

// Hole is a part of a memory region that the program has unmapped or protected
// while it was registered. A NIC would go on using the pinned pages; here, other
// memory stands in for them, or the access fails.
type Hole struct {
	Offset, Length     int
	StandIn            []byte // Length bytes if Readable; otherwise any number, to be written over
	Readable, Writable bool
}

// SetHoles replaces a memory region's holes, which are in order and apart. They
// apply at once to its windows, and to the Buffers that exist already.
func (t *Table) SetHoles(r *Region, holes []Hole) {
	if len(holes) == 0 {
		holes = nil
	}
	if r.holes = holes; r.windows == 0 {
		return
	}
	for _, window := range t.regions {
		if window.parent == r {
			window.holes = holes
		}
	}
}

// fromAmongHoles is From for a region that has holes.
func (b *Buffer) fromAmongHoles(offset int) []byte {
	r := b.region
	data, at := r.data[b.offset+offset:b.offset+b.length], r.parentOffset+b.offset+offset
	i, _ := slices.BinarySearchFunc(r.holes, at, func(h Hole, at int) int { return h.Offset + h.Length - 1 - at })
	if i == len(r.holes) {
		return data
	}
	h := &r.holes[i]
	if at < h.Offset {
		return data[:min(len(data), h.Offset-at)]
	}
	if b.need&writes != 0 && !h.Writable || b.need&(rdma.LocalWrite|rdma.RemoteWrite) == 0 && !h.Readable {
		return nil
	}
	rest := h.StandIn
	if len(rest) == h.Length {
		rest = rest[at-h.Offset:]
	}
	return rest[:min(len(rest), len(data), h.Offset+h.Length-at)]
}

// Slice returns up to size bytes from offset, to be read, or false if they have
// gone. They are a copy if they span the edge of a hole.
func (b *Buffer) Slice(offset, size int) ([]byte, bool) {
	if size = min(size, b.length-offset); size == 0 {
		return nil, true
	}
	if data := b.From(offset); len(data) >= size {
		return data[:size], true
	}
	if joined := make([]byte, size); (&List{first: *b, length: b.length}).Read(joined, offset) {
		return joined, true
	}
	return nil, false
}

// Scatter stores data at offset, for a Buffer that Bytes cannot give in one piece.
// Its last byte goes last. It returns false if the data does not fit, or its place has gone.
func (b *Buffer) Scatter(data []byte, offset int) bool {
	if len(data) > b.length-offset {
		return false
	}
	for len(data) > 0 {
		to := b.From(offset)
		n := min(len(to), len(data))
		if n == 0 {
			return false
		}
		PlaceLast(to, data[:n])
		data, offset = data[n:], offset+n
	}
	return true
}
