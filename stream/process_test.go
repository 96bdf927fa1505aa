package stream

import (
	"bytes"
	"context"
	"io"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"

	"github.com/farwire/farwire/stream/internal/streamproto"
)

// With this variable set, the test binary plays "ROLE DEVICE ADDRESS [NUMBER]".
const childVariable = "FARWIRE_STREAM_TEST_CHILD"

const childBytes = 5 << 20

func runChild(script string) {
	words := strings.Fields(script)
	conn := must(on(words[1]).Dial(context.Background(), words[2]))
	switch words[0] {
	case "write":
		must(conn.Write(pattern(6, childBytes)))
	case "closewrite":
		must(conn.Write(pattern(6, childBytes)))
		check(conn.CloseWrite())
		os.Exit(0)
	case "exit": // its last Write is as long as the fourth word says
		data := pattern(6, childBytes)
		last := childBytes - must(strconv.Atoi(words[3]))
		must(conn.Write(data[:last]))
		must(conn.Write(data[last:]))
		os.Exit(0)
	case "echo":
		must(io.Copy(conn, conn))
	}
	check(conn.Close())
	os.Exit(0)
}

func startChild(t *testing.T, role, device string, config Config) (*exec.Cmd, *Conn) {
	config.Devices = []string{device}
	l := listen(t, config)
	role, number, _ := strings.Cut(role, " ")
	child := exec.CommandContext(t.Context(), must(os.Executable()))
	child.Env = append(os.Environ(), childVariable+"="+role+" "+device+" "+l.Addr().String()+" "+number, "GORACE=atexit_sleep_ms=0")
	child.Stderr = os.Stderr
	check(child.Start())
	t.Cleanup(func() { _ = child.Wait() })
	return child, accept(t, l)
}

// readAfterExit reads the last window only after the writer has gone.
func readAfterExit(t *testing.T, role, device string) error {
	child, conn := startChild(t, role, device, Config{})
	got := make([]byte, childBytes-streamproto.MinWindow)
	_, err := io.ReadFull(conn, got)
	if err != nil {
		t.Fatalf("%s: %v", role, err)
	}
	check(child.Wait())
	rest, err := io.ReadAll(conn)
	if got = append(got, rest...); !bytes.Equal(got, pattern(6, childBytes)) {
		t.Errorf("%s: got %d bytes, which differ, and then %v", role, len(got), err)
	}
	return err
}

func TestCloseThenExitLosesNothing(t *testing.T) {
	eachPath(t, func(t *testing.T, device string) {
		for _, role := range []string{"write", "closewrite"} {
			if err := readAfterExit(t, role, device); err != nil {
				t.Errorf("%s: the stream ended in %v", role, err)
			}
		}
	})
}

func TestExitWithoutCloseLosesNothing(t *testing.T) {
	eachPath(t, func(t *testing.T, device string) {
		for _, last := range []string{"1", "1500", "40000", "3000000"} {
			wantError(t, readAfterExit(t, "exit "+last, device), ErrCut, "peer")
		}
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
