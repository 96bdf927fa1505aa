package udp

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/test/testenv"
)

var (
	labLocal = netip.MustParseAddr("10.9.0.1")
	labPeer  = netip.MustParseAddrPort("10.9.0.2:4791")
)

const labVariable = "FARWIRE_TEST_IN_LAB"

// inLab runs the test again in a process with its own network namespace, and
// there calls test with the far end of the interface tun0.
func inLab(t *testing.T, test func(tun *os.File)) {
	if os.Getenv(labVariable) != "" {
		test(openTun(t))
		return
	}
	testenv.Root(t)
	testenv.Native(t, "way to start a process in a new namespace")
	testenv.Tools(t, "ip", "tc")
	if _, err := os.Stat("/dev/net/tun"); err != nil {
		testenv.Missing(t, "needs tun devices: %v", err)
	}
	child := exec.Command("/proc/self/exe", "-test.v", "-test.run=^"+strings.ReplaceAll(t.Name(), "/", "$/^")+"$")
	child.Env = append(os.Environ(), labVariable+"=1", "GORACE=atexit_sleep_ms=0")
	child.SysProcAttr = &unix.SysProcAttr{Cloneflags: unix.CLONE_NEWNET}
	out, err := child.CombinedOutput()
	if errors.Is(err, unix.EPERM) {
		testenv.Missing(t, "needs network namespaces: %v", err)
	}
	if err != nil || !strings.Contains(string(out), "--- PASS: "+t.Name()) {
		t.Fatalf("%v:\n%s", err, out)
	}
}

func eachKindInLab(t *testing.T, test func(*testing.T, Config, *os.File)) {
	eachKind(t, func(t *testing.T, cfg Config) { inLab(t, func(tun *os.File) { test(t, cfg, tun) }) })
}

func openTun(t *testing.T) *os.File {
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	request, _ := unix.NewIfreq("tun0")
	request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI)
	if err := unix.IoctlIfreq(fd, unix.TUNSETIFF, request); err != nil {
		t.Fatal(err)
	}
	tun := os.NewFile(uintptr(fd), "tun0")
	t.Cleanup(func() { tun.Close() })
	shell(t, "ip link set lo up", "ip link set tun0 up mtu 1400", "ip addr add 10.9.0.1/24 dev tun0")
	return tun
}

func shell(t *testing.T, commands ...string) {
	t.Helper()
	for _, command := range commands {
		words := strings.Fields(command)
		if out, err := exec.Command(words[0], words[1:]...).CombinedOutput(); err != nil {
			t.Fatalf("%s: %v: %s", command, err, out)
		}
	}
}

func nextIPv4(t *testing.T, tun *os.File) []byte {
	t.Helper()
	_ = tun.SetReadDeadline(time.Now().Add(testPatience))
	for p := make([]byte, 2048); ; {
		if n, err := tun.Read(p); err != nil {
			t.Fatal(err)
		} else if p[0]>>4 == 4 {
			return p[:n]
		}
	}
}

// The ICRC covers these fields, so the driver must be able to predict them.
func TestIPv4HeadersOnTheWire(t *testing.T) {
	eachKindInLab(t, func(t *testing.T, cfg Config, tun *os.File) {
		cfg.SourcePorts = 3
		shared := cfg
		shared.Share = true
		for _, c := range []Conn{listen(t, cfg), listen(t, on(cfg, labLocal)), listen(t, shared)} {
			if want := !cfg.Portable && !cfg.NoOffload; c.CountsIDs() != want {
				t.Fatalf("CountsIDs is %v", !want)
			}
			for round, count := range []int{1, 5, 1, 5, 64} {
				send(t, c, Batch{Data: make([]byte, 100*count), SegmentSize: 100, From: labLocal, To: labPeer, SourcePort: round, TOS: 0x6a})
				for i := range count {
					p, wantID := nextIPv4(t, tun), 0
					if c.CountsIDs() {
						wantID = i
					}
					id, flags, port := binary.BigEndian.Uint16(p[4:]), p[6], binary.BigEndian.Uint16(p[20:])
					if int(id) != wantID || flags != 0x40 || p[1] != 0x6a || port != c.SourcePorts()[round%len(c.SourcePorts())] {
						t.Fatalf("%v, segment %d of %d: % x", c.LocalAddr(), i, count, p[:28])
					}
				}
			}
		}
	})
}

func TestSendNamesTheCause(t *testing.T) {
	eachKindInLab(t, func(t *testing.T, cfg Config, _ *os.File) {
		shell(t, "ip addr add fd09::1/64 dev tun0 nodad", "ip route add blackhole 10.8.0.0/24")
		c, peer6 := listen(t, cfg), netip.MustParseAddrPort("[fd09::2]:4791")
		counted, segments := c.CountsIDs(), c.MaxSegments()
		for _, bad := range []struct {
			Batch
			want error
		}{
			{Batch{SegmentSize: 1400 - 28 + 1, To: labPeer}, ErrTooBig},
			{Batch{SegmentSize: 1400 - 48 + 1, To: peer6}, ErrTooBig},
			{Batch{SegmentSize: 9, To: netip.MustParseAddrPort("10.7.0.1:1")}, ErrUnreachable},
			{Batch{SegmentSize: 9, To: netip.MustParseAddrPort("10.8.0.1:1"), From: labLocal}, ErrUnreachable},
			{Batch{SegmentSize: 9, To: labPeer, From: loopback4}, ErrUnreachable},
			{Batch{SegmentSize: 9, To: labPeer, From: netip.MustParseAddr("10.9.0.7")}, ErrSourceGone},
			{Batch{SegmentSize: 9, To: peer6, From: netip.MustParseAddr("fd09::7")}, ErrSourceGone},
		} {
			for _, count := range []int{1, 3} {
				bad.Data = make([]byte, count*bad.SegmentSize)
				if n, err := c.Send(bad.Batch); n != 0 || !errors.Is(err, bad.want) {
					t.Errorf("%d from %v to %v: sent %d, %v; want %v", count, bad.From, bad.To, n, err, bad.want)
				}
			}
		}
		if c.CountsIDs() != counted || c.MaxSegments() != segments {
			t.Error("GSO took the blame")
		}
		if source, mtu, err := Route(labPeer.Addr(), netip.Addr{}); source != labLocal || mtu != 1400 || err != nil {
			t.Errorf("route: %v, %d, %v", source, mtu, err)
		}
	})
}

