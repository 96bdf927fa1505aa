package lifeline

import (
	"bytes"
	"errors"
	"io"
	"math"
	"net"
	"net/netip"
	"os"
	"sync/atomic"
	"testing"
	"time"
)

var loopback = netip.MustParseAddr("127.0.0.1")

// device is a hub, and what it hears by its own path.
type device struct {
	*Hub
	t        *testing.T
	answered atomic.Bool // peers answer Ask
	asks     atomic.Int32
	ended    chan *Peer
	silent   chan time.Duration
}

func open(t *testing.T, keepAlive time.Duration) *device {
	d := &device{t: t, ended: make(chan *Peer, 1), silent: make(chan time.Duration, 1000)}
	var err error
	d.Hub, err = Open(Config{
		Addr: netip.AddrPortFrom(loopback, 0), KeepAlive: keepAlive,
		Ask: func(p *Peer) time.Duration {
			if d.asks.Add(1); d.answered.Load() {
				p.Answered()
			}
			return math.MaxInt64
		},
		OnEnded:  func(p *Peer) { d.ended <- p },
		OnSilent: func(_ *Peer, silence time.Duration) { d.silent <- silence },
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(d.Close)
	return d
}

func (d *device) hold(name Name) *Peer { return d.Hold(loopback, loopback, name) }

func (d *device) lineCount() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.lines
}

func (d *device) lineOf(p *Peer) (l *line) {
	eventually(d.t, "a line", func() bool {
		d.mu.Lock()
		defer d.mu.Unlock()
		l = p.lineLocked()
		return l != nil
	})
	return l
}

func (d *device) connect(send []byte) net.Conn {
	conn, err := net.Dial("tcp", netip.AddrPortFrom(loopback, d.Name().Port).String())
	if err == nil {
		d.t.Cleanup(func() { conn.Close() })
		_, err = conn.Write(send)
	}
	if err != nil {
		d.t.Fatal(err)
	}
	return conn
}

// outlivesDoubt requires that no peer ends in the time that a verdict takes.
func (d *device) outlivesDoubt() {
	d.t.Helper()
	select {
	case <-d.ended:
		d.t.Fatal("the peer was given up")
	case <-time.After(2 * hastyAsks * hastyGap):
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(20 * time.Second); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("still waiting for %s", what)
		}
	}
}

// stoppedProcess has a kernel that takes connections and bytes, and nothing more.
func stoppedProcess(t *testing.T) (*net.TCPListener, Name) {
	listener, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(loopback, 0)))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { listener.Close() })
	return listener, Name{ID: math.MaxUint64, Port: listener.Addr().(*net.TCPAddr).AddrPort().Port()}
}

func TestHoldersShareALineUntilItsPeerEnds(t *testing.T) {
	t.Parallel()
	a, b := open(t, DefaultKeepAlive), open(t, DefaultKeepAlive)
	p := a.hold(b.Name())
	for range 100 {
		if a.hold(b.Name()) != p {
			t.Fatal("one device became two peers")
		}
	}
	a.lineOf(p)
	b.lineOf(b.hold(a.Name()))
	if a.outlivesDoubt(); a.lineCount() > 2 || b.lineCount() > 2 { // two only if the ends dialled at once
		t.Errorf("the hubs have %d and %d lines", a.lineCount(), b.lineCount())
	}
	eventually(t, "the peer to be found running", func() bool { return p.Grace() == 0 })
	b.Close()
	eventually(t, "the peer's end", func() bool { return len(a.ended) == 1 })
}

func TestStoppedPeerHasGraceThroughACutLine(t *testing.T) {
	t.Parallel()
	listener, name := stoppedProcess(t)
	a := open(t, DefaultKeepAlive)
	p := a.hold(name)
	for range 2 {
		a.lineOf(p)
		eventually(t, "the peer to be found stopped", func() bool { return p.Grace() == ackWait })
		conn, err := listener.Accept()
		if err != nil {
			t.Fatal(err)
		}
		conn.Close() // as a firewall might
		a.outlivesDoubt()
	}
	listener.Close()
	eventually(t, "the peer's end", func() bool { return len(a.ended) == 1 })
}

func TestRefusedPeerLivesWhileItAnswers(t *testing.T) {
	t.Parallel()
	listener, name := stoppedProcess(t)
	listener.Close()
	a := open(t, MinKeepAlive)
	a.answered.Store(true)
	p := a.hold(name)
	eventually(t, "more asks than a verdict takes", func() bool { return a.asks.Load() > hastyAsks })
	if len(a.ended)+len(a.silent) > 0 || p.Grace() != 0 {
		t.Fatal("a peer behind a firewall was taken for gone or stopped")
	}
	a.answered.Store(false)
	eventually(t, "word of its silence", func() bool { return len(a.silent) > 0 })
	if silence := <-a.silent; silence < MinKeepAlive || len(a.ended) > 0 {
		t.Errorf("the peer was given up after %v", silence)
	}
}

func TestAnotherHubOnThePortIsNotThePeer(t *testing.T) {
	t.Parallel()
	a, b := open(t, DefaultKeepAlive), open(t, DefaultKeepAlive)
	a.hold(Name{ID: b.ID() + 1, Port: b.Name().Port})
	eventually(t, "the peer's end", func() bool { return len(a.ended) == 1 })
}

func TestStrangersHoldLittleAndEndNobody(t *testing.T) {
	t.Parallel()
	a := open(t, DefaultKeepAlive)
	_, name := stoppedProcess(t) // it would answer no Ask
	p := a.hold(name)
	own := a.lineOf(p)
	for _, bad := range [][]byte{[]byte("GET / HTTP/1.0\r\n\r\n\r\n\r\n"), greeting(a.ID()+1, name), append(greeting(a.ID(), name), 0)} {
		conn := a.connect(bad)
		_ = conn.SetDeadline(time.Now().Add(20 * time.Second))
		if _, err := io.ReadAll(conn); errors.Is(err, os.ErrDeadlineExceeded) {
			t.Errorf("the line stayed open after %q", bad)
		}
	}
	a.connect(greeting(a.ID(), name)).Close()
	for i := range uint64(maxStrangers) {
		a.connect(nil)
		a.connect(greeting(a.ID(), Name{ID: i}))
	}
	a.outlivesDoubt()
	eventually(t, "strangers to be turned out", func() bool { return a.lineCount() <= maxStrangers+2 })
	if a.lineOf(p) != own {
		t.Error("the peer lost its line")
	}
}

func FuzzGreeting(f *testing.F) {
	f.Add(greeting(1, Name{2, 3}))
	f.Fuzz(func(t *testing.T, b []byte) {
		if to, from, ok := parseGreeting(b); ok && !bytes.Equal(greeting(to, from), b) {
			t.Errorf("%x was read as %d and %v", b, to, from)
		}
	})
}
