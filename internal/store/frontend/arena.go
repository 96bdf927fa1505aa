package frontend

import (
	"math/bits"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/farwire/farwire/internal/store/call"
)

const (
	minShift   = 12
	chunkShift = 21 // holds the longest bulk data with its seal
	chunkSize  = 1 << chunkShift
	maxChunks  = 64
)

// arena lends buffers from a few large chunks, so that a link registers each
// chunk once and no buffer ever. A chunk serves one size, a power of two.
// Beyond maxChunks, buffers come from the heap.
type arena struct {
	chunks [maxChunks][]byte // the first count of them, which never change
	count  atomic.Int32

	mu   sync.Mutex
	free [chunkShift + 1][][]byte
}

// Get implements call.Buffers.
func (a *arena) Get(n int) []byte {
	if shift := max(bits.Len(uint(max(n, 1)-1)), minShift); shift <= chunkShift {
		if b := a.take(shift); b != nil {
			return b[:n]
		}
	}
	return call.Heap{}.Get(n)
}

func (a *arena) take(shift int) []byte {
	a.mu.Lock()
	defer a.mu.Unlock()
	free := a.free[shift]
	if len(free) == 0 {
		next := a.count.Load()
		if next == maxChunks {
			return nil
		}
		chunk := make([]byte, chunkSize)
		a.chunks[next] = chunk
		a.count.Add(1)
		for end := chunkSize; end > 0; end -= 1 << shift {
			free = append(free, chunk[end-1<<shift:end:end])
		}
	}
	a.free[shift] = free[:len(free)-1]
	return free[len(free)-1]
}

// Put implements call.Buffers.
func (a *arena) Put(b []byte) {
	if chunk, _ := a.find(b); chunk < 0 {
		call.Heap{}.Put(b)
		return
	}
	shift := bits.Len(uint(cap(b))) - 1
	a.mu.Lock()
	defer a.mu.Unlock()
	a.free[shift] = append(a.free[shift], b)
}

// find returns where b starts, or a chunk of -1 if that is elsewhere.
func (a *arena) find(b []byte) (chunk, offset int) {
	for i := range int(a.count.Load()) {
		if at := address(b) - address(a.chunks[i]); at < chunkSize {
			return i, int(at)
		}
	}
	return -1, 0
}

func address(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }
