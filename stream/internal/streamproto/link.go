package streamproto

import (
	"fmt"

	"github.com/farwire/farwire/stream/internal/slab"
)

// Link is one end of a reliable connected queue pair, with FirstCredits receives of
// FrameSize posted. What is posted happens in order. A link takes over one hold
// on each block it is given, and releases it when the device has finished.
// No method may call the session.
type Link interface {
	Name() string
	// Connect starts to connect the dialler's end to the listener's.
	// LinkConnected or LinkFailed follows.
	Connect(answer []byte)
	Sizes() Sizes
	// Ready reports whether three more requests can be posted.
	Ready() bool
	Send(block *slab.Block, length int)
	Write(block *slab.Block, length int, to Remote)
	// WriteFrame is a Write that ends in a frame, and takes a receive. The peer's
	// driver passes at to LinkTrailer. It is used only if Sizes has Trailers.
	WriteFrame(block *slab.Block, length int, to Remote, at uint32)
	// Expose returns new memory that this link's peer alone can Write.
	Expose(size int) (*Region, error)
	// AddReceives doubles the number of receives.
	AddReceives()
	// Sent reports whether all that Flush started has left the process.
	Sent() bool
	// Flush starts what has been posted. A failure is reported by LinkFailed later.
	// Unless it settles, the link may keep those requests until a later Flush does.
	Flush(settle bool)
	// Close stops the device from touching any block or region, and ends all reports.
	Close()
}

// Sizes suit a link's device.
type Sizes struct {
	Segment  int  // the longest segment, at most 256 KiB
	Credits  int  // the most receives: FirstCredits times a power of two
	Trailers bool // WriteFrame is faster than a Write and a Send
}

// Remote is a place in the peer's memory.
type Remote struct {
	Addr uint64
	Key  uint32
}

func (r Remote) at(offset int) Remote { return Remote{r.Addr + uint64(offset), r.Key} }

// Region is exposed memory.
type Region struct {
	Bytes  []byte
	Remote Remote
	Close  func()
}

// Each end of a link starts with FirstCredits receives, and doubles them up to MaxCredits
// while the peer runs short.
const FirstCredits, MaxCredits = 16, 256

type linkState uint8

const (
	linkOpening linkState = iota
	linkDescribed
	linkConnecting
	linkProbing
	linkUp
)

// Each completion wakes the sender, so one for each frame would double the wake-ups of
// a conversation. Frames share one, unless a Write would keep too much memory meanwhile.
const (
	settleEvery = 8
	settleBytes = 32 << 10
	// eagerFrames is how many have one each after a Write has had to wait for the device.
	eagerFrames = 32
)

// link is the protocol's state for one Link. An offset crosses it at most once.
type link struct {
	Link
	sizes  Sizes
	state  linkState
	serial uint64 // of the last frame; at first, of the peer's offer or answer

	// Frames are counted each way, and the counts serve as credits.
	receives, peerReceives uint64
	starved                bool // the peer has run short
	eager                  int  // frames that are still to settle at once
	sent, peerSeen         uint64
	seen, toldSeen         uint64
	lastQuestion           uint64 // the count of the last frame with flagAnswer
	answerOwed             bool
	probeOwed              bool
	unsettled              int  // frames since the last Flush that settled
	settleOwed             bool // even if that takes a frame of its own

	silence int  // ticks for which an answer has been owed
	verdict int  // the silence that condemns the link; zero until the peer answers by TCP
	alone   bool // it has answered since TCP was lost

	rings
}

func (s *Session) newLink(l Link) *link {
	return &link{Link: l, sizes: l.Sizes(), receives: FirstCredits, peerReceives: FirstCredits}
}

func (l *link) credits() uint64 { return l.peerReceives - (l.sent - l.peerSeen) }

// open reports whether any frame may be sent. The last credit is kept for a frame
// that returns credits, so the two ends can never both be left with none.
func (l *link) open() bool { return l.credits() > 1 && l.Ready() }

func (l *link) heard() { l.silence, l.verdict = 0, 0 }

func (s *Session) closeLink() {
	if s.link != nil {
		s.link.Close()
		s.closeRing()
		s.config.Budget.give((s.link.receives - FirstCredits) * FrameSize)
		s.link = nil
		for q, i := &s.tx.segments, s.tx.segments.Head(); i < q.Tail(); i++ {
			q.At(i).trailer = 0
		}
	}
}

func (s *Session) sendOnLink(f *frame, payload []byte) {
	block := s.config.Pool.Get(FrameSize)
	n := s.putOnLink(block.Bytes, f)
	s.link.Send(block, n+copy(block.Bytes[n:], payload))
}

// putOnLink spends a credit on f, writes its header to b, and returns the size.
func (s *Session) putOnLink(b []byte, f *frame) int {
	l := s.link
	l.sent, l.unsettled = l.sent+1, l.unsettled+1
	f.flags |= flagLink
	if f.kind != kindAck || l.probeOwed || s.rx.limit != s.rx.toldLimit || s.tx.hungry && !s.tx.toldHungry || s.tx.yielding {
		f.flags |= flagAnswer
		l.lastQuestion = l.sent
	}
	if f.kind != kindAck && l.credits() <= 1 {
		f.flags |= flagStarved
	}
	f.seen, l.toldSeen, l.answerOwed, l.probeOwed = uint16(l.seen), l.seen, false, false
	s.stamp(f)
	return s.config.out.put(b, f)
}

