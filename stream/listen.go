package stream

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	rdmalink "github.com/farwire/farwire/internal/link"
	"github.com/farwire/farwire/stream/internal/streamproto"
)

const (
	// backlog is how many streams may wait for Accept, and how many may be in
	// their handshake. Further peers wait in the kernel's queue.
	backlog = 1024
	// crowdedTimeout replaces the handshake's timeout while others wait, so that
	// a flood of silent peers cannot shut out the rest.
	crowdedTimeout = 500 * time.Millisecond
	acceptPause    = 50 * time.Millisecond
)

var errCrowded = fmt.Errorf("dropped after %v to make room: too many handshakes are unfinished", crowdedTimeout)

// Listener accepts streams. It makes handshakes by itself, and tells only
// [Config.Logger] of those that fail.
type Listener struct {
	settings *settings
	tcp      *net.TCPListener
	ctx      context.Context // ends at Close
	cancel   context.CancelFunc
	door     bool // it takes only new connections for running streams
	ready    chan net.Conn
	slots    chan struct{} // one for each handshake, until its stream is in ready
	workers  sync.WaitGroup

	mu      sync.Mutex
	shaking list.List // of *attempt, oldest first
}

var _ net.Listener = (*Listener)(nil)

type attempt struct {
	began time.Time
	drop  context.CancelCauseFunc
}

// Listen is [Config.Listen] with the default settings.
func Listen(address string) (*Listener, error) { return Config{}.Listen(address) }

// Listen accepts streams at a TCP address, "HOST:PORT", as [net.Listen] takes it.
func (c Config) Listen(address string) (*Listener, error) {
	s, err := c.settings()
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Err: err}
	}
	return s.listen(address, false)
}

func (s *settings) listen(address string, door bool) (*Listener, error) {
	config := net.ListenConfig{KeepAliveConfig: s.probes()}
	config.SetMultipathTCP(false) // it hides the state that keepalive needs
	socket, err := config.Listen(context.Background(), "tcp", address)
	if err != nil {
		return nil, err
	}
	if err := s.checkDevices(rdmalink.IP(socket.Addr())); err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Addr: socket.Addr(), Err: errors.Join(err, socket.Close())}
	}
	l := &Listener{
		settings: s, tcp: socket.(*net.TCPListener), door: door,
		ready: make(chan net.Conn, backlog), slots: make(chan struct{}, backlog),
	}
	l.ctx, l.cancel = context.WithCancel(context.Background())
	l.workers.Go(l.serve)
	return l, nil
}

func (l *Listener) serve() {
	for l.ctx.Err() == nil {
		tcp, err := l.tcp.AcceptTCP()
		switch {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil: // short of descriptors, most likely
			l.settings.Logger.Warn("cannot accept a connection", "error", err)
			l.evict()
			time.Sleep(acceptPause)
		case l.reserve():
			l.workers.Go(func() { l.admit(tcp) })
		default:
			_ = tcp.Close() // nothing was written
		}
	}
}

// reserve waits for room for a handshake, and fails once the listener is closed.
func (l *Listener) reserve() bool {
	for {
		select {
		case l.slots <- struct{}{}:
			return true
		case <-l.ctx.Done():
			return false
		case <-time.After(acceptPause):
			l.evict()
		}
	}
}

func (l *Listener) evict() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for e := l.shaking.Front(); e != nil && time.Since(e.Value.(*attempt).began) > crowdedTimeout; e = e.Next() {
		e.Value.(*attempt).drop(errCrowded)
	}
}

func (l *Listener) admit(tcp *net.TCPConn) {
	defer func() { <-l.slots }()
	ctx, drop := context.WithCancelCause(l.ctx)
	defer drop(nil)
	l.mu.Lock()
	entry := l.shaking.PushBack(&attempt{time.Now(), drop})
	l.mu.Unlock()
	conn, err := l.greet(ctx, tcp)
	l.mu.Lock()
	l.shaking.Remove(entry)
	l.mu.Unlock()
	if err != nil {
		if l.ctx.Err() == nil {
			l.settings.Logger.Warn("handshake failed", "peer", tcp.RemoteAddr(), "error", err)
		}
		_ = tcp.Close() // err says more
	}
	if conn == nil {
		return
	}
	select {
	case l.ready <- conn:
	case <-l.ctx.Done():
		refuse(conn)
	}
}

var errDoor = errors.New("this port serves only a stream that is running already")

// greet returns what Accept is to give for tcp, or nil if that has joined a running stream.
func (l *Listener) greet(ctx context.Context, tcp *net.TCPConn) (net.Conn, error) {
	s, peer := l.settings, net.Conn(tcp)
	if s.tune(tcp); s.AcceptTCP && !l.door {
		sniffed, isStream, err := sniff(ctx, tcp)
		if err != nil {
			return nil, err
		} else if peer = sniffed; !isStream {
			return peer, nil
		}
	}
	terms, err := s.handshake(ctx, peer, streamproto.Accept)
	switch {
	case err != nil:
		return nil, err
	case terms.Attempt > 0:
		if conn := streams.find(terms.ID); conn != nil {
			return nil, conn.replaceLeg(tcp, terms.Attempt, nil)
		}
		return nil, errStaleRejoin
	case l.door:
		return nil, errDoor
	}
	return newConn(s, tcp, terms, l), nil
}

func refuse(conn net.Conn) {
	if stream, ok := conn.(*Conn); ok {
		stream.Abort()
	} else {
		discardTCP(conn.(*plainConn).TCPConn)
	}
}

// Accept waits for the next connection, and fails only after Close. The result is a
// [*Conn], unless [Config.AcceptTCP] lets in a plain client. That one has the methods
// of a [net.TCPConn].
func (l *Listener) Accept() (net.Conn, error) {
	if l.ctx.Err() == nil {
		select {
		case conn := <-l.ready:
			if stream, ok := conn.(*Conn); ok {
				stream.accepted()
			}
			return conn, nil
		case <-l.ctx.Done():
		}
	}
	return nil, &net.OpError{Op: "accept", Net: network, Addr: l.Addr(), Err: net.ErrClosed}
}

// AcceptStream is Accept for a program that wants only streams. It resets any plain client.
func (l *Listener) AcceptStream() (*Conn, error) {
	for {
		conn, err := l.Accept()
		if stream, ok := conn.(*Conn); ok || err != nil {
			return stream, err
		}
		refuse(conn)
	}
}

// Addr returns the listener's [*net.TCPAddr].
func (l *Listener) Addr() net.Addr { return l.tcp.Addr() }

// Close stops listening, and aborts the streams that nobody has accepted. The
// others go on.
func (l *Listener) Close() error {
	l.cancel()
	err := l.tcp.Close()
	l.workers.Wait()
	for {
		select {
		case conn := <-l.ready:
			refuse(conn)
		default:
			return err
		}
	}
}
