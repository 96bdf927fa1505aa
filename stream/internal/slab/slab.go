// Package slab cuts a few large pieces of memory into blocks, so that a device
// registers each piece once and many connections share it.
package slab

import (
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	minShift = 9
	maxShift = 18
	// MaxBlock is the largest block. The sizes are the powers of two from 512.
	MaxBlock = 1 << maxShift
	// Spare is the capacity of a block beyond its length: room for an
	// authentication tag or a frame's header, rounded up to cache lines.
	Spare = 128

	minSlab, maxSlab = 128 << 10, 1 << 20
	blocksWanted     = 32
)

// Pool hands out blocks. It grows by a slab when it runs out, and drops a slab
// that has lain unused for Idle. It is safe for concurrent use.
type Pool struct {
	Idle time.Duration
	// OnDrop is told of each slab that leaves, to deregister it. It may be nil.
	OnDrop func(*Slab)

	classes  [maxShift - minShift + 1]class
	bytes    atomic.Int64
	sweeping atomic.Bool
}

type class struct {
	mu   sync.Mutex
	open []*Slab // those with a free block; the last is used first
	lent int
}

// Slab is one piece of memory.
type Slab struct {
	Memory []byte

	pool   *Pool
	class  *class
	free   []*Block
	blocks int
	stale  bool // wholly free at the last sweep, and ever since
}

// Block is a part of a slab. It holds whatever its last user left there. Its
// holders must not call its methods at the same time.
type Block struct {
	Bytes  []byte
	Slab   *Slab
	Offset int // of Bytes in the slab's memory

	holders int
}

// Get returns a block of at least size bytes, which is at most MaxBlock.
func (p *Pool) Get(size int) *Block {
	shift := max(bits.Len(uint(max(size, 1)-1)), minShift)
	c := &p.classes[shift-minShift]
	c.mu.Lock()
	if len(c.open) == 0 {
		c.open = append(c.open, p.newSlab(c, 1<<shift))
	}
	s := c.open[len(c.open)-1]
	b := s.free[len(s.free)-1]
	s.free, s.stale = s.free[:len(s.free)-1], false
	if len(s.free) == 0 {
		c.open[len(c.open)-1] = nil
		c.open = c.open[:len(c.open)-1]
	}
	c.lent++
	c.mu.Unlock()
	b.holders = 1
	return b
}

func (p *Pool) newSlab(c *class, size int) *Slab {
	count, stride := min(max(size*blocksWanted, minSlab), maxSlab)/size, size+Spare
	s := &Slab{Memory: make([]byte, count*stride), pool: p, class: c, blocks: count}
	blocks := make([]Block, count)
	for i := count - 1; i >= 0; i-- {
		at := i * stride
		blocks[i] = Block{Bytes: s.Memory[at : at+size : at+stride], Slab: s, Offset: at}
		s.free = append(s.free, &blocks[i])
	}
	p.bytes.Add(int64(len(s.Memory)))
	return s
}

// Hold adds a holder, who must call Release, and returns b.
func (b *Block) Hold() *Block {
	b.holders++
	return b
}

// Release gives the block back once its last holder has called it. A nil block
// is ignored.
func (b *Block) Release() {
	if b == nil {
		return
	}
	if b.holders--; b.holders > 0 {
		return
	}
	if b.holders < 0 {
		panic("slab: a block was released twice")
	}
	s, c := b.Slab, b.Slab.class
	c.mu.Lock()
	if len(s.free) == 0 {
		c.open = append(c.open, s)
	}
	s.free = append(s.free, b)
	c.lent--
	unused := len(s.free) == s.blocks
	c.mu.Unlock()
	if unused {
		s.pool.sweepLater()
	}
}

func (p *Pool) sweepLater() {
	if !p.sweeping.Load() && p.sweeping.CompareAndSwap(false, true) {
		time.AfterFunc(p.Idle, func() {
			p.sweeping.Store(false)
			if p.sweep() {
				p.sweepLater()
			}
		})
	}
}

// sweep drops stale slabs, and reports whether others may be stale next time.
func (p *Pool) sweep() (again bool) {
	var dropped []*Slab
	for i := range p.classes {
		c := &p.classes[i]
		c.mu.Lock()
		c.open = slices.DeleteFunc(c.open, func(s *Slab) bool {
			if s.stale {
				dropped = append(dropped, s)
				return true
			}
			s.stale = len(s.free) == s.blocks
			again = again || s.stale
			return false
		})
		// Filling the fullest first lets the others empty.
		slices.SortStableFunc(c.open, func(a, b *Slab) int { return len(b.free) - len(a.free) })
		c.mu.Unlock()
	}
	for _, s := range dropped {
		if p.OnDrop != nil {
			p.OnDrop(s)
		}
		p.bytes.Add(-int64(len(s.Memory)))
	}
	return again
}

// Usage returns the size of all slabs, and how many blocks are lent.
func (p *Pool) Usage() (bytes int64, lent int) {
	for i := range p.classes {
		c := &p.classes[i]
		c.mu.Lock()
		lent += c.lent
		c.mu.Unlock()
	}
	return p.bytes.Load(), lent
}
