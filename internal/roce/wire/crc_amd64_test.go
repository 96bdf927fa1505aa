//go:build !purego

package wire

import "testing"

// The other tests cover the best path that this processor has.
func TestOlderProcessors(t *testing.T) {
	defer func(short, wide bool) { hasShortFold, hasWideFold = short, wide }(hasShortFold, hasWideFold)
	hasWideFold = false
	t.Run("no wide fold/seal", TestSealAndCheckAtEveryLength)
	t.Run("no wide fold/copy", TestSealCopyAtEveryLength)
	hasShortFold = false
	t.Run("portable/seal", TestSealAndCheckAtEveryLength)
	t.Run("portable/copy", TestSealCopyAtEveryLength)
}
