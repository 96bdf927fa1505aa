package examples

import (
	"bufio"
	"context"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// Pingpong needs port 4791, so only test/softroce runs it.
func TestExamples(t *testing.T) {
	bin := t.TempDir()
	if output, err := exec.Command("go", "build", "-buildvcs=false", "-o", bin, "./hello", "./rping", "./counter", "./datagram").CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	command := func(name string, args ...string) *exec.Cmd {
		cmd := exec.CommandContext(ctx, filepath.Join(bin, name), args...)
		cmd.Env, cmd.Stderr = append(os.Environ(), "FARWIRE_DEVICE=roce://127.0.0.1:0"), os.Stderr
		return cmd
	}
	if output, err := command("hello").Output(); err != nil || string(output) != "hello, remote memory\n" {
		t.Errorf("hello printed %q: %v", output, err)
	}
	for _, c := range []struct{ name, client, server string }{
		{"rping", "10 rounds verified\n", "the client has disconnected\n"},
		{"counter", "10 rounds verified\n", "the counter is 0xa0000001e\n"},
		{"datagram", "10 messages came from 127.0.0.1\n", "10 messages came from 127.0.0.1\n"},
	} {
		server := command(c.name, "-timeout", "10s", "-listen", "127.0.0.1:0")
		pipe, err := server.StdoutPipe()
		if err == nil {
			err = server.Start()
		}
		if err != nil {
			t.Fatal(err)
		}
		lines := bufio.NewReader(pipe)
		first, _ := lines.ReadString('\n')
		address := strings.TrimSpace(strings.TrimPrefix(first, "listening on "))
		if output, err := command(c.name, "-timeout", "10s", "-connect", address).Output(); err != nil || string(output) != c.client {
			t.Fatalf("the %s client printed %q: %v", c.name, output, err)
		}
		output, _ := io.ReadAll(lines)
		if err := server.Wait(); err != nil || string(output) != c.server {
			t.Errorf("the %s server printed %q: %v", c.name, output, err)
		}
	}
}
