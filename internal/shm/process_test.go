//go:build linux

package shm_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/farwire/farwire/test/testenv"
	"github.com/farwire/farwire/verbs"
)

const (
	childDevice, childAsNobody = "SHM_TEST_DEVICE", "SHM_TEST_AS_NOBODY"
	nobody                     = 65534
	childMemory                = 3<<20 + 5
)

func TestMain(m *testing.M) {
	if name := os.Getenv(childDevice); name != "" {
		runChild(name)
		return
	}
	os.Exit(m.Run())
}

// child is a process that accepts connections and otherwise sleeps. It posts no
// receives, and polls nothing.
type child struct {
	Addr                  string
	Allocated, Registered verbs.Remote
	Datagram              verbs.Endpoint

	cmd *exec.Cmd
}

func runChild(name string) {
	if os.Getenv(childAsNobody) != "" {
		check(syscall.Setuid(nobody))
	}
	dev := must(verbs.Config{}.Open(name))
	pd, cq, listener := must(dev.NewPD()), must(dev.NewCQ(1)), must(dev.Listen("127.0.0.1:0"))
	check(json.NewEncoder(os.Stdout).Encode(child{
		Addr:       listener.Addr(),
		Allocated:  must(pd.Alloc(childMemory, allRights)).Remote(),
		Registered: must(pd.Register(make([]byte, childMemory), allRights)).Remote(),
		Datagram:   must(must(pd.NewQP(verbs.QPConfig{Type: verbs.UD, SendCQ: cq, RecvCQ: cq})).Endpoint(netip.Addr{})),
	}))
	go func() {
		for ctx := context.Background(); ; {
			_ = must(listener.Next(ctx)).Accept(ctx, must(pd.NewQP(verbs.QPConfig{SendCQ: cq, RecvCQ: cq})), nil) // the dialler reports failure
		}
	}()
	must(io.Copy(io.Discard, os.Stdin))
}

func startChild(t *testing.T, name string, env ...string) *child {
	c := &child{cmd: exec.Command(must(os.Executable()))}
	c.cmd.Env, c.cmd.Stderr = append(append(os.Environ(), env...), childDevice+"="+name), os.Stderr
	must(c.cmd.StdinPipe())
	stdout := must(c.cmd.StdoutPipe())
	check(c.cmd.Start())
	t.Cleanup(c.kill)
	check(json.NewDecoder(stdout).Decode(c))
	return c
}

// kill may be repeated.
func (c *child) kill() {
	_ = c.cmd.Process.Kill()
	_ = c.cmd.Wait()
}

func (c *child) stop() {
	check(c.cmd.Process.Signal(syscall.SIGSTOP))
	var status syscall.WaitStatus
	must(syscall.Wait4(c.cmd.Process.Pid, &status, syscall.WUNTRACED, nil))
}

func (h *host) dial(c *child, timeout time.Duration) *end {
	e := h.newEnd(verbs.QPConfig{})
	must(e.qp.Dial(h.ctx, c.Addr, &verbs.ConnConfig{Timeout: timeout}))
	return e
}

func (e *end) roundTripData(remote verbs.Remote) {
	e.t.Helper()
	out, in := must(e.pd.Alloc(childMemory, 0)), must(e.pd.Alloc(childMemory, verbs.LocalWrite))
	for round := range byte(3) {
		must(rand.NewChaCha8([32]byte{round}).Read(out.Bytes()))
		e.do(verbs.SendWR{Op: verbs.OpWrite, Local: out.Span(0, childMemory), Remote: remote})
		e.do(verbs.SendWR{Op: verbs.OpRead, Local: in.Span(0, childMemory), Remote: remote})
		if !bytes.Equal(in.Bytes(), out.Bytes()) {
			e.t.Fatalf("round %d read back other bytes than it wrote", round)
		}
	}
}

func TestSleepingProcessIsServed(t *testing.T) {
	c := startChild(t, "shm:")
	a := open(t).dial(c, verbs.Forever)
	a.roundTripData(c.Registered)
	if n := a.directOps(); n != 0 {
		t.Fatalf("%d operations on registered memory were direct", n)
	}
	word := must(a.pd.Alloc(8, verbs.LocalWrite))
	a.untilDirect(verbs.SendWR{Op: verbs.OpRead, Local: word.Span(0, 8), Remote: c.Allocated})
	c.stop() // mapped memory needs nothing from its owner
	a.roundTripData(c.Allocated)
}

