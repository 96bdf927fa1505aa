package stream

// A stream replaces a TCP connection that is lost, or that has stalled and would back
// off for long after the network has healed. Only the dialler dials.

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"sync"
	"time"

	"github.com/farwire/farwire/stream/internal/streamproto"
)

const (
	// While data waits for TCP, an attempt starts every redialPause. While a link carries
	// it, the pause doubles.
	redialPause, longestRedialPause = 300 * time.Millisecond, 4 * time.Second
	// rejoinTimeout bounds the handshake, so that a new outage does not hold up the next attempt.
	rejoinTimeout = time.Second
	// maxOldLegs is how many retired connections are kept open.
	maxOldLegs = 4
)

var errStaleRejoin = errors.New("the stream has ended, or has a newer connection")

// rejoining is a Conn's state in replacing its leg.
type rejoining struct {
	turn sync.Mutex // held throughout a change of leg; it comes before Conn.mu

	attempt uint64        // the one that made the present leg
	hurry   chan struct{} // ends the redialler's pause; nil while there is no redialler
	// Closing a retired connection could reach the peer before it has changed over, and
	// look like this end's death. So they stay open until it is heard on the new one.
	old []*net.TCPConn

	listener    *Listener // that accepted the stream
	door        *Listener
	doorOpening bool
}

func (c *Conn) wantsLeg() bool {
	return c.session.WantsRejoin() || c.leg.stalled && c.session.Err() == nil
}

// tendLeg starts and stops what replaces a leg. It needs c.mu.
func (c *Conn) tendLeg() {
	r := &c.rejoining
	switch {
	case !c.terms.Dialer:
		if r.door != nil && (c.session.Door() == 0 || c.session.Err() != nil) {
			go r.door.Close() // it waits for its workers, which may want the lock
			r.door = nil
		}
		if c.session.DoorWanted() && !r.doorOpening && r.listener != nil && r.listener.ctx.Err() != nil {
			r.doorOpening = true
			go c.openDoor()
		}
	case r.hurry == nil:
		if c.wantsLeg() {
			r.hurry = make(chan struct{}, 1)
			go c.redial(r.hurry)
		}
	case c.session.Stranded():
		select {
		case r.hurry <- struct{}{}:
		default:
		}
	}
}

func (c *Conn) openDoor() {
	address := *c.local
	address.Port = 0
	door, err := c.settings.listen(address.String(), true)
	if err != nil {
		c.settings.Logger.Warn("cannot open a port for a lost TCP connection", "peer", c.remote, "error", err)
		time.Sleep(longestRedialPause)
	}
	c.do(func() {
		if c.rejoining.doorOpening = false; err != nil {
			return
		}
		if c.rejoining.door = door; c.session.DoorWanted() {
			c.session.SetDoor(uint16(door.Addr().(*net.TCPAddr).Port))
		}
	})
}

// redial runs for as long as the stream wants a leg.
func (c *Conn) redial(hurry chan struct{}) {
	for pause := redialPause; ; pause = min(2*pause, longestRedialPause) {
		c.mu.Lock()
		address, stranded := *c.remote, c.session.Stranded()
		if door := c.session.Door(); door != 0 {
			address.Port = int(door)
		}
		if !c.wantsLeg() {
			c.rejoining.hurry = nil
			c.mu.Unlock()
			return
		}
		c.rejoining.attempt++
		attempt := c.rejoining.attempt
		c.mu.Unlock()

		earliest := time.After(redialPause/2 + rand.N(redialPause/2))
		if err := c.dialLeg(&address, attempt); err != nil {
			c.settings.Logger.Debug("cannot connect again by TCP", "peer", &address, "error", err)
		}
		if <-earliest; stranded {
			continue
		}
		select {
		case <-time.After(pause - redialPause):
		case <-hurry:
		case <-c.done:
		}
	}
}

func (c *Conn) dialLeg(address *net.TCPAddr, attempt uint64) error {
	// TCP would wait a second before it sent its first packet again.
	dialer := net.Dialer{KeepAliveConfig: c.settings.probes(), Timeout: redialPause + 2*c.roundTrip}
	if c.roundTrip == 0 && attempt%4 == 0 { // the path may be long
		dialer.Timeout = longestRedialPause
	}
	socket, err := dialer.DialContext(context.Background(), "tcp", address.String())
	if err != nil {
		return err
	}
	tcp := socket.(*net.TCPConn)
	c.settings.tune(tcp)
	_ = tcp.SetDeadline(time.Now().Add(rejoinTimeout + 4*c.roundTrip)) // a failure shows in the next call
	confirmation, err := streamproto.Rejoin(tcp, &c.terms, attempt)
	if err != nil {
		_ = tcp.Close() // err says more
		return err
	}
	_ = tcp.SetDeadline(time.Time{})
	return c.replaceLeg(tcp, attempt, confirmation)
}

// replaceLeg moves the stream to tcp, or closes that. The dialler brings a confirmation to write first.
func (c *Conn) replaceLeg(tcp *net.TCPConn, attempt uint64, confirmation []byte) error {
	r := &c.rejoining
	r.turn.Lock()
	defer r.turn.Unlock()
	c.mu.Lock()
	defer c.leave()
	wanted := attempt > r.attempt || c.terms.Dialer && c.wantsLeg()
	if old := c.leg; wanted && c.session.Err() == nil {
		c.retire(old)
		c.mu.Unlock()
		old.reader.Wait() // it has the session's buffer
		c.mu.Lock()
	}
	if !wanted || c.session.Err() != nil {
		_ = tcp.Close() // the stream has not used it
		return errStaleRejoin
	}
	if r.attempt = attempt; c.terms.Dialer {
		_, _ = tcp.Write(confirmation) // it fits an empty buffer, and the reader finds any failure
	} else {
		c.closeOldLegs()
	}
	c.session.ControlRestored()
	c.useLeg(tcp, !c.terms.Dialer)
	c.settings.Logger.Info("on a new TCP connection", "peer", c.remote)
	c.wake()
	return nil
}

// retire stops all use of a leg, without telling the peer. It needs c.mu.
func (c *Conn) retire(t *leg) {
	if t.retired {
		return
	}
	r := &c.rejoining
	t.retired = true
	retransmitEagerly(t.tcp, false)
	_ = t.tcp.SetDeadline(longAgo) // it may be closed already
	if r.old = append(r.old, t.tcp); len(r.old) > maxOldLegs {
		// The peer may still be on the oldest, but has not taken to the one after it.
		discardTCP(r.old[1])
		r.old = append(r.old[:1], r.old[2:]...)
	}
}

func (c *Conn) closeOldLegs() {
	for _, tcp := range c.rejoining.old {
		discardTCP(tcp)
	}
	c.rejoining.old = nil
}

// discardTCP closes a connection whose output nobody wants.
func discardTCP(tcp *net.TCPConn) { _, _ = tcp.SetLinger(0), tcp.Close() }
