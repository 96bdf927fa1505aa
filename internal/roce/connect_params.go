package roce

import (
	"cmp"
	"errors"
	"fmt"
	"math/bits"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/cm"
	"github.com/farwire/farwire/internal/roce/transport"
	"github.com/farwire/farwire/internal/roce/wire"
)

// This file translates between a QP's attributes and the CM's messages.

// The ECE options. The socket buffer is a small float: 8 + mantissa, times 2 to
// the power of exponent - 3.
const (
	optionsVersion = 1  // bits 0-3
	modeShift      = 4  // bits 4-5
	exponentShift  = 8  // bits 8-12
	mantissaShift  = 13 // bits 13-15
	// The vendor ID alone proves nothing in a reply: librdmacm echoes it, with
	// its own NIC's options.
	signature, signatureMask = 0xfa57 << 16, 0xffff << 16
)

func encodeOptions(mode rdma.Mode, buffer int) uint32 {
	size := uint32(min(max(buffer, 8), 1<<30))
	exponent := uint32(bits.Len32(size) - 1)
	return signature | optionsVersion | uint32(mode)<<modeShift | exponent<<exponentShift | size>>(exponent-3)&7<<mantissaShift
}

func decodeOptions(options uint32) (version uint32, mode rdma.Mode, buffer int) {
	size := uint64(8+options>>mantissaShift&7) << (options >> exponentShift & 31) >> 3
	return options & 15, rdma.Mode(options >> modeShift & 3), int(min(max(size, minBuffer), 1<<30))
}

// agreeMode gives the same answer on both sides of a connection.
func (d *Device) agreeMode(peer *cm.Params) (transport.PeerHint, error) {
	refuse := func(format string, args ...any) (transport.PeerHint, error) {
		return transport.PeerHint{}, &rdma.RejectError{Reason: rdma.RejectReason(wire.CMReasonVendor), Message: fmt.Sprintf(format, args...)}
	}
	version, mode, buffer := decodeOptions(peer.Options)
	farwire, forced := peer.Farwire && peer.Options&signatureMask == signature, d.mode == rdma.ModeExtended
	switch {
	case !farwire && forced:
		return refuse("this device forces extended mode, but the peer is not Farwire; use mode auto")
	case version != optionsVersion && forced:
		return refuse("this device forces extended mode, version %d, but the peer has version %d; upgrade the older one", optionsVersion, version)
	case !farwire || version != optionsVersion:
		return transport.PeerHint{Mode: rdma.ModeStandard}, nil
	case d.mode != rdma.ModeStandard && mode != rdma.ModeStandard:
		return transport.PeerHint{Mode: rdma.ModeExtended, Buffer: buffer}, nil
	case forced || mode == rdma.ModeExtended:
		return refuse("this device forces %v mode, and the peer forces %v mode; use mode auto", d.mode, mode)
	}
	return transport.PeerHint{Mode: rdma.ModeStandard, Buffer: buffer}, nil
}

// unconnectedLocked returns the attributes of a QP that is free to connect.
func (q *qp) unconnectedLocked() (rdma.QPAttr, error) {
	attr := q.inner.InForce()
	if q.link != nil && attr.State == rdma.StateInit {
		return attr, rdma.Errorf(rdma.ErrInvalid, "the QP is dialling already")
	}
	return attr, checkInit(q.inner, &attr)
}

func checkInit(qp *transport.QP, attr *rdma.QPAttr) error {
	if err := qp.Cause(); errors.Is(err, rdma.ErrClosed) {
		return err
	}
	if attr.State != rdma.StateInit {
		return rdma.Errorf(rdma.ErrInvalid, "only a QP in state Init can connect; this is in %v", attr.State)
	}
	return nil
}

// maxACKTimeout, 0.54 s, caps what we ask of a standard peer, which also waits
// that long before it resends.
const maxACKTimeout = 17

// signed adds what tells the peer of a connection that this is Farwire, and how to
// watch its life: the GUID is the lifeline's ID, and the idle Q_Key holds its port.
func (d *Device) signed(p cm.Params) cm.Params {
	p.Farwire, p.Options, p.QKey = true, encodeOptions(d.mode, d.buffer()), signature|uint32(d.peers.hub.Name().Port)
	return p
}

// params describes a QP in StateInit to its peer.
func (q *qp) params(attr *rdma.QPAttr, private []byte) cm.Params {
	p := q.device.signed(cm.Params{
		QPN: q.Number(), PSN: attr.SendPSN, Private: private, SRQ: q.srq,
		ResponderResources: uint8(attr.MaxPeerReads), InitiatorDepth: uint8(attr.MaxReads),
		Retries: uint8(attr.Retries), RNRRetries: uint8(attr.RNRRetries), ACKTimeout: maxACKTimeout,
		TrafficClass: attr.Path.TrafficClass,
	})
	if attr.Timeout > 0 {
		periods := time.Duration(attr.Retries + 1)
		p.Timeout = min(attr.Timeout, rdma.Forever/periods) * periods
		p.ACKTimeout = uint8(min(max(bits.Len64(uint64(attr.Timeout-1)/4096), 1), maxACKTimeout))
	}
	return p
}

// readyLocked takes the QP from StateInit to StateRTS, with c's peer as its own.
func (q *qp) readyLocked(c *cm.Conn, local *cm.Params, hint transport.PeerHint, mtu int) error {
	attr := q.inner.InForce()
	if err := checkInit(q.inner, &attr); err != nil {
		return err
	}
	attr.Path = rdma.Path{Peer: c.Path.Remote, Source: c.Path.Local, TrafficClass: cmp.Or(attr.Path.TrafficClass, c.Remote.TrafficClass)}
	// In the CM, each side names the PSN that it expects to receive.
	attr.MTU, attr.PeerQPN, attr.SendPSN, attr.RecvPSN = mtu, c.Remote.QPN, c.Remote.PSN, local.PSN
	attr.MaxReads = min(attr.MaxReads, int(c.Remote.ResponderResources))
	q.inner.SetPeerHint(hint)
	for _, attr.State = range []rdma.State{rdma.StateRTR, rdma.StateRTS} {
		if err := q.modifyLocked(attr); err != nil {
			return err
		}
	}
	return nil
}
