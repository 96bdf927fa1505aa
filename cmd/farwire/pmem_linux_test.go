package main

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/farwire/farwire/pmem"
	"github.com/farwire/farwire/test/testenv"
	"github.com/farwire/farwire/verbs"
)

type pmemServer struct {
	*exec.Cmd
	address string
}

func servePmem(t *testing.T, file, size string) pmemServer {
	t.Helper()
	cmd := farwireCommand(t, "pmem", "serve", file, "--size", size, "--listen", "127.0.0.1:0")
	log, err := cmd.StderrPipe()
	if err != nil || cmd.Start() != nil {
		t.Fatal("cannot start the server", err)
	}
	server := pmemServer{Cmd: cmd}
	t.Cleanup(server.kill)
	for lines := bufio.NewScanner(log); lines.Scan(); {
		if found := regexp.MustCompile(`listening address=(\S+)`).FindStringSubmatch(lines.Text()); found != nil {
			server.address = found[1]
			return server
		}
		t.Log(lines.Text())
	}
	t.Fatal("the server did not listen")
	return server
}

func (s pmemServer) kill() { _, _ = s.Process.Kill(), s.Wait() }

func writePmem(t *testing.T, status int, in io.Reader, args ...string) (stderr string) {
	t.Helper()
	cmd := farwireCommand(t, append([]string{"pmem", "write"}, args...)...)
	cmd.Stdin = in
	_, stderr = runToStatus(t, cmd, status)
	return stderr
}

func TestPmemWriteOutlivesItsServer(t *testing.T) {
	dir, data := t.TempDir(), make([]byte, pmemHeldInMemory+5000)
	file, input := filepath.Join(dir, "a pool"), filepath.Join(dir, "input")
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	server := servePmem(t, file, "17MiB")
	if err := os.WriteFile(input, data, 0o600); err != nil {
		t.Fatal(err)
	}
	fromFile := func() io.Reader { in, _ := os.Open(input); t.Cleanup(func() { in.Close() }); return in }
	for _, in := range []io.Reader{fromFile(), bytes.NewReader(data), endless{}} {
		if stderr := writePmem(t, 2, in, server.address, "--offset", "1020k"); !strings.Contains(stderr, "nothing was written") {
			t.Error(stderr)
		}
	}
	if stored, _ := os.ReadFile(file); !bytes.Equal(stored, make([]byte, 17<<20)) {
		t.Fatal("input that did not fit has changed the file")
	}
	writePmem(t, 0, fromFile(), server.address, "--offset", "1")
	writePmem(t, 0, bytes.NewReader(data), server.address, "--offset", "4k", "--device", "roce:", "--method", "request")
	writePmem(t, 0, nil, server.address, "--offset", "17MiB")
	server.kill()

	server = servePmem(t, file, "17MiB")
	want := string(data[:4095]) + string(data)
	if got, _ := runFarwire(t, 0, "pmem", "read", server.address, "--offset", "1", "--length", fmt.Sprint(len(want))); got != want {
		t.Errorf("%d bytes were read, and they differ", len(got))
	}
	if err := errors.Join(server.Process.Signal(syscall.SIGTERM), server.Wait()); err != nil {
		t.Errorf("stopping the server: %v", err)
	}
}

type endless struct{}

func (endless) Read(b []byte) (int, error) { return copy(b, bytes.Repeat([]byte{'y'}, len(b))), nil }

func TestPmemRefusals(t *testing.T) {
	file := filepath.Join(t.TempDir(), "pool")
	server, serve := servePmem(t, file, "4k"), "serve "+file+" --listen 127.0.0.1:0 "
	refused := func(status int, words, args string) {
		t.Helper()
		if stdout, stderr := runFarwire(t, status, strings.Fields("pmem "+args)...); stdout != "" || !strings.Contains(stderr, words) {
			t.Errorf("%s: got %q and %q, want %q", args, stdout, stderr, words)
		}
	}
	refused(1, "another server", serve+"--size 4k")
	refused(2, "outside the pool", "read "+server.address+" --offset 4000 --length 97")
	refused(2, "outside the pool", "write "+server.address+" --offset 4097")
	refused(2, "want a size", "read "+server.address+" --offset -1")
	refused(2, "HOST:PORT", "read nowhere")
	refused(1, "not on offer", "write --method read "+server.address)
	server.kill()
	refused(1, "is the server running", "write "+server.address)
	refused(2, "has 4096 bytes", serve+"--size 8k")
	refused(2, "at least 1", serve+"--size 0")
	refused(2, "listen", "serve "+file)
}

