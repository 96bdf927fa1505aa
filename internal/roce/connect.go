package roce

import (
	"context"
	"net/netip"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/cm"
	"github.com/farwire/farwire/internal/roce/transport"
	"github.com/farwire/farwire/internal/roce/udp"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/soft"
	"github.com/farwire/farwire/internal/soft/lifeline"
)

// This file drives the connection manager. Every call into it is followed by
// drainConnectionsLocked, so its events are never stale.

// closeLinger is how long Close waits for peers to answer our DREQs: enough
// for three tries.
const closeLinger = 300 * time.Millisecond

// connections is the device's part, guarded by its lock.
type connections struct {
	manager *cm.Manager
	claims  map[wire.CMServiceID]*claim
	watched map[*lifeline.Peer]map[*call]struct{}
	closing bool
	quiet   chan struct{} // if not nil, closed once no DREQ awaits an answer
}

// connection is a QP's part.
type connection struct {
	kind rdma.QPType
	srq  bool
	link *link // nil unless the CM is connecting the QP, or has done so
}

// link is the Owner of a cm.Conn that the program knows of.
type link struct {
	conn *cm.Conn
	qp   *qp   // nil for a look-up, before Accept, and once the QP has left
	call *call // nil unless the program moves its QP itself

	// A Dial, Accept or Resolve waits for settled, and then returns err.
	settled   chan struct{}
	isSettled bool
	err       error
	release   func() // gives up the listener's port, if the link holds it
}

func newLink(conn *cm.Conn) *link {
	l := &link{conn: conn, settled: make(chan struct{})}
	conn.Owner = l
	return l
}

func (l *link) settle(err error) {
	if l.isSettled {
		return
	}
	l.isSettled, l.err = true, err
	close(l.settled)
	if l.release != nil {
		l.release()
	}
}

func (l *link) attach(q *qp) {
	l.qp, q.link = q, l
	q.inner.OnMove = func(local netip.Addr, peer netip.AddrPort) { l.conn.Path = cm.Path{Local: local, Remote: peer} }
}

func (l *link) detach() {
	if q := l.qp; q != nil {
		l.qp, q.link, q.inner.OnFirstPacket, q.inner.OnMove = nil, nil, nil, nil
	}
}

func (d *Device) openConnections() {
	config := cm.Config{Seed: soft.RandomSeed(), GUID: d.peers.hub.ID(), PathMTU: d.pathMTU}
	if slot, shared := d.conn.Slot(); shared {
		config.Slot = slot
		if !d.keyed() {
			config.Forward = d.forwardLocked
		}
	}
	d.connections = connections{manager: cm.New(config), claims: map[wire.CMServiceID]*claim{}, watched: map[*lifeline.Peer]map[*call]struct{}{}}
}

// pathMTU leaves it to Accept to explain a path that has no route.
func (d *Device) pathMTU(path cm.Path) int {
	if _, route, err := d.resolve(rdma.Path{Peer: path.Remote, Source: path.Local}); err == nil {
		return route.MTU()
	}
	return transport.Limits.MaxMTU
}

// forwardLocked passes a request on, if another process now listens for it.
func (d *Device) forwardLocked(path cm.Path, mad []byte) bool {
	to := netip.AddrPortFrom(path.Local, d.conn.LocalAddr().Port())
	pkt := d.engine.RebuildManagement(path.Remote, to, mad)
	return d.conn.Redeliver(udp.Datagram{From: path.Remote, To: to, Data: pkt})
}

// closeConnections ends what remains once the QPs and listeners are closed.
func (d *Device) closeConnections() {
	quiet := make(chan struct{})
	d.Lock()
	d.connections.closing, d.connections.quiet = true, quiet
	d.abortLocked(errClosed, func(*cm.Conn) bool { return true })
	d.sendAndUnlock()
	select {
	case <-quiet:
	case <-time.After(closeLinger):
	}
}

// failDialsLocked ends the dials and look-ups that still wait for a service of peer.
func (d *Device) failDialsLocked(peer netip.AddrPort, service wire.CMServiceID, err error) {
	d.abortLocked(err, func(c *cm.Conn) bool { return awaitsPeer(c, peer) && c.Service == service })
}

// failDialLocked ends the one that has this communication ID.
func (d *Device) failDialLocked(peer netip.AddrPort, id uint32, err error) {
	d.abortLocked(err, func(c *cm.Conn) bool { return awaitsPeer(c, peer) && c.LocalID() == id })
}

func awaitsPeer(c *cm.Conn, peer netip.AddrPort) bool {
	l, known := c.Owner.(*link)
	return known && !l.isSettled && c.Listener == nil && c.Path.Remote == peer
}

