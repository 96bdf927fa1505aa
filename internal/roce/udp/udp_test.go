package udp

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/farwire/farwire/test/testenv"
)

// testPatience bounds every wait for something that must happen.
const testPatience = time.Minute

var loopback4 = netip.MustParseAddr("127.0.0.1")

func eachKind(t *testing.T, test func(*testing.T, Config)) {
	t.Run("tuned", func(t *testing.T) { test(t, Config{}) })
	t.Run("no offload", func(t *testing.T) { test(t, Config{NoOffload: true}) })
	t.Run("portable", func(t *testing.T) { test(t, Config{Portable: true}) })
}

func listen(t testing.TB, cfg Config) Conn {
	t.Helper()
	c, err := Listen(cfg)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { c.Close() })
	return c
}

func on(cfg Config, ip netip.Addr) Config {
	cfg.Addr = netip.AddrPortFrom(ip, 0)
	return cfg
}

func at(ip netip.Addr, c Conn) netip.AddrPort { return netip.AddrPortFrom(ip, c.LocalAddr().Port()) }

func send(t testing.TB, c Conn, b Batch) {
	t.Helper()
	_, want := b.shape()
	if n, err := c.Send(b); n != want || err != nil {
		t.Fatalf("sent %d of %d segments: %v", n, want, err)
	}
}

// collect returns the next n packets, each as a Datagram of its own.
func collect(t testing.TB, c Conn, n int) []Datagram {
	t.Helper()
	var packets []Datagram
	for deadline := time.Now().Add(testPatience); len(packets) < n; {
		if time.Now().After(deadline) {
			t.Fatalf("got %d of %d packets", len(packets), n)
		}
		c.Park(time.Until(deadline).Abs())
		for _, d := range c.Receive() {
			if len(d.Data) == 0 {
				packets = append(packets, d)
			}
			for segment := range slices.Chunk(d.Data, d.SegmentSize) {
				d.Data = bytes.Clone(segment)
				packets = append(packets, d)
			}
		}
	}
	if len(packets) != n {
		t.Fatalf("got %d packets, want %d", len(packets), n)
	}
	return packets
}

// finishes fails the test unless f returns.
func finishes(t *testing.T, f func()) {
	t.Helper()
	done := make(chan struct{})
	go func() { defer close(done); f() }()
	select {
	case <-done:
	case <-time.After(testPatience):
		t.Fatal("still blocked")
	}
}

func TestBatchesArriveIntact(t *testing.T) {
	eachKind(t, func(t *testing.T, cfg Config) {
		for _, ip := range []netip.Addr{loopback4, netip.IPv6Loopback()} {
			if !isLocal(ip) {
				t.Logf("this host has no %v", ip)
				continue
			}
			checkBatches(t, listen(t, on(cfg, ip)), listen(t, cfg), ip)
			checkBatches(t, listen(t, cfg), listen(t, on(cfg, ip)), ip)
		}
	})
}

func checkBatches(t *testing.T, a, b Conn, ip netip.Addr) {
	rng := rand.New(rand.NewPCG(testenv.Seed(t), 0))
	_, portable := b.(*portableConn)
	var tos uint8
	for range 100 {
		size := 1 + rng.IntN(1<<rng.IntN(13))
		count := 1 + rng.IntN(min(plainSegments, MaxBatchBytes/size))
		data := make([]byte, count*size-rng.IntN(size))
		for i := range data {
			data[i] = byte(rng.Uint32())
		}
		if rng.IntN(12) == 0 {
			tos = byte(rng.Uint32())
		}
		send(t, a, Batch{Data: data, SegmentSize: size, From: ip, To: at(ip, b), TOS: tos})
		for i, d := range collect(t, b, count) {
			if !bytes.Equal(d.Data, data[i*size:min((i+1)*size, len(data))]) {
				t.Fatalf("segment %d of %d differs", i, count)
			}
			if d.From != at(ip, a) || d.To != at(ip, b) || (!portable && d.TOS != tos) {
				t.Fatalf("got %v to %v with TOS %d, want %v to %v with %d", d.From, d.To, d.TOS, at(ip, a), at(ip, b), tos)
			}
		}
	}
}

func TestEmptyDatagramAndBadBatches(t *testing.T) {
	eachKind(t, func(t *testing.T, cfg Config) {
		c := listen(t, on(cfg, loopback4))
		send(t, c, Batch{To: c.LocalAddr()})
		if d := collect(t, c, 1)[0]; len(d.Data) != 0 || d.SegmentSize < 1 {
			t.Errorf("got %+v", d)
		}
		counted := c.CountsIDs()
		for _, bad := range []struct {
			batch Batch
			want  error
		}{
			{Batch{Data: make([]byte, MaxBatchBytes+1), To: c.LocalAddr()}, ErrTooBig},
			{Batch{Data: make([]byte, c.MaxSegments()+1), SegmentSize: 1, To: c.LocalAddr()}, ErrTooBig},
			{Batch{Data: make([]byte, 2), SegmentSize: 1, To: netip.AddrPortFrom(loopback4, 0)}, ErrUnreachable},
			{Batch{Data: make([]byte, 2), SegmentSize: 1, To: at(netip.IPv6Loopback(), c)}, ErrUnreachable},
		} {
			if n, err := c.Send(bad.batch); n != 0 || !errors.Is(err, bad.want) {
				t.Errorf("to %v: sent %d, %v; want %v", bad.batch.To, n, err, bad.want)
			}
		}
		if c.CountsIDs() != counted {
			t.Error("a bad batch switched GSO off")
		}
	})
}

