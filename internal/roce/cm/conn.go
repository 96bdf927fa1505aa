package cm

import (
	"bytes"
	"encoding/binary"
	"net/netip"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
)

// Params is what one side tells the other about its QP.
type Params struct {
	QPN                uint32
	PSN                uint32 // the first that this side expects to receive
	QKey               uint32 // for UD; a connection carries it too, but has no use for it
	ResponderResources uint8  // Reads and atomics that this side serves at once
	InitiatorDepth     uint8  // and that it issues at once
	RNRRetries         uint8  // for the other side's QP
	SRQ, FlowControl   bool

	// The dialler alone chooses these, for both sides.
	MTU          int   // bytes
	Retries      uint8 // 0 to 7
	ACKTimeout   uint8 // 4.096 µs × 2^n
	TrafficClass uint8

	// Farwire says that the message bears Vendor, and with it Options. A reply
	// bears them only if the request did, and SIDR never does.
	Farwire bool
	Options uint32

	// Timeout, which is not sent, is how long the peer may stay silent in any
	// step of the connection; if 0, DefaultTimeout or for UD resolveTimeout.
	Timeout time.Duration

	// Private arrives padded with zeros, since the wire has no length for it.
	Private []byte
}

type state uint8

const (
	held            state = iota // a request that has no listener yet
	requestSent                  // awaits REP, or SIDR REP
	requestReceived              // awaits Accept
	replySent                    // awaits RTU
	replyReceived                // awaits Confirm
	established
	closing // awaits DREP
	ended
)

// Conn is a connection, or an attempt at one.
type Conn struct {
	// Owner is the driver's to use.
	Owner any
	// Path may be changed by the driver when a connection migrates.
	Path Path

	Type          rdma.QPType // UD resolves a service, and sets up no connection
	Service       wire.CMServiceID
	Source        netip.AddrPort // the dialler's address and CM port, by its own account
	Listener      *Listener      // nil on the dialling side
	Local, Remote Params
	// Err is why the connection ended: nil after a DREQ from the peer or a
	// resolution, and rdma.ErrClosed after Close or Reject.
	Err error

	m                 *Manager
	state             state
	localID, remoteID uint32
	transaction       uint64
	request           requestKey // zero on the dialling side
	peerQP            peerQP
	redials           int
	retry
	// last is the latest message worth repeating; while held, the request itself.
	last     [wire.MADSize]byte
	lastKind wire.CMKind
}

func (c *Conn) emit(kind EventKind) { c.m.events.push(Event{kind, c}) }

// send fills in the connection's IDs, sends the message and remembers it.
func (c *Conn) send(msg wire.CMMessage) {
	msg.Transaction, msg.LocalID, msg.RemoteID = c.transaction, c.localID, c.remoteID
	if msg.Kind == wire.CMSIDRRep {
		msg.LocalID, msg.Service = c.remoteID, c.Service
	}
	msg.Put(&c.last)
	c.lastKind = msg.Kind
	c.m.transmit(c.Path, &c.last)
}

// message returns the fields that REQ and REP share.
func (c *Conn) message(kind wire.CMKind) wire.CMMessage {
	p := &c.Local
	msg := wire.CMMessage{
		Kind: kind, GUID: c.m.config.GUID, QPN: p.QPN, PSN: p.PSN, QKey: p.QKey, SRQ: p.SRQ, FlowControl: p.FlowControl, Private: p.Private,
		ResponderResources: p.ResponderResources, InitiatorDepth: p.InitiatorDepth, RNRRetries: min(p.RNRRetries, 7),
	}
	if p.Farwire {
		msg.ECE = wire.ECE{Vendor: Vendor, Options: p.Options}
	}
	return msg
}

// learn takes the peer's side from its request or reply.
func (c *Conn) learn(msg *wire.CMMessage, private []byte) {
	c.remoteID = msg.LocalID
	c.peerQP = peerQP{c.Path.Remote, msg.GUID, msg.QPN}
	c.Remote = Params{
		QPN: msg.QPN, PSN: msg.PSN, QKey: msg.QKey, SRQ: msg.SRQ, FlowControl: msg.FlowControl, Private: bytes.Clone(private),
		ResponderResources: msg.ResponderResources, InitiatorDepth: msg.InitiatorDepth, RNRRetries: msg.RNRRetries,
	}
	if msg.ECE.Vendor == Vendor && (msg.Kind == wire.CMReq || c.Local.Farwire) {
		c.Remote.Farwire, c.Remote.Options = true, msg.ECE.Options
	}
}

