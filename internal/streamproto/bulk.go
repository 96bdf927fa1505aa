package streamproto

import (
	"github.com/farwire/farwire/internal/crc32c"
	"github.com/farwire/farwire/internal/rdma"
)

// minFetch is the shortest segment that a receiver may be asked to Read.
const minFetch = 1 << 10

// bulk is the memory that one-sided operations use. A receiver exposes a ring
// for the peer's Writes, and a sender an outbox for the peer's Reads. Each
// belongs to one link, is made on first use, and is freed when idle.
//
// Neither needs bookkeeping. A segment lies at its offset modulo the window, and
// runs on past the end rather than wrap, so the window alone keeps live bytes
// apart. The origin moves up whenever nothing is live, to stay in warm memory.
type bulk struct {
	ring     *Region
	ringOwed bool // the peer has asked for it
	arriving rdma.Queue[arrival]
	nextRead uint64 // the index in arriving of the first that has not been looked at
	reading  int    // bytes of Reads under way

	peerRing   *Remote
	ringAsked  bool
	ringOrigin uint64
	ringUsed   bool // since the last sweep
	ringSpent  bool // the peer is to be told that it can free its ring

	outbox       *Region
	outboxTold   bool
	outboxOrigin uint64
	outboxUsed   bool
	peerOutbox   Remote
}

// arrival is a segment that is being Read, or waits behind one.
type arrival struct {
	frame
	piece
	from    Remote
	present bool
}

// stage puts a segment of a long write in the outbox, and reports whether it did.
func (s *Session) stage(p []byte, writeSize int) bool {
	if s.Up() && s.extendStaged(p) {
		return true
	}
	if !s.Up() || writeSize < s.link.sizes.Fetch || len(p) < minFetch {
		return false
	}
	l, t := s.link, &s.tx
	span := s.window + tagSize // sealing spills a tag after the segment
	if l.outbox == nil {
		region := s.expose(int(span)+maxSegment+tagSize, false)
		if region == nil {
			return false
		}
		l.outbox, l.outboxTold, l.outboxOrigin = region, false, t.end
	}
	if t.segments.Len() == 0 {
		l.outboxOrigin = t.end
	}
	g := t.segments.Push()
	*g = segment{offset: t.end, length: len(p), where: int((t.end - l.outboxOrigin) % span), closed: true}
	g.crc, g.tag = s.config.out.protect(l.outbox.Bytes[g.where:], p, forSegment, g.offset)
	l.outboxUsed = true
	return true
}

// extendStaged joins p to a segment that waits in the outbox. A sealed one cannot grow.
func (s *Session) extendStaged(p []byte) bool {
	if s.tx.cursor == s.tx.segments.Tail() || s.config.Encrypted() {
		return false
	}
	g := s.tx.segments.Back()
	if g.block != nil || g.length+len(p) > s.segmentSize() {
		return false
	}
	g.crc = crc32c.Copy(g.crc, s.link.outbox.Bytes[g.where+g.length:], p)
	g.length += len(p)
	return true
}

// writeSegment Writes g to the peer's ring, or asks for one.
func (s *Session) writeSegment(g *segment) bool {
	l := s.link
	if l.peerRing == nil {
		if !l.ringAsked {
			l.ringAsked = true
			s.sendOnLink(&frame{kind: kindRingWanted}, nil)
		}
		return false
	}
	if s.tx.limit >= g.offset+s.window {
		l.ringOrigin = g.offset
	}
	f := s.take(g, kindWritten)
	f.where = uint32((g.offset - l.ringOrigin) % s.window)
	l.Write(g.block.Hold(), g.length, l.peerRing.at(int(f.where)))
	s.sendOnLink(&f, nil)
	l.ringUsed, l.settleOwed = true, l.settleOwed || g.length >= settleBytes
	s.Counters.Writes++
	return true
}

// sendBulkNotice tells the peer of a change to either region, if there is one to tell.
func (s *Session) sendBulkNotice() bool {
	l := s.link
	var f frame
	switch {
	case l == nil || !l.ringSpent && !l.ringOwed && (l.outbox == nil || l.outboxTold) || !l.open():
		return false
	case l.ringSpent:
		f.kind, l.ringSpent = kindRingDone, false
	case l.ringOwed:
		if l.ring == nil {
			if l.ring = s.expose(int(s.window)+maxSegment, true); l.ring == nil {
				return false
			}
		}
		f, l.ringOwed = frame{kind: kindRing, offset: l.ring.Remote.Addr, where: l.ring.Remote.Key}, false
	default:
		f, l.outboxTold = frame{kind: kindOutbox, offset: l.outbox.Remote.Addr, where: l.outbox.Remote.Key}, true
	}
	s.sendOnLink(&f, nil)
	return true
}

