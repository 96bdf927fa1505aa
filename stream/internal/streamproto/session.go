package streamproto

import (
	"cmp"
	"fmt"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/stream/internal/slab"
)

// TickInterval is the step of a busy session's clock. Waits on the peer are
// counted in ticks, so that time which this process spent descheduled is not
// held against it.
const TickInterval = 20 * time.Millisecond

const (
	// endTicks is how long Close waits when only the end of the stream is
	// unacknowledged. The farewell repeats it, so nothing is lost by leaving.
	endTicks = 12
	// sweepInterval is how long a ring or a window lies unused before it is given back.
	sweepInterval = time.Second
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
	// ControlSent reports whether all that PullControl gave has left this host.
	ControlSent() bool
	// PathChanged reports that the link came up (nil), or why it was given up.
	PathChanged(cause error)
}

// Config is what a session is made with.
type Config struct {
	Terms
	Host       Host
	Pool       *slab.Pool
	Budget     *Budget
	RoundTrip  time.Duration // of the network when idle; zero if unknown
	Candidates int           // how many devices the dialler can offer, at most 64
	Patience   time.Duration // how long the only carrier may be down or silent
	Linger     time.Duration // how long Close waits without progress
	Backoff    time.Duration // the first pause before a link is tried again
}

// Counters count what has happened to a session. Package stream describes them.
type Counters struct {
	BytesSent, BytesReceived, BytesResent, BytesByTCP uint64
	Sends, Writes                                     uint64
	CreditStalls, Damaged, Failovers, Returns         uint64
}

// Session is one end of a stream.
type Session struct {
	Counters Counters

	config    Config
	maxWindow uint64
	serial    uint64 // of this end's last frame
	newest    uint64 // of the peer's, by either carrier
	tx        sender
	rx        receiver
	control   control
	path      path
	link      *link // nil while there is none
	trailer   [sealedSize]byte

	sweepAt     rdma.Time
	readAtSweep uint64

	active  bool // something has happened since the last tick
	closing bool // by Close or Abort
	aborted bool
	waited  int   // ticks since Close without progress
	err     error // why the session ended; nil while it runs
	orderly bool  // it ended by either end's Close
}

// New returns a session. A dialler's starts to look for a link at its first Flush.
func New(config Config) *Session {
	s := &Session{config: config, maxWindow: uint64(config.Window), active: true, sweepAt: rdma.Never}
	if config.NoLinks {
		s.config.Candidates = 0
	}
	s.rx.grant = grant{limit: MinWindow, room: MinWindow, ceiling: min(s.maxWindow, earlyWindow)}
	s.rx.toldLimit, s.tx.allowance = MinWindow, allowance{limit: MinWindow, keep: MinWindow}
	s.path = path{downSince: config.Host.Now(), retryAt: rdma.Never, due: config.Dialer}
	return s
}

// Accepted lets the window grow in full, once a program has the connection.
func (s *Session) Accepted() { s.rx.ceiling, s.active = s.maxWindow, true }

// Err returns why the session ended, or nil while it runs.
func (s *Session) Err() error { return s.err }

// Failure is Err, unless the session ended by either end's Close. It reports an Abort at once.
func (s *Session) Failure() error {
	if s.aborted {
		return errAborted
	}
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
}

// Abort ends both directions, so that the peer gets an error and not an end of file.
// As after Close, the session runs on until the peer has what was written.
func (s *Session) Abort() {
	s.rx.discard()
	if s.err == nil {
		s.tx.shut, s.closing, s.aborted = true, true, true
		s.control.pingOwed = s.control.pingOwed || s.Up() && s.tx.acked < s.tx.end // see poke
	}
}

// Aborted reports whether Abort was called while the session ran.
func (s *Session) Aborted() bool { return s.aborted }

// CloseErr returns what the peer of an ended or aborted session may lack, or nil.
func (s *Session) CloseErr() error {
	switch {
	case s.tx.acked < s.tx.end:
		return fmt.Errorf("%w; the last %d bytes may not have arrived", cmp.Or(s.Failure(), s.err), s.tx.end-s.tx.acked)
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
	s.closeWindows()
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
	f.serial, f.ack, f.limit, f.window = s.serial, s.rx.ack(), s.rx.limit, uint32(s.rx.window())
	f.flags |= s.windowFlags()
	if (f.flags&flagLink != 0) == s.Up() {
		s.rx.toldAck, s.rx.toldLimit, s.rx.untold, s.rx.urgent = f.ack, f.limit, 0, false
		s.tx.toldHungry = s.tx.hungry
	}
}

// Flush posts to the link all that it can take.
func (s *Session) Flush() {
	if s.aborted && s.tx.acked >= s.tx.end {
		s.leave(errAborted, false)
	} else if s.closing && s.Delivered() {
		s.leave(errClosed, true)
	}
	if s.rx.hungry && s.err == nil {
		s.growWindow()
	}
	if s.path.due && s.err == nil && s.control.lost == nil {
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
	deadline := min(s.retryTime(), s.outageDeadline(), s.sweepAt)
	if s.control.lost != nil && s.link == nil {
		deadline = min(deadline, s.control.giveUpAt)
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
	s.sweep(now)
	s.tickLink()
	s.tickPath(now)
	s.checkCarriers()
	if s.closing {
		s.tickClose()
	}
}

// sweep gives back idle memory. A session that holds none has no timer.
func (s *Session) sweep(now rdma.Time) {
	l := s.link
	if now >= s.sweepAt {
		s.sweepAt = rdma.Never
		if s.sweepWindows(); l != nil {
			s.sweepRing()
			l.probeOwed = l.probeOwed || l.alone // it has no TCP keepalive any more
		}
	}
	if s.sweepAt == rdma.Never && (s.shrinkable() || l != nil && (l.ringSize > 0 || l.alone)) {
		s.sweepAt = now.Add(sweepInterval)
	}
}

// roundTripTicks returns how many ticks so many round trips take.
func (s *Session) roundTripTicks(trips int) int {
	return trips * int(s.config.RoundTrip) / int(TickInterval)
}

func (s *Session) tickClose() {
	s.waited++
	switch {
	case s.tx.acked == s.tx.end && !s.aborted && s.waited > endTicks && s.control.lost == nil:
		s.leave(errClosed, true)
	case time.Duration(s.waited)*TickInterval > s.config.Linger:
		s.leave(fmt.Errorf("%w: the peer took nothing for %v", ErrCut, s.config.Linger), false)
	}
}
