//go:build linux && (amd64 || arm64) && !noibv

package ibv

import (
	"errors"
	"math"
	"net/netip"
	"net/url"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/test/testenv"
)

func TestOpenRefuses(t *testing.T) {
	for _, c := range []struct {
		config device.Config
		kind   error
		word   string
	}{
		{device.Config{KeyFile: "key"}, errors.ErrUnsupported, "key file"},
		{device.Config{Mode: rdma.ModeExtended}, errors.ErrUnsupported, "extended"},
		{device.Config{Options: url.Values{"offload": {"off"}}}, rdma.ErrInvalid, "offload"},
		{device.Config{Options: url.Values{"port": {"0"}}}, rdma.ErrInvalid, "1 to 255"},
		{device.Config{Options: url.Values{"gid": {"256"}}}, rdma.ErrInvalid, "0 to 255"},
	} {
		if _, err := Open(c.config); !errors.Is(err, c.kind) || !strings.Contains(err.Error(), c.word) {
			t.Errorf("Open(%+v) gave %v; want %q, about %s", c.config, err, c.kind, c.word)
		}
	}
}

func TestWithoutNIC(t *testing.T) {
	if kernelHasDevices() {
		t.Skip("this machine has a NIC")
	}
	if _, err := Open(device.Config{}); !errors.Is(err, errors.ErrUnsupported) || !strings.Contains(err.Error(), "roce:") {
		t.Errorf("Open gave %v; want a way out", err)
	}
	if infos := List(); len(infos) != 0 {
		t.Errorf("List gave %v", infos)
	}
}

func TestLoad(t *testing.T) {
	err := load("libfarwire-absent.so.1", "the-package", nil)
	if !errors.Is(err, errors.ErrUnsupported) || !strings.Contains(err.Error(), "the-package") {
		t.Errorf("a missing library gave %v", err)
	}
	if err := errors.Join(loadVerbs(), loadCM()); err != nil {
		testenv.Missing(t, "%v", err)
	}
	var closeFile function
	if err := load("libibverbs.so.1", "", map[string]*function{"ibv_absent": &closeFile}); err == nil || !strings.Contains(err.Error(), "or later") {
		t.Errorf("a missing function gave %v", err)
	}
	if err := load("libibverbs.so.1", "", map[string]*function{"close": &closeFile}); err != nil {
		t.Fatal(err)
	}
	if err := closeFile.do(math.MaxInt32); !errors.Is(err, unix.EBADF) {
		t.Errorf("errno was read as %v", err)
	}
}

func TestChooseSource(t *testing.T) {
	ip := func(text string) netip.Addr {
		addr, _ := netip.ParseAddr(text) // "" is no address
		return addr
	}
	// The table of a ConnectX port: each address as RoCEv1, then as RoCEv2.
	var sources []source
	for i, text := range []string{"fe80::1%eth0", "10.0.0.1", "10.1.0.1", "2001:db8::1"} {
		sources = append(sources, source{ip(text), uint8(2 * i), false}, source{ip(text), uint8(2*i + 1), true})
	}
	sortSources(sources)
	for _, c := range []struct {
		peer, routed string
		want         uint8
	}{
		{"", "", 3},
		{"10.1.0.9", "10.1.0.1", 5},
		{"10.0.0.9", "10.0.0.200", 3}, // the route leaves by another NIC
		{"2001:db8::9", "", 7},
		{"fe80::9", "", 1},
	} {
		if got, ok := chooseSource(sources, ip(c.peer), ip(c.routed)); !ok || got.gidIndex != c.want {
			t.Errorf("to %q from %q: got %+v, %v; want GID %d", c.peer, c.routed, got, ok, c.want)
		}
	}
	if got, ok := chooseSource([]source{{ip("fe80::1"), 0, true}}, ip("10.0.0.9"), ip("10.0.0.1")); ok {
		t.Errorf("an IPv4 peer is reached from %v", got.addr)
	}
}

