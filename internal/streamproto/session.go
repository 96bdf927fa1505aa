package streamproto

import (
	"fmt"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/slab"
)

// TickInterval is the step of a busy session's clock. Waits on the peer are
// counted in ticks, so that time which this process spent descheduled is not
// held against it.
const TickInterval = 20 * time.Millisecond

const (
	// endTicks is how long Close waits when only the end of the stream is
	// unacknowledged. The farewell repeats it, so nothing is lost by leaving.
	endTicks = 12
	// earlyWindow is the most that a peer may send before Accepted is called.
	earlyWindow = 128 << 10
)

// Host is what a session needs from its driver. No method may call back.
type Host interface {
	Now() rdma.Time
	// Jitter returns a random duration below limit.
	Jitter(limit time.Duration) time.Duration
	// Offer starts to make the dialler's end of a link, on one of its
	// candidate devices. LinkDescribed or LinkFailed follows.
	Offer(candidate int) Link
	// Answer starts to make the listener's end and to connect it.
	// LinkDescribed and LinkConnected follow, or LinkFailed.
	Answer(offer []byte) Link
	// PathChanged reports that the link came up (nil), or why it was given up.
	PathChanged(cause error)
}

// Config is what a session is made with.
type Config struct {
	Terms
	Host       Host
	Pool       *slab.Pool
	Candidates int           // how many devices the dialler can offer, at most 64
	Patience   time.Duration // how long the only carrier may be down or silent
	Linger     time.Duration // how long Close waits without progress
	Backoff    time.Duration // the first pause before a link is tried again
}

// Counters count what has happened to a session. Package stream describes them.
type Counters struct {
	BytesSent, BytesReceived, BytesResent, BytesByTCP uint64
	Sends, Writes, Reads                              uint64
	CreditStalls, Damaged, Failovers, Returns         uint64
}

// Session is one end of a stream.
type Session struct {
	Counters Counters

	config  Config
	window  uint64
	serial  uint64
	tx      sender
	rx      receiver
	control control
	path    path
	link    *link // nil while there is none

	active  bool // something has happened since the last tick
	closing bool
	waited  int   // ticks since Close without progress
	err     error // why the session ended; nil while it runs
	orderly bool  // it ended by either end's Close
}

// New returns a session. A dialler's starts to look for a link at its first Flush.
func New(config Config) *Session {
	s := &Session{config: config, window: uint64(config.Window), active: true}
	if config.NoLinks {
		s.config.Candidates = 0
	}
	s.rx.room = min(s.window, earlyWindow)
	s.rx.toldLimit, s.tx.limit = s.rx.room, s.rx.room
	s.path = path{downSince: config.Host.Now(), retryAt: rdma.Never, due: config.Dialer}
	return s
}

// Accepted opens the whole window, once a program has the connection.
func (s *Session) Accepted() { s.rx.room, s.active = s.window, true }

// Err returns why the session ended, or nil while it runs.
func (s *Session) Err() error { return s.err }

// Failure is Err, unless the session ended by either end's Close.
func (s *Session) Failure() error {
	if s.orderly {
		return nil
	}
	return s.err
}

// Close ends both directions. The session runs on until the peer has all that
// was written, or that proves impossible; CloseErr then tells which.
func (s *Session) Close() {
	s.CloseWrite()
	s.closing = true
	s.rx.discard()
	// A ping makes the peer look at its link now rather than at its next tick.
	s.control.pingOwed = s.Up()
}

// Abort ends the session at once. The peer gets an error, not an end of file.
func (s *Session) Abort() {
	s.rx.discard()
	s.leave(fmt.Errorf("%w: this end aborted it", ErrCut), false)
}

// CloseErr returns what the peer of an ended session may lack, or nil.
func (s *Session) CloseErr() error {
	switch {
	case s.tx.acked < s.tx.end:
		return fmt.Errorf("%w; the last %d bytes may not have arrived", s.err, s.tx.end-s.tx.acked)
	case s.tx.acked == s.tx.end:
		return s.Failure()
	}
	return nil
}

