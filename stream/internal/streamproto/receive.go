package streamproto

import (
	"fmt"
	"io"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/stream/internal/slab"
)

const (
	// joinSize is the longest piece that is copied onto the one before it, so
	// that tiny segments cannot each hold a block.
	joinSize = 2 << 10
	// ackSegments is how many segments may go unacknowledged until the next tick.
	ackSegments = 64
	// maxDamage is how many times in a row one segment may arrive damaged. After
	// that the fault is in a host and not on the way.
	maxDamage = 32
)

// piece is received data: in a block, or else in the ring or on the heap.
type piece struct {
	data  []byte
	block *slab.Block
}

type receiver struct {
	grant
	inbox    rdma.Queue[piece] // checked, and not yet read
	received uint64
	consumed uint64
	ended    bool
	closed   bool // the program will read no more
	damaged  int  // failed checks since the last success

	toldAck, toldLimit uint64
	untold             int  // segments since toldAck
	urgent             bool // tell the peer now
}

func (r *receiver) ack() uint64 {
	if r.ended {
		return r.received + 1
	}
	return r.received
}

// stale reports whether there is anything to tell the peer.
func (r *receiver) stale() bool { return r.ack() != r.toldAck || r.limit != r.toldLimit }

// due reports whether that cannot wait for a frame going the same way, or a tick.
func (r *receiver) due() bool {
	return r.urgent || r.untold >= ackSegments || r.limit >= r.toldLimit+r.room/4
}

func (r *receiver) pop() {
	r.inbox.Front().block.Release()
	*r.inbox.Front() = piece{}
	r.inbox.Pop()
}

func (r *receiver) discard() {
	for r.closed = true; r.inbox.Len() > 0; {
		r.pop()
	}
}

// moveToHeap lets a program drop a dead connection unread without draining the pool.
func (r *receiver) moveToHeap() {
	if r.inbox.Len() == 0 {
		return
	}
	all := make([]byte, 0, r.received-r.consumed)
	for ; r.inbox.Len() > 0; r.pop() {
		all = append(all, r.inbox.Front().data...)
	}
	*r.inbox.Push() = piece{data: all}
}

// Buffered returns how many bytes Read could return now.
func (s *Session) Buffered() int {
	if s.rx.closed {
		return 0
	}
	return int(s.rx.received - s.rx.consumed)
}

// ReadErr returns what follows the buffered bytes, or nil if more may come.
func (s *Session) ReadErr() error {
	if s.rx.ended {
		return io.EOF
	}
	return s.err
}

// Read moves buffered bytes to p, and returns how many.
func (s *Session) Read(p []byte) int {
	r, n := &s.rx, 0
	for n < len(p) && r.inbox.Len() > 0 {
		first := r.inbox.Front()
		copied := copy(p[n:], first.data)
		if n, first.data = n+copied, first.data[copied:]; len(first.data) == 0 {
			r.pop()
		}
	}
	r.consumed += uint64(n)
	s.advanceLimit()
	s.active = true
	return n
}

// admit checks a segment's frame against the rules.
func (s *Session) admit(f *frame) bool {
	switch limit := s.rx.limit; {
	case (f.kind == kindEnd) != (f.length == 0) || f.length > maxSegment:
		s.violation("it sent a segment of %d bytes", f.length)
	case f.offset > limit || uint64(f.length) > limit-f.offset:
		s.violation("it sent %d bytes at %d, but was granted only %d", f.length, f.offset, limit)
	case s.rx.ended && f.offset+uint64(f.length) > s.rx.received:
		s.violation("it sent data after the end")
	}
	return s.err == nil
}

// copyIn returns a copy of data in the pool.
func (s *Session) copyIn(data []byte) piece {
	block := s.config.Pool.Get(len(data))
	return piece{block.Bytes[:copy(block.Bytes, data)], block}
}

// deliver checks the segment that comes next and hands it to the reader. It
// takes over p, and reports whether it was intact.
func (s *Session) deliver(f *frame, p piece) bool {
	r := &s.rx
	if f.kind == kindEnd {
		r.ended, r.urgent = true, true
		return true
	}
	if !s.config.in.verify(p.data, f) {
		p.block.Release()
		s.Counters.Damaged++
		if r.damaged++; r.damaged > maxDamage {
			s.leave(fmt.Errorf("%w: the bytes at %d failed their check %d times; suspect the memory of either host",
				ErrCut, f.offset, r.damaged), false)
		}
		return false
	}
	r.received += uint64(len(p.data))
	r.untold, r.damaged, s.path.wanted = r.untold+1, 0, true
	s.Counters.BytesReceived += uint64(len(p.data))
	if r.closed || r.join(p.data) {
		p.block.Release()
	} else {
		*r.inbox.Push() = p
	}
	return true
}

func (r *receiver) join(data []byte) bool {
	if len(data) > joinSize || r.inbox.Len() == 0 {
		return false
	}
	last := r.inbox.Back()
	if last.block == nil || cap(last.data)-len(last.data) < len(data) {
		return false
	}
	last.data = append(last.data, data...)
	return true
}
