package streamproto

import (
	"fmt"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/slab"
)

// Link is one end of a reliable connected queue pair, with Credits receives of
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
	// Read is followed by LinkRead.
	Read(block *slab.Block, length int, from Remote)
	// Expose returns new memory that this link's peer alone can Write, or Read.
	Expose(size int, writable bool) (*Region, error)
	// Flush starts what has been posted. A failure is reported by LinkFailed later.
	// Unless it settles, the link may keep those requests until a later Flush does.
	Flush(settle bool)
	// Close stops the device from touching any block or region, and ends all reports.
	Close()
}

// Sizes suit a link's device.
type Sizes struct {
	Fetch   int // the shortest write that the receiver should Read
	Segment int // the longest segment, at most 256 KiB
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

// Credits returns how many receives each end of a link posts.
func Credits(window int) int { return max(16, window/(128<<10)) }

type linkState uint8

const (
	linkOpening linkState = iota
	linkDescribed
	linkConnecting
	linkProbing
	linkUp
)

// sweepInterval is how long a ring or an outbox lies unused before it is freed.
const sweepInterval = time.Second

// Each completion wakes the sender, so one for each frame would double the wake-ups of
// a conversation. Frames share one, unless a Write would keep too much memory meanwhile.
const (
	settleEvery = 8
	settleBytes = 32 << 10
)

// link is the protocol's state for one Link. An offset crosses it at most once.
type link struct {
	Link
	sizes  Sizes
	state  linkState
	serial uint64 // of the last frame; at first, of the peer's offer or answer

	// Frames are counted each way, and the counts serve as credits.
	receives       uint64
	sent, peerSeen uint64
	seen, toldSeen uint64
	lastQuestion   uint64 // the count of the last frame with flagAnswer
	answerOwed     bool
	probeOwed      bool
	unsettled      int  // frames since the last Flush that settled
	settleOwed     bool // even if that takes a frame of its own

	silence int  // ticks for which an answer has been owed
	verdict int  // the silence that condemns the link; zero until the peer answers by TCP
	alone   bool // it has answered since TCP was lost

	bulk
	sweepAt rdma.Time
}

func (s *Session) newLink(l Link) *link {
	return &link{Link: l, sizes: l.Sizes(), receives: uint64(Credits(s.config.Window)), sweepAt: rdma.Never}
}

func (l *link) credits() uint64 { return l.receives - (l.sent - l.peerSeen) }

// open reports whether any frame may be sent. The last credit is kept for a frame
// that returns credits, so the two ends can never both be left with none.
func (l *link) open() bool { return l.credits() > 1 && l.Ready() }

func (l *link) heard() { l.silence, l.verdict = 0, 0 }

func (s *Session) closeLink() {
	if s.link != nil {
		s.link.Close()
		s.closeBulk()
		s.link = nil
	}
}

func (s *Session) sendOnLink(f *frame, payload []byte) {
	l := s.link
	l.sent, l.unsettled = l.sent+1, l.unsettled+1
	f.flags |= flagLink
	if f.kind != kindAck || l.probeOwed || s.rx.limit() != s.rx.toldLimit {
		f.flags |= flagAnswer
		l.lastQuestion = l.sent
	}
	f.seen, l.toldSeen, l.answerOwed, l.probeOwed = uint16(l.seen), l.seen, false, false
	s.stamp(f)
	block := s.config.Pool.Get(FrameSize)
	n := s.config.out.put(block.Bytes, f)
	l.Send(block, n+copy(block.Bytes[n:], payload))
}

func (s *Session) flushLink() {
	l, before := s.link, s.link.sent
	if l.state == linkUp {
		s.fetch()
		for s.sendBulkNotice() || s.sendSegment() {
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
	settle := l.sent != before && (l.settleOwed || l.unsettled >= settleEvery || l.state != linkUp || !l.Ready())
	if l.Flush(settle); settle {
		l.unsettled, l.settleOwed = 0, false
	}
}

// sendSegment sends the next segment in the way that suits its size, and reports
// whether there may be more to do.
func (s *Session) sendSegment() bool {
	l, g := s.link, s.tx.unsent()
	switch {
	case l == nil || g == nil:
		return false
	case !l.open():
		s.stall()
		return false
	case g.isEnd():
		f := s.take(g, kindEnd)
		s.sendOnLink(&f, nil)
	case g.block == nil:
		f := s.take(g, kindFetch)
		f.where = uint32(g.where)
		s.sendOnLink(&f, nil)
		s.Counters.Reads++
	case g.length <= FrameSize-s.config.out.headerSize():
		f := s.take(g, kindData)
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
	return l != nil && (l.state == linkProbing || s.closing || s.tx.unsent() != nil || s.rx.due())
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
	if returned > 0 || f.ack > s.tx.acked {
		l.heard()
	}
	l.serial, l.seen, l.peerSeen = f.serial, l.seen+1, l.peerSeen+returned
	if s.control.lost != nil && !l.probeOwed && l.peerSeen >= l.lastQuestion {
		l.alone = true
	}
	l.answerOwed = l.answerOwed || f.flags&flagAnswer != 0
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
	case kindData, kindWritten, kindFetch, kindEnd:
		if s.admit(f) {
			s.handleLinkSegment(f, payload)
		}
	case kindBye:
		s.handleBye(f)
	case kindRingWanted, kindRing, kindRingDone, kindOutbox:
		s.handleBulkNotice(f)
	default:
		s.violation("it sent a frame of type %d by RDMA", f.kind)
	}
}

func (s *Session) tickLink(now rdma.Time) {
	if s.link == nil {
		return
	}
	s.link.settleOwed = s.link.unsettled > 0
	if l := s.link; now >= l.sweepAt {
		l.sweepAt = rdma.Never
		s.sweepBulk()
		l.probeOwed = l.probeOwed || l.alone // it has no TCP keepalive any more
	}
	if l := s.link; l.sweepAt == rdma.Never && (l.outbox != nil || l.peerRing != nil || l.alone) {
		l.sweepAt = now.Add(sweepInterval)
	}
	s.watchLink()
}

func (s *Session) expose(size int, writable bool) *Region {
	region, err := s.link.Expose(size, writable)
	if err != nil {
		s.LinkFailed(fmt.Errorf("registering %d bytes: %w", size, err))
	}
	return region
}
