package streamproto

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/farwire/farwire/internal/rdma"
)

// ID names a stream when its dialler brings it a new TCP connection.
type ID [16]byte

// ErrUnknown means that the listener has no such stream: its process is another, or the stream has ended.
var ErrUnknown = errors.New("the listener does not know the stream")

// Where a hello that rejoins has its fields.
const (
	idAt      = termsSize
	attemptAt = idAt + len(ID{}) // in the listener's, the start of its nonce
	macAt     = helloSize - macSize
	macSize   = 16
)

// identify derives the stream's name and secret from its first hellos, which have
// random bytes, and from its keys if it has any.
func (t *Terms) identify(dialer, listener *hello) {
	sum := sha256.Sum256(slices.Concat(dialer[:], listener[:]))
	t.ID, t.secret = ID(sum[:len(ID{})]), sum[len(ID{}):]
	if t.Encrypted() {
		fromDialer := t.in.sealer
		if t.Dialer {
			fromDialer = t.out.sealer
		}
		t.secret = mac(fromDialer.secret[:], []byte("farwire stream rejoin"))
	}
}

func mac(secret []byte, parts ...[]byte) []byte {
	h := hmac.New(sha256.New, secret)
	h.Write(slices.Concat(parts...))
	return h.Sum(nil)[:macSize]
}

// Rejoin makes the dialler's side of the handshake on a new connection for a running
// stream. Attempts count up from 1. The listener changes over only when it gets the
// confirmation, so an attempt can be abandoned until that is written.
func Rejoin(peer io.ReadWriter, t *Terms, attempt uint64) (confirmation []byte, err error) {
	ours := newHello(Wishes{Window: t.Window}, helloRejoin)
	copy(ours[idAt:], t.ID[:])
	binary.BigEndian.PutUint64(ours[attemptAt:], attempt)
	if _, err := peer.Write(ours[:]); err != nil {
		return nil, err
	}
	theirs, err := readHello(peer, true)
	switch {
	case err != nil:
		return nil, err
	case !theirs.has(helloRejoin) || !hmac.Equal(theirs[macAt:], mac(t.secret, ours[:], theirs[:macAt])):
		return nil, ErrUnknown
	}
	return mac(t.secret, theirs[:], ours[:]), nil
}

// acceptRejoin returns terms that hold only the stream's ID and the attempt.
func acceptRejoin(peer io.ReadWriter, w Wishes, theirs *hello) (*Terms, error) {
	found := &Terms{ID: ID(theirs[idAt:attemptAt]), Attempt: binary.BigEndian.Uint64(theirs[attemptAt:])}
	ours := newHello(w, helloListener)
	var known *Terms
	if w.Find != nil && found.Attempt > 0 {
		known = w.Find(found.ID)
	}
	if known == nil {
		_, err := peer.Write(ours[:])
		return nil, errors.Join(ErrUnknown, err)
	}
	ours.set(helloRejoin)
	rand.Read(ours[attemptAt:macAt])
	copy(ours[macAt:], mac(known.secret, theirs[:], ours[:macAt]))
	if _, err := peer.Write(ours[:]); err != nil {
		return nil, err
	}
	given := make([]byte, macSize)
	if _, err := io.ReadFull(peer, given); err != nil {
		return nil, fmt.Errorf("the peer gave up a new connection for its stream: %w", err)
	}
	if !hmac.Equal(given, mac(known.secret, ours[:], theirs[:])) {
		return nil, rdma.Errorf(rdma.ErrAuth, "the peer did not prove that the stream is its own")
	}
	return found, nil
}

// ControlLost reports that the peer's host, or something on the way, has ended TCP.
// The driver no longer uses ControlBuffer. The stream goes on only if a link soon
// answers, which shows that the peer lives.
func (s *Session) ControlLost(cause error) { s.loseControl(cause, s.config.Host.Now()) }

// ControlTimedOut is ControlLost for a connection that went silent. That does not show that
// the peer has died, so a link or a new connection gets most of what TCP has left of Patience.
func (s *Session) ControlTimedOut(cause error) {
	s.loseControl(cause, s.config.Host.Now().Add(s.config.Patience/6))
}

func (s *Session) loseControl(cause error, giveUpAt rdma.Time) {
	c := &s.control
	c.forgetInput()
	c.lost, c.giveUpAt, c.doorOwed, s.active = fmt.Errorf("%w: %w", ErrCut, cause), giveUpAt, s.config.Dialer, true
	// A link that is not up yet may hold all that the peer wrote before it exited.
	if l := s.link; l != nil && l.state >= linkProbing {
		l.probeOwed, l.silence, l.alone = l.probeOwed || l.state == linkUp, 0, false
	} else if l != nil {
		s.dropLink(errRejoining, false)
	}
	s.checkCarriers()
}

// checkCarriers ends a session that has neither carrier, and no hope of one.
func (s *Session) checkCarriers() {
	if c := &s.control; c.lost != nil && s.link == nil && s.config.Host.Now() >= c.giveUpAt {
		s.end(c.lost)
	}
}

// WantsRejoin reports whether TCP is lost and the peer may still be there.
func (s *Session) WantsRejoin() bool {
	c := &s.control
	return c.lost != nil && s.err == nil && (s.Up() && s.link.alone || s.config.Host.Now() < c.giveUpAt)
}

// Stranded reports whether data would have to wait for TCP.
func (s *Session) Stranded() bool { return !s.Up() || s.link.silence > pingTicks }

// ControlRestored reports that a new TCP connection has taken the place of the old,
// lost or not. The driver has finished with the old one's ControlBuffer.
func (s *Session) ControlRestored() {
	c := &s.control
	c.forgetInput()
	c.lost, c.door, c.doorOwed, c.doorWanted = nil, 0, false, false
	s.tx.controlCursor, s.rx.urgent, s.active = s.tx.segments.Head(), true, true
	// The peer takes an answer on the new connection as proof that this end has changed over.
	c.pingOwed = true
	if s.Up() {
		s.link.alone = false
		return
	}
	// Any step in making or giving up a link may have been lost.
	if s.link != nil {
		s.dropLink(errRejoining, false)
	}
	s.tellDown(errRejoining, false)
	if s.config.Dialer {
		s.path.due = s.path.due || s.config.NoFallback
		s.retrySoon()
	} else {
		c.inviting = !s.path.drained
	}
}

// A stream can outlive its listener. It then opens a door, which is a TCP port for
// its own dialler alone, and names it over the link.

// DoorWanted reports whether the dialler looks for a place to rejoin, and has been told none.
func (s *Session) DoorWanted() bool {
	return s.control.doorWanted && s.control.door == 0 && s.err == nil
}

// SetDoor tells the dialler the port.
func (s *Session) SetDoor(port uint16) { s.control.door, s.control.doorOwed = port, true }

// Door returns the port at which to rejoin, or zero for the listener's own.
func (s *Session) Door() uint16 { return s.control.door }

func (s *Session) handleDoor(f *frame) {
	if s.config.Dialer {
		s.control.door = uint16(f.where)
	} else {
		s.control.doorWanted = true
	}
}
