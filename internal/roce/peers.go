package roce

import (
	"net/netip"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/transport"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/soft/lifeline"
)

// This file ends the QPs of a peer device that has gone. introduce.go says which they are.

// peers is the device's part, guarded by its lock.
type peers struct {
	hub    *lifeline.Hub
	byLine map[*lifeline.Peer]*peer
	introductions
}

// peer is another Farwire device, and our QPs that are connected to it.
type peer struct {
	line          *lifeline.Peer
	name          lifeline.Name
	local, remote netip.Addr // of the line
	qps           []*qp
}

// membership is a QP's part.
type membership struct {
	peer  *peer  // nil until it has been introduced
	place int32  // in peer.qps
	epoch uint32 // offers made in an earlier one are not repeated
}

func (d *Device) openPeers(o *options) (err error) {
	d.peers = peers{byLine: map[*lifeline.Peer]*peer{}, introductions: introductions{early: map[*qp]heldCard{}}}
	d.peers.hub, err = lifeline.Open(lifeline.Config{
		Addr: netip.AddrPortFrom(d.conn.LocalAddr().Addr(), o.lifelinePort), NoTCP: o.noLifeline, KeepAlive: o.keepAlive,
		Ask: d.askPeer, OnEnded: d.peerEnded, OnSilent: d.peerSilent,
	})
	if err != nil {
		return rdma.Errorf(rdma.ErrAddrInUse, "option lifeline: %w; each device needs a TCP port of its own", err)
	}
	return nil
}

func (q *qp) joinLocked(name lifeline.Name) {
	ps := &q.device.peers
	local, remote := q.inner.Addresses()
	line := ps.hub.Hold(local, remote.Addr(), name)
	p := ps.byLine[line]
	if p == nil {
		p = &peer{line: line, name: name, local: local, remote: remote.Addr()}
		ps.byLine[line] = p
	}
	q.peer, q.place, p.qps = p, int32(len(p.qps)), append(p.qps, q)
	q.inner.WatchPresence(0, false)
}

// leaveLocked follows the end of the QP's connection.
func (q *qp) leaveLocked() {
	ps, p := &q.device.peers, q.peer
	delete(ps.early, q)
	if q.epoch++; p == nil {
		return
	}
	last := len(p.qps) - 1
	moved := p.qps[last]
	p.qps[q.place], moved.place = moved, q.place
	p.qps[last], p.qps, q.peer = nil, p.qps[:last], nil
	if p.line.Release(); last == 0 {
		delete(ps.byLine, p.line)
	}
}

// graceLocked is transport.Config.Grace.
func graceLocked(owner any) time.Duration {
	if p := owner.(*qp).peer; p != nil {
		return p.line.Grace()
	}
	return 0
}

// askPeer asks by the QP that heard from it last, as that knows best where it is.
func (d *Device) askPeer(line *lifeline.Peer) (silence time.Duration) {
	d.Lock()
	defer d.sendAndUnlock()
	p := d.peers.byLine[line]
	if p != nil {
		p.followMovesLocked()
	}
	if p == nil || len(p.qps) == 0 {
		return d.askByCallLocked(line)
	}
	latest := p.qps[0]
	for _, q := range p.qps {
		if q.inner.HeardAt() > latest.inner.HeardAt() {
			latest = q
		}
	}
	latest.sendCardLocked(wire.Card{Kind: wire.CardAsk, To: p.name.ID})
	return d.now().Sub(latest.inner.HeardAt())
}

// followMovesLocked gives the QPs that have changed address a line between the new ones.
func (p *peer) followMovesLocked() {
	for i := len(p.qps) - 1; i >= 0; i-- {
		q := p.qps[i]
		if local, remote := q.inner.Addresses(); local != p.local || remote.Addr() != p.remote {
			q.leaveLocked()
			q.joinLocked(p.name)
		}
	}
}

func (d *Device) peerEnded(line *lifeline.Peer) {
	d.losePeer(line, rdma.Forever, "its process ended or closed the device")
}

func (d *Device) peerSilent(line *lifeline.Peer, silence time.Duration) {
	d.losePeer(line, silence, "it has answered nothing for "+silence.Round(time.Second).String()+"; did its host or the path fail?")
}

func (d *Device) losePeer(line *lifeline.Peer, silence time.Duration, why string) {
	d.Lock()
	defer d.sendAndUnlock()
	d.endCallsLocked(line, silence, why)
	p := d.peers.byLine[line]
	if p == nil {
		return
	}
	_, addr := p.qps[0].inner.Addresses()
	cause := rdma.Errorf(transport.ErrPeerLost, "lost the peer at %v: %s", addr, why)
	for i := len(p.qps) - 1; i >= 0; i-- {
		if q := p.qps[i]; !q.inner.Outlasts(silence) {
			loseLocked(q, cause)
		}
	}
}

// loseLocked ends a QP whose peer has gone, and its connection if the CM made one.
func loseLocked(owner any, cause error) {
	q := owner.(*qp)
	told := q.inner.LosePeer(cause)
	if q.leaveLocked(); q.link == nil {
		return
	}
	q.device.closeLinkLocked(q.link, cause)
	if !told {
		q.device.handleEvent(rdma.Event{Kind: rdma.EventDisconnected, Owner: q, Err: cause})
	}
}
