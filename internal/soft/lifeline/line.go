package lifeline

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"
)

// The dialler sends a greeting: the magic, the ID that it wants, and its own Name.
// All that follows, both ways, is single bytes.
const (
	magic       = "FWL1"
	greetingLen = len(magic) + 8 + 8 + 2

	ping, pong, notHere = '?', '!', 'x'
)

const (
	greetingWait = 10 * time.Second
	// readGap bounds the work that a peer can cause by sending.
	readGap = 10 * time.Millisecond
)

var errNotThere = errors.New("something else has the peer's port")

func greeting(to uint64, from Name) []byte {
	be := binary.BigEndian
	return be.AppendUint16(be.AppendUint64(be.AppendUint64([]byte(magic), to), from.ID), from.Port)
}

func parseGreeting(b []byte) (to uint64, from Name, ok bool) {
	if len(b) != greetingLen || string(b[:len(magic)]) != magic {
		return 0, Name{}, false
	}
	be, b := binary.BigEndian, b[len(magic):]
	return be.Uint64(b), Name{be.Uint64(b[8:]), be.Uint16(b[16:])}, true
}

// line is a connection to another hub. Only its own goroutine reads and writes.
type line struct {
	hub  *Hub
	conn *net.TCPConn
	done chan struct{}
	err  error // why it ended, once done is closed

	// The rest is guarded by the hub's lock.
	route    route     // zero until the greeting
	pingOwed bool      // the goroutine is about to send one
	pingedAt time.Time // zero unless a pong is awaited
	stalled  bool      // the peer's kernel has taken that ping, and the peer has not
	// When the peer last answered, and last did so after stalling.
	ranAt, resumedAt time.Time
}

func newLine(h *Hub, conn *net.TCPConn) *line {
	return &line{hub: h, conn: conn, done: make(chan struct{})}
}

func (l *line) close() { _ = l.conn.Close() }

// tcpTimeout is how long TCP waits for a silent host. Ask has the rest of KeepAlive.
func (h *Hub) tcpTimeout() time.Duration { return (h.config.KeepAlive / 2).Truncate(time.Second) }

func (h *Hub) keepAlive() net.KeepAliveConfig {
	gap := max((h.tcpTimeout() / 4).Truncate(time.Second), time.Second)
	return net.KeepAliveConfig{Enable: true, Idle: gap, Interval: gap, Count: int(h.tcpTimeout()/gap) - 1}
}

func (h *Hub) control(_, _ string, raw syscall.RawConn) error {
	return raw.Control(func(fd uintptr) { limitSilence(fd, h.tcpTimeout()) })
}

// serve runs the line from its greeting to its end.
func (l *line) serve(greet func() error) {
	stop := context.AfterFunc(l.hub.life, l.close)
	defer stop()
	for l.err = greet(); l.err == nil; {
		if l.err = l.step(); l.err == nil {
			time.Sleep(readGap)
		}
	}
	l.close()
	l.hub.forget(l)
	close(l.done)
}

func (l *line) answerGreeting() error {
	h := l.hub
	var b [greetingLen]byte
	_ = l.conn.SetReadDeadline(time.Now().Add(greetingWait)) // if it is closed, the read says so
	if _, err := io.ReadFull(l.conn, b[:]); err != nil {
		return err
	}
	_ = l.conn.SetReadDeadline(time.Time{})
	to, from, ok := parseGreeting(b[:])
	if !ok || to != h.id {
		return errors.Join(errNotThere, l.send(notHere))
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	l.route = route{hostOf(l.conn.LocalAddr()), hostOf(l.conn.RemoteAddr()), from}
	if p := h.peers[l.route]; p != nil {
		h.claimLocked(p)
	}
	return nil
}

func hostOf(addr net.Addr) netip.Addr { return addr.(*net.TCPAddr).AddrPort().Addr().Unmap() }

func (l *line) send(b ...byte) error {
	_, err := l.conn.Write(b)
	return err
}

// step waits for the peer to send something, or for grace to want a ping.
func (l *line) step() error {
	var buf [16]byte
	n, err := l.conn.Read(buf[:])
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return l.sendPing()
	} else if err != nil {
		return err
	}
	asked := false
	for _, b := range buf[:n] {
		switch b {
		case ping:
			asked = true
		case pong:
			l.notePong()
		default:
			return errNotThere
		}
	}
	if asked {
		return l.send(pong)
	}
	return nil
}

func (l *line) sendPing() error {
	err := errors.Join(l.conn.SetReadDeadline(time.Time{}), l.send(ping))
	l.hub.mu.Lock()
	defer l.hub.mu.Unlock()
	l.pingOwed, l.pingedAt = false, time.Now()
	return err
}

func (l *line) notePong() {
	l.hub.mu.Lock()
	defer l.hub.mu.Unlock()
	if l.ranAt = time.Now(); l.stalled {
		l.resumedAt = l.ranAt
	}
	l.pingedAt, l.stalled = time.Time{}, false
}

const (
	// pongWait is how long a running peer gets to answer a ping that has reached it.
	pongWait = 100 * time.Millisecond
	// ackWait is how long its kernel gets, and how long an answer stays good.
	ackWait = time.Second
	// resumeWait lets a peer that was stopped catch up.
	resumeWait = 4 * time.Second
)

var longAgo = time.Unix(1, 0)

func (l *line) graceLocked() time.Duration {
	waited := time.Since(l.pingedAt)
	switch {
	case l.stalled, time.Since(l.resumedAt) < resumeWait:
		return ackWait
	case time.Since(l.ranAt) < ackWait:
		return 0
	case l.pingedAt.IsZero():
		if !l.pingOwed {
			l.pingOwed = true
			_ = l.conn.SetReadDeadline(longAgo) // if it is closed, there is soon no line
		}
	case waited >= pongWait && allAcknowledged(l.conn):
		l.stalled = true
	case waited >= ackWait:
		return 0
	}
	return pongWait
}
