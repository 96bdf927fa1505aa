//go:build !purego

package crc32c

import "testing"

// The other test covers the best path that this processor has.
func TestOlderProcessors(t *testing.T) {
	defer func(was bool) { wide = was }(wide)
	wide = false
	TestAgreesWithTheStandardLibrary(t)
}
