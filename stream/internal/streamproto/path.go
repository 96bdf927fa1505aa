package streamproto

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/farwire/farwire/internal/rdma"
)

const (
	// The pause before a link is tried again doubles, up to these multiples of
	// Config.Backoff. The longer is for a stream that carries nothing.
	busyBackoff, idleBackoff = 16, 512
	// steadyBackoff is the multiple for which a link must last to reset the pause.
	steadyBackoff = 64
	// dialRounds is how often a stream without fallback tries its candidates before it
	// is settled. A loaded host can make one look dead.
	dialRounds = 3

	// A link that has owed an answer for pingTicks is compared with TCP. Once the
	// peer has answered there, the link has graceTicks more, plus twice the time
	// that took. A new link, or one with nothing to fall back on, has longer.
	pingTicks, graceTicks, longGraceTicks = 2, 4, 25
	// maxSlowTicks bounds what a slow answer adds, since it may only have waited out an outage.
	maxSlowTicks = 10
	// After copyTicks of silence and a few round trips, TCP takes a copy of what waits.
	copyTicks = 5
	// pauseTime is how late a process must be to count as having been stopped.
	pauseTime = time.Second
	// aloneWait is how soon a link must answer once the peer's host has ended TCP.
	aloneWait = 15 * TickInterval
)

// path is the search for a link, which the dialler leads.
type path struct {
	epoch     uint64 // counts offers
	candidate int    // the one being tried, or next to be
	refused   uint64 // a bit for each candidate that will never work
	due       bool   // offer at the next Flush
	failures  int    // since a link last lasted
	failedAt  rdma.Time
	retryAt   rdma.Time
	wanted    bool // data has moved since the last round began
	upSince   rdma.Time
	downSince rdma.Time
	askedAt   rdma.Time // when the peer was asked if it runs, as the outage grew too long; or zero
	name      string    // of the link while it is up, and after the session's end
	everUp    bool
	settled   bool
	drained   bool
	round     []error // why each candidate failed since the search last began
	cause     error
}

// Up reports whether a link carries the stream.
func (s *Session) Up() bool { return s.link != nil && s.link.state == linkUp }

// Path returns the name of the link that carries the stream, or did at its end.
func (s *Session) Path() string { return s.path.name }

// Settled reports whether a dialler has found a link or tried every candidate enough.
func (s *Session) Settled() bool { return s.path.settled || s.err != nil }

// PathErr returns why the last link was given up or could not be made, or nil.
func (s *Session) PathErr() error { return s.path.cause }

// SetDrained gives up the link and refuses others, or lifts that.
func (s *Session) SetDrained(drained bool) {
	p := &s.path
	if p.drained == drained {
		return
	}
	p.drained, s.active = drained, true
	switch {
	case drained:
		s.LinkFailed(errDrained)
	case s.config.Dialer:
		s.retrySoon()
	default:
		s.control.inviting = true
	}
}

func (s *Session) retrySoon() {
	p := &s.path
	if p.failures = 0; s.link == nil && !p.due {
		p.retryAt = s.config.Host.Now().Add(s.config.Host.Jitter(2 * s.config.Backoff))
	}
}

// offer tries the next candidate, or plans the next round if there is none.
func (s *Session) offer() {
	p := &s.path
	p.due, p.retryAt, s.active = false, rdma.Never, true
	for p.candidate < s.config.Candidates && p.refused>>p.candidate&1 != 0 {
		p.candidate++
	}
	if p.drained {
		p.cause = errDrained
	} else if p.candidate < s.config.Candidates {
		p.epoch++
		s.link = s.newLink(s.config.Host.Offer(p.candidate))
		return
	}
	s.backOff()
	p.settled = p.settled || !s.config.NoFallback || p.failures >= dialRounds || p.retryAt == rdma.Never
}

