package kvtest

import (
	"testing"
	"testing/synctest"
)

func TestMemoryKeepsTheContract(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := NewMemory()
		Contract(t, m, m.Compact)
	})
}
