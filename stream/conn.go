package stream

import (
	"io"
	"net"
	"os"
	"sync"
	"time"

	"github.com/farwire/farwire/stream/internal/streamproto"
)

// Conn is one end of a stream. Every method is safe for concurrent use.
type Conn struct {
	settings      *settings
	terms         streamproto.Terms
	local, remote *net.TCPAddr  // of the first leg
	roundTrip     time.Duration // of that leg; zero if unknown
	done          chan struct{}

	writeTurn sync.Mutex // keeps each Write's bytes together

	mu        sync.Mutex // guards the rest; drive.go has the rules
	session   *streamproto.Session
	link      *link // the session's, or nil
	leg       *leg
	rejoining rejoining

	closed   bool // by Close or Abort
	ended    bool // done is closed
	parting  bool // the session has ended
	finished bool // and the kernel has the last of its output

	readDeadline, writeDeadline deadline

	changed    sync.Cond
	changes    uint64      // counts calls of rouse
	sleepers   int         // goroutines that wait on changed
	bulk       bool        // the last Read or Write was long
	unanswered bool        // a Read has come since the last Write or wait
	driving    bool        // a goroutine waits on the link's CQ
	departing  bool        // a Write waits for its data to leave
	held       bool        // and it is the device that has it
	nudge      *time.Timer // wakes that Write
	timer      *time.Timer
	ticking    bool // the timer is at most one tick away

	job     func() // the next step in making a link
	working bool   // a goroutine runs jobs
}

var (
	_ net.Conn      = (*Conn)(nil)
	_ io.ReaderFrom = (*Conn)(nil)
	_ io.WriterTo   = (*Conn)(nil)
)

// newConn makes a stream of tcp. The dialler's has no listener.
func newConn(s *settings, tcp *net.TCPConn, terms *streamproto.Terms, listener *Listener) *Conn {
	c := &Conn{settings: s, terms: *terms, done: make(chan struct{}), ticking: true}
	c.local, c.remote, c.roundTrip = tcp.LocalAddr().(*net.TCPAddr), tcp.RemoteAddr().(*net.TCPAddr), readTCPState(tcp).roundTrip
	c.rejoining.listener = listener
	c.changed.L = &c.mu
	c.mu.Lock()
	c.session = streamproto.New(streamproto.Config{
		Terms: *terms, Host: (*host)(c), Pool: pool, Budget: budget, Candidates: len(c.candidates()),
		RoundTrip: c.roundTrip,
		Patience:  s.KeepAlive, Linger: s.Linger, Backoff: firstBackoff,
	})
	c.timer = time.AfterFunc(streamproto.TickInterval, c.tick)
	c.session.SetDrained(streams.add(c))
	published.begin(c)
	c.useLeg(tcp, true)
	c.leave()
	return c
}

func (c *Conn) accepted() { c.do(c.session.Accepted) }

func (c *Conn) opError(op string, err error) error {
	if err == nil || err == io.EOF { //nolint:errorlint // io.Reader promises io.EOF itself
		return err
	}
	return &net.OpError{Op: op, Net: network, Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: err}
}

// usable returns why a call with this deadline cannot go on, or nil.
func (c *Conn) usable(d *deadline) error {
	switch {
	case c.closed:
		return net.ErrClosed
	case d.passed:
		return os.ErrDeadlineExceeded
	}
	return nil
}

// Read returns [io.EOF] only when the peer has ended the stream and all of it has
// been read. Any other end gives the bytes that arrived, then [ErrCut].
func (c *Conn) Read(p []byte) (int, error) {
	c.mu.Lock()
	defer c.leave()
	if len(p) == 0 {
		return 0, c.opError("read", c.usable(&c.readDeadline))
	}
	if err := c.awaitData(); err != nil {
		return 0, c.opError("read", err)
	}
	return c.take(p), nil
}

func (c *Conn) take(p []byte) int {
	n := c.session.Read(p)
	c.bulk, c.unanswered = n >= longWrite, true
	return n
}

func (c *Conn) awaitData() error {
	for {
		if err := c.usable(&c.readDeadline); err != nil || c.session.Buffered() > 0 {
			return err
		}
		if err := c.session.ReadErr(); err != nil {
			return err
		}
		c.wait()
	}
}

// Close ends both directions, wakes blocked calls, and waits until the peer's
// process holds all that was written, whether or not its program has read it.
// After a nil result this process may exit. Close fails with [ErrCut] if the
// peer has gone, or acknowledges nothing for [Config.Linger]. Deadlines do not
// apply; Abort ends the wait.
func (c *Conn) Close() error {
	c.mu.Lock()
	defer c.leave()
	if c.closed {
		return c.opError("close", net.ErrClosed)
	}
	c.markClosed()
	for c.session.Close(); !c.finished && !c.session.Aborted(); {
		c.wait()
	}
	return c.opError("close", c.session.CloseErr())
}

// Abort closes the stream without waiting. The peer reads what was written and then
// gets [ErrCut], unless it already has the stream's end. Use it to pass on a failure,
// so that it cannot look like success.
func (c *Conn) Abort() {
	c.do(func() {
		c.markClosed()
		c.session.Abort()
		c.markDone()
	})
}

func (c *Conn) markClosed() {
	c.closed = true
	c.readDeadline.stop()
	c.writeDeadline.stop()
	c.wake()
}

func (c *Conn) markDone() {
	if !c.ended {
		c.ended = true
		close(c.done)
	}
	c.wake()
}

// Done returns a channel that is closed when the stream has ended in both
// directions: by either end's Close or Abort, or by a failure. What has arrived
// can still be read.
func (c *Conn) Done() <-chan struct{} { return c.done }

// Err returns an error that matches [ErrCut] once the stream has failed or been
// aborted. It is nil while the stream runs, and after an orderly Close by either end.
func (c *Conn) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.session.Failure()
}

// LocalAddr returns the [*net.TCPAddr] that the stream began on, whatever its path.
func (c *Conn) LocalAddr() net.Addr { return c.local }

// RemoteAddr returns the peer's [*net.TCPAddr].
func (c *Conn) RemoteAddr() net.Addr { return c.remote }

// SetDeadline sets the read and the write deadline, as [net.Conn] describes.
func (c *Conn) SetDeadline(t time.Time) error {
	if err := c.SetReadDeadline(t); err != nil {
		return err
	}
	return c.SetWriteDeadline(t)
}

// SetReadDeadline applies to Read and WriteTo, blocked or to come.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.setDeadline(&c.readDeadline, t) }

// SetWriteDeadline applies to Write and ReadFrom, blocked or to come.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.setDeadline(&c.writeDeadline, t) }

type deadline struct {
	at     time.Time
	passed bool
	timer  *time.Timer
}

func (c *Conn) setDeadline(d *deadline, t time.Time) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return c.opError("set", net.ErrClosed)
	}
	d.at = t
	c.checkDeadline(d)
	return nil
}

// checkDeadline marks d as passed, or has itself called when it will be.
func (c *Conn) checkDeadline(d *deadline) {
	var left time.Duration
	if !d.at.IsZero() {
		left = time.Until(d.at)
	}
	if d.passed = !d.at.IsZero() && left <= 0; d.passed {
		c.wake()
	}
	switch {
	case left <= 0 || c.closed:
		d.stop()
	case d.timer != nil:
		d.timer.Reset(left)
	default:
		d.timer = time.AfterFunc(left, func() {
			c.mu.Lock()
			defer c.mu.Unlock()
			c.checkDeadline(d)
		})
	}
}

func (d *deadline) stop() {
	if d.timer != nil {
		d.timer.Stop()
	}
}
