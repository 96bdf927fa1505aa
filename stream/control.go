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
	"github.com/farwire/farwire/stream/internal/streamproto"
)

const (
	// partingTime is how long an ended stream's socket is kept, for the farewell to
	// be written and the peer to close. Closing with input unread would send a reset,
	// which can overtake the farewell.
	partingTime = 2 * time.Second
	// checkInterval is how often a connection with output is asked whether that gets through.
	checkInterval = 250 * time.Millisecond
)

// leg is a TCP connection. A stream has one at a time; rejoin.go replaces it.
type leg struct {
	tcp    *net.TCPConn
	socket socket
	reader sync.WaitGroup

	writing bool      // a goroutine waits for the socket
	broken  bool      // a write has failed
	proved  bool      // the peer is known to use it
	stalled bool      // the peer's host is ignoring output
	retired bool      // another is taking its place
	checkAt rdma.Time // when to see that what was written has been acknowledged
	failure error     // why checkLeg gave up
}

var batches = sync.Pool{New: func() any { return new(streamproto.Batch) }}

// useLeg needs c.mu.
func (c *Conn) useLeg(tcp *net.TCPConn, proved bool) {
	t, buffer := &leg{tcp: tcp, proved: proved, checkAt: rdma.Never}, c.session.ControlBuffer()
	c.leg = t
	t.reader.Go(func() { c.readLeg(t, buffer) })
}

// readLeg runs until the connection ends or is retired.
func (c *Conn) readLeg(t *leg, buffer []byte) {
	for buffer != nil {
		n, err := t.tcp.Read(buffer)
		c.do(func() {
			if n > 0 && !t.retired {
				t.proved = true
				c.closeOldLegs()
			}
			c.session.ControlRead(n)
			buffer = c.session.ControlBuffer()
			c.poll() // a ping asks about the link
			if err != nil {
				c.legFailed(t, err)
				buffer = nil
			}
		})
	}
}

func (c *Conn) legFailed(t *leg, err error) {
	if t.retired {
		return
	}
	t.checkAt = rdma.Never
	// A connection that has been through an outage may be reset by a peer that lives.
	if t.failure != nil || t.stalled || !t.proved || isSilence(err) || readTCPState(t.tcp).silence > 0 {
		c.session.ControlTimedOut(t.explain(err))
	} else {
		c.session.ControlLost(t.explain(err))
	}
	if t.stalled = false; t.failure != nil && c.session.Err() == nil {
		c.retire(t) // to close it would tell the peer that this end has gone
	} else {
		_ = t.tcp.Close() // err says more
	}
}

// isSilence reports whether TCP gave up by itself. It then names the last ICMP error, if there was one.
func isSilence(err error) bool {
	return errors.Is(err, syscall.ETIMEDOUT) || errors.Is(err, syscall.EHOSTUNREACH) || errors.Is(err, syscall.ENETUNREACH)
}

func (t *leg) explain(err error) error {
	if op, ok := errors.AsType[*net.OpError](err); ok {
		err = op.Err
	}
	switch {
	case t.failure != nil:
		return t.failure
	case errors.Is(err, io.EOF):
		return rdma.Errorf(io.ErrUnexpectedEOF, "the peer went away without closing it")
	}
	return fmt.Errorf("lost the peer: %w", err)
}

// writeLeg needs c.mu, and never blocks. Errors are left for the reader to find.
func (c *Conn) writeLeg() {
	t := c.leg
	for !t.writing && c.session.WantsControl() {
		batch := batches.Get().(*streamproto.Batch)
		if c.session.PullControl(batch); c.departing {
			c.wake()
		}
		if t.checkAt == rdma.Never {
			t.checkAt = now().Add(checkInterval)
		}
		if rest := skip(batch.Buffers, t.socket.tryWrite(t.tcp, batch.Buffers)); len(rest) > 0 {
			t.writing = true
			go c.writeRest(t, batch, rest)
			break
		}
		batch.Release()
		batches.Put(batch)
	}
	if !c.finished && c.session.Err() != nil {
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

func (c *Conn) writeRest(t *leg, batch *streamproto.Batch, rest net.Buffers) {
	_, err := rest.WriteTo(t.tcp)
	c.do(func() {
		batch.Release()
		batches.Put(batch)
		t.writing, t.broken = false, t.broken || err != nil
	})
}

// ControlSent asks for more than that the kernel has the output. Once the process has
// gone, the peer's next acknowledgement brings a reset, which drops what is unsent.
func (h *host) ControlSent() bool {
	c, t := (*Conn)(h), h.leg
	if t.writing || t.broken {
		return false
	}
	if t.socket.allSent(t.tcp) {
		return true
	}
	t.writing = true
	go func() {
		err := awaitSent(t.tcp)
		c.do(func() { t.writing, t.broken = false, err != nil })
	}()
	return false
}

// part winds up after the session has ended. The socket may be closed already.
func (c *Conn) part() {
	t := c.leg
	if !c.parting {
		c.parting = true
		if !t.retired {
			_ = t.tcp.SetDeadline(time.Now().Add(partingTime))
		}
		c.timer.Stop()
		c.closeOldLegs()
		streams.remove(c)
		published.end(c)
		c.markDone()
	}
	if !t.writing {
		c.finished = true
		_ = t.tcp.CloseWrite()
		c.rouse()
	}
}

// checkLeg does for a connection with output what keepalive does for an idle one.
// TCP_USER_TIMEOUT would, but it also cuts off a peer that is only stopped.
func (c *Conn) checkLeg() {
	t := c.leg
	if now() < t.checkAt {
		return
	}
	t.checkAt = rdma.Never
	state := readTCPState(t.tcp)
	if state.stalled != t.stalled {
		t.stalled = state.stalled
		retransmitEagerly(t.tcp, t.stalled)
	}
	switch {
	case state.silence > c.settings.KeepAlive*2/3:
		t.failure = fmt.Errorf("the peer's host has not answered for %v", state.silence)
		_ = t.tcp.SetReadDeadline(longAgo) // the reader reports it
	case state.pending:
		t.checkAt = now().Add(checkInterval)
	}
}

// tcpState is what the kernel knows of a connection. It is zero where the kernel does not say.
type tcpState struct {
	pending   bool          // the kernel holds output
	stalled   bool          // the peer's host has ignored that more than once
	silence   time.Duration // for how long it has ignored it
	lossy     bool          // something has had to be sent again
	roundTrip time.Duration // the shortest so far
}
