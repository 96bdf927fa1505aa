package sim

import "unsafe"

// prefetch asks for so many cache lines, at least one, without waiting for them.
//
//go:noescape
func prefetch(first unsafe.Pointer, lines int)
