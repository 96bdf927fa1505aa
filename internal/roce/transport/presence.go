package transport

import (
	"errors"
	"net/netip"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
)

// This file is what a QP does about a peer that may be gone while it is idle.

// ErrPeerLost is the kind of error of a QP whose peer has ended or vanished.
var ErrPeerLost = errors.Join(rdma.ErrUnreachable, rdma.ErrDisconnected)

// Addresses returns those between which a connected QP's packets now go.
func (qp *QP) Addresses() (local netip.Addr, peer netip.AddrPort) { return qp.route.from, qp.route.to }

// HeardAt returns when the peer's latest packet came, or 0.
func (qp *QP) HeardAt() rdma.Time { return qp.heardAt }

// PeerIsFarwire reports whether the peer is known to be Farwire.
func (qp *QP) PeerIsFarwire() bool {
	return qp.ext != nil || qp.hint.Buffer > 0 || qp.requiresExtended()
}

// PeerIsForeign reports whether it is known not to be.
func (qp *QP) PeerIsForeign() bool { return qp.hint.Mode == rdma.ModeStandard && qp.hint.Buffer == 0 }

// Outlasts reports whether the program asked to bear more than this much silence.
func (qp *QP) Outlasts(silence time.Duration) bool { return qp.Attrs.Patience(0) > silence }

// An idle peer is first probed after a fifth of KeepAlive, and then so often.
const idlePart, presenceProbes = 5, 32

// WatchPresence says whether to make sure, whenever the QP is idle, that its peer is
// still there. It is for RC peers that have no other way to tell, and needs
// nothing of them: every RoCE device acknowledges a Write that it has had before.
func (qp *QP) WatchPresence(now rdma.Time, on bool) {
	keepAlive := qp.engine.config.KeepAlive
	if qp.std.requester.probes = 0; on && qp.Type == rdma.RC && !qp.requiresExtended() && !qp.Outlasts(keepAlive) {
		qp.std.requester.probes = 1
		qp.wakeAt(now.Add(keepAlive / idlePart))
	}
}

func (s *standard) checkPresence(now rdma.Time) {
	r, keepAlive := &s.requester, s.engine.config.KeepAlive
	idle := keepAlive / idlePart
	switch {
	case r.probes == 0 || s.ext != nil || s.Attrs.State == rdma.StateError:
	case r.acked < r.sent || !s.hasHeard && s.hint.Mode != rdma.ModeStandard: // it may not have connected yet
		r.probes = 1
		s.wakeAt(now.Add(idle))
	case now < s.heardAt.Add(idle):
		r.probes = 1
		s.wakeAt(s.heardAt.Add(idle))
	case now < r.resendAt:
		s.wakeAt(r.resendAt)
	case r.probes > presenceProbes:
		s.engine.config.OnPeerSilent(s.Owner,
			rdma.Errorf(ErrPeerLost, "%v has answered nothing for %v; did its QP close, or its host or the path fail?", s.route.to, keepAlive))
	default:
		r.probes, r.resendAt = r.probes+1, now.Add((keepAlive-idle)/presenceProbes)
		s.wakeAt(r.resendAt)
		s.sendPresenceProbe()
	}
}

// sendPresenceProbe sends an empty Write under the latest PSN that was acknowledged.
func (s *standard) sendPresenceProbe() {
	var b batch
	b.reset(make([]byte, wire.WriteOnly.PacketLen(0)), Offload{MaxSegments: 1}, nil)
	b.use(&s.route, 0)
	b.add(&wire.Header{Opcode: wire.WriteOnly, AckReq: true, DestQP: s.Attrs.PeerQPN, PSN: s.Attrs.SendPSN + uint32(s.requester.acked) - 1}, nil)
	copy(s.engine.queueManagement(b.Transmit, len(b.Data)), b.Data)
}
