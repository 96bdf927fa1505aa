package streamproto

import (
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/slab"
)

// maxUnacked is how many segments may be in flight. Further writes share segments.
const maxUnacked = 1024

// segment is a piece of the outgoing stream.
type segment struct {
	offset uint64
	length int
	block  *slab.Block // nil for the end of the stream, and for data in the outbox
	where  int         // its place in the outbox
	closed bool        // it is in wire form, and can grow no more
	crc    uint32
	tag    [tagSize]byte
}

func (g *segment) isEnd() bool { return g.length == 0 }

// next returns the offset that follows g.
func (g *segment) next() uint64 { return g.offset + uint64(max(g.length, 1)) }

type sender struct {
	segments rdma.Queue[segment] // all that the peer has not acknowledged
	cursor   uint64              // the index of the next to send on the carrier in force
	acked    uint64
	sent     uint64 // the furthest offset ever sent
	end      uint64 // how much has been written
	limit    uint64 // what the receiver has granted
	shut     bool
	stalled  bool // a credit stall has been counted, and lasts
}

func (t *sender) rewind() { t.cursor = t.segments.Head() }

func (t *sender) pop() {
	t.segments.Front().block.Release()
	t.segments.Front().block = nil
	t.segments.Pop()
	t.cursor = max(t.cursor, t.segments.Head())
}

func (t *sender) discard() {
	for t.segments.Len() > 0 {
		t.pop()
	}
}

// unsent returns the next segment to send, or nil.
func (t *sender) unsent() *segment {
	if t.cursor == t.segments.Tail() || t.cursor-t.segments.Head() >= maxUnacked {
		return nil
	}
	return t.segments.At(t.cursor)
}

// room is how much Write would take. It takes only what the receiver has granted,
// so delivery never waits for the peer's program.
func (s *Session) room() int {
	limit := min(s.tx.limit, s.tx.acked+s.window)
	return int(limit - min(limit, s.tx.end))
}

// WriteErr returns why nothing more can be written, or nil.
func (s *Session) WriteErr() error {
	if s.tx.shut {
		return errShutDown
	}
	return s.err
}

// Write takes up to one segment of p, and returns how much. Zero means that the
// caller must wait for the peer. WriteErr must be nil and p not empty.
func (s *Session) Write(p []byte) int {
	t := &s.tx
	n := min(len(p), s.room(), s.segmentSize())
	if n == 0 {
		s.stall()
		return 0
	}
	s.active, s.path.wanted = true, true
	if !s.stage(p[:n], len(p)) {
		if s.err != nil { // the only carrier failed for want of an outbox
			return 0
		}
		n = s.buffer(p[:n])
	}
	t.end += uint64(n)
	s.Counters.BytesSent += uint64(n)
	return n
}

// segmentSize keeps several segments in a window, so that the two ends overlap.
func (s *Session) segmentSize() int {
	size := maxSegment / 2
	if s.Up() {
		size = s.link.sizes.Segment
	}
	return min(size, int(s.window/4))
}

func (s *Session) stall() {
	if !s.tx.stalled {
		s.tx.stalled = true
		s.Counters.CreditStalls++
	}
}

// buffer copies what fits of p to the pool, joining it to a segment that waits.
func (s *Session) buffer(p []byte) int {
	t, size := &s.tx, len(p)
	if t.segments.Len() > 0 && !t.segments.Back().closed {
		last := t.segments.Back()
		room := last.block.Bytes[last.length:]
		if n := copy(room[:min(len(room), max(s.segmentSize()-last.length, 0))], p); n > 0 {
			last.length += n
			return n
		}
		size = max(size, min(2*last.length, s.segmentSize()))
	}
	block := s.config.Pool.Get(size)
	*t.segments.Push() = segment{offset: t.end, length: copy(block.Bytes, p), block: block}
	return len(p)
}

// CloseWrite ends the outgoing stream after what has been written.
func (s *Session) CloseWrite() {
	if s.WriteErr() == nil {
		*s.tx.segments.Push() = segment{offset: s.tx.end, closed: true}
		s.active = true
	}
	s.tx.shut = true
}

// take closes the next segment, counts it as sent, and returns its frame.
func (s *Session) take(g *segment, k kind) frame {
	if !g.closed {
		data := g.block.Bytes[:g.length]
		g.crc, g.tag = s.config.out.protect(data, data, forSegment, g.offset)
		g.closed = true
	}
	if g.offset < s.tx.sent {
		s.Counters.BytesResent += uint64(g.length)
	}
	s.tx.cursor++
	s.tx.sent, s.tx.stalled = max(s.tx.sent, g.next()), false
	if g.isEnd() {
		k = kindEnd
	}
	return frame{kind: k, offset: g.offset, length: uint32(g.length), crc: g.crc, tag: g.tag}
}

// handleAck applies the fields that every frame has, and reports whether the
// session goes on.
func (s *Session) handleAck(f *frame) bool {
	t := &s.tx
	s.active = true
	if f.ack > t.sent {
		s.violation("it acknowledged %d bytes of %d", f.ack, t.sent)
		return false
	}
	t.limit = max(t.limit, f.limit)
	if f.ack > t.acked {
		t.acked, s.waited = f.ack, 0
		for t.segments.Len() > 0 && t.segments.Front().next() <= t.acked {
			t.pop()
		}
	}
	return true
}
