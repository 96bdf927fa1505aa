//go:build !purego

package crc32c

import (
	"hash/crc32"

	"golang.org/x/sys/cpu"
)

// The CRC32 instruction and carry-less multiplication run on different units, so
// each takes half of the data, 64 bytes in turn. The instruction's result is
// added to the bytes that follow its share, which leaves zeros in its place.
// Multiplication then folds what remains over one stride at a time.
const (
	stride  = 256
	minBulk = 4 * stride // below this, the last step costs more than is saved
)

var (
	usable = cpu.X86.HasSSE42 && cpu.X86.HasAVX2 && cpu.X86.HasPCLMULQDQ
	wide   = cpu.X86.HasVPCLMULQDQ
)

// foldKeys multiply the halves of a 16-byte remainder to move it one stride along.
//
//nolint:unused // the assembly reads it
var foldKeys = [2]uint64{power(8*stride+32) << 1, power(8*stride-32) << 1}

// power returns x^n modulo the polynomial, with its bits reversed.
//
//nolint:unused // foldKeys does
func power(n int) uint64 {
	p := uint64(1) << 31
	for range n {
		p = p>>1 ^ p&1*crc32.Castagnoli
	}
	return p
}

// sumBulk returns the CRC of the first done bytes.
func sumBulk(data []byte) (crc uint32, done int) {
	if len(data) < minBulk || !usable {
		return 0, 0
	}
	done = len(data) &^ (stride - 1)
	return fold(nil, &data[0], done, 0), done
}

// copyBulk copies the first done bytes, and extends start over them.
func copyBulk(start uint32, to, from []byte) (crc uint32, done int) {
	if len(from) < minBulk || !usable {
		return start, 0
	}
	done = len(from) &^ (stride - 1)
	return fold(&to[0], &from[0], done, start), done
}

// fold extends start over size bytes, a positive multiple of stride. It copies
// them unless to is nil.
func fold(to, from *byte, size int, start uint32) uint32 {
	if wide {
		return foldWide(to, from, size, start)
	}
	return foldNarrow(to, from, size, start)
}

//go:noescape
func foldWide(to, from *byte, size int, start uint32) uint32

//go:noescape
func foldNarrow(to, from *byte, size int, start uint32) uint32
