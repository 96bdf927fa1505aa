package wire

import "hash/crc32"

// A state is the register of an IEEE CRC-32, without the final inversion. It
// is a polynomial in reflected order: bit 31 is x^0.
const polynomialOne = 1 << 31

// wordTable[k][b] is the state that byte b leaves when k zero bytes follow it.
var wordTable = func() (table [4][256]uint32) {
	for k := range table {
		table[k] = byteTable(k)
	}
	return table
}()

func byteTable(zeros int) (table [256]uint32) {
	for bit := 1; bit < 256; bit <<= 1 {
		state := uint32(bit)
		for range 8 * (1 + zeros) {
			state = timesX(state)
		}
		for low := range bit {
			table[bit|low] = state ^ table[low]
		}
	}
	return table
}

func timesX(state uint32) uint32 { return state>>1 ^ crc32.IEEE&-(state&1) }

// addWord feeds the CRC four bytes, given in little-endian order.
func addWord(state, word uint32) uint32 {
	state ^= word
	return wordTable[3][byte(state)] ^ wordTable[2][byte(state>>8)] ^
		wordTable[1][byte(state>>16)] ^ wordTable[0][state>>24]
}

// addWords feeds the CRC a few whole words. Unlike hash/crc32, it lets them
// stay on the caller's stack.
func addWords(state uint32, b []byte) uint32 {
	for ; len(b) >= 4; b = b[4:] {
		state = addWord(state, le.Uint32(b))
	}
	return state
}

func addBytes(state uint32, b []byte) uint32 { return ^crc32.Update(^state, crc32.IEEETable, b) }

// addPacketPortable feeds the CRC all of pkt but its ICRC, with the BTH's
// congestion byte read as ones.
func addPacketPortable(state uint32, pkt []byte) uint32 {
	state = addWord(state, le.Uint32(pkt))
	state = addWord(state, le.Uint32(pkt[4:])|0xff)
	return addBytes(state, pkt[8:len(pkt)-ICRCLen])
}

// field gives what a big-endian 16-bit header field adds to the state.
type field [2][256]uint32

func newField(bytesAfter int) field {
	return field{byteTable(bytesAfter + 1), byteTable(bytesAfter)}
}

func (f *field) of(value uint16) uint32 { return f[0][value>>8] ^ f[1][byte(value)] }

// rewindTable[n] is x^(-32n), for packets up to the largest MTU.
var rewindTable = func() (table [1056]uint32) {
	state := uint32(polynomialOne)
	for n := range table {
		table[n] = state
		for range 32 {
			carry := state >> 31
			state = (state^crc32.IEEE&-carry)<<1 | carry
		}
	}
	return table
}()

// rewind undoes the feeding of so many zero words.
func rewind(state uint32, words int) uint32 {
	const stride = len(rewindTable) - 1
	for ; words > stride; words -= stride {
		state = multiply(state, rewindTable[stride])
	}
	return multiply(state, rewindTable[words])
}

// multiply returns a×b modulo the CRC's polynomial.
func multiply(a, b uint32) uint32 {
	// Integer products serve as carry-less ones when only every fourth bit is
	// set, as no sum then overflows into the next such bit.
	const m0, m1, m2, m3 = 0x1111111111111111, 0x2222222222222222, 0x4444444444444444, 0x8888888888888888
	a0, a1, a2, a3 := uint64(a)&m0, uint64(a)&m1, uint64(a)&m2, uint64(a)&m3
	b0, b1, b2, b3 := uint64(b)&m0, uint64(b)&m1, uint64(b)&m2, uint64(b)&m3
	product := (a0*b0^a1*b3^a2*b2^a3*b1)&m0 | (a0*b1^a1*b0^a2*b3^a3*b2)&m1 |
		(a0*b2^a1*b1^a2*b0^a3*b3)&m2 | (a0*b3^a1*b2^a2*b1^a3*b0)&m3
	product <<= 1 // reflected, a 63-bit product ends at bit 63
	return addWord(0, uint32(product)) ^ uint32(product>>32)
}