func (s *Session) backOff() {
	p := &s.path
	p.candidate, p.round, p.failedAt = 0, nil, s.config.Host.Now()
	if p.drained || p.refused == 1<<s.config.Candidates-1 {
		return
	}
	pause := s.config.Backoff * time.Duration(min(1<<min(p.failures, 30), idleBackoff))
	if s.config.NoFallback { // its data waits, and Patience bounds the attempts
		pause = s.config.Backoff
	}
	p.failures++
	p.retryAt = p.failedAt.Add(pause/2 + s.config.Host.Jitter(pause/2))
}

// retryTime shortens a long pause, in proportion, for a stream that needs the link.
func (s *Session) retryTime() rdma.Time {
	p := &s.path
	if p.retryAt == rdma.Never || !p.wanted || s.config.NoFallback {
		return p.retryAt
	}
	excess := min(1<<min(max(p.failures-1, 0), 30), idleBackoff) / busyBackoff
	return p.failedAt.Add(p.retryAt.Sub(p.failedAt) / time.Duration(max(excess, 1)))
}

func (s *Session) outageDeadline() rdma.Time {
	if !s.config.NoFallback || s.Up() || s.path.askedAt != 0 {
		return rdma.Never
	}
	return s.path.downSince.Add(s.config.Patience)
}

func (s *Session) tickPath(now rdma.Time) {
	p := &s.path
	if now >= s.retryTime() {
		p.due, p.wanted, p.retryAt = true, false, rdma.Never
	}
	// A stopped process makes no links, and that is no outage.
	switch deadline := s.outageDeadline(); {
	case now < deadline:
	case now.Sub(deadline) > pauseTime:
		p.downSince = now
	default:
		p.askedAt, s.control.pingOwed = now, true
	}
}

// judgeOutage ends a stream that has had no link for too long, if the peer was running.
func (s *Session) judgeOutage() {
	p, now := &s.path, s.config.Host.Now()
	if now.Sub(p.askedAt) > pauseTime+2*s.config.RoundTrip {
		p.askedAt, p.downSince = 0, now
		return
	}
	cause := fmt.Sprint(p.cause) // not wrapped: the stream's error must not match the device's
	s.leave(fmt.Errorf("%w: %w for %v, and TCP is forbidden: %s", ErrCut, ErrNoPath, s.config.Patience, cause), false)
}

func (s *Session) handleNegotiation(f *frame, text []byte) {
	p := &s.path
	switch {
	case f.kind == kindDown:
		if s.link != nil && f.offset >= p.epoch {
			s.dropLink(fmt.Errorf("the peer says: %q", text), f.flags&flagRefused != 0)
		}
	case (f.kind == kindOffer) == s.config.Dialer:
		s.violation("it sent a frame of type %d, which is this end's to send", f.kind)
	case f.kind == kindInvite:
		s.retrySoon()
	case f.kind == kindOffer:
		s.handleOffer(f, text)
	case s.link != nil && f.offset == p.epoch && s.link.state == linkDescribed:
		s.link.state, s.link.serial = linkConnecting, f.serial
		s.link.Connect(text)
	}
}

func (s *Session) handleOffer(f *frame, text []byte) {
	if s.link != nil {
		s.dropLink(errors.New("the peer offered another"), false)
	}
	s.path.epoch, s.path.round = f.offset, nil
	switch {
	case s.err != nil:
	case s.config.NoLinks:
		s.violation("it offered a link though they were ruled out")
	case s.path.drained:
		s.tellDown(errDrained, false)
	default:
		s.link = s.newLink(s.config.Host.Answer(text))
		s.link.serial = f.serial
	}
}

// LinkDescribed gives what the peer needs to connect to this end of the link.
func (s *Session) LinkDescribed(description []byte) {
	k := kindAnswer
	if s.config.Dialer {
		k = kindOffer
	}
	s.link.state = linkDescribed
	s.control.describe = &note{frame{kind: k, offset: s.path.epoch}, description}
}

// LinkConnected reports that the link can be posted to. It carries data only
// once a frame has gone each way. The dialler sends first, as iWARP demands.
func (s *Session) LinkConnected() {
	s.link.state, s.link.probeOwed, s.active = linkProbing, s.config.Dialer, true
}

