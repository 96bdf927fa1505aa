package transport

import (
	"encoding/binary"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/soft/core"
	"github.com/farwire/farwire/internal/soft/memory"
)

// This file is UC and UD. Their requests complete as soon as they are sent.

func (s *standard) transmitUnreliable(b *batch) {
	r := &s.requester
	for w := s.current(); w != nil; w = s.current() {
		var h wire.Header
		offset, size := s.dataHeader(&h, w)
		if h.Opcode |= wire.UC; !b.fits(h.Opcode.PacketLen(size)) {
			return
		}
		if !b.addRequest(&h, w, offset, size) {
			s.FailRequest(r.cursor, rdma.StatusLocalProtection, memory.ErrRevoked)
			return
		}
		if r.next++; r.next == w.End {
			s.CompleteSend()
		}
	}
}

// staleWindow is how far behind a UC packet may be to count as a duplicate.
// Further back, it is taken for a peer that has started again.
const staleWindow = 1 << 16

func (s *standard) handleUnreliable(h *wire.Header, payload []byte) {
	r, in, counters := &s.responder, &s.Inbound, &s.engine.Counters
	traits, distance := h.Opcode.Traits(), psnDistance(h.PSN, r.expected)
	if distance < 0 && distance >= -staleWindow && r.msn > 0 {
		counters[Duplicates]++
		return
	}
	r.expected, r.msn = (h.PSN+1)&rdma.Max24, 1
	// A message with a gap is dropped, and the next one takes over its receive.
	switch {
	case !traits.Has(wire.First) && (distance != 0 || !in.Active):
		counters[OutOfSequence]++
	case needsReceive(traits) && !s.TakeReceive():
		s.count(NoReceiveDrops)
	default:
		_, refused := s.executeData(h, payload)
		if refused == nil {
			return
		}
		s.dropUnreliable(refused)
	}
	in.Active = false
}

func (s *standard) dropUnreliable(r *core.Refusal) {
	s.engine.Counters[RefusedRequests]++
	s.Drop(r)
}

func (s *standard) transmitDatagrams(b *batch) {
	var route *Route
	var firstQPN uint32
	for w := s.NextToBegin(); w != nil; w = s.NextToBegin() {
		to := w.Target.(*Route)
		if !w.FitsDatagram(to.MTU()) {
			continue
		}
		h := wire.Header{
			Opcode: wire.UD | dataOpcodes[w.Op][1][1], DestQP: w.DestQPN, PSN: s.Attrs.SendPSN + uint32(s.requester.next),
			Solicited: w.Flags&rdma.Solicited != 0, QKey: s.QKeyOf(w), SrcQP: s.QPN, DETHFlags: s.engine.dethFlags(), Imm: w.Imm,
		}
		if route == nil {
			route, firstQPN = to, w.DestQPN
			b.use(route, 0)
		}
		// Where processes share a port, a batch goes to the owner of its first QPN.
		if to != route || w.DestQPN != firstQPN || !b.fits(h.Opcode.PacketLen(int(w.Length))) {
			b.full = true
			return
		}
		if !b.addRequest(&h, w, 0, int(w.Length)) {
			s.FailRequest(s.Sends.Head(), rdma.StatusLocalProtection, memory.ErrRevoked)
			return
		}
		s.requester.next++
		s.Sends.Begin(w, 1)
		s.CompleteSend()
	}
}

func (s *standard) handleDatagram(m *Meta, h *wire.Header, payload []byte) {
	counters := &s.engine.Counters
	switch {
	case h.Opcode == wire.CNP || s.Attrs.State == rdma.StateError:
		counters[WrongState]++
		return
	case len(payload) > Limits.MaxMTU:
		counters[Malformed]++
		return
	}
	switch refused := s.ReceiveDatagram(&core.Datagram{
		Notice: notice(h.Opcode.Traits(), h.Imm, h.Solicited), QKey: h.QKey, FromQPN: h.SrcQP, From: replyAddr(m, h),
		Header: networkHeader(m, wire.UDPLen+h.Opcode.PacketLen(len(payload))),
	}, payload); refused {
	case nil:
	case core.WrongQKey:
		counters[WrongQKey]++
	case core.NoReceive:
		s.count(NoReceiveDrops)
	default:
		s.dropUnreliable(refused)
	}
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
