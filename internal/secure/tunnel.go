package secure

import (
	"io"
	"net/netip"
	"time"

	"github.com/farwire/farwire/internal/rdma"
)

const (
	// A receiver outlasts its sender, which then seldom finds a session gone.
	senderIdle   = 60 * time.Second
	receiverIdle = 90 * time.Second
	// unprovenLife is how long a welcome waits for the first packet.
	unprovenLife = 2 * handshakeLimit

	// Limits for each direction. A peer is an IP address.
	sessionsPerPeer = 2048
	sessionsInAll   = 16384
	unprovenPerPeer = 512
	unprovenInAll   = 2048

	maxControl  = 1024 // handshake messages and refusals waiting to be sent
	maxFailures = 1024
)

// Path is the two ends of a datagram. Tunnel datagrams must all leave from the
// port that the device listens on.
type Path struct {
	Local  netip.Addr
	Remote netip.AddrPort
	TOS    uint8
}

// Failure reports a handshake that was refused or never answered. Refusals
// cannot be authenticated: let one end a dial, but never a connection.
type Failure struct {
	Remote netip.AddrPort
	Route  Route // of the packet that started it
	// Err is ErrWrongKey, ErrPeerHasNoKey, ErrUnknownVersion or ErrNoAnswer,
	// unless the source of randomness failed.
	Err error
}

// Counters count what a Tunnel has done, and what it has dropped by cause.
type Counters struct {
	Sealed, Opened      uint64
	Initiated, Accepted uint64 // handshakes
	Failed              uint64 // handshakes of ours

	Malformed      uint64
	UnknownVersion uint64
	WrongKey       uint64 // hellos, damaged ones among them
	Unencrypted    uint64 // calls of RefusePlain
	UnknownSession uint64
	Forged         uint64 // data and welcomes
	Replayed       uint64
	Stale          uint64 // answers to nothing that is in progress
	RateLimited    uint64
	QueueFull      uint64
	Abandoned      uint64 // queued packets whose session never started
	Evicted        uint64 // sessions that made way for others
}

// Tunnel seals single packets for any number of peers that have its key.
//
// A session carries packets one way, to one of the devices at an address. The
// sender starts it on demand, and starts another if the receiver has forgotten
// it. Like the network, a Tunnel may lose a packet; it never delivers one
// twice, except that one for QP 1 may be sent again in a new session.
//
// After any other call, drain PollTransmit and PollFailure, and call
// HandleTimeout at NextDeadline.
type Tunnel struct {
	key    *Key
	random io.Reader
	slot   uint8

	senders   map[senderKey]*sender
	awaiting  map[uint64]*sender // by the token that an answer would bear
	starting  []*sender          // those with a handshake in progress
	flushing  []*sender          // those with a queue to send
	retryAt   rdma.Time          // no later than the first due among starting
	queued    int                // bytes, over all senders
	receivers map[uint64]*receiver
	welcomed  map[uint64]*receiver // by the digest of the hello

	senderSeats, receiverSeats, unprovenSeats roster
	initiations, acceptances, refusals        rateLimit

	control  []datagram
	failures []Failure
	counters Counters
}

type datagram struct {
	path Path
	data []byte
}

// NewTunnel returns the tunnel of a device, whose slot is 0 unless it shares
// its address. The randomness must be cryptographic.
func NewTunnel(key *Key, random io.Reader, slot uint8) *Tunnel {
	return &Tunnel{
		key: key, random: random, slot: slot, retryAt: rdma.Never,
		senders: map[senderKey]*sender{}, awaiting: map[uint64]*sender{},
		receivers: map[uint64]*receiver{}, welcomed: map[uint64]*receiver{},
		senderSeats:   roster{lifetime: senderIdle, perPeer: sessionsPerPeer, total: sessionsInAll},
		receiverSeats: roster{lifetime: receiverIdle, perPeer: sessionsPerPeer, total: sessionsInAll},
		unprovenSeats: roster{lifetime: unprovenLife, perPeer: unprovenPerPeer, total: unprovenInAll},
	}
}

