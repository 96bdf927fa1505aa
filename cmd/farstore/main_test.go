//go:build linux || darwin

package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/exports"
	"github.com/farwire/farwire/internal/store/status"
	"github.com/farwire/farwire/internal/tool/cli"
)

// With this variable set, the test binary and its children are the command.
const asFarstore = "FARSTORE_TEST_BE_COMMAND"

func TestMain(m *testing.M) {
	if os.Getenv(asFarstore) != "" {
		main()
	}
	for _, setting := range os.Environ() {
		if name, _, _ := strings.Cut(setting, "="); strings.HasPrefix(name, "FARSTORE_") || strings.HasPrefix(name, "FARWIRE_") {
			os.Unsetenv(name)
		}
	}
	m.Run()
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

type transcript struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *transcript) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *transcript) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

// farstore runs a command in this process, and requires an exit status and
// some text in what it prints.
func farstore(t *testing.T, status int, text string, args ...string) (stdout string) {
	t.Helper()
	var out, log transcript
	root := newRoot()
	root.SetOut(&out)
	root.SetErr(&log)
	if got := cli.Run(t.Context(), root, args); got != status || !strings.Contains(out.String()+log.String(), text) {
		t.Fatalf("farstore %q: status %d; want %d and %q\n%s%s", args, got, status, text, &out, &log)
	}
	return out.String()
}

// devCluster is a running `farstore dev`.
type devCluster struct {
	*testing.T
	dir, uri string
	process  *exec.Cmd
	log      transcript
}

func startDev(t *testing.T, dir string, args ...string) *devCluster {
	t.Helper()
	self, err := os.Executable()
	must(t, err)
	d := &devCluster{T: t, dir: dir, process: exec.Command(self, append([]string{"dev", "--dir", dir, "--nbd", "127.0.0.1:0"}, args...)...)}
	d.process.Env, d.process.Stderr = append(os.Environ(), asFarstore+"=1", "GORACE=atexit_sleep_ms=0"), &d.log
	stdout, err := d.process.StdoutPipe()
	must(t, err)
	must(t, d.process.Start())
	t.Cleanup(d.stop)
	if d.uri, err = bufio.NewReader(stdout).ReadString('\n'); err != nil {
		t.Fatal("farstore dev has ended")
	}
	return d
}

// stop returns once the nodes have gone too, as they share its standard error.
func (d *devCluster) stop() {
	if d.process.ProcessState != nil {
		return
	}
	_ = d.process.Process.Signal(syscall.SIGTERM) // Wait tells if it had ended
	if err := d.process.Wait(); err != nil || d.Failed() || strings.Contains(d.log.String(), "DATA RACE") {
		d.Errorf("farstore dev: %v\n%s", err, &d.log)
	}
}

func (d *devCluster) run(status int, text string, args ...string) string {
	d.Helper()
	return farstore(d.T, status, text, append(args, "--dir", d.dir)...)
}

func (d *devCluster) status() (s status.Cluster) {
	d.Helper()
	must(d.T, json.Unmarshal([]byte(d.run(0, "", "status", "--json")), &s))
	return s
}

// use attaches a volume or snapshot in this process for one request.
func (d *devCluster) use(name string, r block.Request) {
	d.Helper()
	url, err := os.ReadFile(filepath.Join(d.dir, devURLFile))
	must(d.T, err)
	how := &networkFlags{DeviceFlags: &cli.DeviceFlags{Mode: "auto"}, transport: "tcp"}
	c, err := connect(context.Background(), &etcdFlags{urls: string(bytes.TrimSpace(url)), name: defaultCluster}, how, slog.New(slog.NewTextHandler(io.Discard, nil)))
	must(d.T, err)
	defer c.close()
	set := exports.New(c.volumeConfig(), nil, true)
	defer set.Close()
	device, release, err := set.Open(d.Context(), name)
	must(d.T, err)
	defer release()
	must(d.T, block.Do(device, r))
}

func (d *devCluster) expect(name string, offset int64, want []byte) {
	d.Helper()
	got := make([]byte, len(want))
	if d.use(name, block.Request{Offset: offset, Data: got}); !bytes.Equal(got, want) {
		d.Errorf("%s differs in the %d bytes at %d", name, len(want), offset)
	}
}

func TestWrongUsageIsExplained(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "never made")
	for text, args := range map[string][]string{
		"--dir DIR":            {"dev"},
		"want NAME:SIZE":       {"dev", "--dir", dir, "--volume", "disk"},
		"up to 16TiB":          {"dev", "--dir", dir, "--volume", "disk:17TiB"},
		"letters, digits":      {"dev", "--dir", dir, "--volume", "a/b:1GiB"},
		"--nodes must be":      {"dev", "--dir", dir, "--nodes", "0"},
		"key file":             {"dev", "--dir", dir, "--key-file", dir},
		"--capacity must be":   {"dev", "--dir", dir, "--capacity", "1k"},
		"--etcd URLS, or":      {"status"},
		"name a volume":        {"attach"},
		"--advertise HOST":     {"node", "--dir", dir, "--listen", ":7480"},
		"want HOST:PORT":       {"node", "--dir", dir, "--listen", "7480"},
		"without TLS":          {"node", "--dir", dir, "--listen", "127.0.0.1:0", "--etcd", "http://127.0.0.1:1", "--etcd-ca", dir},
		"did you mean drain":   {"node", "drian"},
		"want one of rdma, tc": {"status", "--transport", "udp"},
	} {
		farstore(t, 2, text, args...)
	}
	farstore(t, 1, "no cluster is running", "status", "--dir", dir)
	if _, err := os.Stat(dir); err == nil {
		t.Error("a refused command made its directory")
	}
}
