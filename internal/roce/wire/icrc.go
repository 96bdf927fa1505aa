package wire

import (
	"encoding/binary"
	"math/bits"
	"net/netip"
)

// Sizes of the headers that precede a packet.
const (
	IPv4Len = 20
	GRHLen  = 40 // also the IPv6 header
	UDPLen  = 8
)

var le = binary.LittleEndian

// Seed is the ICRC's state after the IP and UDP headers, which the ICRC covers
// but a socket neither takes nor gives. It holds for one pair of addresses and
// one packet length.
//
// The CRC is linear, so a length or an IPv4 ID is added to the state, or taken
// out of it, by table look-ups.
type Seed struct {
	flow  uint32 // the state with lengths and ID of zero
	state uint32 // flow, with the lengths added
	ipv4  bool   // the caller supplies an ID
}

// The 16-bit fields that vary within a flow, by the header bytes after each.
var (
	ipv4LengthField = newField(IPv4Len - 4 + UDPLen)
	ipv4IDField     = newField(IPv4Len - 6 + UDPLen)
	ipv6LengthField = newField(GRHLen - 6 + UDPLen)
	udpLengthField  = newField(2)
)

// NewSeed returns the seed for packets of packetLen bytes, ICRC included, from
// src to dst. IPv4 packets are taken to have no options and the DF flag set.
// IPv4-mapped addresses count as IPv4.
func NewSeed(src, dst netip.AddrPort, packetLen int) Seed {
	from, to := src.Addr().As16(), dst.Addr().As16()
	s := Seed{ipv4: dst.Addr().Unmap().Is4()}
	if s.ipv4 {
		s.flow = addWords(ipv4Prefix, from[12:])
		s.flow = addWords(s.flow, to[12:])
	} else {
		s.flow = addWords(ipv6Prefix, from[:])
		s.flow = addWords(s.flow, to[:])
	}
	s.flow = addWord(s.flow, bits.ReverseBytes32(uint32(src.Port())<<16|uint32(dst.Port())))
	s.flow = addWord(s.flow, 0xffff0000) // no length yet, and a masked checksum
	return s.WithLength(packetLen)
}

// The states before the addresses. Eight bytes of ones stand for InfiniBand's
// local route header, and other ones for what routers may change.
var (
	routePrefix = addBytes(0xffffffff, []byte{0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff})
	ipv4Prefix  = addBytes(routePrefix, []byte{0x45, 0xff, 0, 0, 0, 0, 0x40, 0, 0xff, protocolUDP, 0xff, 0xff})
	ipv6Prefix  = addBytes(routePrefix, []byte{0x6f, 0xff, 0xff, 0xff, 0, 0, protocolUDP, 0xff})
)

const protocolUDP = 17

// WithLength returns the same flow's seed for another packet length. It costs
// a few look-ups, far less than NewSeed.
func (s Seed) WithLength(packetLen int) Seed {
	udp := uint16(packetLen + UDPLen)
	s.state = s.flow ^ udpLengthField.of(udp)
	if s.ipv4 {
		s.state ^= ipv4LengthField.of(udp + IPv4Len)
	} else {
		s.state ^= ipv6LengthField.of(udp)
	}
	return s
}

// CapturedSeed returns the seed for the one packet that followed these headers
// in a capture: an IPv4 header, or an IPv6 header or GRH, and then a UDP header
// or, in RoCEv1, nothing. The ID is part of the seed, so Check is exact and
// ignores its guess. The caller has checked the headers' lengths.
func CapturedSeed(network, udp []byte) Seed {
	var masked [12]byte
	copy(masked[:], network)
	if masked[0]>>4 == 4 {
		masked[1], masked[8], masked[10], masked[11] = 0xff, 0xff, 0xff, 0xff
	} else {
		masked[0] |= 0x0f
		masked[1], masked[2], masked[3], masked[7] = 0xff, 0xff, 0xff, 0xff
	}
	state := addWords(addWords(routePrefix, masked[:]), network[len(masked):])
	if len(udp) > 0 {
		state = addWord(addWord(state, le.Uint32(udp)), le.Uint32(udp[4:])|0xffff0000)
	}
	return Seed{state: state}
}

