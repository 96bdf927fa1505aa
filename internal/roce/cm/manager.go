// Package cm is the InfiniBand connection manager as a state machine: it sets
// up and ends RC and UC connections, and resolves UD services (SIDR).
//
// It has no I/O, goroutine, lock, clock or global randomness. Its driver feeds
// it with HandleMAD, calls HandleTimeout at NextDeadline, and after any call
// drains PollEvent and then PollTransmit.
//
//	dialler                     listener
//	Dial        ---- REQ --->   Requested, Listener.Next
//	            <--- MRA ----   (while the application thinks)
//	Replied     <--- REP ----   Accept, or Reject
//	Confirm     ---- RTU --->   Established
//	Close       ---- DREQ -->   Ended
//	Ended       <--- DREP ---
package cm

import (
	"cmp"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
)

// Vendor marks Farwire in the ECE field. It is a locally administered ID.
const Vendor = 0x024657

// The defaults of Params.Timeout and Listen's backlog.
const (
	DefaultTimeout = 4500 * time.Millisecond
	DefaultBacklog = 1024
)

const (
	// patience bounds a step that an application, on either side, drags out.
	patience = 2 * time.Minute
	// resolveTimeout replaces DefaultTimeout for a UD service. SIDR has no MRA with
	// which a slow listener could ask for time, and a fresh request would reach it as
	// a second client.
	resolveTimeout = 20 * time.Second
	// Clients often start just before their server, so a request that nobody
	// listens for is held a while, and offered again at intervals.
	holdTime     = 200 * time.Millisecond
	holdInterval = 25 * time.Millisecond
	// timeWait is how long an ended connection still absorbs duplicates.
	timeWait = 10 * time.Second

	maxHeld     = 256  // further unmatched requests are rejected at once
	maxTimeWait = 4096 // the oldest is forgotten early
	maxOutbox   = 4096 // further messages are lost, as on a network
)

// Path is the pair of devices that a message travels between.
type Path struct {
	Local  netip.Addr
	Remote netip.AddrPort // where the peer's device receives UDP
}

// Config describes the device that a Manager serves. Its functions may be nil,
// and must not call the Manager.
type Config struct {
	Seed [32]byte
	GUID uint64
	// Slot is the top byte of every local communication ID; see Steer.
	Slot uint8
	// PathMTU returns the largest RoCE MTU, in bytes, that a path carries.
	// Requests for more are rejected with that figure.
	PathMTU func(Path) int
	// Forward offers a request that has no listener here to another process,
	// and reports whether it was taken. It must not keep mad.
	Forward func(path Path, mad []byte) bool
}

// Transmit is a MAD for the peer's QP 1.
type Transmit struct {
	Path Path
	MAD  [wire.MADSize]byte
}

// EventKind says what happened to a connection.
type EventKind uint8

const (
	// Requested means that Conn.Listener has one more request to give.
	Requested EventKind = iota + 1
	// Replied means that a dial was accepted. Ready the QP from Conn.Remote,
	// then call Confirm, or Close.
	Replied
	// Established means that both QPs are ready.
	Established
	// Ended is the last event of every connection, and Conn.Err says why.
	// A UD service has been resolved when its dial ends without error.
	Ended
)

// Event is a change that the driver must act on.
type Event struct {
	Kind EventKind
	Conn *Conn
}

// Counters count messages since the Manager was made.
type Counters struct {
	Received, Sent uint64
	Resent         uint64 // for want of an answer
	Malformed      uint64
	Unexpected     uint64 // duplicates, and messages for unknown connections
	Refused        uint64 // requests that no application saw
	Stale          uint64 // connections ended because the peer reused its QP
}

// Manager holds one device's connections.
type Manager struct {
	Counters Counters

	config    Config
	random    *rand.Rand
	listeners map[wire.CMServiceID][]*Listener
	byID      map[uint32]*Conn     // every connection, by local ID
	byRequest map[requestKey]*Conn // passive ones, to spot duplicates
	byPeerQP  map[peerQP]*Conn     // live ones, to spot stale connections
	timers    timerHeap
	held      []*Conn
	closing   int
	waiting   queue[*Conn] // in time-wait, oldest first
	outbox    queue[Transmit]
	events    queue[Event]
}

type requestKey struct {
	peer netip.AddrPort
	id   uint32
	sidr bool
}

type peerQP struct {
	peer netip.AddrPort
	guid uint64
	qpn  uint32
}