// leave ends the session and tells the peer.
func (s *Session) leave(cause error, clean bool) {
	if s.err != nil {
		return
	}
	bye := frame{kind: kindBye, offset: s.tx.end}
	if s.orderly = clean; clean {
		bye.flags = flagClean
	}
	if s.control.lost == nil {
		s.control.bye = &bye
	} else if s.Up() && s.link.credits() > 0 && s.link.Ready() {
		s.sendOnLink(&bye, nil)
		s.link.Flush(true)
	}
	s.end(cause)
}

// end frees all that the session holds of the pool. What has arrived can still be read.
func (s *Session) end(cause error) {
	if s.err != nil {
		return
	}
	s.err = cause
	s.tx.discard()
	s.rx.moveToHeap()
	s.closeLink()
}

func (s *Session) handleBye(f *frame) {
	if f.flags&flagClean == 0 {
		s.end(fmt.Errorf("%w: the peer aborted it", ErrCut))
		return
	}
	s.rx.ended = s.rx.ended || f.offset == s.rx.received
	s.orderly = s.rx.ended
	s.end(fmt.Errorf("%w: the peer closed it", ErrCut))
}

// violation ends a session whose peer sent an intact frame that breaks the rules.
func (s *Session) violation(format string, args ...any) {
	s.leave(fmt.Errorf("%w: %w: %s", ErrCut, ErrProtocol, fmt.Sprintf(format, args...)), false)
}

// stamp fills in the fields that every frame has. Only a frame on the carrier
// in force counts as telling the peer, since the other carrier may be dead.
func (s *Session) stamp(f *frame) {
	s.serial++
	f.serial, f.ack, f.limit = s.serial, s.rx.ack(), s.rx.limit()
	if (f.flags&flagLink != 0) == s.Up() {
		s.rx.toldAck, s.rx.toldLimit, s.rx.untold, s.rx.urgent = f.ack, f.limit, 0, false
	}
}

// Flush posts to the link all that it can take.
func (s *Session) Flush() {
	if s.closing && s.tx.acked > s.tx.end {
		s.leave(errClosed, true)
	}
	if s.path.due && s.err == nil {
		s.offer()
	}
	if s.link != nil && s.link.state >= linkProbing {
		s.flushLink()
	}
}

// Busy reports whether Tick is wanted within TickInterval.
func (s *Session) Busy() bool {
	return s.err == nil && (s.active || s.closing || s.control.junk > 0 || s.rx.stale() || s.awaitsLink() ||
		s.link != nil && s.link.unsettled > 0)
}

// Deadline returns when a session that is not Busy next needs Tick.
func (s *Session) Deadline() rdma.Time {
	if s.err != nil {
		return rdma.Never
	}
	deadline := min(s.retryTime(), s.outageDeadline())
	if s.link != nil {
		deadline = min(deadline, s.link.sweepAt)
	}
	return deadline
}

// Tick does what depends on time. The driver first hands over what has arrived.
func (s *Session) Tick() {
	if s.err != nil {
		return
	}
	now := s.config.Host.Now()
	s.active = false
	s.rx.urgent = s.rx.urgent || s.rx.stale() || s.link != nil && s.link.answerOwed
	s.control.tick()
	s.tickLink(now)
	s.tickPath(now)
	if s.closing {
		s.tickClose()
	}
}

func (s *Session) tickClose() {
	s.waited++
	switch {
	case s.tx.acked == s.tx.end && s.waited > endTicks && s.control.lost == nil:
		s.leave(errClosed, true)
	case time.Duration(s.waited)*TickInterval > s.config.Linger:
		s.leave(fmt.Errorf("%w: the peer took nothing for %v", ErrCut, s.config.Linger), false)
	}
}
