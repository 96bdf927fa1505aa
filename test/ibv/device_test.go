// Package ibv_test tests the "ibv:" device. The tests in this file need a NIC,
// which FARWIRE_TEST_DEVICE names; TestInGuest runs them on Soft-RoCE.
package ibv_test

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/farwire/farwire/test/conformance"
	"github.com/farwire/farwire/verbs"
)

func deviceName(t *testing.T) string {
	name := os.Getenv("FARWIRE_TEST_DEVICE")
	if !strings.HasPrefix(name, "ibv:") {
		t.Skip("needs a NIC, as in FARWIRE_TEST_DEVICE=ibv:mlx5_0")
	}
	return name
}

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

func open(t *testing.T) *verbs.Device {
	dev := must(verbs.Config{}.Open(deviceName(t)))(t)
	t.Cleanup(func() {
		if err := dev.Close(); err != nil {
			t.Error(err)
		}
	})
	return dev
}

func TestNICConformance(t *testing.T) {
	name, info := deviceName(t), open(t).Info()
	if len(info.Addrs) == 0 {
		t.Fatalf("%s has no address", info.Name)
	}
	conformance.Run(t, conformance.Target{
		Open: func() (*verbs.Device, error) { return verbs.Config{}.Open(name) },
		Addr: info.Addrs[0], Deviations: deviations(info.Name),
	})
}

func TestNICIsListed(t *testing.T) {
	dev := open(t)
	info := dev.Info()
	t.Logf("%+v", info)
	if !slices.ContainsFunc(verbs.Devices(), func(i verbs.Info) bool { return i.Name == info.Name && i.Limits == info.Limits }) {
		t.Errorf("%s is not among %+v", info.Name, verbs.Devices())
	}
	if len(dev.Counters()) == 0 {
		t.Error("there are no counters")
	}
	_, err := verbs.Config{}.Open("ibv:absent")
	if name, _, _ := strings.Cut(info.Name[len("ibv:"):], "?"); !errors.Is(err, verbs.ErrInvalid) || !strings.Contains(err.Error(), name) {
		t.Errorf("a wrong name gave %v; want the right ones", err)
	}
}

// A link is two QPs of one device, and memory for both.
type link struct {
	dev  *verbs.Device
	a, b *verbs.QP
	cq   *verbs.CQ
	mr   *verbs.MR
}

func dial(t *testing.T, listen string, host netip.Addr) link {
	l := link{dev: open(t)}
	pd := must(l.dev.NewPD())(t)
	l.cq = must(l.dev.NewCQ(16))(t)
	l.mr = must(pd.Register(make([]byte, 1<<16), verbs.LocalWrite|verbs.RemoteWrite))(t)
	config := verbs.QPConfig{SendCQ: l.cq, RecvCQ: l.cq}
	l.a, l.b = must(pd.NewQP(config))(t), must(pd.NewQP(config))(t)
	listener := must(l.dev.Listen(listen))(t)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	accepted := make(chan error, 1)
	go func() {
		request, err := listener.Next(ctx)
		if err == nil {
			err = request.Accept(ctx, l.b, nil)
		}
		accepted <- err
	}()
	address := listener.Addr()
	must(l.a.Dial(ctx, "["+host.String()+"]"+address[strings.LastIndex(address, ":"):], nil))(t)
	must(0, <-accepted)(t)
	return l
}

// write copies the region's first byte to its second.
func (l link) write(t *testing.T) {
	var done [1]verbs.Completion
	l.mr.Bytes()[0]++
	_, err := l.a.PostSend(verbs.SendWR{Op: verbs.OpWrite, Local: l.mr.Span(0, 1), Remote: l.mr.Remote().At(1)})
	for n := 0; n == 0 && err == nil; runtime.Gosched() {
		n, err = l.cq.Poll(done[:])
	}
	if b := l.mr.Bytes(); err != nil || done[0].Err != nil || b[0] != b[1] {
		t.Fatalf("a Write of %d left %d: %v, %v", b[0], b[1], err, done[0].Err)
	}
}