func (s *Session) handleBulkNotice(f *frame) {
	switch l := s.link; f.kind {
	case kindRingWanted:
		l.ringOwed = true
	case kindRing:
		l.peerRing, l.ringAsked, l.ringOrigin, l.ringUsed = &Remote{f.offset, f.where}, false, s.tx.acked, true
	case kindRingDone:
		s.closeRing()
	case kindOutbox:
		l.peerOutbox = Remote{f.offset, f.where}
	}
}

func (s *Session) handleLinkSegment(f *frame, payload []byte) {
	l, expected := s.link, s.rx.received
	if l.arriving.Len() > 0 {
		expected = l.arriving.Back().offset + uint64(l.arriving.Back().length)
	}
	a := arrival{frame: *f, present: f.kind != kindFetch, from: l.peerOutbox.at(int(f.where))}
	switch {
	case f.offset < expected: // TCP brought it first
		return
	case f.offset > expected:
		s.LinkFailed(errOutOfStep)
		return
	case l.arriving.Len() >= maxUnacked, f.kind == kindFetch && f.length < minFetch,
		l.arriving.Len() > 0 && l.arriving.Back().kind == kindEnd,
		f.kind == kindWritten && (l.ring == nil || uint64(f.where)+uint64(f.length) > uint64(len(l.ring.Bytes))):
		s.violation("it sent a segment of type %d and %d bytes that has no place", f.kind, f.length)
		return
	case f.kind == kindData:
		a.piece = s.copyIn(payload)
	case f.kind == kindWritten:
		a.data = l.ring.Bytes[f.where:][:f.length]
		// What was authenticated must not stay where the network can change it.
		if s.config.in.sealer != nil || f.length < FrameSize/2 {
			a.piece = s.copyIn(a.data)
		}
	}
	*l.arriving.Push() = a
	s.deliverArrivals()
}

// fetch Reads what the peer has described. The receiver sets the pace, with half
// a window at most under way, which tames incast.
func (s *Session) fetch() {
	l := s.link
	for l.nextRead = max(l.nextRead, l.arriving.Head()); l.nextRead < l.arriving.Tail(); l.nextRead++ {
		a := l.arriving.At(l.nextRead)
		if a.present {
			continue
		}
		if l.reading >= int(s.window/2) || !l.Ready() {
			return
		}
		a.block = s.config.Pool.Get(int(a.length))
		a.data = a.block.Bytes[:a.length]
		l.reading += len(a.data)
		l.Read(a.block.Hold(), len(a.data), a.from)
	}
}

// LinkRead reports that the oldest Read has completed.
func (s *Session) LinkRead() {
	a := s.link.arriving.Front()
	a.present, s.active = true, true
	s.link.reading -= len(a.data)
	s.deliverArrivals()
}

func (s *Session) deliverArrivals() {
	for q := &s.link.arriving; q.Len() > 0 && q.Front().present; {
		a := q.Front()
		p := a.piece
		a.piece = piece{}
		q.Pop()
		// Damage that passed the device's own CRC condemns the link.
		if !s.deliver(&a.frame, p) {
			s.LinkFailed(errDamaged)
			return
		}
	}
}

func (s *Session) sweepBulk() {
	l := s.link
	if s.tx.segments.Len() == 0 {
		if !l.ringUsed && l.peerRing != nil {
			l.peerRing, l.ringSpent = nil, true
		}
		if !l.outboxUsed {
			s.closeOutbox()
		}
	}
	l.ringUsed, l.outboxUsed = false, false
}

// closeRing moves what is unread to the pool, and frees the ring.
func (s *Session) closeRing() {
	l := s.link
	if l.ring == nil {
		return
	}
	rescue := func(p *piece) {
		if p.block == nil && len(p.data) > 0 && s.err == nil {
			*p = s.copyIn(p.data)
		}
	}
	for i := s.rx.inbox.Head(); i < s.rx.inbox.Tail(); i++ {
		rescue(s.rx.inbox.At(i))
	}
	for i := l.arriving.Head(); i < l.arriving.Tail(); i++ {
		rescue(&l.arriving.At(i).piece)
	}
	l.ring.Close()
	l.ring = nil
}

// closeOutbox moves what is unacknowledged to the pool, and frees the outbox.
func (s *Session) closeOutbox() {
	l, q := s.link, &s.tx.segments
	if l.outbox == nil {
		return
	}
	for i := q.Head(); i < q.Tail(); i++ {
		if g := q.At(i); g.block == nil && !g.isEnd() {
			g.block = s.copyIn(l.outbox.Bytes[g.where:][:g.length]).block
		}
	}
	l.outbox.Close()
	l.outbox = nil
}

func (s *Session) closeBulk() {
	for q := &s.link.arriving; q.Len() > 0; q.Pop() {
		q.Front().block.Release()
	}
	s.closeRing()
	s.closeOutbox()
}
