package secure

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
)

const (
	firstRetry     = 20 * time.Millisecond
	longestRetry   = 500 * time.Millisecond
	handshakeLimit = 5 * time.Second
	// resendLimit is the oldest that a MAD may be to be repeated in a new session.
	resendLimit = time.Second

	maxStarting       = 2048
	packetsPerSession = 512
	bytesPerSession   = 1 << 20
	bytesInAll        = 8 << 20
)

// ErrQueueFull means that too much is waiting for handshakes already.
var ErrQueueFull = errors.New("too many packets are waiting for a key exchange")

type senderKey struct {
	local  netip.Addr
	remote netip.AddrPort
	member Route
}

// sender is the initiator's end of a session, or of one after another.
type sender struct {
	seat seat
	key  senderKey

	sealer   *Sealer // nil until the first welcome
	session  uint64
	peerSlot uint8
	attempt  *attempt // the handshake in progress, if any

	queue    []waiting
	queued   int  // bytes
	flushing bool // it is in Tunnel.flushing

	// The latest packet, and its bytes if it was a MAD. Repeating that saves a
	// dial to a restarted peer from waiting for the CM's own timeout.
	last   waiting
	lastAt rdma.Time
}

type waiting struct {
	path  Path
	route Route
	data  []byte
}

type attempt struct {
	path      Path
	route     Route
	initiator *Initiator // nil while the rate limit holds it back
	hello     []byte
	name      uint64
	forged    bool // a false welcome has come

	interval   time.Duration
	due, limit rdma.Time
}

// Seal appends the datagram that carries pkt to dst, which must not overlap
// it. If the packet has to wait for a handshake, Seal keeps a copy for
// PollTransmit and returns nil, or fails with ErrQueueFull.
func (t *Tunnel) Seal(now rdma.Time, dst []byte, path Path, route Route, pkt []byte) ([]byte, error) {
	s := t.sender(now, path, route)
	s.last.path, s.last.route, s.last.data, s.lastAt = path, route, s.last.data[:0], now
	if s.sealer == nil && !t.start(now, s) {
		t.counters.QueueFull++
		return nil, ErrQueueFull
	}
	if s.sealer == nil || (s.flushing && len(s.queue) > 0) {
		return nil, t.enqueue(s, waiting{path, route, pkt})
	}
	if route.QPN == wire.MADQPN {
		s.last.data = append(s.last.data, pkt...)
		if s.attempt != nil {
			_ = t.enqueue(s, s.last) // in case this session is dead; the CM retries anyway
		}
	}
	return t.seal(dst, s, route, pkt), nil
}

func (t *Tunnel) sender(now rdma.Time, path Path, route Route) *sender {
	key := senderKey{path.Local, path.Remote, route.member()}
	if s := t.senders[key]; s != nil {
		t.senderSeats.touch(now, &s.seat)
		return s
	}
	s := &sender{key: key}
	t.senders[key] = s
	t.seat(now, &t.senderSeats, &s.seat, path, func() {
		t.endAttempt(s)
		t.abandonQueue(s)
		t.forgetSession(s)
		delete(t.senders, s.key)
	})
	return s
}

func (t *Tunnel) forgetSession(s *sender) {
	if t.awaiting[s.session] == s {
		delete(t.awaiting, s.session)
	}
}

func (t *Tunnel) seal(dst []byte, s *sender, route Route, pkt []byte) []byte {
	if route.ByService {
		route.Slot = s.peerSlot // who keeps the session while nobody listens
	}
	start, number := len(dst), s.sealer.Next()
	dst = header{opcode: opData, route: route, senderSlot: t.slot, token: s.session}.append(dst)
	dst = binary.BigEndian.AppendUint64(dst, number)
	dst, _ = s.sealer.Seal(dst, number, dst[start:], pkt) // the next number is always in sequence
	t.counters.Sealed++
	return dst
}

func (t *Tunnel) enqueue(s *sender, p waiting) error {
	size := len(p.data)
	if len(s.queue) == packetsPerSession || s.queued+size > bytesPerSession || t.queued+size > bytesInAll {
		t.counters.QueueFull++
		return ErrQueueFull
	}
	p.data = bytes.Clone(p.data)
	s.queue, s.queued, t.queued = append(s.queue, p), s.queued+size, t.queued+size
	return nil
}

func (t *Tunnel) dequeue(s *sender) waiting {
	p := shift(&s.queue)
	s.queued, t.queued = s.queued-len(p.data), t.queued-len(p.data)
	if len(s.queue) == 0 {
		s.queue = nil
	}
	return p
}

