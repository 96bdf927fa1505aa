package transport

import (
	"encoding/binary"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/soft/memory"
)

// This file is UC and UD. Their requests complete as soon as they are sent.

func (qp *QP) transmitUnreliable(b *batch) {
	r := &qp.requester
	for w := qp.current(); w != nil; w = qp.current() {
		var h wire.Header
		offset, size := qp.dataHeader(&h, w)
		if h.Opcode |= wire.UC; !b.fits(h.Opcode.PacketLen(size)) {
			return
		}
		if !b.addRequest(&h, w, offset, size) {
			qp.failRequest(r.cursor, rdma.StatusLocalProtection, memory.ErrRevoked)
			return
		}
		if r.next++; r.next == w.end {
			qp.completeSend()
		}
	}
}

// staleWindow is how far behind a UC packet may be to count as a duplicate.
// Further back, it is taken for a peer that has started again.
const staleWindow = 1 << 16

func (qp *QP) handleUnreliable(h *wire.Header, payload []byte) {
	r, in, counters := &qp.responder, &qp.inbound, &qp.engine.Counters
	traits, distance := h.Opcode.Traits(), psnDistance(h.PSN, r.expected)
	if distance < 0 && distance >= -staleWindow && r.msn > 0 {
		counters[Duplicates]++
		return
	}
	r.expected, r.msn = (h.PSN+1)&rdma.Max24, 1
	// A message with a gap is dropped, and the next one takes over its receive.
	switch {
	case !traits.Has(wire.First) && (distance != 0 || !in.active):
		counters[OutOfSequence]++
	case needsReceive(traits) && !qp.takeReceive():
		qp.count(NoReceiveDrops)
	default:
		_, refused := qp.executeData(h, payload)
		if refused == nil {
			return
		}
		qp.dropUnreliable(refused)
	}
	in.active = false
}

func (qp *QP) dropUnreliable(r *refusal) {
	qp.engine.Counters[RefusedRequests]++
	if r.event == rdma.EventQPFatal {
		qp.Fail(r.event, r.err)
	}
}

// controlledQKey in a request stands for the sending QP's own Q_Key.
const controlledQKey = 1 << 31

func (qp *QP) transmitDatagrams(b *batch) {
	var route *Route
	var firstQPN uint32
	for w := qp.nextToBegin(); w != nil; w = qp.nextToBegin() {
		h := wire.Header{
			Opcode: wire.UD | dataOpcodes[w.op][1][1], DestQP: w.destQPN, PSN: qp.attr.SendPSN + uint32(qp.requester.next),
			Solicited: w.flags&rdma.Solicited != 0, QKey: w.qkey, SrcQP: qp.number, DETHFlags: qp.engine.dethFlags(), Imm: w.imm,
		}
		if w.qkey&controlledQKey != 0 {
			h.QKey = qp.attr.QKey
		}
		if route == nil {
			route, firstQPN = w.route, w.destQPN
			b.use(route, 0)
		}
		// Where processes share a port, a batch goes to the owner of its first QPN.
		if w.route != route || w.destQPN != firstQPN || !b.fits(h.Opcode.PacketLen(int(w.length))) {
			b.full = true
			return
		}
		if !b.addRequest(&h, w, 0, int(w.length)) {
			qp.failRequest(qp.sends.Head(), rdma.StatusLocalProtection, memory.ErrRevoked)
			return
		}
		qp.requester.next++
		qp.sends.begin(w, 1)
		qp.completeSend()
	}
}

func (qp *QP) handleDatagram(m *Meta, h *wire.Header, payload []byte) {
	counters := &qp.engine.Counters
	switch {
	case h.Opcode == wire.CNP || qp.attr.State == rdma.StateError:
		counters[WrongState]++
		return
	case len(payload) > Limits.MaxMTU:
		counters[Malformed]++
		return
	case h.QKey != qp.attr.QKey:
		counters[WrongQKey]++
		return
	case !qp.takeReceive():
		qp.count(NoReceiveDrops)
		return
	}
	qp.beginSend()
	header := networkHeader(m, wire.UDPLen+h.Opcode.PacketLen(len(payload)))
	refused := qp.placeSend(header[:])
	if refused == nil {
		refused = qp.placeSend(payload)
	}
	var c *rdma.Completion
	if refused == nil {
		c, refused = qp.finish(completionFlags(h.Opcode.Traits()), h.Imm, h.Solicited)
	}
	if refused != nil {
		qp.dropUnreliable(refused)
		return
	}
	c.Flags |= rdma.HasGRH
	c.From, c.FromQPN = replyAddr(m, h), h.SrcQP
}

// networkHeader rebuilds the IP header that starts a UD receive: IPv6's, or
// IPv4's in the last 20 bytes. libibverbs tells them apart by IPv4's checksum.
func networkHeader(m *Meta, udpLength int) (grh [rdma.GRHSize]byte) {
	const protocolUDP, hopLimit = 17, 64
	be, from, to := binary.BigEndian, m.From.Addr().As16(), m.To.Addr().As16()
	if !m.From.Addr().Is4() {
		be.PutUint32(grh[0:], 6<<28|uint32(m.TOS)<<20)
		be.PutUint16(grh[4:], uint16(udpLength))
		grh[6], grh[7] = protocolUDP, hopLimit
		copy(grh[8:], from[:])
		copy(grh[24:], to[:])
		return grh
	}
	ip := grh[rdma.GRHSize-wire.IPv4Len:]
	ip[0], ip[1], ip[6], ip[8], ip[9] = 0x45, m.TOS, 0x40, hopLimit, protocolUDP
	be.PutUint16(ip[2:], uint16(wire.IPv4Len+udpLength))
	copy(ip[12:], from[12:])
	copy(ip[16:], to[12:])
	var sum uint32
	for i := 0; i < len(ip); i += 2 {
		sum += uint32(be.Uint16(ip[i:]))
	}
	sum = sum>>16 + sum&0xffff
	be.PutUint16(ip[10:], ^uint16(sum+sum>>16))
	return grh
}
