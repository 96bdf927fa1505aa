package streamproto

import (
	"fmt"
	"math/bits"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/stream/internal/slab"
)

const (
	inputSize = 1 << 10
	// maxJunk is how far the next intact header may lie from a damaged one.
	maxJunk = 32 * maxSegment
	// A batch holds headers and short payloads in one block, and long payloads beside it.
	batchHeaders = 8 << 10
	batchBytes   = maxSegment
)

// control is the state of the TCP connection. What is owed to the peer is kept
// as flags, not frames, so a peer that never reads cannot make it grow.
type control struct {
	input  [inputSize]byte
	filled int
	serial uint64 // of the last intact frame
	frame  frame  // the one whose payload is coming
	body   piece  // that payload
	have   int    // how much of it has come
	junk   int    // bytes skipped in search of a header
	search uint   // ticks since that search began
	lost   error  // why the connection is of no more use

	giveUpAt             rdma.Time // after that loss, unless a link has answered
	door                 uint16
	doorOwed, doorWanted bool
	poked                bool // since the last tick

	down                                   *note
	describe                               *note
	bye                                    *frame
	lostOwed, pingOwed, pongOwed, inviting bool
}

// note is a frame with a short payload.
type note struct {
	frame
	text []byte
}

// tick repeats, ever more seldom, the request whose answer may be damaged too.
func (c *control) tick() {
	c.poked = false
	if c.junk > 0 {
		c.search++
		c.lostOwed = c.lostOwed || c.search >= 4 && bits.OnesCount(c.search) == 1
	}
}

func (c *control) forgetInput() {
	c.body.block.Release()
	c.body, c.filled, c.junk, c.search = piece{}, 0, 0, 0
}

// poke makes a peer whose program is busy look at its link now, and not at its next tick.
func (s *Session) poke() {
	if c := &s.control; !c.poked && s.Up() {
		c.poked, c.pingOwed = true, true
	}
}

// ControlBuffer returns where to read the next bytes from TCP. The driver may
// fill it while other calls are made, and then calls ControlRead or ControlLost.
func (s *Session) ControlBuffer() []byte {
	c := &s.control
	if c.body.block != nil {
		return c.body.data[c.have:]
	}
	return c.input[c.filled:]
}

// ControlRead takes n bytes that were put in ControlBuffer.
func (s *Session) ControlRead(n int) {
	c := &s.control
	if c.body.block != nil {
		c.have += n
		s.finishPayload()
		return
	}
	rest, size := c.input[:c.filled+n], s.config.in.headerSize()
	for len(rest) >= size && s.err == nil {
		f := &c.frame
		if !s.config.in.get(rest, f) || f.serial <= c.serial || f.flags&flagLink != 0 {
			rest = rest[1:]
			s.skipJunk()
			continue
		}
		rest, c.serial = rest[size:], f.serial
		if c.junk > 0 {
			c.junk, c.search = 0, 0
			s.controlDamaged() // the search may have passed over more frames
		}
		rest = rest[s.startFrame(f, rest):]
	}
	if s.err != nil {
		rest = nil
	}
	c.filled = copy(c.input[:], rest)
}

func (s *Session) skipJunk() {
	switch s.control.junk++; s.control.junk {
	case 1:
		s.Counters.Damaged++
		s.controlDamaged()
	case maxJunk:
		s.violation("it sent %d bytes with no frame among them", maxJunk)
	}
}

// startFrame handles a header, and returns how much of rest is its payload.
func (s *Session) startFrame(f *frame, rest []byte) int {
	c := &s.control
	switch {
	case !s.handleAck(f):
	case (f.kind == kindData || f.kind == kindEnd) && !s.admit(f):
	case !f.hasPayload():
		s.handleControl(f, piece{})
	case f.kind != kindData && f.length > maxNote:
		s.violation("it sent a note of %d bytes", f.length)
	default:
		block := s.config.Pool.Get(int(f.length))
		c.body = piece{block.Bytes[:f.length], block}
		c.have = copy(c.body.data, rest)
		s.finishPayload()
		return c.have
	}
	return 0
}

func (s *Session) finishPayload() {
	c := &s.control
	if c.have < len(c.body.data) {
		return
	}
	body := c.body
	c.body = piece{}
	switch {
	case s.err != nil:
	case c.frame.kind == kindData:
		s.handleControl(&c.frame, body)
		return
	case s.config.in.verify(body.data, &c.frame):
		s.handleControl(&c.frame, body)
	default:
		s.Counters.Damaged++
		s.controlDamaged()
	}
	body.block.Release()
}

// handleControl acts on a whole frame. It takes over the block of a segment.
func (s *Session) handleControl(f *frame, body piece) {
	switch f.kind {
	case kindAck:
	case kindData, kindEnd:
		s.handleControlSegment(f, body)
	case kindBye:
		s.handleBye(f)
	case kindOffer, kindAnswer, kindDown, kindInvite:
		s.handleNegotiation(f, body.data)
	case kindPing:
		s.control.pongOwed, s.rx.urgent = true, true
	case kindPong:
		s.handlePong()
	case kindLost:
		s.startAgain()
	default:
		s.violation("it sent a frame of type %d by TCP", f.kind)
	}
}