func TestAddressesComeAndGo(t *testing.T) {
	eachKindInLab(t, func(t *testing.T, cfg Config, _ *os.File) {
		c := listen(t, cfg)
		shell(t, "ip addr add fe80::9/64 dev tun0 nodad", "ip addr add 10.6.0.1/24 dev tun0")
		added := []netip.Addr{netip.MustParseAddr("fe80::9%tun0"), netip.MustParseAddr("10.6.0.1")}
		peer := listen(t, Config{})
		for _, ip := range added {
			var got []Datagram
			finishes(t, func() { // the portable path finds addresses by looking now and then
				for len(got) == 0 || got[0].To != at(ip, c) {
					_, _ = peer.Send(Batch{Data: []byte{1}, From: ip, To: at(ip.WithZone(""), c)})
					c.Park(50 * time.Millisecond)
					got = c.Receive()
				}
			})
			if got[0].From != at(ip, peer) {
				t.Errorf("got %+v", got[0])
			}
		}
		addrs, err := Addrs()
		if err != nil || addrs[0].IP != labLocal || addrs[2].IP != loopback4 || !slices.ContainsFunc(addrs[4:], func(a Addr) bool { return a.IP == added[0] }) {
			t.Errorf("got %v, %v", addrs, err)
		}
		shell(t, "ip addr del 10.6.0.1/24 dev tun0")
		if _, err := c.Send(Batch{From: added[1], To: labPeer}); !errors.Is(err, ErrSourceGone) {
			t.Errorf("got %v", err)
		}
	})
}

func TestParkWaitsForRoom(t *testing.T) {
	inLab(t, func(*os.File) {
		for _, cfg := range []Config{{}, {NoOffload: true}} {
			shell(t, "tc qdisc add dev tun0 root tbf rate 8kbit burst 20k limit 10m")
			c := listen(t, cfg)
			offer(c.(*tunedConn).sockets[0].fd, option{unix.SOL_SOCKET, unix.SO_SNDBUF, 32 << 10})
			b := Batch{Data: make([]byte, 8000), SegmentSize: 1000, To: labPeer}
			var err error
			for i := 0; i < 1000 && err == nil; i++ {
				_, err = c.Send(b)
			}
			if !errors.Is(err, ErrWouldBlock) {
				t.Fatalf("got %v", err)
			}
			shell(t, "tc qdisc del dev tun0 root")
			finishes(t, func() { c.Park(-1) })
			send(t, c, b)
		}
	})
}

func TestRefusedOffloadFallsBack(t *testing.T) {
	c := listen(t, on(Config{}, loopback4))
	if !c.CountsIDs() {
		testenv.Missing(t, "needs a kernel with UDP_SEGMENT")
	}
	// The kernel refuses GSO to a socket that sends no checksums.
	offer(c.(*tunedConn).sockets[0].fd, option{unix.SOL_SOCKET, unix.SO_NO_CHECK, 1})
	for _, stillCounts := range []bool{true, false} {
		n, err := c.Send(Batch{Data: make([]byte, c.MaxSegments()), SegmentSize: 1, To: c.LocalAddr()})
		if n != 0 || !errors.Is(err, ErrOffloadRefused) || c.MaxSegments() != plainSegments || c.CountsIDs() != stillCounts {
			t.Fatalf("sent %d, %v; now %d segments, CountsIDs %v", n, err, c.MaxSegments(), c.CountsIDs())
		}
	}
	send(t, c, Batch{Data: make([]byte, plainSegments), SegmentSize: 1, To: c.LocalAddr()})
	collect(t, c, plainSegments)
}

func TestOverflowIsCounted(t *testing.T) {
	testenv.Native(t, "SO_MEMINFO")
	const sent = 100
	c := listen(t, on(Config{Buffer: 16 << 10}, loopback4))
	if c.Buffer() != 16<<10 || c.Drops() != 0 {
		t.Fatalf("buffer %d, drops %d", c.Buffer(), c.Drops())
	}
	for range sent {
		send(t, c, Batch{Data: make([]byte, 4096), To: c.LocalAddr()})
	}
	got := 0
	finishes(t, func() {
		for got+int(c.Drops()) != sent {
			c.Park(time.Millisecond)
			got += len(c.Receive())
		}
	})
	if got == 0 || c.Drops() == 0 {
		t.Errorf("got %d, dropped %d", got, c.Drops())
	}
}