func (s *Session) linkProved() {
	p := &s.path
	s.link.state = linkUp
	if p.everUp {
		s.Counters.Returns++
	}
	p.name, p.everUp, p.settled, p.upSince = s.link.Name(), true, true, s.config.Host.Now()
	s.tx.cursor, p.askedAt = s.tx.segments.Head(), 0
	// The listener is not up until it hears this, so the dialler must know that it has.
	s.rx.urgent, s.link.probeOwed = true, s.config.Dialer || s.control.lost != nil
	s.config.Host.PathChanged(nil)
}

// LinkFailed gives up the link, if there is one. A cause that matches
// errors.ErrUnsupported keeps its device from being offered again.
func (s *Session) LinkFailed(cause error) {
	if s.link != nil {
		refused := errors.Is(cause, errors.ErrUnsupported) && s.link.state < linkProbing
		s.tellDown(cause, refused)
		s.dropLink(cause, refused)
	}
}

func (s *Session) tellDown(cause error, refused bool) {
	text := cause.Error()
	text = strings.ToValidUTF8(text[:min(len(text), maxNote)], "")
	s.control.down = &note{frame{kind: kindDown, offset: s.path.epoch}, []byte(text)}
	if refused {
		s.control.down.flags = flagRefused
	}
}

func (s *Session) dropLink(cause error, refused bool) {
	p, wasUp, now := &s.path, s.Up(), s.config.Host.Now()
	cause = fmt.Errorf("%s: %w", strings.TrimSuffix(s.link.Name(), ":"), cause)
	s.config.Host.PathChanged(cause)
	s.closeLink()
	s.rx.urgent, s.active, s.control.describe = true, true, nil
	if wasUp {
		s.Counters.Failovers++
		p.name, p.downSince, p.round = "", now, nil
		if now.Sub(p.upSince) >= steadyBackoff*s.config.Backoff {
			p.failures = 0
		}
	}
	p.round = append(p.round, cause)
	p.cause = errors.Join(p.round...)
	switch {
	case s.control.lost != nil:
		s.checkCarriers()
	case !s.config.Dialer:
	case wasUp:
		s.backOff()
	default:
		if refused {
			p.refused |= 1 << p.candidate
		}
		p.candidate, p.due = p.candidate+1, true
	}
}

// awaitsLink reports whether this end needs an answer that only the link can bring.
func (s *Session) awaitsLink() bool {
	l := s.link
	switch {
	case l == nil || l.state < linkProbing:
		return false
	case l.state == linkProbing:
		return s.config.Dialer || s.control.lost != nil
	}
	return l.peerSeen < l.lastQuestion || s.tx.segments.Len() > 0 || l.probeOwed || l.answerOwed || s.rx.urgent
}

// watchLink gives up a link that stays silent while the peer answers by TCP. A
// peer that is merely slow answers on neither, and keeps its link.
func (s *Session) watchLink() {
	l := s.link
	if !s.awaitsLink() {
		l.heard()
		return
	}
	l.silence++
	silent := time.Duration(l.silence) * TickInterval
	switch {
	case s.control.lost != nil:
		if !l.alone && silent > aloneWait+2*s.config.RoundTrip && s.config.Host.Now() >= s.control.giveUpAt || silent > s.config.Patience {
			s.end(s.control.lost)
		}
	case l.silence == pingTicks+1:
		s.control.pingOwed = true
	case l.verdict > 0 && l.silence >= l.verdict:
		s.LinkFailed(rdma.Errorf(rdma.ErrUnreachable, "nothing came for %v, though the peer answers by TCP", silent))
	}
}

func (s *Session) handlePong() {
	if s.path.askedAt != 0 {
		s.judgeOutage()
	}
	l := s.link
	if l == nil || l.silence <= pingTicks || l.verdict > 0 {
		return
	}
	grace := graceTicks
	if l.state != linkUp || s.config.NoFallback {
		grace = longGraceTicks
	}
	l.verdict = l.silence + grace + min(2*(l.silence-pingTicks-1), maxSlowTicks+s.roundTripTicks(4))
}
