// Package block is what a volume offers to a server such as NBD.
package block

import (
	"errors"

	"github.com/farwire/farwire/internal/store/call"
)

// Size is the unit of storage. Requests need not be aligned to it, but those
// that are go faster.
const Size = 4096

// Kinds of error, for errors.Is. Any other error is an I/O error.
var (
	ErrNoSpace  = errors.New("no space left in the cluster")
	ErrReadOnly = errors.New("the device is read-only")
	ErrRange    = errors.New("beyond the end of the device")
	ErrClosed   = errors.New("the device is closed")
)

// Op is what a Request does.
type Op uint8

// The operations. There is no flush: whatever has completed is durable, and
// every later request sees it.
const (
	Read  Op = iota
	Write    // of Data
	Zero     // frees the range, which then reads as zeroes; serves for trim too
)

// Request is one I/O. It and its Data belong to the device from Submit until
// it is passed to its Sink. Requests outstanding together take effect in any order.
type Request struct {
	Op     Op
	Offset int64
	Length int64  // for Zero only
	Data   []byte // for Read and Write; fastest if it came from the device's Get
	Sink   Sink
	Tag    uint64 // the caller's own
	Err    error  // the result

	Parts int // the device's own, to count what is unfinished
}

// Sink receives finished requests.
type Sink interface {
	// Complete may be called from several goroutines at once, and from within
	// Submit. It must not block, call Submit or keep the slice.
	Complete(finished []*Request)
}

// Run is a stretch of a device that is all stored or all a hole.
type Run struct {
	Length int64
	Hole   bool // takes no space and reads as zeroes
}

// Device is a volume or a snapshot. It is safe for concurrent use.
type Device interface {
	call.Buffers
	// Size is in bytes. It may grow.
	Size() int64
	ReadOnly() bool
	// Submit starts the requests without waiting, and does not keep the slice.
	// Each is completed exactly once. The caller bounds how many are outstanding.
	Submit(requests []*Request)
	// Runs describes the range from its start in at most limit runs, which
	// may stop short of its end. It may wait as a read does.
	Runs(offset, length int64, limit int) ([]Run, error)
}

type waiter chan struct{}

func (w waiter) Complete([]*Request) { close(w) }

// Do carries out one request and waits for it.
func Do(d Device, r Request) error {
	done := make(waiter)
	r.Sink = done
	d.Submit([]*Request{&r})
	<-done
	return r.Err
}
