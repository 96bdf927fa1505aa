package stream

import (
	"net"
	"os"
	"time"
)

const (
	// longWrite takes long enough to copy that a poll costs little beside it.
	longWrite = 16 << 10
	// A device does not say when it has sent something, only when that has been
	// acknowledged. So a Write that waits asks again, after a pause that doubles.
	firstNudge, lastNudge = 500 * time.Microsecond, 16 * time.Millisecond
)

// Write returns when p has left this process, so on a network that loses nothing it
// arrives even if the process then exits. It waits for the peer to have room, and not
// for an acknowledgement. The stream stays usable after a timeout, which takes
// exactly the bytes that it reports.
func (c *Conn) Write(p []byte) (int, error) {
	c.writeTurn.Lock()
	defer c.writeTurn.Unlock()
	c.mu.Lock()
	defer c.leave()
	for written := 0; ; {
		err := c.usable(&c.writeDeadline)
		if err == nil {
			err = c.session.WriteErr()
		}
		if err != nil || len(p) == 0 {
			return written, c.opError("write", err)
		}
		n := c.session.Write(p[written:])
		c.bulk, c.unanswered = len(p) >= longWrite, false
		switch {
		case n == 0:
			c.wait()
		case n >= longWrite:
			c.flush()
			c.poll()
		}
		if written += n; written == len(p) {
			return written, c.opError("write", c.awaitDeparture())
		}
	}
}

func (c *Conn) awaitDeparture() error {
	for pause := firstNudge; ; pause = min(2*pause, lastNudge) {
		if c.flush(); c.session.Departed() {
			return nil
		}
		if err := c.usable(&c.writeDeadline); err != nil {
			return err
		}
		if err := c.session.Err(); err != nil {
			return err
		}
		if c.departing, c.held = true, c.session.AwaitDeparture(); c.held && c.nudge == nil {
			c.nudge = time.AfterFunc(pause, func() { c.do(func() {}) })
		} else if c.held {
			c.nudge.Reset(pause)
		}
		if c.wait(); c.held {
			c.nudge.Stop()
		}
		c.departing, c.held = false, false
	}
}

// CloseWrite ends this direction: the peer reads [io.EOF] after what has been
// written. Reading goes on, and a later Write fails with [net.ErrClosed].
//
// Like Close, it waits until the peer's process holds all that was written, and after
// a nil result this process may exit. It waits for as long as the peer is alive. A write
// deadline that passes meanwhile ends the wait, as Abort does, and the data stays on its way.
func (c *Conn) CloseWrite() error {
	c.mu.Lock()
	defer c.leave()
	if c.closed {
		return c.opError("close", net.ErrClosed)
	}
	c.session.CloseWrite()
	for passed := c.writeDeadline.passed; !c.session.Delivered() && c.session.Err() == nil && c.session.Failure() == nil; c.wait() {
		if c.writeDeadline.passed && !passed {
			return c.opError("close", os.ErrDeadlineExceeded)
		}
	}
	return c.opError("close", c.session.CloseErr())
}
