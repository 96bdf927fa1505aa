package verbs

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"net/netip"

	"github.com/farwire/farwire/internal/rdma"
)

// Endpoint is what one QP must know of another to connect without the connection
// manager. Programs exchange Endpoints by any means they like.
type Endpoint struct {
	Addr           netip.AddrPort // the device; port 0 means the default
	LID            uint16         // native InfiniBand only
	QPN, PSN, QKey uint32
	MTU, MaxReads  int // the most that this side takes; zero if unknown
}

// Endpoint returns the QP's own Endpoint as seen from the host at peer, which
// decides its address and MTU. The zero peer gives the device's best address.
func (qp *QP) Endpoint(peer netip.Addr) (Endpoint, error) {
	attr := qp.backend.Attr()
	path, mtu, err := qp.device.backend.Route(rdma.Path{Peer: netip.AddrPortFrom(peer.Unmap(), 0), Source: attr.Path.Source})
	if err != nil {
		return Endpoint{}, err
	}
	info := qp.device.backend.Info()
	return Endpoint{
		Addr: netip.AddrPortFrom(path.Source, info.Port), LID: info.LID,
		QPN: qp.Number(), PSN: attr.SendPSN, QKey: attr.QKey,
		MTU: cmp.Or(attr.MTU, mtu), MaxReads: attr.MaxPeerReads,
	}, nil
}

// Connect takes an RC or UC QP from [StateInit] to [StateRTS], with peer as its
// other end. The peer must do the same. config may be nil; if it sets an MTU,
// both sides must set the same.
func (qp *QP) Connect(peer Endpoint, config *ConnConfig) error {
	attr, err := qp.offer(config)
	if err != nil {
		return err
	}
	attr.Path.Peer, attr.Path.LID, attr.PeerQPN, attr.RecvPSN = peer.Addr, peer.LID, peer.QPN, peer.PSN
	if peer.MaxReads > 0 {
		attr.MaxReads = min(attr.MaxReads, peer.MaxReads)
	}
	if attr.MTU == 0 && peer.Addr.Addr().IsValid() {
		if _, attr.MTU, err = qp.device.backend.Route(attr.Path); err != nil {
			return err
		}
	}
	if config != nil && peer.MTU > 0 && config.MTU > peer.MTU {
		return rdma.Errorf(ErrInvalid, "MTU is %d; allowed: at most %d, which is all that the peer's path carries", config.MTU, peer.MTU)
	}
	if peer.MTU > 0 {
		attr.MTU = min(cmp.Or(attr.MTU, peer.MTU), peer.MTU)
	}
	if err := qp.advance(attr, rdma.StateRTS); err != nil {
		return fmt.Errorf("connecting to QP %#x at %v: %w", peer.QPN, peer.Addr, err)
	}
	return nil
}

const (
	endpointVersion = 1
	endpointSize    = 37
)

// MarshalBinary returns 37 bytes: a version, the 16-byte address, then the port,
// LID, QPN, PSN, QKey, MTU and MaxReads, big-endian. An IPv6 zone is left out.
func (e Endpoint) MarshalBinary() ([]byte, error) {
	be, ip := binary.BigEndian, e.Addr.Addr().As16()
	b := append(append(make([]byte, 0, endpointSize), endpointVersion), ip[:]...)
	b = be.AppendUint16(be.AppendUint16(b, e.Addr.Port()), e.LID)
	b = be.AppendUint32(be.AppendUint32(be.AppendUint32(b, e.QPN), e.PSN), e.QKey)
	return be.AppendUint16(be.AppendUint16(b, uint16(e.MTU)), uint16(e.MaxReads)), nil
}

// UnmarshalBinary reads what MarshalBinary wrote, and ignores what follows.
func (e *Endpoint) UnmarshalBinary(b []byte) error {
	if err := checkEncoding("Endpoint", b, endpointVersion, endpointSize); err != nil {
		return err
	}
	be, ip := binary.BigEndian, netip.AddrFrom16([16]byte(b[1:17])).Unmap()
	if ip == netip.IPv6Unspecified() {
		ip = netip.Addr{}
	}
	*e = Endpoint{
		Addr: netip.AddrPortFrom(ip, be.Uint16(b[17:])), LID: be.Uint16(b[19:]),
		QPN: be.Uint32(b[21:]), PSN: be.Uint32(b[25:]), QKey: be.Uint32(b[29:]),
		MTU: int(be.Uint16(b[33:])), MaxReads: int(be.Uint16(b[35:])),
	}
	return nil
}
