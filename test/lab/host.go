package lab

import (
	"fmt"
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

const defaultLimit = 2 * time.Minute

// Host is a machine in a lab. Commands on it have no standard input; start one
// with "env", "NAME=value" to give it variables.
type Host struct {
	IPv4, IPv6 netip.Addr

	prefix []string
	limit  time.Duration
}

// WithLimit returns the same host, with commands killed after the given time
// instead of two minutes.
func (h Host) WithLimit(limit time.Duration) Host {
	h.limit = limit
	return h
}

// Run runs a command that must succeed, and returns its output.
func (h Host) Run(t testing.TB, args ...string) string {
	t.Helper()
	return h.Start(t, args...).Wait(t)
}

// Start starts a command. It is stopped, at the latest, when the test ends.
func (h Host) Start(t testing.TB, args ...string) *Process {
	t.Helper()
	// timeout(1) signals the whole process group, and outlives a killed test.
	limit := []string{"--kill-after=5", fmt.Sprintf("%.3f", h.limit.Seconds())}
	p := &Process{
		cmd:     exec.Command("timeout", slices.Concat(limit, h.prefix, args)...),
		name:    h.prefix[1] + ": " + strings.Join(args, " "),
		limit:   h.limit,
		printed: make(chan struct{}, 1),
		done:    make(chan struct{}),
	}
	p.cmd.Stdout = (*recorder)(p)
	p.cmd.Stderr = p.cmd.Stdout
	p.cmd.WaitDelay = 5 * time.Second
	if err := p.cmd.Start(); err != nil {
		t.Fatalf("%s: %v", p.name, err)
	}
	go func() {
		p.err = p.cmd.Wait()
		close(p.done)
	}()
	t.Cleanup(p.Stop)
	return p
}

// Await runs a shell condition on the host until it holds.
func (h Host) Await(t testing.TB, condition string) {
	t.Helper()
	h.Run(t, "sh", "-c", "until "+condition+"; do sleep 0.05; done")
}

// AwaitTCP waits until something on the host listens on a TCP port.
func (h Host) AwaitTCP(t testing.TB, port int) {
	t.Helper()
	h.Await(t, fmt.Sprintf(`grep -qE ':%04X 0+:0000 0A ' /proc/net/tcp /proc/net/tcp6`, port))
}

// AwaitCM waits until something in a guest listens on a port of the kernel's
// RDMA connection manager.
func (h Host) AwaitCM(t testing.TB, port int) {
	t.Helper()
	h.Await(t, fmt.Sprintf(`rdma resource show cm_id | grep -q 'LISTEN.*:%d '`, port))
}

// Process is a command that was started on a host.
type Process struct {
	cmd     *exec.Cmd
	name    string
	limit   time.Duration
	printed chan struct{}
	done    chan struct{}
	err     error // valid once done is closed

	mu     sync.Mutex
	output strings.Builder
}

type recorder Process

func (r *recorder) Write(b []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	select {
	case r.printed <- struct{}{}:
	default:
	}
	return r.output.Write(b)
}

// Output returns what the command has printed so far, on either stream.
func (p *Process) Output() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.String()
}

// AwaitOutput waits until the command has printed the text.
func (p *Process) AwaitOutput(t testing.TB, text string) {
	t.Helper()
	for ended := false; !strings.Contains(p.Output(), text); {
		if ended {
			t.Fatalf("%s: ended (%v) without printing %q\n%s", p.name, p.err, text, p.Output())
		}
		select {
		case <-p.printed:
		case <-p.done:
			ended = true
		}
	}
}

// Result waits for the command to end, and returns its output and its failure.
func (p *Process) Result() (string, error) {
	<-p.done
	const timedOut = 124
	switch {
	case p.cmd.ProcessState.ExitCode() == timedOut:
		return p.Output(), fmt.Errorf("%s: still running after %v: %w", p.name, p.limit, p.err)
	case p.err != nil && !p.lostRpingsRace():
		return p.Output(), fmt.Errorf("%s: %w", p.name, p.err)
	}
	return p.Output(), nil
}

// lostRpingsRace spots a fault of Debian 12's rping, on any device: when all is done it
// closes its event channel under the thread that reads it, which may then exit first.
func (p *Process) lostRpingsRace() bool {
	return p.cmd.ProcessState.ExitCode() == 255 && strings.Contains(p.name, "rping") &&
		strings.Contains(p.Output(), "rdma_get_cm_event: ")
}

// Wait waits for a command that must succeed, and returns its output.
func (p *Process) Wait(t testing.TB) string {
	t.Helper()
	output, err := p.Result()
	if err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	return output
}

// Stop ends the command and its children, with SIGTERM and 5 s later SIGKILL,
// and waits for that. In a guest it is SIGKILL at once.
func (p *Process) Stop() {
	_ = p.cmd.Process.Signal(syscall.SIGTERM) // fails only if it has ended already
	<-p.done
}