func (d *Device) abortLocked(cause error, match func(*cm.Conn) bool) {
	for _, c := range d.connections.manager.Select(match) {
		c.Abort(d.now(), wire.CMReasonConsumer, cause)
		if l, known := c.Owner.(*link); known {
			l.settle(cause)
		}
	}
	d.drainConnectionsLocked()
}

func (d *Device) handleManagement(now rdma.Time, meta transport.Meta, mad []byte) {
	d.connections.manager.HandleMAD(now, cm.Path{Local: meta.To.Addr(), Remote: meta.From}, mad)
	d.drainConnectionsLocked()
}

func (d *Device) connectionDeadlineLocked() rdma.Time { return d.connections.manager.NextDeadline() }

func (d *Device) connectionTimeoutLocked(now rdma.Time) {
	d.connections.manager.HandleTimeout(now)
	d.drainConnectionsLocked()
}

func (d *Device) connectionCountersLocked() map[string]uint64 {
	c := &d.connections.manager.Counters
	return map[string]uint64{
		"cm_received": c.Received, "cm_sent": c.Sent, "cm_resent": c.Resent, "cm_malformed": c.Malformed,
		"cm_unexpected": c.Unexpected, "cm_refused": c.Refused, "cm_stale": c.Stale,
	}
}

// drainConnectionsLocked acts on the manager's events, and hands its messages
// to the engine.
func (d *Device) drainConnectionsLocked() {
	cs := &d.connections
	for event, ok := cs.manager.PollEvent(); ok; event, ok = cs.manager.PollEvent() {
		l, known := event.Conn.Owner.(*link)
		switch {
		case event.Kind == cm.Requested:
			d.handleRequestedLocked(event.Conn)
		case !known: // a request that the program never took
		case l.call != nil:
			l.call.handleLocked(event.Kind)
		case event.Kind == cm.Replied:
			d.handleRepliedLocked(l)
		case event.Kind == cm.Established:
			l.settle(nil)
		case event.Kind == cm.Ended:
			d.handleEndedLocked(l)
		}
	}
	for t, ok := cs.manager.PollTransmit(); ok; t, ok = cs.manager.PollTransmit() {
		mad := t.MAD // it escapes; if t did, every timeout would allocate, with nothing to send
		d.engine.SendManagement(t.Path.Local, t.Path.Remote, 0, mad[:])
	}
	if cs.quiet != nil && cs.manager.Closing() == 0 {
		close(cs.quiet)
		cs.quiet = nil
	}
}

func (d *Device) handleEndedLocked(l *link) {
	q, c := l.qp, l.conn
	neverConnected := !l.isSettled && c.Listener == nil
	l.settle(c.Err)
	l.detach()
	if q == nil || neverConnected {
		return
	}
	cause := rdma.Errorf(rdma.ErrDisconnected, "the peer at %v disconnected", c.Path.Remote)
	if c.Err != nil {
		cause = rdma.Errorf(rdma.ErrDisconnected, "%w", c.Err)
	}
	if q.inner.InForce().State == rdma.StateError {
		d.handleEvent(rdma.Event{Kind: rdma.EventDisconnected, Owner: q, Err: cause})
	}
	q.inner.Fail(rdma.EventDisconnected, cause)
}

// await waits until the link is settled, and abandons it if ctx ends first.
func (d *Device) await(ctx context.Context, l *link) error {
	select {
	case <-l.settled:
		return l.err
	case <-ctx.Done():
	}
	d.Lock()
	defer d.sendAndUnlock()
	if !l.isSettled {
		if q := l.qp; q != nil && l.conn.Listener != nil {
			q.inner.Fail(rdma.EventDisconnected, rdma.Errorf(rdma.ErrDisconnected, "Accept was abandoned: %w", ctx.Err()))
		}
		d.closeLinkLocked(l, ctx.Err())
	}
	return l.err
}

// closeLinkLocked frees the link's QP for other uses, and tells the peer.
func (d *Device) closeLinkLocked(l *link, cause error) {
	l.settle(cause)
	if l.detach(); l.call != nil {
		l.call.tell(cm.Ended, cause)
	}
	l.conn.Close(d.now())
	d.drainConnectionsLocked()
}

var errEnded = rdma.Errorf(rdma.ErrClosed, "the QP was closed, reset or disconnected while connecting")

func (q *qp) endConnectionLocked() {
	switch l := q.link; {
	case l == nil:
	case l.call != nil: // it outlives its QP
		l.detach()
	default:
		q.device.closeLinkLocked(l, errEnded)
	}
}

// Disconnect implements device.QP.
func (q *qp) Disconnect() error {
	q.device.Lock()
	defer q.device.sendAndUnlock()
	q.sendLastAckLocked()
	q.endConnectionLocked()
	q.inner.Fail(rdma.EventDisconnected, rdma.Errorf(rdma.ErrDisconnected, "the program disconnected"))
	return nil
}