func TestAtomicsOfSeveralDevicesAddUp(t *testing.T) {
	const devices, additions = 3, 2000
	c := startChild(t, "shm:")
	seen := make(chan uint64, devices*additions)
	for range devices {
		a := open(t).dial(c, verbs.Forever)
		word := must(a.pd.Alloc(8, verbs.LocalWrite))
		go func() {
			for range additions {
				a.do(verbs.SendWR{Op: verbs.OpFetchAdd, Add: 1, Local: word.Span(0, 8), Remote: c.Allocated})
				seen <- binary.NativeEndian.Uint64(word.Bytes())
			}
		}()
	}
	olds := map[uint64]bool{}
	for range devices * additions {
		old := <-seen
		if olds[old] || old >= devices*additions {
			t.Errorf("the old value %d is repeated or too large", old)
		}
		olds[old] = true
	}
}

func sharedMappings() int {
	return strings.Count(string(must(os.ReadFile("/proc/self/maps"))), "memfd:farwire")
}

func TestKilledPeer(t *testing.T) {
	c, h, before := startChild(t, "shm:"), open(t), sharedMappings()
	idle, sending, writing := h.dial(c, verbs.Forever), h.dial(c, verbs.Forever), h.dial(c, verbs.Forever)
	must(idle.qp.PostRecv(verbs.RecvWR{}))
	must(sending.qp.PostSend(verbs.SendWR{}))
	write := verbs.SendWR{Op: verbs.OpWrite, Local: must(h.pd.Alloc(1<<20, 0)).Span(0, 1<<20), Remote: c.Allocated}
	writing.untilDirect(write)
	check(c.cmd.Process.Kill())

	eventually(t, "a Write to fail", func() bool { return writing.try(write).Err != nil })
	process := fmt.Sprintf("process %d", c.cmd.Process.Pid)
	wantError(t, writing.qp.Err(), verbs.ErrUnreachable, process)
	wantError(t, idle.next(idle.recvs).Err, verbs.ErrDisconnected, process)
	if got := sending.next(sending.sends); got.Status != verbs.StatusRetryExceeded || !errors.Is(got.Err, verbs.ErrUnreachable) {
		t.Fatalf("the Send ended as %+v", got)
	}
	if n := sharedMappings(); n != before {
		t.Errorf("%d shared mappings remain, not %d", n, before)
	}
	c.kill()
	_, err := h.newEnd(verbs.QPConfig{}).qp.Dial(h.ctx, c.Addr, nil)
	wantError(t, err, verbs.ErrRejected, "nothing listens")
}

func TestStoppedPeer(t *testing.T) {
	c, h := startChild(t, "shm:"), open(t)
	hasty, patient := h.dial(c, time.Millisecond), h.dial(c, verbs.Forever)
	c.stop()
	data := must(h.pd.Alloc(1<<20, 0))
	write := verbs.SendWR{Op: verbs.OpWrite, Local: data.Span(0, 1<<20), Remote: c.Registered}
	must(patient.qp.PostSend(write))
	wantError(t, hasty.try(write).Err, verbs.ErrUnreachable, "may be stopped")

	// The lane is full, so datagrams are dropped.
	ud := h.newEnd(verbs.QPConfig{Type: verbs.UD})
	to := verbs.Destination{AH: must(h.pd.NewAH(verbs.Path{Peer: c.Datagram.Addr})), QPN: c.Datagram.QPN}
	for range 1000 {
		ud.do(verbs.SendWR{Local: data.Span(0, 4096), To: to})
	}

	ctx, cancel := context.WithTimeout(h.ctx, 10*time.Millisecond)
	defer cancel()
	_, err := h.newEnd(verbs.QPConfig{}).qp.Dial(ctx, c.Addr, nil)
	wantError(t, err, context.DeadlineExceeded, "")
	check(hasty.qp.Close())

	check(c.cmd.Process.Signal(syscall.SIGCONT))
	check(patient.next(patient.sends).Err)
	patient.roundTripData(c.Registered)
}

func TestOtherUsers(t *testing.T) {
	testenv.Root(t)
	admitsNobody := fmt.Sprintf("shm:?users=7,%d", nobody)
	for _, c := range []struct{ ours, theirs, refusal string }{
		{"shm:", "shm:?users=any", fmt.Sprintf("runs as user %d", nobody)},
		{admitsNobody, "shm:", "does not admit user 0"},
		{admitsNobody, "shm:?users=0", ""},
	} {
		peer, h := startChild(t, c.theirs, childAsNobody+"=1"), openWith(t, verbs.Config{}, c.ours)
		if c.refusal == "" {
			h.dial(peer, verbs.Forever).roundTripData(peer.Allocated)
			continue
		}
		// The second form goes straight to the device.
		for _, addr := range []string{peer.Addr, fmt.Sprintf("%s@%d", peer.Addr, peer.Datagram.Addr.Port())} {
			_, err := h.newEnd(verbs.QPConfig{}).qp.Dial(h.ctx, addr, nil)
			wantError(t, err, verbs.ErrAuth, c.refusal)
		}
	}
}
