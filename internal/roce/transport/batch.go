package transport

import (
	"net/netip"

	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/secure"
	"github.com/farwire/farwire/internal/soft/core"
)

// Offload says what the driver can do with a batch.
type Offload struct {
	MaxSegments int
	// CountsIDs is set if the packets of a batch get the IPv4 IDs 0, 1, 2 and
	// so on. Otherwise all get 0.
	CountsIDs bool
}

// Transmit is a batch of packets for one destination. All have SegmentSize
// bytes but the last, which may be shorter.
type Transmit struct {
	Data        []byte
	SegmentSize int
	From        netip.Addr
	To          netip.AddrPort
	SourcePort  int // an index into Config.SourcePorts
	TOS         uint8
	// Standard is set if the packets are RoCEv2's and not extended mode's.
	Standard bool
	// HasICRC is set if their checksums cover the addresses and IPv4 IDs.
	HasICRC bool

	qp *QP
}

const (
	ecnMask       = 3
	ecnCapable    = 2
	ecnCongestion = 3
)

// Route is a resolved path: what a connected QP or an address handle sends by.
type Route struct {
	from   netip.Addr
	to     netip.AddrPort
	seed   wire.Seed
	mtu    int32 // of IP packets
	tunnel uint8 // bytes that the driver adds to a standard packet
	tos    uint8
}

// NewRoute returns the route from one local address to a peer's device.
func (e *Engine) NewRoute(from netip.Addr, to netip.AddrPort, trafficClass uint8, ipMTU int) Route {
	r := Route{
		from: from, to: to, tos: trafficClass &^ ecnMask, mtu: int32(ipMTU),
		seed: wire.NewSeed(netip.AddrPortFrom(from, e.config.SourcePorts[0]), to, 0),
	}
	if e.config.Key != nil {
		r.tunnel = secure.TunnelOverhead
	}
	return r
}

// Close lets a Route be an address handle.
func (*Route) Close() error { return nil }

func (r *Route) isLoopback() bool { return r.to.Addr().IsLoopback() || r.to.Addr() == r.from }

// maxDatagram returns the largest UDP payload that the route carries.
func (r *Route) maxDatagram() int {
	if r.to.Addr().Is4() {
		return int(r.mtu) - wire.IPv4Len - wire.UDPLen
	}
	return int(r.mtu) - wire.GRHLen - wire.UDPLen
}

// MTU returns the largest RoCE MTU that the route carries, or 0 if none fits.
func (r *Route) MTU() int {
	for mtu := Limits.MaxMTU; mtu >= 256; mtu /= 2 {
		if wire.WriteOnlyImm.PacketLen(mtu)+int(r.tunnel) <= r.maxDatagram() {
			return mtu
		}
	}
	return 0
}

// batch builds a Transmit in place.
type batch struct {
	Transmit
	buf     []byte
	offload Offload
	limit   int // bytes; one packet always fits
	count   int
	closed  bool // by a short packet
	full    bool // a packet was turned away, so the QP needs another turn
	hollow  bool // Tuning.Hollow
	seed    wire.Seed
}

func (b *batch) reset(buf []byte, offload Offload, qp *QP) {
	b.buf, b.Data, b.offload, b.qp = buf, buf[:0], offload, qp
	b.limit, b.count, b.closed, b.full = len(buf), 0, false, false
}

// use sets the destination of an empty batch of standard packets.
func (b *batch) use(r *Route, ecn uint8) {
	b.From, b.To, b.TOS, b.seed = r.from, r.to, r.tos|ecn, r.seed
	b.SourcePort, b.Standard, b.HasICRC = 0, true, true
}

// fits reports whether a packet of this size can be added.
func (b *batch) fits(size int) bool {
	if b.count == 0 || !b.closed && size <= b.SegmentSize && b.count < b.offload.MaxSegments && len(b.Data)+size <= b.limit {
		return true
	}
	b.full = true
	return false
}

// next returns the room for a packet that fits. It joins the batch at commit.
func (b *batch) next(size int) []byte { return b.buf[len(b.Data):][:size] }

func (b *batch) commit(size int) {
	if b.count == 0 {
		b.SegmentSize = size
	}
	b.closed = size < b.SegmentSize
	b.Data = b.buf[:len(b.Data)+size]
	b.count++
}

// add appends a standard packet that fits. Its payload may already be in place.
func (b *batch) add(h *wire.Header, payload []byte) {
	size := h.Opcode.PacketLen(len(payload))
	pkt := b.next(size)
	h.Pad, h.PKey = wire.PadLen(len(payload)), wire.DefaultPKey
	headerLen := h.Put(pkt)
	if b.hollow {
		b.commit(size)
		return
	}
	if b.count == 0 || size != b.SegmentSize {
		b.seed = b.seed.WithLength(size)
	}
	var id uint16
	if b.offload.CountsIDs {
		id = uint16(b.count)
	}
	b.seed.SealCopy(pkt, headerLen, payload, id)
	if h.Opcode == wire.Flush && b.qp.rxeFlush {
		b.seed.SealRxeFlush(pkt, id)
	}
	b.commit(size)
}

// addRequest appends a packet with size bytes of w's data, from offset. It
// returns false if that memory has been deregistered.
func (b *batch) addRequest(h *wire.Header, w *core.Request, offset, size int) bool {
	payload := w.From(offset, size)
	if len(payload) < size {
		payload = b.next(h.Opcode.PacketLen(size))[h.Opcode.HeaderLen():][:size]
		if !w.Local.Read(payload, offset) {
			return false
		}
	}
	b.add(h, payload)
	return true
}