func (t *Tunnel) abandonQueue(s *sender) {
	t.counters.Abandoned += uint64(len(s.queue))
	s.queue, s.queued, t.queued = nil, 0, t.queued-s.queued
}

// start reports whether a handshake is in progress, now or already.
func (t *Tunnel) start(now rdma.Time, s *sender) bool {
	if s.attempt == nil && len(t.starting) < maxStarting {
		s.attempt = &attempt{path: s.last.path, route: s.last.route, interval: firstRetry, limit: now.Add(handshakeLimit)}
		t.starting = append(t.starting, s)
		t.sendHello(now, s)
	}
	return s.attempt != nil
}

func (t *Tunnel) sendHello(now rdma.Time, s *sender) {
	a := s.attempt
	a.due, a.interval = min(now.Add(a.interval), a.limit), min(2*a.interval, longestRetry)
	t.retryAt = min(t.retryAt, a.due)
	if a.initiator == nil {
		if !t.allow(now, &t.initiations) {
			return
		}
		hello := header{opcode: opHello, route: a.route, senderSlot: t.slot}.append(nil)
		initiator, message, err := Initiate(t.key, t.random, prologueOf(hello), make([]byte, welcomePayload))
		if err != nil {
			t.fail(s, err)
			return
		}
		a.initiator, a.hello = initiator, append(hello, message...)
		a.name = digest(a.hello)
		t.awaiting[a.name] = s
		t.counters.Initiated++
	}
	t.sendControl(a.path, a.hello)
}

func (t *Tunnel) retryHandshakes(now rdma.Time) {
	t.retryAt = rdma.Never
	for _, s := range slices.Clone(t.starting) {
		switch a := s.attempt; {
		case now >= a.limit:
			t.fail(s, ErrNoAnswer)
		case now >= a.due:
			t.sendHello(now, s)
		default:
			t.retryAt = min(t.retryAt, a.due)
		}
	}
}

func (t *Tunnel) endAttempt(s *sender) {
	if s.attempt == nil {
		return
	}
	if s.attempt.initiator != nil {
		delete(t.awaiting, s.attempt.name)
	}
	s.attempt = nil
	if t.starting = slices.DeleteFunc(t.starting, func(other *sender) bool { return other == s }); len(t.starting) == 0 {
		t.retryAt = rdma.Never
	}
}

// fail leaves any earlier session in use, as the refusal may be forged.
func (t *Tunnel) fail(s *sender, err error) {
	t.counters.Failed++
	if len(t.failures) < maxFailures {
		t.failures = append(t.failures, Failure{s.key.remote, s.attempt.route, err})
	}
	t.endAttempt(s)
	if !s.flushing {
		t.abandonQueue(s)
	}
}

// answered returns the sender whose hello has this digest.
func (t *Tunnel) answered(name uint64) *sender {
	if s := t.awaiting[name]; s != nil && s.attempt != nil && s.attempt.initiator != nil && s.attempt.name == name {
		return s
	}
	return nil
}

func (t *Tunnel) handleWelcome(now rdma.Time, h header, welcome []byte) {
	s := t.answered(h.token)
	if s == nil {
		t.counters.Stale++
		return
	}
	if s.attempt.forged && !t.allow(now, &t.initiations) {
		return
	}
	payload, sealer, _, err := s.attempt.initiator.Finish(welcome[headerSize:])
	if err != nil {
		s.attempt.forged = true
		t.counters.Forged++
		return
	}
	t.endAttempt(s)
	t.forgetSession(s)
	s.sealer, s.session, s.peerSlot = sealer, binary.BigEndian.Uint64(payload), payload[8]
	if t.awaiting[s.session] == nil { // the peer chose it, and must not displace another's
		t.awaiting[s.session] = s
	}
	if !s.flushing {
		s.flushing, t.flushing = true, append(t.flushing, s)
	}
}

func (t *Tunnel) handleRefusal(now rdma.Time, h header) {
	if s, err := t.answered(h.token), helloRefusals[h.cause]; s != nil && err != nil {
		t.fail(s, err)
		return
	}
	s := t.awaiting[h.token]
	if s == nil || s.sealer == nil || h.token != s.session || h.cause != causeUnknownSession || s.attempt != nil {
		t.counters.Stale++
		return
	}
	// The session stays in use until a welcome proves that there is a better one.
	if t.start(now, s) && len(s.last.data) > 0 && now.Sub(s.lastAt) < resendLimit {
		_ = t.enqueue(s, s.last) // the CM retries anyway
		s.last.data = s.last.data[:0]
	}
}
