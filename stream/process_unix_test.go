//go:build unix

package stream

import (
	"syscall"
	"testing"
	"time"
)

// The peer sleeps through the keepalive bound, with every buffer on the way full.
func TestStoppedPeerLosesNothing(t *testing.T) {
	eachPath(t, func(t *testing.T, device string) {
		t.Parallel()
		child, conn := startChild(t, "echo", device, Config{KeepAlive: 3 * time.Second})
		awaitPath(t, device, conn)
		transfer(t, conn, conn, pattern(8, 300_000), 100_000)
		check(child.Process.Signal(syscall.SIGSTOP))
		time.AfterFunc(3500*time.Millisecond, func() { _ = child.Process.Signal(syscall.SIGCONT) })
		transfer(t, conn, conn, pattern(9, 6<<20), 100_000)
		check(conn.Close())
	})
}
