//go:build linux

// Package store_test runs farstore as its users do: real processes, and real
// NBD clients.
package store_test

import (
	"bytes"
	"context"
	"encoding/json"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/store/status"
	"github.com/farwire/farwire/test/lab"
	"github.com/farwire/farwire/test/testenv"
)

// patience bounds every wait. It allows for a machine that is very busy.
const patience = 3 * time.Minute

var farstore string // the program's path

// The scenarios share one test, so that the program is linked once.
func TestFarstore(t *testing.T) {
	farstore = lab.Build(t, "./cmd/farstore")
	for _, scenario := range []struct {
		name string
		run  func(*testing.T)
	}{
		{"three_machines", threeMachines},
		{"etcd_in_trouble", etcdInTrouble},
		{"shared_etcd", sharedEtcd},
		{"one_machine", oneMachine},
		{"dev_etcd_full", devEtcdFull},
		{"etcd_is_lost", etcdIsLost},
		{"disk_goes_away", diskGoesAway},
		{"failover", failover},
		{"limited_device", limitedDevice},
		{"on_shm", travelsBy("")},
		{"on_tcp", travelsBy("front/tcp back/tcp", "--transport", "tcp")},
		{"malformed_requests", malformedRequests},
		{"tls", overTLS},
		{"tools", tools},
		{"udp_blocked", udpBlocked},
		{"kill_each_node", killEachNode},
		{"kill_everything", killEverything},
		{"full_disk", fullDisk},
	} {
		t.Run(scenario.name, func(t *testing.T) {
			t.Parallel()
			scenario.run(t)
		})
	}
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// shortDir is a temporary folder whose path leaves room for a socket's name.
func shortDir(t *testing.T) string {
	dir := must(os.MkdirTemp("", "farstore"))
	t.Cleanup(func() { os.RemoveAll(dir) })
	return dir
}

func await(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("waited %v for %s", patience, what)
		}
	}
}

// machine is the command that enters a network namespace, or nil for our own.
type machine []string

func (m machine) command(ctx context.Context, args ...string) *exec.Cmd {
	args = slices.Concat(m, args)
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool {
		return strings.HasPrefix(v, "FARWIRE_") || strings.HasPrefix(v, "FARSTORE_") || strings.HasPrefix(v, "ETCD_")
	})
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true}
	return cmd
}

func (m machine) try(t *testing.T, args ...string) (stdout, stderr string, err error) {
	t.Helper()
	testenv.Tools(t, args[0])
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	var out, diagnostics strings.Builder
	cmd := m.command(ctx, args...)
	cmd.Stdout, cmd.Stderr = &out, &diagnostics
	err = cmd.Run()
	return out.String(), diagnostics.String(), err
}

// run returns the output of a command that must succeed, with its spacing evened out.
func (m machine) run(t *testing.T, args ...string) string {
	t.Helper()
	stdout, stderr, err := m.try(t, args...)
	if err != nil {
		t.Fatalf("%q: %v\n%s%s", args, err, stdout, stderr)
	}
	return strings.Join(strings.Fields(stdout), " ")
}

// awaitStatus asks until the cluster that the flags name is as wanted.
func (m machine) awaitStatus(t *testing.T, flags []string, what string, holds func(status.Cluster) bool) {
	t.Helper()
	await(t, what, func() bool {
		var s status.Cluster
		stdout, _, _ := m.try(t, append([]string{farstore, "status", "--json"}, flags...)...)
		if json.Unmarshal([]byte(stdout), &s) == nil && holds(s) {
			return true
		}
		time.Sleep(300 * time.Millisecond) // each question costs a process
		return false
	})
}

func healthy(s status.Cluster) bool { return s.Health == status.Healthy && len(s.Nodes) == 3 }

// newMachine makes a network namespace that lasts as long as its processes.
func newMachine(t *testing.T) (machine, *process) {
	testenv.Root(t)
	testenv.Tools(t, "unshare", "nsenter", "ip", "nft")
	holder := machine{"unshare", "--net"}.start(t, "sh", "-c", "ip link set lo up && echo ready && exec sleep infinity")
	holder.awaitOutput(t, "ready")
	return machine{"nsenter", "--net", "--target", holder.pid()}, holder
}

// drop has the machine lose the arriving packets that match, or with "" none.
func (m machine) drop(t *testing.T, match string) {
	rules := "flush ruleset"
	if match != "" {
		rules += "; add table inet t; add chain inet t in { type filter hook input priority 0; }; add rule inet t in " + match + " drop"
	}
	m.run(t, "nft", rules)
}

type transcript struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (r *transcript) Write(b []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.text.Write(b)
}

func (r *transcript) String() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.text.String()
}
