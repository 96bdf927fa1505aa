package transport

import (
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/cc"
	"github.com/farwire/farwire/internal/roce/wire"
)

// This file is what a simulated NIC needs and a socket does not.

// Tuning replaces constants that suit software on a host. Zero keeps each as it is.
type Tuning struct {
	// OnReady, if set, leaves the QPs' turns to the driver. It names the owner of
	// a QP that has work for QP.PollTransmit, and must not call the engine.
	OnReady func(owner any)
	// AckEvery caps the bytes between requests for an acknowledgement.
	AckEvery    int
	CNPInterval time.Duration
	// NakInterval is how soon a gap that stays open earns another NAK.
	NakInterval time.Duration
	// ResendDelay is the floor of standard mode's retransmission timer.
	ResendDelay time.Duration
	// TimerFloor is the floor of extended mode's probes, and of a share's idleness.
	TimerFloor time.Duration
	// Hollow leaves out the work on data that nobody will read. Standard packets
	// get no payload or ICRC, so they must arrive Authentic, and Writes place nothing.
	Hollow bool
}

// PollTransmit builds this QP's next packet in buf. See Tuning.OnReady.
func (qp *QP) PollTransmit(now rdma.Time, buf []byte) (*Transmit, bool) {
	e := qp.engine
	qp.isReady = false
	e.batch.reset(buf, Offload{MaxSegments: 1}, qp)
	return &e.batch.Transmit, e.fill(now, qp)
}

// HasUnsent reports whether a standard-mode QP has requests to send, or send again.
func (qp *QP) HasUnsent() bool { return qp.std.requester.cursor < qp.Sends.Tail() }

// Join takes an RC QP from StateReset to StateRTS with no packet sent, as if it
// had met peer long ago and knew the path. The MTU may be any size.
func (qp *QP) Join(now rdma.Time, peer *QP, route Route, mtu int, rtt time.Duration) error {
	attr := qp.Attrs
	if err := qp.connect(&attr, route); err != nil {
		return err
	}
	attr.State, attr.MTU, attr.PeerQPN, attr.RecvPSN = rdma.StateRTS, mtu, peer.QPN, peer.Attrs.SendPSN
	qp.Attrs, qp.std.responder.expected = attr, attr.RecvPSN
	if qp.handshake == nil {
		return nil
	}
	qp.handshake.establish(now, session{seed: wire.ConnectionSeed(0)})
	x := qp.ext
	x.size.current, x.recovery.window = x.size.limit, peer.engine.admission.newcomerWindow()
	x.recovery.addSample(rtt)
	for i := range qp.engine.config.SourcePorts {
		*x.paths.at(uint8(i)) = path{usable: true, rtt: rtt, latest: rtt}
	}
	return nil
}

// HandleTrimmed takes the header of an extended-mode packet of ours, whose data
// a full switch has cut off, and has that data sent again at once.
func (qp *QP) HandleTrimmed(now rdma.Time, head []byte) {
	if qp.ext == nil || qp.Attrs.State == rdma.StateError {
		return
	}
	var header wire.ExtHeader
	header.Parse(head)
	r := &qp.ext.recovery
	number := wire.Expand(header.Number, r.sent.Tail())
	if number < r.sent.Head() || number >= r.sent.Tail() || r.sent.At(number).kind != packetData {
		return
	}
	p := r.sent.At(number)
	qp.ext.lose(now, p)
	r.congestion.OnLoss(cc.Loss{Now: now, SentAt: p.at, Bytes: int(p.size), Run: 1})
	qp.makeReady()
}
