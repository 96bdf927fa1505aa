//go:build linux

package pmem

import (
	"bytes"
	"crypto/sha256"
	"testing"

	"github.com/farwire/farwire/test/limited"
)

// As on iWARP: the connection manager, no Flush or Verify, and Reads that need RemoteWrite.
func TestLimitedDevice(t *testing.T) {
	const size = 300_000
	h := newHost(t, size, 1)
	h.config.Device = limited.Name("roce:")
	pool, data := dial(t, Config{Device: h.config.Device}, h.start().address), noise(1, size)
	if m := pool.Mirrors()[0]; m.Method != MethodRequest {
		t.Errorf("the mirror is %+v", m)
	}
	ok(t, pool.WriteDurable(data, 0))
	if !bytes.Equal(contents(t, pool), data) || must(pool.Verify(0, size)) != sha256.Sum256(data) {
		t.Error("the pool differs from what was written")
	}
}
