package inspect

import (
	"bytes"
	"fmt"
	"strings"

	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/secure"
)

// This file reads the packets that only Farwire sends: docs/formats/extended-mode.md.

// extension is what such a packet holds beyond a BTH's fields.
type extension struct {
	number uint32
	frames *wire.Frames // nil unless it is data whose checksum is right
}

// session is what a welcome shows of a connection.
type session struct {
	seed  wire.Seed
	keyed bool
}

var addresslessSeed = wire.ConnectionSeed(0)

func (d *datagram) isFarwire() bool {
	return d.framing == roceV2 && len(d.data) >= wire.MinPacketLen && (wire.Opcode(d.data[0]).IsExtended() || secure.IsTunnel(d.data))
}

// addFarwire is addDatagram for a datagram that isFarwire.
func (in *inspector) addFarwire(d *datagram) bool {
	size := d.extendedSegmentSize()
	for index := 0; index*size < d.length; index++ {
		data, length := d.segment(size, index)
		p := in.decodeFarwire(d, data, length)
		if index == 0 && !in.carriesRoCE(d, p.icrc == icrcOK) {
			return false
		}
		in.addPacket(d, &p)
	}
	if size < d.length {
		in.report.Batches++
	}
	return true
}

// extendedSegmentSize looks for the header of a batch's second packet, which has
// the next number. Without one, the datagram is one packet.
func (d *datagram) extendedSegmentSize() int {
	first := d.data
	for size := wire.MinPacketLen; wire.Opcode(first[0]) == wire.ExtData && size <= len(first)-wire.BTHLen; size += 4 {
		if next := first[size:]; next[0] == first[0] && bytes.Equal(next[2:8], first[2:8]) && be.Uint32(next[8:]) == be.Uint32(first[8:])+1 {
			return size
		}
	}
	return d.length
}

func (in *inspector) decodeFarwire(d *datagram, data []byte, length int) (p packet) {
	if len(data) < wire.MinPacketLen {
		return p
	}
	var header wire.ExtHeader
	header.Parse(data)
	p.hasBTH, p.Opcode, p.DestQP, p.extension = true, header.Opcode, header.DestQP, &extension{number: header.Number}
	s, known := session{seed: addresslessSeed}, true
	if p.Opcode == wire.ExtData {
		s, known = in.sessions[flowKey{d.src, d.dst, p.DestQP}]
	}
	switch {
	case len(data) < length:
		return p
	case s.keyed || secure.IsTunnel(data):
		p.unchecked = "encrypted"
		return p
	case !known:
		p.unchecked = "the capture lacks its connection's handshake"
		return p
	}
	if _, ok := s.seed.Check(data, 0); !ok {
		p.icrc = icrcBad
		return p
	}
	p.icrc = icrcOK
	switch body := data[wire.BTHLen : len(data)-wire.ICRCLen]; p.Opcode {
	case wire.ExtWelcome:
		p.malformed = in.learnSession(d, p.DestQP, body)
	case wire.ExtData:
		if p.malformed = in.frames.Parse(body); p.malformed == nil {
			p.extension.frames = &in.frames
		}
	}
	return p
}

func (in *inspector) learnSession(d *datagram, destQP uint32, welcome []byte) error {
	var hello wire.Hello
	if _, err := hello.Parse(welcome); err != nil || len(in.sessions) >= maxFlows {
		return err
	}
	s := session{wire.ConnectionSeed(uint32(hello.Nonce)), hello.Keyed}
	in.sessions[flowKey{d.src, d.dst, destQP}], in.sessions[flowKey{d.dst, d.src, hello.SrcQP}] = s, s
	return nil
}

// addFrames counts a packet of extended mode's data.
func (f *flow) addFrames(p *packet, frames *wire.Frames) {
	resent := false
	for _, c := range frames.Chunks[:frames.ChunkCount] {
		end := &f.streamEnds[min(c.Type-wire.FrameRequests, 1)]
		start := wire.Expand(c.Offset, *end)
		resent, *end = resent || start < *end, max(*end, start+uint64(c.Length))
		f.PayloadBytes += int64(len(c.Data))
	}
	if resent {
		f.Retransmits++
		p.remark = "retransmission"
	}
	if frames.Has(wire.FrameAck) && frames.Ack.Stall.IsRNR() {
		f.RNRNaks++
	}
	if frames.Has(wire.FrameClose) && frames.Close != 0 {
		f.ErrorNaks++
	}
}

var chunkNames = map[wire.FrameType]string{wire.FrameRequests: "requests", wire.FrameResponses: "responses", wire.FrameVoid: "void"}

func (x *extension) String() string {
	words := []string{fmt.Sprintf("packet=%d", x.number)}
	f := x.frames
	if f == nil {
		return words[0]
	}
	add := func(when bool, format string, args ...any) {
		if when {
			words = append(words, fmt.Sprintf(format, args...))
		}
	}
	add(f.Has(wire.FrameAck), "ack=%d window=%d", f.Ack.Largest, f.Ack.Window)
	add(f.Has(wire.FrameAck) && f.Ack.Stall.IsRNR(), "awaits-receive")
	for _, c := range f.Chunks[:f.ChunkCount] {
		add(true, "%s=%d+%d", chunkNames[c.Type], c.Offset, c.Length)
	}
	add(f.Has(wire.FramePing), "ping")
	add(f.Has(wire.FrameChallenge), "challenge")
	add(f.Has(wire.FrameProof), "proof")
	add(f.Has(wire.FrameClose), "close=%#x", uint8(f.Close))
	return strings.Join(words, " ")
}

var extendedNames = map[wire.Opcode]string{
	wire.ExtData: "Farwire Data", wire.ExtHello: "Farwire Hello", wire.ExtWelcome: "Farwire Welcome", wire.ExtRefusal: "Farwire Refusal",
	wire.ExtCard: "Farwire Card",
}

func opcodeName(op wire.Opcode) string {
	switch {
	case op.IsExtended():
		return extendedNames[op]
	case secure.IsTunnel([]byte{byte(op)}):
		return "Farwire Tunnel"
	}
	return op.String()
}