// LocalRouteSeed is CapturedSeed for a native InfiniBand packet that has a
// local route header and no GRH. Switches may change its virtual lane.
func LocalRouteSeed(lrh []byte) Seed {
	return Seed{state: addWord(addWord(0xffffffff, le.Uint32(lrh)|0xf0), le.Uint32(lrh[4:]))}
}

func (s Seed) start(ipID uint16) uint32 {
	if s.ipv4 {
		return s.state ^ ipv4IDField.of(ipID)
	}
	return s.state
}

// Seal fills the last four bytes of pkt with its ICRC. pkt has the seed's
// length, which is whole words and at least MinPacketLen. ipID is the IPv4 ID
// it will travel with: its index in a GSO batch. IPv6 ignores it.
func (s Seed) Seal(pkt []byte, ipID uint16) {
	le.PutUint32(pkt[len(pkt)-ICRCLen:], ^addPacket(s.start(ipID), pkt))
}

// SealCopy copies payload to pkt[headerLen:], zeroes what is left before the
// ICRC, and seals pkt. The ICRC is that of the bytes stored, even if the
// application is changing payload meanwhile.
func (s Seed) SealCopy(pkt []byte, headerLen int, payload []byte, ipID uint16) {
	end := len(pkt) - ICRCLen
	if pad := pkt[headerLen+len(payload) : end]; len(pad) > 0 {
		clear(pad)
	}
	le.PutUint32(pkt[end:], ^addPacketCopy(s.start(ipID), pkt, headerLen, payload))
}

// Check reports whether the ICRC of pkt holds, and for which IPv4 ID. It is
// quickest when guess is that ID; otherwise it solves for the ID, which spends
// 16 of the CRC's 32 bits. With IPv6 the ID is 0 and the check is exact. Any
// pkt is safe, and none is changed.
func (s Seed) Check(pkt []byte, guess uint16) (ipID uint16, ok bool) {
	if !sealable(pkt) {
		return 0, false
	}
	return s.solve(addPacket(s.start(guess), pkt), pkt, len(pkt)-ICRCLen, guess)
}

// SealRxeFlush is Seal for a Flush request to Linux Soft-RoCE, which runs the
// headers through the CRC a second time and ignores the standard ICRC.
func (s Seed) SealRxeFlush(pkt []byte, ipID uint16) {
	le.PutUint32(pkt[len(pkt)-ICRCLen:], ^addRxeFlush(s.start(ipID), pkt))
}

// CheckRxeFlush is Check for a Flush request sealed Soft-RoCE's way. It is
// false for every other packet.
func (s Seed) CheckRxeFlush(pkt []byte, guess uint16) (ipID uint16, ok bool) {
	if len(pkt) != Flush.PacketLen(0) || Opcode(pkt[0]) != Flush {
		return 0, false
	}
	return s.solve(addRxeFlush(s.start(guess), pkt), pkt, 2*Flush.HeaderLen(), guess)
}

func addRxeFlush(state uint32, pkt []byte) uint32 {
	return addWords(addPacket(state, pkt), pkt[:len(pkt)-ICRCLen])
}

func sealable(pkt []byte) bool { return len(pkt) >= MinPacketLen && len(pkt)&3 == 0 }

// solve compares the ICRC of pkt with state, reached from the guessed ID and
// then covered bytes. A wrong guess leaves its error, moved along by every
// later byte; moved back, that is a difference in the ID's two bytes alone.
func (s Seed) solve(state uint32, pkt []byte, covered int, guess uint16) (uint16, bool) {
	difference := ^state ^ le.Uint32(pkt[len(pkt)-ICRCLen:])
	switch {
	case !s.ipv4:
		return 0, difference == 0
	case difference == 0:
		return guess, true
	}
	const fromID = IPv4Len - 4 + UDPLen
	difference = rewind(difference, (fromID+covered)/4)
	if difference>>16 != 0 {
		return 0, false
	}
	return guess ^ bits.ReverseBytes16(uint16(difference)), true
}
