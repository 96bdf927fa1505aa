package stream

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"time"

	rdmalink "github.com/farwire/farwire/internal/link"
	"github.com/farwire/farwire/stream/internal/streamproto"
)

// network appears in errors.
const network = "stream"

// settleTime, with a few round trips, is how long dialling waits for an RDMA
// path. The search goes on behind a stream that starts on TCP.
const settleTime = 50 * time.Millisecond

// lossyDials is how often a dial is tried when loss may have made it look like a plain client's.
const lossyDials = 8

// Dialer dials streams. The zero value is ready to use.
type Dialer struct {
	Config Config
}

// DialContext is [Config.Dial] in the shape that net/http and others ask for.
// The network is "tcp", "tcp4" or "tcp6", and the result is a [*Conn].
func (d *Dialer) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := d.Config.dial(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return conn, nil
}

// Dial is [Config.Dial] with the default settings.
func Dial(ctx context.Context, address string) (*Conn, error) { return Config{}.Dial(ctx, address) }

// Dial connects to a [Listener] at a TCP address, "HOST:PORT". It does not wait
// for the listener's program to call Accept. Once it has returned, ctx no longer
// matters.
func (c Config) Dial(ctx context.Context, address string) (*Conn, error) {
	return c.dial(ctx, "tcp", address)
}

func (c Config) dial(ctx context.Context, tcpNetwork, address string) (*Conn, error) {
	s, err := c.settings()
	if tcpNetwork != "tcp" && tcpNetwork != "tcp4" && tcpNetwork != "tcp6" {
		err = net.UnknownNetworkError(tcpNetwork)
	}
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: network, Err: err}
	}
	dialer := net.Dialer{KeepAliveConfig: s.probes()}
	for try := 1; ; try++ {
		socket, err := dialer.DialContext(ctx, tcpNetwork, address)
		if err != nil {
			return nil, err
		}
		conn, late, err := s.establish(ctx, socket.(*net.TCPConn))
		if err == nil {
			return conn, nil
		} else if !late || try == lossyDials {
			return nil, &net.OpError{Op: "dial", Net: network, Addr: socket.RemoteAddr(), Err: err}
		}
	}
}

// establish makes a stream of tcp, or closes it. A hello that was late may have been
// handed to a server as a plain client's first words, or been dropped to make room.
func (s *settings) establish(ctx context.Context, tcp *net.TCPConn) (conn *Conn, late bool, err error) {
	if err := s.checkDevices(rdmalink.IP(tcp.LocalAddr())); err != nil {
		return nil, false, errors.Join(err, tcp.Close())
	}
	s.tune(tcp)
	began := time.Now()
	terms, err := s.handshake(ctx, tcp, streamproto.Dial)
	if err != nil {
		late = (errors.Is(err, ErrProtocol) || errors.Is(err, syscall.ECONNRESET)) && readTCPState(tcp).lossy
		_ = tcp.Close() // err says more
		return nil, late, err
	}
	conn = newConn(s, tcp, terms, nil)
	conn.accepted()
	if err := conn.awaitPath(ctx, settleTime+min(4*time.Since(began), time.Second)); err != nil {
		conn.Abort()
		return nil, false, err
	}
	return conn, false, nil
}

func (s *settings) tune(tcp *net.TCPConn) {
	if err := rdmalink.Mark(tcp, s.TrafficClass); err != nil {
		s.Logger.Warn("TCP keeps the default traffic class", "error", err)
	}
	tuneForLoss(tcp)
}

type handshaker func(io.ReadWriter, streamproto.Wishes) (*streamproto.Terms, error)

func (s *settings) handshake(ctx context.Context, tcp net.Conn, shake handshaker) (*streamproto.Terms, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, s.HandshakeTimeout, silenceError(s.HandshakeTimeout))
	defer cancel()
	stop := context.AfterFunc(ctx, func() { _ = tcp.SetDeadline(longAgo) })
	terms, err := shake(tcp, s.wishes)
	if !stop() {
		return nil, context.Cause(ctx)
	}
	return terms, err
}

var longAgo = time.Unix(1, 0)

type silenceError time.Duration

func (e silenceError) Error() string {
	return fmt.Sprintf("the peer connected but made no handshake within %v; is it a Farwire stream?", time.Duration(e))
}
func (silenceError) Timeout() bool { return true }
func (silenceError) Unwrap() error { return os.ErrDeadlineExceeded }

// awaitPath waits for the first search for a path to end. If TCP will do, it
// waits no longer than limit.
func (c *Conn) awaitPath(ctx context.Context, limit time.Duration) error {
	if c.terms.NoFallback {
		limit = forever
	}
	waiting, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	defer context.AfterFunc(waiting, func() { c.do(func() {}) })()
	c.mu.Lock()
	defer c.leave()
	for !c.session.Settled() && waiting.Err() == nil {
		c.wait()
	}
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	// A peer that has written and closed already leaves a stream worth reading.
	case c.session.Up() || c.session.Buffered() > 0 || errors.Is(c.session.ReadErr(), io.EOF):
		return nil
	case c.terms.NoFallback && c.session.Err() == nil:
		return fmt.Errorf("%w, and TCP is forbidden: %w", ErrNoPath, c.session.PathErr())
	}
	return c.session.Err()
}