func (s *Session) handleControlSegment(f *frame, body piece) {
	s.active = true
	// Anything else is a repeat, or follows damage and will be repeated.
	if f.offset != s.rx.received {
		body.block.Release()
	} else if !s.deliver(f, body) {
		s.controlDamaged()
	}
}

// controlDamaged recovers from the loss of an unknown frame. That may itself have
// been a request to start again, so both ends do.
func (s *Session) controlDamaged() {
	s.control.lostOwed = true
	s.startAgain()
}

func (s *Session) startAgain() {
	s.LinkFailed(fmt.Errorf("%w, by TCP", errDamaged))
	s.tx.controlCursor = s.tx.segments.Head()
	s.control.pingOwed = s.control.pingOwed || s.path.askedAt != 0
	s.rx.urgent, s.active = true, true
}

// Batch is output for the TCP connection.
type Batch struct {
	Buffers [][]byte

	blocks  []*slab.Block
	headers []byte // the unused part of blocks[0]
	joined  bool   // the last buffer ends where headers begins
	size    int
}

// Release empties a batch that has been written. It counts as a call on the session.
func (b *Batch) Release() {
	for _, block := range b.blocks {
		block.Release()
	}
	clear(b.blocks)
	clear(b.Buffers)
	*b = Batch{Buffers: b.Buffers[:0], blocks: b.blocks[:0]}
}

// keep adds the next n bytes of headers to the output.
func (b *Batch) keep(n int) {
	if last := len(b.Buffers) - 1; b.joined {
		b.Buffers[last] = b.Buffers[last][:len(b.Buffers[last])+n]
	} else {
		b.Buffers = append(b.Buffers, b.headers[:n])
	}
	b.headers, b.joined, b.size = b.headers[n:], true, b.size+n
}

// WantsControl reports whether PullControl has anything to give.
func (s *Session) WantsControl() bool {
	c := &s.control
	if s.err != nil || c.lost != nil {
		return c.bye != nil
	}
	return c.down != nil || c.describe != nil || c.lostOwed || c.pingOwed || c.pongOwed || c.inviting ||
		!s.Up() && s.rx.due() || s.controlSegment() != nil
}

// controlSegment returns the next segment for TCP, or nil. While a link is up and silent,
// TCP takes a copy of all that waits, since the kernel of a stopped peer still receives.
func (s *Session) controlSegment() *segment {
	if s.config.NoFallback || s.Up() && s.link.silence < copyTicks+s.roundTripTicks(4) {
		return nil
	}
	return s.tx.at(s.tx.controlCursor)
}

// PullControl fills an empty batch with the next bytes for TCP.
func (s *Session) PullControl(b *Batch) {
	b.blocks = append(b.blocks, s.config.Pool.Get(batchHeaders))
	b.headers = b.blocks[0].Bytes
	for s.WantsControl() && len(b.headers) >= sealedSize+FrameSize && b.size < batchBytes {
		s.pullFrame(b)
	}
}

func (s *Session) pullFrame(b *Batch) {
	c := &s.control
	var f frame
	switch {
	case c.bye != nil:
		f, c.bye = *c.bye, nil
	case c.down != nil: // before the data that takes the link's place
		s.pullNote(b, c.down)
		c.down = nil
		return
	case c.lostOwed:
		f.kind, c.lostOwed = kindLost, false
	case c.describe != nil:
		s.pullNote(b, c.describe)
		c.describe = nil
		return
	case c.pingOwed:
		f.kind, c.pingOwed = kindPing, false
	case c.pongOwed:
		f.kind, c.pongOwed = kindPong, false
	case c.inviting:
		f.kind, c.inviting = kindInvite, false
	case s.controlSegment() != nil:
		s.pullSegment(b, s.controlSegment())
		return
	}
	s.stamp(&f)
	b.keep(s.config.out.put(b.headers, &f))
}

func (s *Session) pullNote(b *Batch, n *note) {
	s.stamp(&n.frame)
	n.length = uint32(len(n.text))
	n.crc, n.tag = s.config.out.protect(b.headers[s.config.out.headerSize():], n.text, forNote, n.serial)
	b.keep(s.config.out.put(b.headers, &n.frame) + len(n.text))
}

func (s *Session) pullSegment(b *Batch, g *segment) {
	f := s.take(g, kindData, &s.tx.controlCursor)
	s.stamp(&f)
	b.keep(s.config.out.put(b.headers, &f))
	s.Counters.BytesByTCP += uint64(g.length)
	switch {
	case g.isEnd():
	case g.length <= FrameSize:
		b.keep(copy(b.headers, g.block.Bytes[:g.length]))
	default:
		b.blocks = append(b.blocks, g.block.Hold())
		b.Buffers, b.joined, b.size = append(b.Buffers, g.block.Bytes[:g.length]), false, b.size+g.length
	}
}
