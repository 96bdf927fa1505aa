package transport

import (
	"encoding/binary"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/soft/core"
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

func (s *standard) executeWithResponse(h *wire.Header, payload []byte) (refused *core.Refusal) {
	r := &s.responder
	for r.resources.Len() >= max(s.Attrs.MaxPeerReads, minResourcesKept) && r.resources.Front().answered {
		r.resources.Pop()
	}
	r.pending = max(r.pending, r.resources.Head())
	if r.resources.Len() >= Limits.MaxReads {
		return s.TooManyReads()
	}
	res := resource{psn: h.PSN, packets: 1}
	switch h.Opcode {
	case wire.ReadRequest:
		res.packets = packetCount(h.Length, s.Attrs.MTU)
		refused = s.Open(rdma.OpRead, h.RKey, h.Addr, h.Length)
		res.source = s.Inbound.Target
	case wire.CompareSwap, wire.FetchAdd:
		res.isAtomic = true
		res.original, refused = s.RunAtomic(atomicOp(h.Opcode), h.RKey, h.Addr, h.SwapAdd, h.Compare)
	case wire.Flush:
		mode := h.FETH
		if lostItsAddress(h) {
			mode |= wire.FlushWholeRegion // which includes the range that was meant
		}
		refused = s.RunFlush(h.RKey, h.Addr, h.Length, mode)
	default:
		if len(payload) != 8 {
			return core.InvalidRequest("an Atomic Write of %d bytes", len(payload))
		} else if lostItsAddress(h) {
			return lostAddressRefusal
		}
		_, refused = s.RunAtomic(rdma.OpAtomicWrite, h.RKey, h.Addr, binary.NativeEndian.Uint64(payload), 0)
	}
	if refused == nil && s.Slow == nil {
		s.respond(res)
	}
	return refused
}

// respond moves past a request, and queues its response.
func (s *standard) respond(res resource) {
	r := &s.responder
	res.msn = r.msn + 1
	*r.resources.Push() = res
	r.expected, r.msn = (r.expected+res.packets)&rdma.Max24, res.msn
	r.ackDue = false // the response acknowledges all before it
	s.makeReady()
}

// repeatResponse answers a duplicate Read or atomic again. A Read may ask for
// only its later part. The saved request is used, so the duplicate opens nothing.
func (s *standard) repeatResponse(h *wire.Header) {
	r := &s.responder
	for i := r.resources.Tail(); i > r.resources.Head(); i-- {
		res := r.resources.At(i - 1)
		if skip := (h.PSN - res.psn) & rdma.Max24; skip < res.packets && res.isAtomic == h.Opcode.Traits().Has(wire.Atomic) {
			res.next, res.first, r.pending = skip, skip, min(r.pending, i-1)
			return
		}
	}
}

func (s *standard) transmitResponses(b *batch) {
	r := &s.responder
	for ; r.pending < r.resources.Tail(); r.pending++ {
		res := r.resources.At(r.pending)
		for res.next < res.packets {
			if !s.addResponse(b, res) {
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
func (s *standard) addResponse(b *batch, res *resource) bool {
	h := wire.Header{
		Opcode: readResponseOpcodes[index(res.next == res.first)][index(res.next+1 == res.packets)],
		DestQP: s.Attrs.PeerQPN, PSN: res.psn + res.next, MSN: res.msn, Syndrome: wire.AckNoCredits,
	}
	offset := int(res.next) * s.Attrs.MTU
	data, ok := res.source.Slice(offset, s.Attrs.MTU)
	if ok && res.source.IsBacked() {
		data = s.engine.readBacked(&res.source, offset, len(data))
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
		s.countRetransmits(1)
	}
	if !ok {
		return s.abandonRead(res, h.PSN)
	}
	return true
}

// abandonRead follows the NAK for a Read whose memory has gone. After a whole
// answer that may be only a late duplicate, whose NAK the requester will ignore.
func (s *standard) abandonRead(res *resource, psn uint32) (goOn bool) {
	s.count(NaksSent)
	res.next = res.packets
	if res.answered {
		return true
	}
	s.responder.expected, s.responder.refused = psn&rdma.Max24, true
	s.refuse(core.Deny(rdma.OpRead, 0, res.source.Len(), memory.ErrRevoked))
	s.Fail(s.refusal.Event, s.refusal.Err)
	return false
}
