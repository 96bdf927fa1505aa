// Package crc32c computes the Castagnoli CRC of long buffers faster than
// hash/crc32 does, and can copy them in the same pass.
package crc32c

import "hash/crc32"

var table = crc32.MakeTable(crc32.Castagnoli)

// Sum returns the CRC32C of data.
func Sum(data []byte) uint32 {
	crc, done := sumBulk(data)
	return crc32.Update(crc, table, data[done:])
}

// Copy copies all of from to the start of to, and returns crc extended over the
// copy. They must not overlap.
func Copy(crc uint32, to, from []byte) uint32 {
	to = to[:len(from)]
	crc, done := copyBulk(crc, to, from)
	copy(to[done:], from[done:])
	return crc32.Update(crc, table, to[done:])
}
