package roce

import (
	"errors"
	"slices"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/cm"
	"github.com/farwire/farwire/internal/roce/transport"
	"github.com/farwire/farwire/internal/roce/udp"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/secure"
)

// On a device with a key, RC connections encrypt for themselves, in extended mode.
// Every standard packet (CM, UD, UC) goes through the tunnel instead, and one that
// arrives outside it never reaches the engine.

func (d *Device) keyed() bool { return d.tunnel != nil }

// packetOwner says which of the processes on a port a packet for QP 1 is for.
func packetOwner(pkt []byte) (slot uint8, service uint64, byService bool) {
	if secure.IsTunnel(pkt) {
		return secure.Owner(pkt)
	}
	return cm.Steer(pkt)
}

// handleGuardedLocked takes a datagram that needs more than the engine.
func (d *Device) handleGuardedLocked(now rdma.Time, g *udp.Datagram) {
	path := secure.Path{Local: g.To.Addr(), Remote: g.From, TOS: g.TOS}
	for pkt := range slices.Chunk(g.Data, g.SegmentSize) {
		meta := transport.Meta{From: g.From, To: g.To, TOS: g.TOS}
		switch {
		case secure.IsTunnel(pkt) && !d.keyed():
			d.refuseTunnelLocked(g, pkt)
			continue
		case secure.IsTunnel(pkt):
			if pkt, meta.Authentic = d.tunnel.HandlePacket(now, path, pkt), true; len(pkt) == 0 {
				continue
			}
		case d.keyed() && !wire.Opcode(pkt[0]).IsExtended():
			d.engine.Counters[transport.Unencrypted]++
			d.refusePlainLocked(now, path, pkt)
			continue
		}
		d.engine.HandlePackets(now, &meta, pkt, len(pkt))
	}
	d.drainTunnelLocked()
}

// refusePlainLocked tells a dialler without a key that it needs one.
func (d *Device) refusePlainLocked(now rdma.Time, path secure.Path, pkt []byte) {
	var header wire.Header
	var message wire.CMMessage
	mad, err := header.Parse(pkt)
	if err == nil && header.DestQP == 1 && message.Parse(mad) == nil && (message.Kind == wire.CMReq || message.Kind == wire.CMSIDRReq) {
		d.tunnel.RefusePlain(now, path, message.LocalID)
	}
}

// refuseTunnelLocked tells a peer with a key that we have none, or takes its word
// that we need one.
func (d *Device) refuseTunnelLocked(g *udp.Datagram, pkt []byte) {
	d.engine.Counters[transport.HandshakesRefused]++
	if id, ok := secure.KeyRequired(pkt); ok {
		d.failDialLocked(g.From, id, rdma.Errorf(rdma.ErrAuth, "%w", secure.ErrPeerRequiresKey))
	} else if refusal := secure.RefuseUnkeyed(pkt); refusal != nil {
		d.sendOneLocked(refusal, secure.Path{Local: g.To.Addr(), Remote: g.From})
	}
}

// sendOneLocked sends a datagram that may be lost, as its protocol tries again.
func (d *Device) sendOneLocked(data []byte, path secure.Path) {
	if _, err := d.conn.Send(udp.Batch{Data: data, From: path.Local, To: path.Remote, TOS: path.TOS}); err != nil {
		d.engine.Counters[transport.SendErrors]++
	}
}

// tunnelLocked sends a batch of standard packets through the tunnel.
func (d *Device) tunnelLocked(now rdma.Time, t *transport.Transmit) {
	path := secure.Path{Local: t.From, Remote: t.To, TOS: t.TOS}
	for pkt := range slices.Chunk(t.Data, t.SegmentSize) {
		var header wire.ExtHeader
		header.Parse(pkt)
		route := secure.Route{QPN: header.DestQP}
		if route.QPN == 1 {
			route.Slot, route.Service, route.ByService = cm.Steer(pkt)
		}
		sealed, err := d.tunnel.Seal(now, d.sealed[:0], path, route, pkt)
		if err != nil {
			d.engine.Counters[transport.SendErrors]++
		} else if sealed != nil {
			d.sendOneLocked(sealed, path)
		}
	}
	t.Data = nil
	d.drainTunnelLocked()
}

func (d *Device) drainTunnelLocked() {
	for d.keyed() {
		if data, path, ok := d.tunnel.PollTransmit(d.sealed[:0]); ok {
			d.sendOneLocked(data, path)
		} else if failure, ok := d.tunnel.PollFailure(); ok {
			d.failKeyExchangeLocked(failure)
		} else {
			return
		}
	}
}

// failKeyExchangeLocked ends only the dials that needed this exchange. Those to
// other services may be for other devices on the peer's port.
func (d *Device) failKeyExchangeLocked(failure secure.Failure) {
	peer, cause := failure.Remote, failure.Err
	d.log.Debug("the key exchange failed", "peer", peer, "cause", cause)
	kind := rdma.ErrAuth
	if errors.Is(cause, secure.ErrNoAnswer) {
		kind = rdma.ErrUnreachable
	}
	if failure.Route.ByService {
		d.failDialsLocked(peer, wire.CMServiceID(failure.Route.Service), rdma.Errorf(kind, "%v: %w", peer, cause))
	}
}

func (d *Device) addTunnelCountersLocked(counts map[string]uint64) {
	if !d.keyed() {
		return
	}
	c := d.tunnel.Counters()
	counts["malformed"] += c.Malformed
	counts["forged"] += c.Forged
	counts["replayed"] += c.Replayed + c.Stale + c.UnknownSession
	counts["handshakes_refused"] += c.WrongKey + c.UnknownVersion + c.RateLimited
	counts["send_errors"] += c.Abandoned
}