// HandlePacket takes a datagram for which IsTunnel holds, and may overwrite it.
// If it carried an authentic, new packet, that is returned, within pkt.
func (t *Tunnel) HandlePacket(now rdma.Time, path Path, pkt []byte) []byte {
	path.TOS = 0 // answers do not echo it
	h, ok := parseHeader(pkt)
	switch {
	case !ok:
		t.counters.Malformed++
	case h.opcode == opRefusal:
		t.handleRefusal(now, h)
	case h.version != tunnelVersion:
		t.counters.UnknownVersion++
		if refusal := refusalOf(pkt, causeUnknownVersion); refusal != nil && t.allow(now, &t.refusals) {
			t.sendControl(path, refusal)
		}
	case h.opcode == opData && len(pkt) > TunnelOverhead:
		return t.handleData(now, path, h, pkt)
	case h.opcode == opHello && len(pkt) == handshakeSize:
		t.handleHello(now, path, h, pkt)
	case h.opcode == opWelcome && len(pkt) == handshakeSize:
		t.handleWelcome(now, h, pkt)
	default:
		t.counters.Malformed++
	}
	return nil
}

// RefusePlain answers an unencrypted REQ or SIDR REQ, whose sender's ID has
// its slot as the top byte. See KeyRequired.
func (t *Tunnel) RefusePlain(now rdma.Time, path Path, communicationID uint32) {
	t.counters.Unencrypted++
	path.TOS = 0
	t.refuse(now, path, uint8(communicationID>>24), causeKeyRequired, uint64(communicationID))
}

func (t *Tunnel) refuse(now rdma.Time, path Path, slot, cause uint8, token uint64) {
	if t.allow(now, &t.refusals) {
		t.sendControl(path, answerTo(slot, opRefusal, cause, token))
	}
}

func (t *Tunnel) allow(now rdma.Time, limit *rateLimit) bool {
	ok := limit.allow(now)
	if !ok {
		t.counters.RateLimited++
	}
	return ok
}

func (t *Tunnel) seat(now rdma.Time, r *roster, s *seat, path Path, end func()) {
	if r.add(now, s, path.Remote.Addr(), end) {
		t.counters.Evicted++
	}
}

func (t *Tunnel) sendControl(path Path, data []byte) {
	if len(t.control) == maxControl {
		t.counters.QueueFull++
		return
	}
	t.control = append(t.control, datagram{path, data})
}

// PollTransmit appends the next datagram to send, if there is one, to dst.
func (t *Tunnel) PollTransmit(dst []byte) ([]byte, Path, bool) {
	if len(t.control) > 0 {
		d := shift(&t.control)
		return append(dst, d.data...), d.path, true
	}
	for len(t.flushing) > 0 {
		if s := t.flushing[0]; len(s.queue) > 0 {
			p := t.dequeue(s)
			return t.seal(dst, s, p.route, p.data), p.path, true
		}
		shift(&t.flushing).flushing = false
	}
	return dst, Path{}, false
}

// PollFailure returns the next handshake that failed.
func (t *Tunnel) PollFailure() (Failure, bool) {
	if len(t.failures) == 0 {
		return Failure{}, false
	}
	return shift(&t.failures), true
}

// shift removes the first element of a queue.
func shift[T any](queue *[]T) T {
	first := (*queue)[0]
	clear((*queue)[:1])
	*queue = (*queue)[1:]
	return first
}

// NextDeadline returns when HandleTimeout is due.
func (t *Tunnel) NextDeadline() rdma.Time {
	return min(t.retryAt, t.senderSeats.deadline(), t.receiverSeats.deadline(), t.unprovenSeats.deadline())
}

// HandleTimeout repeats or gives up handshakes, and forgets idle sessions.
func (t *Tunnel) HandleTimeout(now rdma.Time) {
	if now >= t.retryAt {
		t.retryHandshakes(now)
	}
	t.senderSeats.expire(now)
	t.receiverSeats.expire(now)
	t.unprovenSeats.expire(now)
}

// Counters returns the counts so far.
func (t *Tunnel) Counters() Counters { return t.counters }
