package roce

import (
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/transport"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/soft/lifeline"
)

// This file ends the calls of a peer device that has gone. A call may have no QP to do that for it.

func (c *call) watchLocked() {
	d, peer := c.device, &c.conn.Remote
	if !peer.Farwire || peer.QKey&signatureMask != signature || c.conn.PeerGUID() == d.peers.hub.ID() {
		return
	}
	c.line = d.peers.hub.Hold(c.conn.Path.Local, c.conn.Path.Remote.Addr(), lifeline.Name{ID: c.conn.PeerGUID(), Port: uint16(peer.QKey)})
	if d.connections.watched[c.line] == nil {
		d.connections.watched[c.line] = map[*call]struct{}{}
	}
	d.connections.watched[c.line][c] = struct{}{}
}

func (c *call) unwatchLocked() {
	watched := c.device.connections.watched
	if c.line == nil {
		return
	}
	if delete(watched[c.line], c); len(watched[c.line]) == 0 {
		delete(watched, c.line)
	}
	c.line.Release()
	c.line = nil
}

func (d *Device) anyCallLocked(line *lifeline.Peer) *call {
	for c := range d.connections.watched[line] {
		return c
	}
	return nil
}

// askByCallLocked is askPeer for a line that no QP holds.
func (d *Device) askByCallLocked(line *lifeline.Peer) (silence time.Duration) {
	c := d.anyCallLocked(line)
	if c == nil {
		return 0
	}
	// A communication ID starts with its device's slot, as a QPN does. The bit keeps it from being QP 1.
	const notManagement = 2
	card := wire.Card{Kind: wire.CardAsk, SrcQP: c.conn.LocalID()>>8 | notManagement, From: d.peers.hub.ID(), To: c.conn.PeerGUID()}
	d.engine.SendCard(c.conn.Path.Local, c.conn.Path.Remote, c.conn.RemoteID()>>8|notManagement, &card)
	return rdma.Forever // only an answer counts
}

func (d *Device) answerCallsLocked(from uint64) {
	for line := range d.connections.watched {
		if d.anyCallLocked(line).conn.PeerGUID() == from {
			line.Answered()
		}
	}
}

// endCallsLocked leaves to its QP a call whose program asked to bear more silence.
func (d *Device) endCallsLocked(line *lifeline.Peer, silence time.Duration, why string) {
	for c := range d.connections.watched[line] {
		cause := rdma.Errorf(transport.ErrPeerLost, "lost the peer at %v: %s", c.conn.Path.Remote, why)
		if c.qp == nil {
			d.closeLinkLocked(c.link, cause)
		} else if !c.qp.inner.Outlasts(silence) {
			loseLocked(c.qp, cause) // the two QPs may not have met yet
		}
	}
}
