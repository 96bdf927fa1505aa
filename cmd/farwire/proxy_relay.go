package main

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"syscall"
	"time"

	"github.com/farwire/farwire/stream"
)

const (
	// lastWordsTime is how long a program has to take what its peer sent before it
	// stopped listening. Plain TCP would give it no time at all.
	lastWordsTime = 30 * time.Second
	// resetWait is how long an end of file is held back for a Write that may have met a reset.
	resetWait = time.Second
)

// proxyEnd is a stream or a TCP connection. Its errors are [*net.OpError] values, and
// neither Close nor Abort overtakes what has been written.
type proxyEnd interface {
	io.ReadWriteCloser
	CloseWrite() error
	Abort()
}

// ending is how one direction of a relay has ended.
type ending struct {
	from proxyEnd
	err  error // nil for an end of file
}

// relayEnds copies both ways, passes on how each way ends, and closes both ends.
func relayEnds(a, b proxyEnd) error {
	endings := make(chan ending, 2)
	go forward(a, b, endings)
	go forward(b, a, endings)
	err := awaitEndings(endings)
	for _, end := range []proxyEnd{a, b} {
		if err != nil {
			end.Abort()
		} else if closeErr := end.Close(); closeErr != nil {
			// A stream whose peer has closed in good order may still refuse the rest of an upload.
			if conn, ok := end.(*stream.Conn); !ok || conn.Err() != nil {
				err = closeErr
			}
		}
	}
	return err
}

func forward(from, to proxyEnd, endings chan<- ending) {
	_, err := io.Copy(to, from)
	if err == nil {
		_ = to.CloseWrite() // a failure shows in the other direction
	}
	endings <- ending{from, err}
	// A program that is still writing may not read its answer until it has finished.
	if err != nil {
		_, _ = io.Copy(io.Discard, from)
	}
}

// awaitEndings returns when nothing more is to be passed on, with the failure if there was one.
func awaitEndings(endings <-chan ending) error {
	var finished *stream.Conn // it has nothing more to give, and can end without being read
	var gone <-chan struct{}
	var timeUp <-chan time.Time
	var refusal error
	for range 2 {
		select {
		case e := <-endings:
			if op, ok := errors.AsType[*net.OpError](e.err); ok && op.Op == "read" {
				return e.err
			}
			if e.err != nil && refusal != nil { // neither program listens any more
				return refusal
			} else if e.err != nil {
				refusal, timeUp = e.err, time.After(lastWordsTime)
			} else if conn, ok := e.from.(*stream.Conn); ok {
				finished, gone = conn, conn.Done()
			}
		case <-gone:
			return finished.Err()
		case <-timeUp:
			return refusal
		}
	}
	return nil
}

// tcpSocket is a [*net.TCPConn], or a plain client of a stream listener.
type tcpSocket interface {
	net.Conn
	syscall.Conn
	CloseWrite() error
	SetLinger(seconds int) error
}

// tcpEnd is the connection to a program.
type tcpEnd struct {
	ctx     context.Context // ends all waiting
	tcp     tcpSocket
	writing chan struct{} // a lock for a Write and for reset, which Read can give up on
	reset   error
}

func newTCPEnd(ctx context.Context, tcp tcpSocket) *tcpEnd {
	// Until the orderly end, even this process's death must give the program a reset.
	_ = tcp.SetLinger(0)
	return &tcpEnd{ctx: ctx, tcp: tcp, writing: make(chan struct{}, 1)}
}

func (e *tcpEnd) Write(p []byte) (int, error) {
	e.writing <- struct{}{}
	defer func() { <-e.writing }()
	n, err := e.tcp.Write(p)
	if errors.Is(err, syscall.ECONNRESET) { // after a true end of file it is EPIPE
		e.reset = &net.OpError{Op: "read", Net: "tcp", Source: e.tcp.LocalAddr(), Addr: e.tcp.RemoteAddr(), Err: syscall.ECONNRESET}
	}
	return n, err
}

// Read shows a reset even if Write met it first. The kernel reports a reset once, and
// after that a read gives an end of file.
func (e *tcpEnd) Read(p []byte) (int, error) {
	n, err := e.tcp.Read(p)
	if !errors.Is(err, io.EOF) {
		return n, err
	}
	select {
	case e.writing <- struct{}{}:
		defer func() { <-e.writing }()
		return n, cmp.Or(e.reset, err)
	case <-time.After(resetWait): // a Write that is still blocked has met no reset
		return n, err
	}
}

func (e *tcpEnd) CloseWrite() error { return e.tcp.CloseWrite() }

// Close too sends a reset, if the program has written more than was read.
func (e *tcpEnd) Close() error {
	e.awaitDelivery()
	return errors.Join(e.tcp.SetLinger(-1), e.tcp.Close())
}

func (e *tcpEnd) Abort() {
	e.awaitDelivery()
	reset(e.tcp)
}

// awaitDelivery waits until the program's host holds what was written. A reset drops the rest.
func (e *tcpEnd) awaitDelivery() {
	ctx, cancel := context.WithTimeout(e.ctx, lastWordsTime)
	defer cancel()
	for pause := 100 * time.Microsecond; undelivered(e.tcp, pause); pause = min(2*pause, 100*time.Millisecond) {
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return
		}
	}
}

func reset(tcp tcpSocket) { _, _ = tcp.SetLinger(0), tcp.Close() }