func (s *Session) flushLink() {
	l, before := s.link, s.link.sent
	if l.state == linkUp {
		for s.sendNotice() || s.sendSegment() {
		}
		if s.link == nil {
			return
		}
	}
	returned := l.seen - l.toldSeen
	due := l.probeOwed || returned >= l.receives/2 || l.state == linkUp && s.rx.due() ||
		l.settleOwed && l.sent == before
	if due && (l.open() || l.credits() == 1 && returned > 0 && l.Ready()) {
		s.sendOnLink(&frame{}, nil)
	}
	settle := l.sent != before && (l.settleOwed || l.eager > 0 || l.unsettled >= settleEvery || l.state != linkUp || !l.Ready())
	if l.Flush(settle); settle {
		l.unsettled, l.settleOwed, l.eager = 0, false, max(l.eager-1, 0)
	}
}

// sendNotice sends the next frame that is about the link itself, and reports whether there was one.
func (s *Session) sendNotice() bool {
	l, c := s.link, &s.control
	switch {
	case l == nil || !l.ringSpent && !l.ringOwed && !l.starved && !c.doorOwed || !l.open():
		return false
	case l.ringSpent:
		l.ringSpent = false
		s.sendOnLink(&frame{kind: kindRingDone}, nil)
	case l.ringOwed:
		s.offerRing()
	case c.doorOwed:
		c.doorOwed = false
		s.sendOnLink(&frame{kind: kindDoor, where: uint32(c.door)}, nil)
	default:
		l.starved = false
		if l.receives < uint64(l.sizes.Credits) && s.config.Budget.take(l.receives*FrameSize, 0, forCredits) {
			l.AddReceives()
			l.receives *= 2
			s.sendOnLink(&frame{kind: kindCredits, where: uint32(l.receives)}, nil)
		}
	}
	return true
}

// sendSegment sends the next segment in the way that suits its size, and reports
// whether there may be more to do.
func (s *Session) sendSegment() bool {
	l, g := s.link, s.tx.at(s.tx.cursor)
	switch {
	case l == nil || g == nil:
		return false
	case !l.open():
		s.stall()
		return false
	case g.isEnd():
		f := s.take(g, kindEnd, &s.tx.cursor)
		s.sendOnLink(&f, nil)
	case g.length <= FrameSize-s.config.out.headerSize():
		f := s.take(g, kindData, &s.tx.cursor)
		s.sendOnLink(&f, g.block.Bytes[:g.length])
		s.Counters.Sends++
	default:
		return s.writeSegment(g)
	}
	return true
}

// Backlogged reports whether something waits for the link's next completion, and
// not only for a tick.
func (s *Session) Backlogged() bool {
	l := s.link
	return l != nil && (l.state == linkProbing || s.closing || s.control.lost != nil || s.Up() && s.tx.at(s.tx.cursor) != nil || s.rx.due())
}

// LinkFrame takes a message that the link received. It keeps nothing of b. The
// driver posts the receive again before it next calls Flush.
func (s *Session) LinkFrame(b []byte) {
	l := s.link
	var f frame
	intact := s.config.in.get(b, &f) && f.serial > l.serial && f.flags&flagLink != 0
	payload := b[min(len(b), s.config.in.headerSize()):]
	if !intact || f.kind == kindData && len(payload) != int(f.length) {
		s.Counters.Damaged++
		s.LinkFailed(errDamaged)
		return
	}
	returned := uint64(f.seen - uint16(l.peerSeen))
	if returned > l.sent-l.peerSeen {
		s.violation("it returned %d credits of %d", returned, l.sent-l.peerSeen)
		return
	}
	if returned > 0 || f.ack > s.tx.acked || s.control.lost != nil {
		l.heard()
	}
	l.serial, l.seen, l.peerSeen = f.serial, l.seen+1, l.peerSeen+returned
	if s.control.lost != nil && !l.probeOwed && l.peerSeen >= l.lastQuestion {
		l.alone = true
	}
	l.answerOwed, l.starved = l.answerOwed || f.flags&flagAnswer != 0, l.starved || f.flags&flagStarved != 0
	if !s.handleAck(&f) {
		return
	}
	if l.state != linkUp && l.peerSeen == 0 {
		l.probeOwed = true
		return
	}
	if l.state != linkUp {
		s.linkProved()
	}
	s.handleLinkFrame(&f, payload)
}

func (s *Session) handleLinkFrame(f *frame, payload []byte) {
	switch f.kind {
	case kindAck:
	case kindData, kindWritten, kindEnd:
		if s.admit(f) {
			s.handleLinkSegment(f, payload)
		}
	case kindBye:
		s.handleBye(f)
	case kindRingWanted, kindRingDone:
		s.closeRing()
		s.link.ringOwed = f.kind == kindRingWanted
	case kindRing:
		s.handleRing(f)
	case kindCredits:
		s.link.peerReceives = min(max(uint64(f.where), s.link.peerReceives), MaxCredits)
	case kindDoor:
		s.handleDoor(f)
	default:
		s.violation("it sent a frame of type %d by RDMA", f.kind)
	}
}

func (s *Session) tickLink() {
	if s.link != nil {
		s.link.settleOwed = s.link.unsettled > 0
		s.watchLink()
	}
}

func (s *Session) expose(size int) *Region {
	region, err := s.link.Expose(size)
	if err != nil {
		s.LinkFailed(fmt.Errorf("registering %d bytes: %w", size, err))
	}
	return region
}
