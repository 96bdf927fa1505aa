package streamproto

// minTrailed is the shortest segment whose gap in the ring has room for a header.
const minTrailed = 2 << 10

// rings is the memory that Writes go to. Each end exposes a ring to its peer on
// request, as large as its window. The peer asks for another when the window has
// changed, and gives the ring up when idle.
//
// A ring needs no bookkeeping. A segment lies at its offset modulo a lap,
// and runs on past the end rather than wrap, so the window alone keeps live bytes
// apart. The origin moves up whenever nothing is live, to stay in warm memory.
type rings struct {
	ring     *Region
	ringOwed bool // the peer has asked for a new one

	peerRing   Remote
	ringSize   uint64 // the window that the peer's was made for; zero if there is none
	ringOrigin uint64
	ringAsked  bool
	ringUsed   bool // since the last sweep
	ringSpent  bool // the peer is to be told that it can free its ring
	// fence is how many frames the peer must have seen before the next Write. TCP can
	// deliver a segment, and so free its place, while its header is unread in the ring.
	fence uint64
}

// spread turns a distance in the stream into one in the ring. It leaves a gap
// after each segment, where its header may lie.
func spread(distance uint64) uint64 { return distance + distance/16 }

// lap is how much of the stream goes once round a ring for this window. The bytes
// within a segment are not spread, so the rest of one that is partly read lies
// early by up to its gap. The margin keeps the next lap off it.
func lap(window uint64) uint64 { return spread(window) }

func ringBytes(window uint64) uint64 { return spread(lap(window) + min(window, maxSegment)) }

// writeSegment Writes g to the peer's ring, or asks for a ring that suits the window.
func (s *Session) writeSegment(g *segment) bool {
	l := s.link
	if window := s.tx.window(); window > l.ringSize || window <= l.ringSize/2 {
		if l.ringSize = 0; !l.ringAsked {
			l.ringAsked = true
			s.sendOnLink(&frame{kind: kindRingWanted}, nil)
			s.poke()
		}
		return false
	}
	if l.peerSeen < l.fence {
		return false
	}
	if s.tx.consumed >= g.offset {
		l.ringOrigin = g.offset
	}
	f := s.take(g, kindWritten, &s.tx.cursor)
	f.where = uint32(spread((g.offset - l.ringOrigin) % lap(l.ringSize)))
	if to := l.peerRing.at(int(f.where)); l.sizes.Trailers && g.length >= minTrailed {
		header := s.putOnLink(g.block.Bytes[g.length:cap(g.block.Bytes)], &f)
		l.WriteFrame(g.block.Hold(), g.length+header, to, f.where+f.length)
		g.trailer = l.sent
	} else {
		l.Write(g.block.Hold(), g.length, to)
		s.sendOnLink(&f, nil)
	}
	l.ringUsed, l.settleOwed = true, l.settleOwed || g.length >= settleBytes
	s.Counters.Writes++
	return true
}

// LinkTrailer takes a frame that the peer's WriteFrame put at this place in the ring.
// Like LinkFrame, it has used up a receive.
func (s *Session) LinkTrailer(at uint32) {
	l, size := s.link, s.config.in.headerSize()
	if l.ring == nil || uint64(at)+uint64(size) > uint64(len(l.ring.Bytes)) {
		s.violation("it announced a frame at %d, outside the ring", at)
		return
	}
	// The peer could change the ring between the check and the use.
	s.LinkFrame(s.trailer[:copy(s.trailer[:size], l.ring.Bytes[at:])])
}

// offerRing answers the peer's request for a ring.
func (s *Session) offerRing() {
	l, size := s.link, s.rx.window()
	if l.ring = s.expose(int(ringBytes(size))); l.ring != nil {
		l.ringOwed = false
		s.sendOnLink(&frame{kind: kindRing, length: uint32(size), offset: l.ring.Remote.Addr, where: l.ring.Remote.Key}, nil)
	}
}

func (s *Session) handleRing(f *frame) {
	if f.length < MinWindow || uint64(f.length) > s.maxWindow {
		s.violation("it offered a ring of %d bytes", f.length)
		return
	}
	l := s.link
	l.peerRing, l.ringSize, l.ringOrigin = Remote{f.offset, f.where}, uint64(f.length), s.tx.acked
	l.ringAsked, l.ringUsed = false, true
}

func (s *Session) handleLinkSegment(f *frame, payload []byte) {
	l := s.link
	var p piece
	switch {
	case f.offset < s.rx.received: // TCP brought it first
		return
	case f.offset > s.rx.received:
		s.LinkFailed(errOutOfStep)
		return
	case f.kind == kindData:
		p = s.copyIn(payload)
	case f.kind == kindWritten:
		if l.ring == nil || uint64(f.where)+uint64(f.length) > uint64(len(l.ring.Bytes)) {
			s.violation("it announced %d bytes at %d, outside the ring", f.length, f.where)
			return
		}
		p.data = l.ring.Bytes[f.where:][:f.length]
		// What was authenticated must not stay where the network can change it.
		if s.config.in.sealer != nil || f.length < FrameSize/2 {
			p = s.copyIn(p.data)
		}
	}
	// Damage that passed the device's own CRC condemns the link.
	if !s.deliver(f, p) {
		s.LinkFailed(errDamaged)
	}
}

func (s *Session) sweepRing() {
	l := s.link
	if s.tx.segments.Len() == 0 && !l.ringUsed && l.ringSize > 0 {
		l.ringSize, l.ringSpent = 0, true
	}
	l.ringUsed = false
}

// closeRing moves what is unread to the pool, and frees the ring.
func (s *Session) closeRing() {
	l := s.link
	if l.ring == nil {
		return
	}
	for i := s.rx.inbox.Head(); i < s.rx.inbox.Tail() && s.err == nil; i++ {
		if p := s.rx.inbox.At(i); p.block == nil {
			*p = s.copyIn(p.data)
		}
	}
	l.ring.Close()
	l.ring = nil
}
