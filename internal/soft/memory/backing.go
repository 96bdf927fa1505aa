package memory

import (
	"runtime/debug"

	"github.com/farwire/farwire/internal/rdma"
)

// Backing is the file behind an OnDemand region. Another program can take its pages
// away at any moment, so a peer's request reaches them only through Buffer.Touch.
type Backing struct {
	// Check, if set, says whether a range that was just touched is still the file's.
	Check func(offset, length int) error
	// Fetch, if set, brings in pages that may take long to come. If that is finished
	// on return, it gives the result. Otherwise another goroutine calls done with it.
	Fetch func(data []byte, write bool, done func(error)) (finished bool, err error)
}

// backing also returns the range's offset in the file.
func (b *Buffer) backing() (*Backing, int) {
	if r := b.region; r.parent != nil {
		return r.parent.Backing, b.offset + r.parentOffset
	}
	return b.region.Backing, b.offset
}

// IsBacked reports whether the memory may be used only inside Touch.
func (b *Buffer) IsBacked() bool {
	if b.length == 0 || b.region.access&rdma.OnDemand == 0 {
		return false
	}
	backing, _ := b.backing()
	return backing != nil
}

// IsPaged reports whether Fetch should come before Touch.
func (b *Buffer) IsPaged() bool {
	if !b.IsBacked() {
		return false
	}
	backing, _ := b.backing()
	return backing.Fetch != nil
}

// Fetch is Backing.Fetch for a paged Buffer whose key has just been checked.
func (b *Buffer) Fetch(need rdma.Access, done func(error)) (finished bool, err error) {
	backing, _ := b.backing()
	data, _ := b.Bytes()
	return backing.Fetch(data, need&writes != 0, done)
}

// Touch calls use with part of the range. After an error, whatever use has read
// must not reach the peer.
func (b *Buffer) Touch(offset, length int, use func(data []byte)) error {
	data, ok := b.Bytes()
	if !ok {
		return ErrRevoked
	}
	if data = data[offset:][:length]; !b.IsBacked() {
		use(data)
		return nil
	}
	backing, start := b.backing()
	if !Survive(func() { use(data) }) || backing.Check != nil && backing.Check(start+offset, length) != nil {
		return ErrUnmapped
	}
	return nil
}

// Place stores a piece of a Write.
func (b *Buffer) Place(offset int, piece []byte) error {
	return b.Touch(offset, len(piece), func(to []byte) {
		if offset+len(piece) == b.length {
			PlaceLast(to, piece)
		} else {
			copy(to, piece)
		}
	})
}

// Survive returns false if touch met a page that is not there.
func Survive(touch func()) (ok bool) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		switch cause := recover().(type) {
		case nil, interface{ Addr() uintptr }:
		default:
			panic(cause)
		}
	}()
	touch()
	return true
}
