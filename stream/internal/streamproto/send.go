package streamproto

import (
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/stream/internal/slab"
)

// segment is a piece of the outgoing stream, in wire form.
type segment struct {
	offset  uint64
	length  int
	block   *slab.Block // nil for the end of the stream
	trailer uint64      // the count of the frame that lies behind it in the ring, or zero
	crc     uint32
	tag     [tagSize]byte
}

func (g *segment) isEnd() bool { return g.length == 0 }

// next returns the offset that follows g.
func (g *segment) next() uint64 { return g.offset + uint64(max(g.length, 1)) }

type sender struct {
	segments rdma.Queue[segment] // all that the peer has not acknowledged
	// The indexes of the next to send on the link, and by TCP.
	cursor, controlCursor uint64

	acked   uint64
	sent    uint64 // the furthest offset ever sent
	end     uint64 // how much has been written
	shut    bool
	stalled bool // a credit stall has been counted, and lasts
	allowance
}

func (t *sender) pop() {
	t.segments.Front().block.Release()
	t.segments.Front().block = nil
	t.segments.Pop()
	t.cursor, t.controlCursor = max(t.cursor, t.segments.Head()), max(t.controlCursor, t.segments.Head())
}

func (t *sender) discard() {
	for t.segments.Len() > 0 {
		t.pop()
	}
}

// at returns the segment that a cursor has reached, or nil.
func (t *sender) at(cursor uint64) *segment {
	if cursor == t.segments.Tail() {
		return nil
	}
	return t.segments.At(cursor)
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
		s.hunger()
		return 0
	}
	s.active, s.path.wanted, t.hungry = true, true, false
	g := t.segments.Push()
	*g = segment{offset: t.end, length: n, block: s.config.Pool.Get(n)}
	g.crc, g.tag = s.config.out.protect(g.block.Bytes[:n], p[:n], forSegment, g.offset)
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
	return min(size, int(s.tx.window()/4))
}

func (s *Session) stall() {
	if !s.tx.stalled {
		s.tx.stalled = true
		s.Counters.CreditStalls++
	}
}

// Departed reports whether all that was written has left the process, by the link
// or by TCP, so that it would arrive if the process ended now. It follows a Flush.
func (s *Session) Departed() bool {
	t := &s.tx
	return t.acked >= t.end || s.err == nil && (s.Up() && t.at(t.cursor) == nil && s.link.Sent() ||
		s.control.lost == nil && t.at(t.controlCursor) == nil && s.config.Host.ControlSent())
}

// AwaitDeparture reports whether it is the link's device that holds the data back. If
// so it asks for completions, so that the driver is woken to ask Departed again.
func (s *Session) AwaitDeparture() bool {
	held := s.Up() && s.tx.at(s.tx.cursor) == nil
	if held {
		s.link.eager, s.link.settleOwed = eagerFrames, s.link.unsettled > 0
	}
	return held
}

// CloseWrite ends the outgoing stream after what has been written.
func (s *Session) CloseWrite() {
	if s.WriteErr() == nil {
		*s.tx.segments.Push() = segment{offset: s.tx.end}
		s.active, s.control.pingOwed = true, s.control.pingOwed || s.Up() // see poke
	}
	s.tx.shut = true
}

// Delivered reports whether the peer has acknowledged the whole stream and its end.
func (s *Session) Delivered() bool { return s.tx.acked > s.tx.end }

// take counts the segment at a cursor as sent, and returns its frame.
func (s *Session) take(g *segment, k kind, cursor *uint64) frame {
	if g.offset < s.tx.sent {
		s.Counters.BytesResent += uint64(g.length)
	}
	*cursor++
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
	switch window := uint64(f.window); {
	case f.ack > t.sent:
		s.violation("it acknowledged %d bytes of %d", f.ack, t.sent)
		return false
	case window > s.maxWindow || window > f.limit || f.limit-window > f.ack:
		s.violation("it granted %d bytes up to %d", window, f.limit)
		return false
	}
	if f.ack > t.acked {
		t.acked, s.waited = f.ack, 0
		for t.segments.Len() > 0 && t.segments.Front().next() <= t.acked {
			if s.link != nil && t.segments.Front().trailer > s.link.peerSeen {
				s.link.fence = t.segments.Front().trailer
			}
			t.pop()
		}
	}
	if f.serial > s.newest {
		s.newest = f.serial
		s.handleWindow(f)
	}
	return true
}
