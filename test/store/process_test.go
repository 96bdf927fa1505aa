//go:build linux

package store_test

import (
	"context"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
)

// process is a server. It leads a process group, which holds its children.
type process struct {
	transcript
	id   int
	done chan struct{} // closed when the whole group has let go of its output
	err  error
}

// start runs a command until the test ends, and shows its output if the test fails.
func (m machine) start(t *testing.T, args ...string) *process {
	t.Helper()
	p := &process{done: make(chan struct{})}
	cmd := m.command(context.Background(), args...)
	cmd.Stdout, cmd.Stderr = &p.transcript, &p.transcript
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	p.id = cmd.Process.Pid
	go func() {
		p.err = cmd.Wait()
		close(p.done)
	}()
	t.Cleanup(func() {
		kill(p)
		if text := p.String(); t.Failed() {
			t.Logf("%q said:\n%s", args, text[max(len(text)-6000, 0):])
		}
	})
	return p
}

func (p *process) pid() string { return strconv.Itoa(p.id) }

func (p *process) ended() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

func (p *process) signal(s syscall.Signal) {
	if !p.ended() {
		_ = syscall.Kill(-p.id, s) // it may end meanwhile
	}
}

// kill ends processes and their children at one moment, as a power cut would.
func kill(all ...*process) {
	for _, p := range all {
		p.signal(syscall.SIGKILL)
	}
	for _, p := range all {
		<-p.done
	}
}

// stop interrupts as a terminal does, and expects a clean exit.
func (p *process) stop(t *testing.T) {
	t.Helper()
	p.signal(syscall.SIGINT)
	if await(t, "a process to stop", p.ended); p.err != nil {
		t.Fatalf("stopping: %v", p.err)
	}
}

// awaitOutput returns the first match of a regular expression in the output.
func (p *process) awaitOutput(t *testing.T, pattern string) string {
	t.Helper()
	return p.awaitAfter(t, 0, pattern)
}

// mark is for awaitAfter, to skip what has been said so far.
func (p *process) mark() int { return len(p.String()) }

func (p *process) awaitAfter(t *testing.T, mark int, pattern string) (match string) {
	t.Helper()
	wanted := regexp.MustCompile(pattern)
	await(t, strconv.Quote(pattern), func() bool {
		t.Helper()
		ended := p.ended()
		if match = wanted.FindString(p.String()[mark:]); match == "" && ended {
			t.Fatalf("a process ended (%v) without printing %q", p.err, pattern)
		}
		return match != ""
	})
	return strings.TrimSpace(match)
}

const (
	uriLine  = `(?m)^nbd\S*://\S+\n`
	usesRDMA = "front end uses RDMA"
)

// cluster is a `farstore dev` with one volume, "disk".
type cluster struct {
	*process
	uri string
}

// dev serves NBD at dir/nbd, unless the flags say otherwise.
func (m machine) dev(t *testing.T, dir string, flags ...string) cluster {
	t.Helper()
	p := m.start(t, append(devCommand(dir), flags...)...)
	return cluster{p, p.awaitOutput(t, uriLine)}
}

func devCommand(dir string) []string {
	return []string{farstore, "dev", "--dir", dir + "/cluster", "--nbd", "unix:" + dir + "/nbd", "--volume", "disk:64MiB", "--io-timeout", patience.String()}
}
