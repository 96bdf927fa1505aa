package memory

import (
	"encoding/binary"
	"runtime"
	"sync/atomic"
	"unsafe"

	"github.com/farwire/farwire/internal/rdma"
)

// Buffer is a checked range of a Region. It holds no pointer to the memory, so
// it can outlive its key. The zero Buffer is empty and always valid.
type Buffer struct {
	region         *Region
	offset, length int
	generation     uint32
	need           rdma.Access // the rights that it was checked for
}

// Len returns the size of the range.
func (b *Buffer) Len() int { return b.length }

// Region returns the region or window, which is nil for an empty Buffer, and
// the range's offset in it.
func (b *Buffer) Region() (*Region, int) { return b.region, b.offset }

// Bytes returns the memory, or false if its key has been revoked or a [Hole] is in the way.
func (b *Buffer) Bytes() ([]byte, bool) {
	if b.length == 0 {
		return nil, true
	}
	data := b.From(0)
	return data, len(data) == b.length
}

// From returns the contiguous memory that starts at offset, which is less than
// Len, or nil if it has gone.
func (b *Buffer) From(offset int) []byte {
	switch r := b.region; {
	case r.generation != b.generation:
		return nil
	case r.holes != nil:
		return b.fromAmongHoles(offset)
	default:
		return r.data[b.offset+offset : b.offset+b.length]
	}
}

// List is the Buffers of one message, in order. The usual one needs no allocation.
type List struct {
	first  Buffer
	rest   []Buffer
	length int
}

// Reset empties the list and keeps its storage.
func (l *List) Reset() { l.first.length, l.rest, l.length = 0, l.rest[:0], 0 }

// Add appends b.
func (l *List) Add(b Buffer) {
	if l.length == 0 {
		l.first = b
	} else {
		l.rest = append(l.rest, b)
	}
	l.length += b.length
}

// Len returns the size of the message.
func (l *List) Len() int { return l.length }

// From returns the contiguous memory that starts at offset, which is less than
// Len, or nil if its key has been revoked.
func (l *List) From(offset int) []byte {
	b := &l.first
	for i := 0; offset >= b.length; i++ {
		offset -= b.length
		b = &l.rest[i]
	}
	return b.From(offset)
}

// Read fills to from offset onward, and returns false if a key has been revoked.
// The caller has checked the length.
func (l *List) Read(to []byte, offset int) bool {
	for len(to) > 0 {
		n := copy(to, l.From(offset))
		if n == 0 {
			return false
		}
		to, offset = to[n:], offset+n
	}
	return true
}

// Write is the reverse of Read.
func (l *List) Write(from []byte, offset int) bool {
	for len(from) > 0 {
		n := copy(l.From(offset), from)
		if n == 0 {
			return false
		}
		from, offset = from[n:], offset+n
	}
	return true
}

// barrier orders stores on processors that would reorder them.
var barrier atomic.Uint32

// PlaceLast copies the final piece of a Write. Its last word goes last, and in
// one store, because programs poll that word to learn that the rest is there.
func PlaceLast(to, from []byte) {
	n := len(from)
	if n == 0 {
		return
	}
	tail := 8
	if n < tail {
		tail = 1
	}
	copy(to[:n-tail], from)
	if runtime.GOARCH != "amd64" {
		barrier.Add(1)
	}
	if tail == 1 {
		to[n-1] = from[n-1]
		return
	}
	binary.NativeEndian.PutUint64(to[n-8:], binary.NativeEndian.Uint64(from[n-8:]))
}

// Atomic applies a compare-and-swap, fetch-and-add or Atomic Write to eight bytes
// and returns their old value. It is atomic against the program's own atomics too, unless
// the memory was registered at an address that misaligns it.
func Atomic(word []byte, op rdma.Op, swapAdd, compare uint64) uint64 {
	apply := func(old uint64) uint64 {
		if op == rdma.OpFetchAdd {
			return old + swapAdd
		}
		return swapAdd
	}
	address := unsafe.Pointer(&word[:8][0])
	if uintptr(address)%8 != 0 {
		old := binary.NativeEndian.Uint64(word)
		if op != rdma.OpCompareSwap || old == compare {
			binary.NativeEndian.PutUint64(word, apply(old))
		}
		return old
	}
	for aligned := (*uint64)(address); ; {
		old := atomic.LoadUint64(aligned)
		if op == rdma.OpCompareSwap && old != compare || atomic.CompareAndSwapUint64(aligned, old, apply(old)) {
			return old
		}
	}
}
