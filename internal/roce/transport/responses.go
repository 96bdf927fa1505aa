package transport

import (
	"encoding/binary"

	"github.com/farwire/farwire/internal/estats"
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/soft/memory"
)

// resource is a Read or atomic that the standard responder has taken. It is kept
// after its response is sent, to answer a duplicate without applying it again.
type resource struct {
	source   memory.Buffer
	original uint64 // an atomic's result
	psn, msn uint32
	// In packets: the response's length, the next one to send, and where this
	// pass over it began.
	packets, next, first uint32
	isAtomic             bool
	answered             bool // sent whole at least once
}

// minResourcesKept allows for programs that declare fewer Reads than their peer
// makes, which a NIC that does not split Reads would let pass.
const minResourcesKept = 16

func packetCount(length uint32, mtu int) uint32 {
	return (max(length, 1)-1)/uint32(mtu) + 1 // a 64-bit division is several times slower
}

func (qp *QP) executeWithResponse(h *wire.Header, payload []byte) (refused *refusal) {
	r := &qp.responder
	for r.resources.Len() >= max(qp.attr.MaxPeerReads, minResourcesKept) && r.resources.Front().answered {
		r.resources.Pop()
	}
	r.pending = max(r.pending, r.resources.Head())
	if qp.attr.MaxPeerReads == 0 || r.resources.Len() >= Limits.MaxReads {
		return invalidRequest("more Reads and atomics at once than MaxPeerReads, %d", qp.attr.MaxPeerReads)
	}
	res := resource{psn: h.PSN, packets: 1}
	switch h.Opcode {
	case wire.ReadRequest:
		res.packets = packetCount(h.Length, qp.attr.MTU)
		res.source, refused = qp.open(rdma.OpRead, h.RKey, h.Addr, h.Length, rdma.RemoteRead)
	case wire.CompareSwap, wire.FetchAdd:
		res.isAtomic = true
		res.original, refused = qp.runAtomic(atomicOp(h.Opcode), h.RKey, h.Addr, h.SwapAdd, h.Compare)
	case wire.Flush:
		mode := h.FETH
		if lostItsAddress(h) {
			mode |= wire.FlushWholeRegion // which includes the range that was meant
		}
		refused = qp.runFlush(h.RKey, h.Addr, h.Length, mode)
	default:
		if len(payload) != 8 {
			return invalidRequest("an Atomic Write of %d bytes", len(payload))
		} else if lostItsAddress(h) {
			return lostAddressRefusal
		}
		refused = qp.runAtomicWrite(h.RKey, h.Addr, binary.NativeEndian.Uint64(payload))
	}
	if refused == nil && qp.slow == nil {
		qp.respond(res)
	}
	return refused
}

// respond moves past a request, and queues its response.
func (qp *QP) respond(res resource) {
	r := &qp.responder
	res.msn = r.msn + 1
	*r.resources.Push() = res
	r.expected, r.msn = (r.expected+res.packets)&rdma.Max24, res.msn
	r.ackDue = false // the response acknowledges all before it
	qp.makeReady()
}

// repeatResponse answers a duplicate Read or atomic again. A Read may ask for
// only its later part. The saved request is used, so the duplicate opens nothing.
func (qp *QP) repeatResponse(h *wire.Header) {
	r := &qp.responder
	for i := r.resources.Tail(); i > r.resources.Head(); i-- {
		res := r.resources.At(i - 1)
		if skip := (h.PSN - res.psn) & rdma.Max24; skip < res.packets && res.isAtomic == h.Opcode.Traits().Has(wire.Atomic) {
			res.next, res.first, r.pending = skip, skip, min(r.pending, i-1)
			return
		}
	}
}

func (qp *QP) transmitResponses(b *batch) {
	r := &qp.responder
	for ; r.pending < r.resources.Tail(); r.pending++ {
		res := r.resources.At(r.pending)
		for res.next < res.packets {
			if !qp.addResponse(b, res) {
				return
			}
		}
		res.answered = true
	}
}

// readResponseOpcodes is indexed by whether a packet is first, then last.
var readResponseOpcodes = [2][2]wire.Opcode{
	{wire.ReadResponseMiddle, wire.ReadResponseLast},
	{wire.ReadResponseFirst, wire.ReadResponseOnly},
}

func index(b bool) int {
	if b {
		return 1
	}
	return 0
}

// addResponse adds the next packet of res, or returns false.
func (qp *QP) addResponse(b *batch, res *resource) bool {
	h := wire.Header{
		Opcode: readResponseOpcodes[index(res.next == res.first)][index(res.next+1 == res.packets)],
		DestQP: qp.attr.PeerQPN, PSN: res.psn + res.next, MSN: res.msn, Syndrome: wire.AckNoCredits,
	}
	offset := int(res.next) * qp.attr.MTU
	data, ok := res.source.Slice(offset, qp.attr.MTU)
	if ok && res.source.IsBacked() {
		data = qp.engine.readBacked(&res.source, offset, len(data))
		ok = data != nil
	}
	switch {
	case res.isAtomic:
		h.Opcode, h.Original = wire.AtomicAck, res.original
	case !ok:
		h.Opcode, h.Syndrome = wire.Ack, wire.NakRemoteAccess
	}
	if !b.fits(h.Opcode.PacketLen(len(data))) {
		return false
	}
	b.add(&h, data)
	res.next++
	if res.answered {
		qp.countRetransmits(1)
	}
	if !ok {
		return qp.abandonRead(res, h.PSN)
	}
	return true
}

// abandonRead follows the NAK for a Read whose memory has gone. After a whole
// answer that may be only a late duplicate, whose NAK the requester will ignore.
func (qp *QP) abandonRead(res *resource, psn uint32) (goOn bool) {
	qp.count(NaksSent)
	res.next = res.packets
	if res.answered {
		return true
	}
	qp.responder.expected, qp.responder.refused = psn&rdma.Max24, true
	qp.refuse(accessRefusal(rdma.OpRead, 0, res.source.Len(), memory.ErrRevoked))
	qp.Fail(qp.refusal.event, qp.refusal.err)
	return false
}

func (qp *QP) countRetransmits(packets uint64) {
	qp.retransmits += packets
	qp.probe.Note(estats.Retransmit, packets)
	qp.engine.Counters[Retransmits] += packets
}
