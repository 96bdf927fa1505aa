package stream

import (
	"bytes"
	"context"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"
)

// With this variable set, the test binary plays "ROLE DEVICE ADDRESS".
const childVariable = "FARWIRE_STREAM_TEST_CHILD"

const childBytes = 5 << 20

func runChild(script string) {
	words := strings.Fields(script)
	conn := must(on(words[1]).Dial(context.Background(), words[2]))
	switch words[0] {
	case "write":
		must(conn.Write(pattern(6, childBytes)))
	case "echo":
		must(io.Copy(conn, conn))
	}
	check(conn.Close())
	os.Exit(0)
}

func startChild(t *testing.T, role, device string, config Config) (*exec.Cmd, *Conn) {
	config.Devices = []string{device}
	l := listen(t, config)
	child := exec.CommandContext(t.Context(), must(os.Executable()))
	child.Env = append(os.Environ(), childVariable+"="+role+" "+device+" "+l.Addr().String(), "GORACE=atexit_sleep_ms=0")
	child.Stderr = os.Stderr
	check(child.Start())
	t.Cleanup(func() { _ = child.Wait() })
	return child, accept(t, l)
}

func TestCloseThenExitLosesNothing(t *testing.T) {
	eachPath(t, func(t *testing.T, device string) {
		child, conn := startChild(t, "write", device, Config{})
		// The last window is read only after the writer has gone.
		got := make([]byte, childBytes-conn.Stats().Window)
		must(io.ReadFull(conn, got))
		check(child.Wait())
		if got = append(got, must(io.ReadAll(conn))...); !bytes.Equal(got, pattern(6, childBytes)) {
			t.Errorf("got %d bytes, which differ", len(got))
		}
		check(conn.Close())
	})
}

func TestKilledPeerIsNoEndOfFile(t *testing.T) {
	eachPath(t, func(t *testing.T, device string) {
		child, conn := startChild(t, "echo", device, Config{})
		awaitPath(t, device, conn)
		transfer(t, conn, conn, pattern(7, 300_000), 100_000)
		check(child.Process.Kill())
		_, err := conn.Read(make([]byte, 1))
		wantError(t, err, ErrCut, "peer")
		<-conn.Done()
		wantError(t, conn.Err(), ErrCut, "peer")
		wantError(t, conn.CloseWrite(), ErrCut, "peer")
	})
}