func TestPortInUseNamesTheWayOut(t *testing.T) {
	eachKind(t, func(t *testing.T, cfg Config) {
		cfg.Addr = listen(t, on(cfg, loopback4)).LocalAddr()
		if _, err := Listen(cfg); !errors.Is(err, ErrPortInUse) || !strings.Contains(err.Error(), "another port") {
			t.Errorf("got %v", err)
		}
	})
	if got := wayOut(Config{Addr: netip.AddrPortFrom(loopback4, rocePort)}, true); !strings.Contains(got, "Soft-RoCE") {
		t.Errorf("with rdma_rxe loaded: %s", got)
	}
}

// Any lost wake-up, by datagram or by Wake, leaves this test blocked.
func TestParkMissesNothing(t *testing.T) {
	const rounds = 500
	eachKind(t, func(t *testing.T, cfg Config) {
		a, b := listen(t, on(cfg, loopback4)), listen(t, on(cfg, loopback4))
		var turn atomic.Int32
		served := make(chan struct{})
		go func() {
			defer close(served)
			for i := range int32(rounds) {
				for len(b.Receive()) == 0 {
					if i%3 == 0 {
						b.Disarm()
					}
					b.Park(-1)
				}
				turn.Store(i + 1)
				a.Wake()
			}
		}()
		finishes(t, func() {
			for i := range int32(rounds) {
				if _, err := a.Send(Batch{Data: []byte{1}, To: b.LocalAddr()}); err != nil {
					t.Error(err)
				}
				for turn.Load() <= i {
					a.Park(-1)
				}
			}
			<-served
		})
	})
}

func TestParkEnds(t *testing.T) {
	eachKind(t, func(t *testing.T, cfg Config) {
		c := listen(t, on(cfg, loopback4))
		finishes(t, func() {
			c.Wake()
			c.Park(-1)
			c.Park(0)
			// A short timeout must replace a long one that is still running.
			stop := time.AfterFunc(time.Millisecond, c.Wake)
			c.Park(time.Hour)
			stop.Stop()
			for range 3 {
				c.Park(50 * time.Microsecond)
			}
			closed := make(chan error)
			time.AfterFunc(time.Millisecond, func() { closed <- c.Close() })
			c.Park(-1)
			if err := <-closed; err != nil {
				t.Error(err)
			}
			c.Park(-1)
			c.Disarm()
			c.Wake()
		})
		if _, err := c.Send(Batch{To: c.LocalAddr()}); err == nil || len(c.Receive()) > 0 {
			t.Error("a closed Conn still works")
		}
	})
}

func TestIdleParkSleeps(t *testing.T) {
	eachKind(t, func(t *testing.T, cfg Config) {
		c := listen(t, on(cfg, loopback4))
		send(t, c, Batch{To: c.LocalAddr()})
		collect(t, c, 1)
		c.Park(time.Microsecond)
		var stop atomic.Bool
		time.AfterFunc(30*time.Millisecond, func() { stop.Store(true); c.Wake() })
		returns := 0
		for ; !stop.Load(); returns++ {
			c.Park(-1)
		}
		if returns > 4 {
			t.Errorf("Park returned %d times with nothing to do", returns)
		}
	})
}

func TestPacketPathDoesNotAllocate(t *testing.T) {
	if testenv.Race || runtime.GOOS != "linux" {
		t.Skip("the race detector and other systems' net packages allocate")
	}
	eachKind(t, func(t *testing.T, cfg Config) {
		c := listen(t, cfg)
		checkAllocations(t, c, Batch{Data: make([]byte, 4096), SegmentSize: 512, From: loopback4, To: at(loopback4, c), TOS: 2})
	})
}

func checkAllocations(t *testing.T, c Conn, toSelf Batch) {
	allocs := testing.AllocsPerRun(200, func() {
		send(t, c, toSelf)
		for got := 0; got < len(toSelf.Data); {
			c.Park(time.Second)
			for _, d := range c.Receive() {
				got += len(d.Data)
			}
		}
		c.Disarm()
		c.Park(time.Microsecond)
	})
	if allocs != 0 {
		t.Errorf("%v allocations a batch", allocs)
	}
}

func TestRouteAndAddrs(t *testing.T) {
	if source, mtu, err := Route(loopback4, netip.Addr{}); source != loopback4 || mtu < 1280 || err != nil {
		t.Errorf("got %v, MTU %d, %v", source, mtu, err)
	}
	if _, _, err := Route(netip.IPv6Loopback(), loopback4); !errors.Is(err, ErrUnreachable) {
		t.Errorf("across families: %v", err)
	}
	addrs, err := Addrs()
	if err != nil || !slices.ContainsFunc(addrs, func(a Addr) bool { return a.IP == loopback4 }) {
		t.Errorf("got %v, %v", addrs, err)
	}
}
