package main

import (
	"bufio"
	"bytes"
	"crypto/rand"
	"errors"
	"io"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/farwire/farwire/stream"
)

func mustWork(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// startListening starts a command that logs its address, and returns that and the rest of its log.
func startListening(t *testing.T, cmd *exec.Cmd) (address string, log *bufio.Reader) {
	t.Helper()
	stderr, err := cmd.StderrPipe()
	mustWork(t, errors.Join(err, cmd.Start()))
	t.Cleanup(func() { _ = cmd.Wait() })
	log = bufio.NewReader(stderr)
	line, err := log.ReadString('\n')
	_, address, found := strings.Cut(strings.TrimSpace(line), "address=")
	if !found {
		t.Fatalf("got %q, %v", line, err)
	}
	return address, log
}

func randomBytes(size int) []byte {
	data := make([]byte, size)
	rand.Read(data)
	return data
}

func TestCatCopiesBothWays(t *testing.T) {
	key := filepath.Join(t.TempDir(), "key")
	runFarwire(t, 0, "keygen", key)
	for _, flags := range [][]string{nil, {"--device", "roce:", "--no-fallback"}, {"--device", "tcp", "--key-file", key}} {
		there, back := randomBytes(5<<20), randomBytes(100)
		var received bytes.Buffer
		listener := farwireCommand(t, append([]string{"cat", "--listen", "127.0.0.1:0"}, flags...)...)
		listener.Stdin, listener.Stdout = bytes.NewReader(back), &received
		address, _ := startListening(t, listener)
		dialer := farwireCommand(t, append([]string{"cat", address}, flags...)...)
		dialer.Stdin = bytes.NewReader(there)
		stdout, _ := runToStatus(t, dialer, 0)
		if mustWork(t, listener.Wait()); stdout != string(back) || !bytes.Equal(received.Bytes(), there) {
			t.Errorf("%v: %d bytes went and %d came back, and they differ", flags, received.Len(), len(stdout))
		}
	}
}

// Cat's input stays open throughout, so only the stream can end it.
func TestCatTellsACutFromAnEnd(t *testing.T) {
	for name, c := range map[string]struct {
		end    func(*stream.Conn)
		status int
	}{
		"close":                 {func(c *stream.Conn) { c.Close() }, 0},
		"abort":                 {(*stream.Conn).Abort, 1},
		"half-close then abort": {func(c *stream.Conn) { _ = c.CloseWrite(); c.Abort() }, 1},
	} {
		listener := farwireCommand(t, "cat", "--listen", "127.0.0.1:0")
		_, err := listener.StdinPipe()
		mustWork(t, err)
		stdout, err := listener.StdoutPipe()
		mustWork(t, err)
		address, log := startListening(t, listener)
		conn, err := stream.Dial(t.Context(), address)
		mustWork(t, err)
		_, err = io.WriteString(conn, "line\n")
		mustWork(t, err)
		_, err = bufio.NewReader(stdout).ReadString('\n')
		mustWork(t, err)
		c.end(conn)
		said, _ := io.ReadAll(log)
		if _ = listener.Wait(); listener.ProcessState.ExitCode() != c.status || bytes.Contains(said, []byte("was cut")) != (c.status == 1) {
			t.Errorf("%s: %v, and it said %q", name, listener.ProcessState, said)
		}
	}
}

func TestStreamCommandsRefuseWrongUsage(t *testing.T) {
	for args, words := range map[string]string{
		"cat":                                  "1 arg",
		"cat nowhere":                          "HOST:PORT",
		"cat --device eth0 127.0.0.1:1":        "unknown device",
		"cat --listen --window 1k 127.0.0.1:0": "Window",
		"cat --key-file /no/key 127.0.0.1:1":   "keygen",
		"proxy --listen tcp://127.0.0.1:0":     "stream://HOST:PORT",
		"proxy --listen tcp://127.0.0.1:0 --connect stream://127.0.0.1:1 --key-file /no/key":             "keygen",
		"proxy --listen tcp://127.0.0.1:0 --connect stream://127.0.0.1:1 --accept-tcp":                   "plain TCP clients already",
		"proxy --listen stream://127.0.0.1:0 --connect tcp://127.0.0.1:1 --accept-tcp --key-file /a/key": "with a key",
	} {
		if _, stderr := runFarwire(t, 2, strings.Fields(args)...); !strings.Contains(stderr, words) {
			t.Errorf("%s: %q lacks %q", args, stderr, words)
		}
	}
}

func TestPerfStream(t *testing.T) {
	result := runFarwireJSON(t, 0, "perf", "stream", "--duration", "50ms", "--size", "300k", "--mtu", "1024", "--verify")
	if result["bytes_per_second"].(float64) <= 0 || result["verified"] != true || result["test"] != "stream" {
		t.Errorf("got %v", result)
	}
}
