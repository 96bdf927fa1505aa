//go:build !purego

package wire

import "golang.org/x/sys/cpu"

// The assembly keeps a 16-byte remainder that is congruent to all it has read,
// and folds it over later bytes by carry-less multiplication.
const (
	stride   = 128 // bytes in one turn of the wide loop
	maxShort = 256 // the most bytes that are folded without that loop
)

var (
	hasShortFold = cpu.X86.HasAVX && cpu.X86.HasPCLMULQDQ
	hasWideFold  = hasShortFold && cpu.X86.HasAVX2 && cpu.X86.HasVPCLMULQDQ
)

// foldKeys[n] multiplies a remainder's two halves to move it n words along.
//
//nolint:unused // the assembly reads it
var foldKeys = func() (keys [maxShort/4 + 1][2]uint64) {
	var powers [len(keys) + 1]uint32 // x^(32n)
	powers[0] = polynomialOne
	for n := 1; n < len(powers); n++ {
		powers[n] = addWord(powers[n-1], 0)
	}
	for n := 1; n < len(keys); n++ {
		keys[n] = [2]uint64{uint64(powers[n+1]) << 1, uint64(powers[n-1]) << 1}
	}
	return keys
}()

// addPacket is a faster addPacketPortable.
func addPacket(state uint32, pkt []byte) uint32 {
	rest := len(pkt) - MinPacketLen
	switch {
	case !hasShortFold || !sealable(pkt): // the assembly checks no bounds
		return addPacketPortable(state, pkt)
	case rest <= maxShort:
		return foldShort(state, &pkt[0], rest)
	case hasWideFold:
		return foldWide(state, &pkt[0], rest&^(stride-1), rest%stride)
	}
	return foldNarrow(state, &pkt[0], rest&^(stride-1), rest%stride)
}

// addPacketCopy copies payload into pkt, which has room, and does addPacket.
func addPacketCopy(state uint32, pkt []byte, headerLen int, payload []byte) uint32 {
	bulk := len(payload) &^ (stride - 1)
	head, tail := headerLen-BTHLen, len(pkt)-ICRCLen-headerLen-bulk
	if bulk < maxShort || !hasShortFold || (head|tail)&3 != 0 || uint(head|tail) >= maxShort {
		copy(pkt[headerLen:], payload)
		return addPacket(state, pkt)
	}
	if bulk < len(payload) {
		copy(pkt[headerLen+bulk:], payload[bulk:])
	}
	if hasWideFold {
		return foldWideCopy(state, &pkt[0], head, &payload[0], bulk, tail)
	}
	return foldNarrowCopy(state, &pkt[0], head, &payload[0], bulk, tail)
}

// foldShort feeds the CRC the BTH and the rest bytes after it.
//
//go:noescape
func foldShort(state uint32, pkt *byte, rest int) uint32

// foldWide feeds the CRC the BTH, bulk bytes (whole strides) and tail bytes.
//
//go:noescape
func foldWide(state uint32, pkt *byte, bulk, tail int) uint32

// foldWideCopy feeds the CRC the BTH, head bytes, bulk bytes that it loads from
// src once and stores in pkt, and tail bytes.
//
//go:noescape
func foldWideCopy(state uint32, pkt *byte, head int, src *byte, bulk, tail int) uint32

// foldNarrow is foldWide without VPCLMULQDQ.
//
//go:noescape
func foldNarrow(state uint32, pkt *byte, bulk, tail int) uint32

// foldNarrowCopy is foldWideCopy without VPCLMULQDQ.
//
//go:noescape
func foldNarrowCopy(state uint32, pkt *byte, head int, src *byte, bulk, tail int) uint32
