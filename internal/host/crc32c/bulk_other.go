//go:build !amd64 || purego

package crc32c

func sumBulk([]byte) (crc uint32, done int)                     { return 0, 0 }
func copyBulk(start uint32, _, _ []byte) (crc uint32, done int) { return start, 0 }
