package stream

import (
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"syscall"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/streamproto"
)

// partingTime is how long an ended stream's socket is kept, for the farewell to
// be written and the peer to close. Closing with input unread would send a reset,
// which can overtake the farewell.
const partingTime = 2 * time.Second

// control is the TCP connection.
type control struct {
	tcp      *net.TCPConn
	socket   socket
	writing  bool      // a goroutine is blocked writing
	parting  bool      // the session has ended
	finished bool      // and the kernel has the last of its output
	checkAt  rdma.Time // when to see that what was written has been acknowledged
	failure  error     // why checkControl gave up
}

var batches = sync.Pool{New: func() any { return new(streamproto.Batch) }}

// readControl runs until TCP ends, and then closes it.
func (c *Conn) readControl(buffer []byte) {
	defer c.control.tcp.Close()
	for buffer != nil {
		n, err := c.control.tcp.Read(buffer)
		c.do(func() {
			c.session.ControlRead(n)
			buffer = c.session.ControlBuffer()
			c.poll() // a ping asks about the link
			if err != nil {
				c.controlFailed(err)
				buffer = nil
			}
		})
	}
}

func (c *Conn) controlFailed(err error) {
	if c.control.failure != nil || errors.Is(err, syscall.ETIMEDOUT) {
		c.session.ControlTimedOut(c.explain(err))
	} else {
		c.session.ControlLost(c.explain(err))
	}
}

func (c *Conn) explain(err error) error {
	if op, ok := errors.AsType[*net.OpError](err); ok {
		err = op.Err
	}
	switch {
	case c.control.failure != nil:
		return c.control.failure
	case errors.Is(err, io.EOF):
		return rdma.Errorf(io.ErrUnexpectedEOF, "the peer went away without closing it")
	}
	return fmt.Errorf("lost the peer: %w", err)
}

// writeControl needs c.mu, and never blocks. Errors are left for the reader to find.
func (c *Conn) writeControl() {
	t := &c.control
	for !t.writing && c.session.WantsControl() {
		batch := batches.Get().(*streamproto.Batch)
		c.session.PullControl(batch)
		if t.checkAt == rdma.Never {
			t.checkAt = now().Add(c.settings.KeepAlive / 8)
		}
		if rest := skip(batch.Buffers, t.socket.tryWrite(t.tcp, batch.Buffers)); len(rest) > 0 {
			t.writing = true
			go c.writeRest(batch, rest)
			break
		}
		batch.Release()
		batches.Put(batch)
	}
	if !t.finished && c.session.Err() != nil {
		c.part()
	}
}

func skip(buffers [][]byte, n int) [][]byte {
	for len(buffers) > 0 && n >= len(buffers[0]) {
		n, buffers = n-len(buffers[0]), buffers[1:]
	}
	if len(buffers) > 0 {
		buffers[0] = buffers[0][n:]
	}
	return buffers
}

func (c *Conn) writeRest(batch *streamproto.Batch, rest net.Buffers) {
	_, _ = rest.WriteTo(c.control.tcp)
	c.mu.Lock()
	defer c.leave()
	batch.Release()
	batches.Put(batch)
	c.control.writing = false
}

// part winds up after the session has ended. The socket may be closed already.
func (c *Conn) part() {
	t := &c.control
	if !t.parting {
		t.parting = true
		_ = t.tcp.SetDeadline(time.Now().Add(partingTime))
		c.timer.Stop()
		streams.remove(c)
		published.end(c)
		close(c.done)
		c.wake()
	}
	if !t.writing {
		t.finished = true
		_ = t.tcp.CloseWrite()
		c.rouse()
	}
}

// checkControl does for a connection with output what keepalive does for an idle
// one. TCP_USER_TIMEOUT would, but it also cuts off a peer that is only stopped.
func (c *Conn) checkControl() {
	t := &c.control
	if now() < t.checkAt {
		return
	}
	t.checkAt = rdma.Never
	switch pending, silence := unanswered(t.tcp); {
	case silence > c.settings.KeepAlive*2/3:
		t.failure = fmt.Errorf("the peer's host has not answered for %v", silence)
		_ = t.tcp.SetReadDeadline(longAgo) // the reader reports it
	case pending:
		t.checkAt = now().Add(c.settings.KeepAlive / 8)
	}
}
