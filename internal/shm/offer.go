//go:build linux

package shm

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"net/netip"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/soft/core"
)

const maxPrivateData = 196

// terms is the fixed part of the payload of frameConnect, frameAccept and frameReject.
type terms struct {
	Service      rdma.QPType
	MaxReads     uint8
	MaxPeerReads uint8
	Reason       rdma.RejectReason
	Port, MTU    uint16 // the listener's port
	PSN, QKey    uint32
	Host         [16]byte // as dialled
}

// offer is what one end of a new connection tells the other.
type offer struct {
	terms
	qpn     uint32
	private []byte
}

func (qp *queuePair) offer(private []byte) offer {
	a := &qp.Attrs
	return offer{qpn: qp.QPN, private: private, terms: terms{
		Service: qp.Type, MaxReads: uint8(a.MaxReads), MaxPeerReads: uint8(a.MaxPeerReads),
		MTU: uint16(cmp.Or(a.MTU, maxMTU)), PSN: a.SendPSN, QKey: a.QKey,
	}}
}

func (o *offer) encode() []byte {
	b, _ := binary.Append(nil, binary.LittleEndian, &o.terms) // cannot fail for a fixed size
	return append(b, o.private...)
}

var errBadOffer = errors.New("it sent a malformed connection message")

func decodeOffer(qpn uint32, payload []byte) (offer, error) {
	o, own := offer{qpn: qpn}, bytes.Clone(payload)
	n, err := binary.Decode(own, binary.LittleEndian, &o.terms)
	if err != nil || len(own)-n > maxPrivateData || o.Service > rdma.UD || qpn > rdma.Max24 || o.PSN > rdma.Max24 ||
		o.MTU < 256 || o.MTU > maxMTU || o.MTU&(o.MTU-1) != 0 {
		return o, errBadOffer
	}
	o.private = own[n:]
	return o, nil
}

func (o *offer) host() netip.Addr { return netip.AddrFrom16(o.Host).Unmap() }

func (o *offer) endpoint(host netip.Addr, l *link) rdma.Endpoint {
	return rdma.Endpoint{
		Addr: netip.AddrPortFrom(host, l.port), QPN: o.qpn, PSN: o.PSN, QKey: o.QKey, MTU: int(o.MTU), MaxReads: int(o.MaxPeerReads),
	}
}

// join takes the QP from StateInit to StateRTS, with the maker of o as its peer.
func (qp *queuePair) join(l *link, host netip.Addr, o *offer) error {
	attr := qp.Attrs
	attr.Path.Peer, attr.PeerQPN, attr.RecvPSN = netip.AddrPortFrom(host, l.port), o.qpn, o.PSN
	attr.MTU, attr.MaxReads = min(cmp.Or(attr.MTU, maxMTU), int(o.MTU)), min(attr.MaxReads, int(o.MaxPeerReads))
	attr.State = rdma.StateRTR
	if err := qp.modify(attr); err != nil {
		return err
	}
	attr = qp.Attrs
	attr.State = rdma.StateRTS
	qp.link, qp.managed = l, true
	return qp.modify(attr)
}

func (qp *queuePair) checkUnconnected() error {
	switch {
	case qp.Closed():
		return core.ErrQPClosed
	case qp.Attrs.State != rdma.StateInit || qp.exchange != nil:
		return rdma.Errorf(rdma.ErrInvalid, "the QP is already connecting, or has left state Init")
	}
	return nil
}

func (l *link) sendOffer(kind frameKind, id uint64, o offer, answered func(answer)) {
	l.sendControl(header{kind: kind, from: o.qpn, addr: id}, o.encode(), answered)
}

func (l *link) handleOffer(h *header, payload []byte) verdict {
	o, err := decodeOffer(h.from, payload)
	if err != nil {
		l.violated(err)
		return verdictInvalid
	}
	if h.kind == frameConnect {
		return l.handleConnect(h.addr, o)
	}
	x := l.device.exchanges[h.addr]
	if x == nil || x.link != l || !x.dialling {
		return verdictAbsent
	}
	return x.handleReply(h.kind, o)
}
