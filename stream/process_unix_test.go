//go:build unix

package stream

import (
	"bytes"
	"io"
	"syscall"
	"testing"
	"time"
)

// As on TCP, a little can be written to a stopped peer, and CloseWrite outwaits Linger.
func TestStoppedPeerIsNotGivenUp(t *testing.T) {
	eachPath(t, func(t *testing.T, device string) {
		t.Parallel()
		child, conn := startChild(t, "echo", device, Config{Linger: time.Millisecond})
		awaitPath(t, device, conn)
		check(child.Process.Signal(syscall.SIGSTOP))
		defer child.Process.Signal(syscall.SIGCONT) //nolint:errcheck // it may have ended
		data := pattern(8, 20_000)
		check(conn.SetWriteDeadline(time.Now().Add(patience)))
		for at := 0; at < len(data); at += 1000 {
			must(conn.Write(data[at : at+1000]))
		}
		time.AfterFunc(500*time.Millisecond, func() { _ = child.Process.Signal(syscall.SIGCONT) })
		check(conn.CloseWrite())
		if got, err := io.ReadAll(conn); err != nil || !bytes.Equal(got, data) {
			t.Errorf("got %d bytes back: %v", len(got), err)
		}
	})
}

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
