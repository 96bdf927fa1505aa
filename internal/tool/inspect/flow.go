package inspect

import (
	"math/bits"

	"github.com/farwire/farwire/internal/roce/wire"
)

// flowKey names the packets that one host sends to one QP. A BTH does not name
// the sending QP, and UDP source ports may change.
type flowKey struct {
	src, dst host
	qpn      uint32
}

type flow struct {
	*QP
	requests   sequence
	responses  sequence // those that carry data, which have their request's PSNs
	lastRead   read
	streamEnds [2]uint64 // in extended mode
}

// sequence follows the highest PSN seen.
type sequence struct {
	started bool
	highest uint32
}

// advance returns how far psn is beyond all earlier ones.
func (s *sequence) advance(psn uint32) int32 {
	step := psnDistance(s.highest, psn)
	if !s.started {
		step = 1
	}
	if step > 0 {
		s.started, s.highest = true, psn
	}
	return step
}

func psnDistance(from, to uint32) int32 { return int32((to-from)<<8) >> 8 }

// read is a Read request. It takes a PSN for each packet of its response.
type read struct {
	addr              uint64
	rkey, length, psn uint32
}

// resumedBy reports whether next asks again for the rest of r: it skips as many
// whole MTUs as PSNs.
func (r read) resumedBy(next read) bool {
	skipped, packets := next.addr-r.addr, psnDistance(r.psn, next.psn)
	if packets <= 0 || next.rkey != r.rkey || next.length == 0 || skipped+uint64(next.length) != uint64(r.length) {
		return false
	}
	mtu := skipped / uint64(packets)
	return mtu*uint64(packets) == skipped && mtu >= 256 && mtu <= 4096 && bits.OnesCount64(mtu) == 1
}

// add counts a packet whose ICRC is not known to be wrong, and remarks on it.
func (f *flow) add(p *packet, congested bool) {
	f.Packets++
	f.PayloadBytes += int64(p.payloadLen)
	if congested {
		f.ECNMarks++
	}
	traits := p.Opcode.Traits()
	switch {
	case p.extension != nil:
		if p.extension.frames != nil {
			f.addFrames(p, p.extension.frames)
		}
	case p.Opcode == wire.CNP:
		f.CNPs++
	case p.Opcode.Transport() == wire.UD:
	case traits.Has(wire.Request):
		f.addRequest(p)
	case traits.Has(wire.Read|wire.Atomic) && f.responses.advance(p.PSN) <= 0:
		f.retransmitted(p)
	}
	if !p.decoded || !traits.Has(wire.HasAETH) {
		return
	}
	switch {
	case p.Syndrome.IsRNR():
		f.RNRNaks++
	case p.Syndrome == wire.NakSequence:
		f.SequenceNaks++
	case p.Syndrome.IsNak():
		f.ErrorNaks++
	}
}

func (f *flow) addRequest(p *packet) {
	var this read
	if p.Opcode == wire.ReadRequest {
		this = read{addr: p.Addr, rkey: p.RKey, length: p.Length, psn: p.PSN}
		if !p.decoded {
			this = read{length: 1 << 31} // it may take any number of PSNs
		}
	}
	if f.lastRead.resumedBy(this) {
		f.retransmitted(p)
		return
	}
	switch step := f.requests.advance(p.PSN); {
	case step <= 0 && p.Opcode.Transport() == wire.RC:
		f.retransmitted(p)
		return
	case step > max(1, int32((uint64(f.lastRead.length)+255)/256)):
		f.Gaps++
		p.remark = "after a gap"
	}
	f.lastRead = this
}

func (f *flow) retransmitted(p *packet) {
	f.Retransmits++
	p.remark = "retransmission"
}
