package inspect

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/farwire/farwire/internal/roce/wire"
)

// packet is one decoded RoCE packet.
type packet struct {
	wire.Header
	icrc       verdict
	hasBTH     bool // the BTH's fields are set
	decoded    bool // so are the extension headers and payloadLen
	payloadLen int
	cm         *wire.CMMessage
	extension  *extension // nil for a standard packet
	unchecked  string     // why its ICRC was not checked, if it was captured whole
	malformed  error
	remark     string // on its place in the sequence
}

// decoder holds the storage that packets reuse.
type decoder struct {
	padded [1 << 16]byte
	cm     wire.CMMessage
	frames wire.Frames
}

// decode reads a packet of the given length, of which data was captured.
func (dec *decoder) decode(data []byte, length int, icrc verdict) packet {
	p := packet{icrc: icrc}
	captured := len(data)
	if captured < length {
		if captured < wire.BTHLen {
			return p
		}
		copy(dec.padded[:], data)
		data = dec.padded[:length]
	}
	payload, err := p.Parse(data)
	p.hasBTH = length >= wire.MinPacketLen
	switch {
	case errors.Is(err, wire.ErrUnknownOpcode): // another transport, or a vendor's extension
	case err != nil:
		p.malformed = err
	case captured >= p.Opcode.HeaderLen():
		p.decoded, p.payloadLen = true, len(payload)
	}
	isMAD := p.decoded && p.Opcode == wire.UD|wire.SendOnly && p.DestQP == wire.MADQPN
	if isMAD && captured == length && dec.cm.Parse(payload) == nil {
		p.cm = &dec.cm
	}
	return p
}

// String describes the packet in a line.
func (p *packet) String() string {
	var line strings.Builder
	add := func(when bool, format string, args ...any) {
		if when {
			fmt.Fprintf(&line, " "+format, args...)
		}
	}
	add(p.hasBTH, "%s qp=%#x", opcodeName(p.Opcode), p.DestQP)
	add(p.hasBTH && p.extension == nil, "psn=%d", p.PSN)
	add(p.Opcode == wire.ExtData && p.extension != nil, "%v", p.extension)
	if p.cm != nil {
		add(true, "CM %v", p.cm)
	} else if traits := p.Opcode.Traits(); p.decoded {
		add(traits.Has(wire.HasDETH), "qkey=%#x from-qp=%#x", p.QKey, p.SrcQP)
		add(traits.Has(wire.HasFETH), "flush=%#x", p.FETH)
		add(traits.Has(wire.HasRETH|wire.HasAtomicETH), "addr=%#x rkey=%#x", p.Addr, p.RKey)
		add(traits.Has(wire.HasRETH), "length=%d", p.Length)
		add(p.Opcode == wire.FetchAdd, "add=%#x", p.SwapAdd)
		add(p.Opcode == wire.CompareSwap, "compare=%#x swap=%#x", p.Compare, p.SwapAdd)
		add(traits.Has(wire.HasAETH), "%v msn=%d", p.Syndrome, p.MSN)
		add(traits.Has(wire.HasAtomicAckETH), "original=%#x", p.Original)
		add(traits.Has(wire.HasImm), "imm=%#x", p.Imm)
		add(traits.Has(wire.HasIETH), "invalidate=%#x", p.Imm)
		add(traits.Has(wire.HasPayload), "payload=%d", p.payloadLen)
	}
	add(p.Solicited, "solicited")
	add(p.AckReq, "ack-request")
	add(p.remark != "", "[%s]", p.remark)
	add(p.malformed != nil, "[malformed: %v]", p.malformed)
	add(p.icrc == icrcBad, "[bad ICRC]")
	add(p.icrc == icrcRxeFlush, "[bad ICRC: Soft-RoCE's variant for Flush]")
	add(p.icrc == icrcUnchecked, "[%s]", cmp.Or(p.unchecked, "cut short"))
	return strings.TrimSpace(line.String())
}
