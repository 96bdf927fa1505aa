// Package call defines the exchange between the parts of the store: a small
// command and reply, with one bulk buffer each way. It also carries calls
// over any net.Conn.
//
// Bulk data needs no checksum from a carrier: its CRCs, one for each block,
// ride in the command or the reply, and the two ends check them.
package call

import (
	"context"
	"math/bits"
	"sync"
	"unsafe"
)

// Limits of one call, and of one Client.
const (
	MaxCommand = 4608 // also of a reply
	MaxBulk    = 1 << 20
	// Depth is how many calls a Client must carry at once, none waiting for another.
	Depth = 32
)

// Call is one exchange. At most one of Out and In is not empty.
//
// The caller sets Command, Out, In to the room for bulk data, and Reply to an
// empty slice with capacity MaxCommand. The handler gets the same, appends to
// Reply, and may shorten In. The caller then sees Reply and In as it left them.
type Call struct {
	Command []byte
	Out     []byte // from the caller to the handler
	Reply   []byte
	In      []byte // from the handler to the caller
}

// Handler serves calls.
type Handler interface {
	// Handle may block, as on a disk, and must be called concurrently. Its
	// failures travel in the reply. It keeps none of c's memory. Every call is
	// idempotent, so a carrier may repeat one whose fate it does not know.
	Handle(ctx context.Context, c *Call)
}

// QuickHandler is a Handler that can serve some calls on the goroutine that
// receives them. Waking another costs as much as a read from memory.
type QuickHandler interface {
	// TryHandle is Handle if that takes no waiting. Otherwise it returns false,
	// having changed at most the bytes in c.In.
	TryHandle(c *Call) bool
}

// Try serves c at once if h can.
func Try(h Handler, c *Call) bool {
	quick, ok := h.(QuickHandler)
	return ok && quick.TryHandle(c)
}

// Client calls one server. It connects when first used, and again after a
// failure. It is safe for concurrent use.
type Client interface {
	// Do makes the call. It fails as soon as the server is known to be
	// unreachable or ctx ends. Once it returns, nothing touches c's memory.
	Do(ctx context.Context, c *Call) error
	Close() error
}

// Starter is a Client that can make some calls with no goroutine to wait for them.
type Starter interface {
	// Start returns false if it would have to wait. Otherwise done is called once,
	// on another goroutine, and must not block. A call that was not answered is
	// left as it was, for Do to repeat it or find the cause.
	Start(ctx context.Context, c *Call, done func(answered bool)) bool
}

// Buffers lends the memory that a carrier moves fastest. Any other memory,
// and any part of a buffer, may be used in a Call too.
type Buffers interface {
	// Get returns n bytes of any content, without waiting.
	Get(n int) []byte
	// Put takes back a slice from Get, which may have been shortened.
	Put(b []byte)
}

// Network makes clients.
type Network interface {
	Buffers
	// Client does no I/O. The address is HOST:PORT.
	Client(address string) Client
}

// Heap is Buffers on the Go heap.
type Heap struct{}

const smallestBuffer = 4096

// pools[i] holds the first bytes of buffers of 1<<i bytes: unlike a slice, a
// pointer goes into an interface without allocating.
var pools [bits.UintSize]sync.Pool

// Get implements Buffers.
func (Heap) Get(n int) []byte {
	class := bits.Len(uint(max(n, smallestBuffer) - 1))
	if first, ok := pools[class].Get().(*byte); ok {
		return unsafe.Slice(first, 1<<class)[:n]
	}
	return make([]byte, n, 1<<class)
}

// Put implements Buffers.
func (Heap) Put(b []byte) {
	if cap(b) >= smallestBuffer {
		pools[bits.Len(uint(cap(b)))-1].Put(unsafe.SliceData(b))
	}
}