// New returns a Manager with no listeners or connections.
func New(config Config) *Manager {
	return &Manager{
		config:    config,
		random:    rand.New(rand.NewChaCha8(config.Seed)),
		listeners: map[wire.CMServiceID][]*Listener{},
		byID:      map[uint32]*Conn{},
		byRequest: map[requestKey]*Conn{},
		byPeerQP:  map[peerQP]*Conn{},
	}
}

// PollEvent returns the next event, if there is one.
func (m *Manager) PollEvent() (Event, bool) { return m.events.pop() }

// PollTransmit returns the next message to send, if there is one.
func (m *Manager) PollTransmit() (Transmit, bool) { return m.outbox.pop() }

// Closing returns how many connections still await the answer to their DREQ.
func (m *Manager) Closing() int { return m.closing }

// Select returns the connections that have not ended and that match, by local ID.
func (m *Manager) Select(match func(*Conn) bool) (conns []*Conn) {
	for _, c := range m.byID {
		if c.state != ended && match(c) {
			conns = append(conns, c)
		}
	}
	slices.SortFunc(conns, func(a, b *Conn) int { return cmp.Compare(a.localID, b.localID) })
	return conns
}

// HandleMAD takes the payload of a packet for QP 1, and does not keep it.
func (m *Manager) HandleMAD(now rdma.Time, path Path, mad []byte) {
	m.Counters.Received++
	var msg wire.CMMessage
	if msg.Parse(mad) != nil {
		m.Counters.Malformed++
		return
	}
	if msg.Kind == wire.CMReq || msg.Kind == wire.CMSIDRReq {
		m.handleRequest(now, path, &msg, mad)
		return
	}
	c := m.find(path, &msg)
	if c == nil || !c.handle(now, &msg) {
		m.Counters.Unexpected++
	}
	// These answers need no state, and spare the peer its retries.
	answer := wire.CMMessage{Transaction: msg.Transaction, LocalID: msg.RemoteID, RemoteID: msg.LocalID}
	switch {
	case msg.Kind == wire.CMDReq:
		answer.Kind = wire.CMDRep
	case msg.Kind == wire.CMRep && c == nil:
		answer.Kind, answer.Subject, answer.Reason = wire.CMRej, wire.CMAboutRep, wire.CMReasonUnknownID
	default:
		return
	}
	m.send(path, &answer)
}

// find returns the connection that a message other than a request is for.
func (m *Manager) find(path Path, msg *wire.CMMessage) *Conn {
	var c *Conn
	switch {
	case msg.Kind == wire.CMSIDRRep:
		c = m.byID[msg.LocalID]
	case msg.Kind == wire.CMRej && msg.RemoteID == 0: // a dialler gave up before it learnt our ID
		c = m.byRequest[requestKey{peer: path.Remote, id: msg.LocalID}]
	default:
		c = m.byID[msg.RemoteID]
	}
	if c == nil || c.Path.Remote.Addr() != path.Remote.Addr() || (c.Type == rdma.UD) != (msg.Kind == wire.CMSIDRRep) {
		return nil
	}
	// Linux leaves its own ID out when it rejects a request.
	anonymous := msg.Kind == wire.CMRej && msg.LocalID == 0 && c.state == requestSent
	if c.remoteID != 0 && c.remoteID != msg.LocalID && !anonymous {
		return nil
	}
	return c
}

func (m *Manager) send(path Path, msg *wire.CMMessage) {
	var mad [wire.MADSize]byte
	msg.Put(&mad)
	m.transmit(path, &mad)
}

func (m *Manager) transmit(path Path, mad *[wire.MADSize]byte) {
	if m.outbox.len() < maxOutbox {
		m.outbox.push(Transmit{Path: path, MAD: *mad})
		m.Counters.Sent++
	}
}

// register gives c a fresh local ID.
func (m *Manager) register(c *Conn) {
	delete(m.byID, c.localID)
	for c.localID = 0; c.localID == 0 || m.byID[c.localID] != nil; {
		c.localID = uint32(m.config.Slot)<<24 | m.random.Uint32()>>8
	}
	m.byID[c.localID] = c
}

// claimPeerQP records that c is connected to a QP of its peer. A QP serves one
// connection, so any other that we still have with it is stale, and is ended.
func (m *Manager) claimPeerQP(now rdma.Time, c *Conn) (wasStale bool) {
	old := m.byPeerQP[c.peerQP]
	if old != nil {
		m.Counters.Stale++
		old.abandon(now, wire.CMReasonStale, nil, old.stale())
	}
	m.byPeerQP[c.peerQP] = c
	return old != nil
}