// No server starts here: one that is let through stops at its missing folder.
func TestPmemIsClosedByDefault(t *testing.T) {
	key, file := filepath.Join(t.TempDir(), "key"), filepath.Join(t.TempDir(), "missing", "pool")
	runFarwire(t, 0, "keygen", key)
	serve := func(args string) string {
		t.Helper()
		_, stderr := runFarwire(t, 2, append([]string{"pmem", "serve", file, "--size", "8"}, strings.Fields(args)...)...)
		return stderr
	}
	for _, args := range []string{
		"--listen :0", "--listen 0.0.0.0:0", "--listen [::]:0", "--listen 192.0.2.1:0", "--listen :0 --device shm:",
		"--listen 127.0.0.1:0 --device roce://:0", "--listen 127.0.0.1:0 --device roce://0.0.0.0?offload=off", "--listen 127.0.0.1:0 --device ibv:",
	} {
		if stderr := serve(args); !strings.Contains(stderr, "--insecure") {
			t.Errorf("%s: %s", args, stderr)
		}
	}
	for _, args := range []string{
		"--listen localhost:0", "--listen 127.0.0.1:0 --device roce://127.0.0.1:0", "--listen 127.0.0.1:0 --device roce:?offload=off",
		"--listen :0 --insecure", "--listen :0 --key-file " + key,
	} {
		if stderr := serve(args); !strings.Contains(stderr, "no such file") {
			t.Errorf("%s: %s", args, stderr)
		}
	}
}

func TestPmemMirrors(t *testing.T) {
	files := []string{filepath.Join(t.TempDir(), "a"), filepath.Join(t.TempDir(), "b")}
	a, b := servePmem(t, files[0], "8"), servePmem(t, files[1], "8")
	writePmem(t, 0, strings.NewReader("old"), a.address, b.address)
	a.kill()
	writePmem(t, 1, strings.NewReader("bad"), a.address, b.address)
	if stderr := writePmem(t, 1, strings.NewReader("bad"), a.address, b.address, "--min-mirrors", "1"); !strings.Contains(stderr, "name only those that are left") {
		t.Error(stderr)
	}
	writePmem(t, 0, strings.NewReader("new"), b.address)
	a = servePmem(t, files[0], "8")
	info := fmt.Sprint(runFarwireJSON(t, 0, "pmem", "info", a.address, b.address))
	if !regexp.MustCompile(`missed writes.*method:flush.*size:8`).MatchString(info) {
		t.Errorf("info gives %s", info)
	}
	writePmem(t, 0, strings.NewReader("er"), a.address, b.address, "--offset", "3")
	b.kill()
	if got, _ := runFarwire(t, 0, "pmem", "read", a.address); got != "newer\x00\x00\x00" {
		t.Errorf("the mirror that was away holds %q", got)
	}
}

var pmemPaths = []pmem.Config{
	{Device: "shm:"}, {Device: "roce:"}, {Device: "roce:", Verbs: verbs.Config{Mode: verbs.ModeStandard}},
	{Device: "shm:", Method: pmem.MethodRequest}, {Device: "roce:", Method: pmem.MethodRequest},
}

func openPmemLog(t *testing.T, config pmem.Config, address string) *pmem.Log {
	t.Helper()
	config.Access = pmem.Exclusive
	pool, err := config.Dial(t.Context(), address)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { pool.Close() })
	log, err := pmem.OpenLog(pool)
	if err != nil {
		t.Fatal(err)
	}
	return log
}

func TestPmemLogOutlivesKilledServers(t *testing.T) {
	file, random := filepath.Join(t.TempDir(), "log"), rand.New(rand.NewPCG(testenv.Seed(t), 0))
	var mu sync.Mutex
	acknowledged := map[int64]string{}
	for round := range 2*len(pmemPaths) + 1 {
		server := servePmem(t, file, "16MiB")
		log, found := openPmemLog(t, pmemPaths[round%len(pmemPaths)], server.address), 0
		for record, err := range log.Records(0) {
			if want, acked := acknowledged[record.Position]; err != nil || acked && want != string(record.Data) {
				t.Fatalf("round %d: the record at %d differs: %v", round, record.Position, err)
			} else if acked {
				found++
			}
		}
		if found != len(acknowledged) {
			t.Fatalf("round %d: %d of %d acknowledged records are there", round, found, len(acknowledged))
		}
		enough := found + 1 + random.IntN(60)
		var appenders sync.WaitGroup
		for range 4 {
			appenders.Go(func() {
				for {
					data := bytes.Repeat(binary.AppendUvarint(nil, rand.Uint64()), rand.IntN(600))
					position, err := log.Append(data)
					if err != nil {
						return
					}
					mu.Lock()
					if acknowledged[position] = string(data); len(acknowledged) == enough {
						time.AfterFunc(rand.N(500*time.Microsecond), func() { _ = server.Process.Kill() })
					}
					mu.Unlock()
				}
			})
		}
		if appenders.Wait(); len(acknowledged) < enough {
			t.Fatalf("round %d: appends failed before the kill", round)
		}
		server.kill()
	}
}

func TestPmemGivesUpOnAStoppedServer(t *testing.T) {
	var clients sync.WaitGroup
	for _, config := range pmemPaths {
		config.Timeout = 3 * time.Second
		server := servePmem(t, filepath.Join(t.TempDir(), "log"), "1MiB")
		log := openPmemLog(t, config, server.address)
		clients.Go(func() {
			position, err := log.Append(nil)
			for i := 0; err == nil; i++ {
				if i == 20 { // in the midst of a later call
					time.AfterFunc(100*time.Microsecond, func() { _ = server.Process.Signal(syscall.SIGSTOP) })
				}
				if err = log.Trim(position); err == nil {
					position, err = log.Append(nil)
				}
			}
			if !errors.Is(err, verbs.ErrUnreachable) {
				t.Errorf("%+v: %v", config, err)
			}
		})
	}
	clients.Wait()
}