func TestSender(t *testing.T) {
	ipv4 := []byte{0x45, 0, 0, 0x73, 0, 0, 0x40, 0, 0x40, 0x11, 0xb8, 0x61, 192, 168, 0, 1, 192, 168, 0, 199}
	ipv6 := append(append([]byte{0x60, 7: 0}, netip.MustParseAddr("2001:db8::4500:1").AsSlice()...), make([]byte, 16)...)
	for _, c := range []struct {
		fabric fabric
		grh    []byte
		want   string
	}{
		{roce, append(make([]byte, 20), ipv4...), "192.168.0.1:4791"},
		{roce, append(ipv6[:20:20], ipv4...), "192.168.0.1:4791"}, // left over from an IPv6 datagram
		{roce, ipv6, "[2001:db8::4500:1]:4791"},
		{infiniBand, ipv6, "[2001:db8::4500:1]:9"},
		{infiniBand, nil, "[::]:9"},
	} {
		if got := c.fabric.sender(c.grh, 9).String(); got != c.want {
			t.Errorf("%v header %x is from %s; want %s", c.fabric, c.grh, got, c.want)
		}
	}
}

func FuzzSender(f *testing.F) {
	f.Add(make([]byte, rdma.GRHSize))
	f.Fuzz(func(t *testing.T, grh []byte) {
		if !roce.sender(grh, 0).IsValid() {
			t.Fatal("no address")
		}
	})
}

// Drivers leave completions behind after a reset, and skip unsignalled requests.
func TestCompletionsFindTheirRequests(t *testing.T) {
	qp := &queuePair{nic: &nic{}}
	qp.renewLocked()
	stale := qp.generation.at(0)
	qp.renewLocked()
	for id := range uint64(3) {
		*qp.sends.Push() = posted{id: 100 + id, op: rdma.OpRead, length: 8}
	}
	var out rdma.Completion
	if qp.complete(new(completionQueue), &cWC{id: stale}, nicAge{}, &out) || qp.complete(new(completionQueue), &cWC{id: qp.generation.at(3)}, nicAge{}, &out) {
		t.Fatalf("a stray completion became %+v", out)
	}
	if !qp.complete(new(completionQueue), &cWC{id: qp.generation.at(1)}, nicAge{}, &out) || out.ID != 101 || out.Op != rdma.OpRead || out.Length != 8 || qp.sends.Len() != 1 {
		t.Fatalf("got %+v, with %d requests left", out, qp.sends.Len())
	}
}

func TestEmptySpansAreLeftOut(t *testing.T) {
	var c chain
	first, n := c.addSpans([]rdma.Span{{Addr: 1}, {Addr: 2, Length: 5}, {Addr: 3}, {Addr: 4, Length: 1 << 32}})
	if got := unsafe.Slice(first, n); len(got) != 2 || got[0] != (cSGE{addr: 2, length: 5}) || got[1].length != 1<<31 {
		t.Fatalf("got %+v", got)
	}
}

// Soft-RoCE never gives the statuses of iWARP.
func TestRefusalsOfEachFabric(t *testing.T) {
	for _, c := range []struct {
		event cmEvent
		want  rdma.RejectReason
	}{
		{cmEvent{kind: cmRejected, status: 10}, 10},
		{cmEvent{kind: cmRejected, status: -int32(unix.ECONNREFUSED)}, rdma.RejectNoListener},
		{cmEvent{kind: cmRejected, status: -int32(unix.ECONNREFUSED), data: []byte{1}}, rdma.RejectByProgram},
		{cmEvent{kind: cmRejected, status: -int32(unix.ECONNRESET)}, rdma.RejectByProgram},
	} {
		if got, ok := errors.AsType[*rdma.RejectError](c.event.failure()); !ok || got.Reason != c.want {
			t.Errorf("%+v gave %v; want reason %d", c.event, got, c.want)
		}
	}
	timeout := cmEvent{kind: cmUnreachable, status: -int32(unix.ETIMEDOUT)}
	if err := timeout.failure(); !errors.Is(err, rdma.ErrUnreachable) {
		t.Errorf("a timeout gave %v", err)
	}
}