// handle acts on a message other than a request, and reports whether it was news.
func (c *Conn) handle(now rdma.Time, msg *wire.CMMessage) bool {
	switch msg.Kind {
	case wire.CMRep:
		return c.handleReply(now, msg)
	case wire.CMSIDRRep:
		return c.handleResolution(now, msg)
	case wire.CMMRA:
		return c.handleMRA(now, msg)
	case wire.CMRTU:
		return c.Establish()
	case wire.CMRej:
		return c.handleReject(now, msg)
	case wire.CMDReq:
		return msg.QPN == c.Local.QPN && c.handleDisconnect(now)
	case wire.CMDRep:
		if c.state == closing {
			c.end(now, nil)
			return true
		}
	}
	return false
}

func (c *Conn) handleReject(now rdma.Time, msg *wire.CMMessage) bool {
	if c.state == ended {
		return false
	}
	if c.state != requestSent || !c.redial(now, msg) {
		c.end(now, c.rejected(msg.Reason, msg.Private))
	}
	return true
}

func (c *Conn) handleDisconnect(now rdma.Time) bool {
	switch c.state {
	case requestSent, replyReceived: // the listener accepted, and closed before we were ready
		c.end(now, c.rejected(wire.CMReasonConsumer, nil))
	case replySent, established, closing:
		c.Establish() // a dialler sends DREQ only after its RTU
		c.end(now, nil)
	default:
		return false
	}
	return true
}

// Close ends the connection from any state, and tells the peer. It may be
// repeated. Ended follows at once, or when the peer has answered or timed out.
func (c *Conn) Close(now rdma.Time) { c.abandon(now, wire.CMReasonConsumer, nil, errClosed) }

// Abort is Close with a cause for Err, and a reason for the peer if it is told one.
func (c *Conn) Abort(now rdma.Time, reason wire.CMReason, cause error) {
	c.abandon(now, reason, nil, cause)
}

// Withdraw rejects a connection at any step before it is established, even
// after this side has asked for it or accepted it.
func (c *Conn) Withdraw(now rdma.Time, reason wire.CMReason, private []byte) error {
	kind := wire.CMRej
	if c.Type == rdma.UD {
		kind = wire.CMSIDRRep
	}
	if c.state >= established {
		return c.tooLate()
	}
	if err := checkPrivate(private, kind.PrivateSize()); err != nil {
		return err
	}
	if c.state == replySent {
		c.send(wire.CMMessage{Kind: wire.CMRej, Subject: wire.CMAboutOther, Reason: reason, Private: private})
		c.end(now, errClosed)
	} else {
		c.abandon(now, reason, private, errClosed)
	}
	return nil
}

func (c *Conn) abandon(now rdma.Time, reason wire.CMReason, private []byte, cause error) {
	switch c.state {
	case held, requestReceived:
		c.refuse(now, wire.CMMessage{Reason: reason, Private: private}, cause)
	case requestSent:
		c.giveUp(now, cause)
	case replyReceived:
		c.send(wire.CMMessage{Kind: wire.CMRej, Subject: wire.CMAboutRep, Reason: reason, Private: private})
		c.end(now, cause)
	case replySent, established:
		// After a REP the peer may be established already, and only a DREQ is
		// repeated until it hears.
		c.Err, c.state, c.transaction = cause, closing, c.m.random.Uint64()
		c.m.closing++
		c.releasePeerQP()
		c.await(now, wire.CMMessage{Kind: wire.CMDReq, QPN: c.Remote.QPN})
	}
}

// giveUp withdraws a REQ or a REP. The peer may not have told us its ID, so it
// finds the connection by ours, which Linux pairs with our GUID. The service
// after that is for Steer.
func (c *Conn) giveUp(now rdma.Time, cause error) {
	if c.Type != rdma.UD {
		info := binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(nil, c.m.config.GUID), uint64(c.Service))
		c.send(wire.CMMessage{Kind: wire.CMRej, Subject: wire.CMAboutOther, Reason: wire.CMReasonTimeout, Info: info})
	}
	c.end(now, cause)
}

func (c *Conn) releasePeerQP() {
	if c.m.byPeerQP[c.peerQP] == c {
		delete(c.m.byPeerQP, c.peerQP)
	}
}

// end puts the connection into time-wait. The first cause stands.
func (c *Conn) end(now rdma.Time, cause error) {
	if c.Err == nil {
		c.Err = cause
	}
	if c.state != held {
		c.emit(Ended)
	}
	if c.state == closing {
		c.m.closing--
	}
	c.leaveQueue()
	c.releasePeerQP()
	c.state = ended
	c.m.enterTimeWait(now, c)
}

// PeerGUID returns the GUID in the peer's request or reply.
func (c *Conn) PeerGUID() uint64 { return c.peerQP.guid }

// RemoteID returns the peer's communication ID, or 0 until that is known.
func (c *Conn) RemoteID() uint32 { return c.remoteID }

// LocalID returns our communication ID.
func (c *Conn) LocalID() uint32 { return c.localID }