func TestNICChoosesGIDByRoute(t *testing.T) {
	addrs := open(t).Info().Addrs
	if addrs[0].IsLinkLocalUnicast() {
		t.Skip("the NIC has no routable address")
	}
	for _, host := range append(addrs, netip.MustParseAddr("127.0.0.1")) {
		t.Run(host.String(), func(t *testing.T) {
			l, want := dial(t, ":0", host), host
			if host.IsLoopback() {
				want = addrs[0]
			}
			l.write(t)
			path, _, err := l.dev.Route(verbs.Path{Peer: netip.AddrPortFrom(host, 0)})
			if dialled := l.a.Attr().Path.Source; err != nil || path.Source != want || dialled != want.WithZone("") {
				t.Errorf("the route is from %v (%v), and the connection from %v; want %v", path.Source, err, dialled, want)
			}
		})
	}
}

func TestNICDataPathDoesNotAllocate(t *testing.T) {
	l := dial(t, ":0", open(t).Info().Addrs[0])
	var done [1]verbs.Completion
	allocations := testing.AllocsPerRun(100, func() {
		l.write(t)
		must(l.b.PostRecv(verbs.RecvWR{Local: l.mr.Span(0, 8)}))(t)
		must(l.a.PostSend(verbs.SendWR{Inline: []byte("hi")}))(t)
		for n := 0; n < 2; runtime.Gosched() {
			n += must(l.cq.Poll(done[:]))(t)
		}
	})
	if allocations != 0 {
		t.Errorf("a Write and a Send allocate %v times", allocations)
	}
}

func TestNICSurvivesForkAndCollection(t *testing.T) {
	l := dial(t, ":0", open(t).Info().Addrs[0])
	l.write(t)
	listing := must(exec.Command("ls", "-l", "/proc/self/fd/").CombinedOutput())(t)
	if strings.Contains(string(listing), "infiniband") {
		t.Errorf("a child inherited the device:\n%s", listing)
	}
	runtime.GC()
	l.write(t)
}

// TestLockedMemory needs a limit of 64 KiB, and no CAP_IPC_LOCK to lift it.
func TestLockedMemory(t *testing.T) {
	if os.Getenv("FARWIRE_TEST_MEMLOCK") == "" {
		t.Skip("needs a small locked-memory limit")
	}
	pd := must(open(t).NewPD())(t)
	_, allocErr := pd.Alloc(1<<20, verbs.LocalWrite)
	_, registerErr := pd.Register(make([]byte, 1<<20), verbs.LocalWrite)
	for _, err := range []error{allocErr, registerErr} {
		t.Log(err)
		for _, word := range []string{"RLIMIT_MEMLOCK", "65536", "1048576", "ulimit -l"} {
			if !errors.Is(err, verbs.ErrLimit) || !strings.Contains(err.Error(), word) {
				t.Errorf("the error %q is not about a limit, or lacks %q", err, word)
			}
		}
	}
	must(pd.Alloc(4096, verbs.LocalWrite))(t)
}

func TestNICSnapshot(t *testing.T) {
	dev := open(t)
	pd, cq := must(dev.NewPD())(t), must(dev.NewCQ(4))(t)
	mr := must(pd.Alloc(64, verbs.LocalWrite|verbs.RemoteWrite))(t)
	qp := must(pd.NewQP(verbs.QPConfig{SendCQ: cq, RecvCQ: cq}))(t)
	if err := qp.Connect(must(qp.Endpoint(dev.Info().Addrs[0]))(t), nil); err != nil {
		t.Fatal(err)
	}
	for range 10 {
		must(qp.PostSend(verbs.SendWR{Op: verbs.OpWrite, Local: mr.Span(0, 32), Remote: mr.Remote().At(32)}))(t)
		must(cq.Wait(t.Context(), make([]verbs.Completion, 1)))(t)
	}
	s := dev.Snapshot()
	if len(s.QPs) != 1 || s.QPs[0].Counters["requests"] != 10 || len(s.Latencies) == 0 || s.Latencies[0].P50 == 0 || len(s.Counters) == 0 {
		t.Errorf("got %+v", s)
	}
}
