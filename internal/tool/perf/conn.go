package perf

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"time"
)

func init() { kinds[TCP] = kind{dial: dialTCP, accept: acceptTCP, carriesBytes: true} }

func dialTCP(ctx context.Context, s *session) (driver, error) {
	var port uint16
	if err := s.receive(&port, setupTimeout); err != nil {
		return nil, err
	}
	dialer := net.Dialer{Timeout: helloTimeout}
	conn, err := dialer.DialContext(ctx, "tcp", netip.AddrPortFrom(s.remoteIP(), port).String())
	if err != nil {
		return nil, err
	}
	return tcpDriver{newConnEnd(s, conn.(*net.TCPConn))}, nil
}

func acceptTCP(ctx context.Context, s *session) (responder, error) {
	listener, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(s.localIP(), 0)))
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	port := listener.Addr().(*net.TCPAddr).Port
	if err := errors.Join(listener.SetDeadline(time.Now().Add(setupTimeout)), s.send(port)); err != nil {
		return nil, err
	}
	conn, err := listener.AcceptTCP()
	if err != nil {
		return nil, err
	}
	return newConnEnd(s, conn), nil
}

type tcpDriver struct{ *connEnd }

func (tcpDriver) describe(r *Result) { r.Device, r.Mode, r.Wait = "tcp", "tcp", "sleep" }

// halfCloser is a connection whose two directions end separately.
type halfCloser interface {
	net.Conn
	CloseWrite() error
}

// connEnd runs either side of a test over a byte stream. A message is one write.
type connEnd struct {
	halfCloser
	layout
	test            Test
	pattern, landed []byte
}

func newConnEnd(s *session, conn halfCloser) *connEnd {
	e := &connEnd{halfCloser: conn, layout: newLayout(s.test), test: s.test}
	e.pattern, e.landed = make([]byte, e.sourceSize()), make([]byte, e.targetSize())
	fillPattern(e.pattern, s.seed)
	return e
}

func (e *connEnd) writeMessage(n uint64) error {
	_, err := e.Write(e.pattern[e.source(0, n):][:e.size])
	return err
}

func (e *connEnd) readMessage(from io.Reader, n uint64) error {
	_, err := io.ReadFull(from, e.landed[e.target(0, n):][:e.size])
	if err != nil || !e.verify {
		return err
	}
	return e.check(e.pattern, e.landed, 0, n)
}

func (e *connEnd) abortWith(ctx context.Context) (stop func() bool) {
	return context.AfterFunc(ctx, func() { _ = e.SetDeadline(time.Unix(1, 0)) })
}

func (e *connEnd) drive(ctx context.Context, m *meter) error {
	defer e.abortWith(ctx)()
	// There is no warm-up, as only the end of the stream shows what has arrived.
	for m.start(e.test.Duration); m.running(); m.messages.Add(1) {
		n, began := m.messages.Load(), m.now
		err := e.writeMessage(n)
		if err == nil && e.test.Latency {
			err = e.readMessage(e, n)
		}
		if err != nil {
			return err
		}
		if m.tick(); e.test.Latency {
			m.trip(began)
		}
	}
	defer m.tick()
	if err := e.CloseWrite(); err != nil {
		return err
	}
	_, err := io.Copy(io.Discard, e)
	return err
}

func (e *connEnd) respond(ctx, running context.Context) (summary, error) {
	defer e.abortWith(ctx)()
	var from io.Reader = e
	if !e.test.Latency {
		from = bufio.NewReaderSize(e, 64<<10) // larger messages bypass it
	}
	received := uint64(0)
	for ; ; received++ {
		err := e.readMessage(from, received)
		if errors.Is(err, io.EOF) {
			break
		}
		if err == nil && e.test.Latency {
			err = e.writeMessage(received)
		}
		if err != nil {
			return summary{}, err
		}
	}
	if err := e.CloseWrite(); err != nil {
		return summary{}, err
	}
	sent, err := awaitFinish(running)
	return summary{}, cmp.Or(err, checkCount(received, sent))
}
