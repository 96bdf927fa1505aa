package frontend

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/test/limited"
	"github.com/farwire/farwire/test/testenv"
	"github.com/farwire/farwire/verbs"
)

// hammer makes random calls from several goroutines until enough says so.
func hammer(t *testing.T, r rig, enough func(Stats) bool) {
	hammerWith(t, r, &starting{nodeClient: r.nodeClient}, enough)
}

func hammerWith(t *testing.T, r rig, client call.Client, enough func(Stats) bool) {
	seed := testenv.Seed(t)
	var all sync.WaitGroup
	for i := range uint64(8) {
		all.Go(func() {
			for rng := rand.New(rand.NewPCG(seed, i)); !enough(r.network.Stats()) && !t.Failed(); {
				if err := exercise(rng, r.network, client); err != nil {
					t.Error(err)
				}
			}
		})
	}
	all.Wait()
}

func TestCalls(t *testing.T) { eachDevice(t, testCalls) }

func testCalls(t *testing.T, c Config) {
	for _, c.KeyFile = range []string{"", newKey(t)} {
		r := newRig(t, c, c, mirror)
		l := r.linked(t)
		hammer(t, r, func(s Stats) bool { return s.CallsByRDMA >= 300 })
		// A loaded machine may cost a link, but only by silence.
		cause := context.Cause(l.ctx)
		hungUp := errors.Is(cause, errHungUp) || l.Device.Traits().NeedsManager && errors.Is(cause, verbs.ErrDisconnected)
		if cause != nil && !hungUp && !errors.Is(cause, verbs.ErrUnreachable) {
			t.Errorf("key=%q: %v", c.KeyFile, cause)
		}
	}
}

// As on iWARP: the connection manager, no windows, and Reads that give away a key.
func TestCallsOnALimitedDevice(t *testing.T) {
	eachDevice(t, func(t *testing.T, c Config) { testCalls(t, Config{Device: limited.Name(c.Device)}) })
	if size := limited.LargestWritable(); size > call.MaxBulk+sealSize {
		t.Errorf("a peer had a key to %d bytes, which is more than its call's", size)
	}
}

func TestTCPAlone(t *testing.T) {
	key := newKey(t)
	for _, ends := range [][2]Config{
		{{Transport: "tcp"}, {}},
		{{}, {Transport: "tcp"}},
		{{Transport: "tcp", KeyFile: key, TrafficClass: 104}, {KeyFile: key}},
		{{Device: "shm:", TrafficClass: 104}, {Device: "roce:"}},
	} {
		r := newRig(t, ends[0], ends[1], mirror)
		hammer(t, r, func(s Stats) bool { return s.CallsByTCP+s.CallsByRDMA >= 100 })
		if s := r.network.Stats(); s.CallsByRDMA > 0 {
			t.Errorf("%+v: %+v", ends, s)
		}
	}
}

func TestTheBestDeviceIsChosen(t *testing.T) {
	if got := newRig(t, Config{}, Config{}, mirror).linked(t).setup.Name; got != "shm:" && slices.Contains(testDevices(), "shm:") {
		t.Errorf("on one host the device is %q", got)
	}
	if got := newRig(t, Config{}, Config{Device: "roce:"}, mirror).linked(t).setup.Name; got != "roce:" {
		t.Errorf("the node allows only roce:, and the device is %q", got)
	}
}

func TestNoCallFailsWhileLinksComeAndGo(t *testing.T) {
	eachDevice(t, func(t *testing.T, c Config) {
		r := newRig(t, c, c, mirror)
		var done atomic.Bool
		var calls sync.WaitGroup
		defer calls.Wait()
		defer done.Store(true)
		calls.Go(func() { hammer(t, r, func(Stats) bool { return done.Load() }) })
		rng := rand.New(rand.NewPCG(testenv.Seed(t), 99))
		for round := range 12 {
			l := r.linked(t)
			for range 3 {
				must(0, exercise(rng, r.network, r))
			}
			if round%2 == 0 {
				hangUp(l.setup.TCP)
			} else {
				_ = l.QP.Disconnect() // it may have failed already
			}
			<-l.stopped
		}
		r.linked(t)
		if s := r.network.Stats(); s.Failovers < 12 || s.CallsByRDMA == 0 || s.CallsByTCP == 0 {
			t.Errorf("%+v", s)
		}
	})
}

func TestAFullDepthOfCallsIsHandledAtOnce(t *testing.T) {
	eachDevice(t, func(t *testing.T, c Config) {
		var arrived atomic.Int32
		full := make(chan struct{})
		r := newRig(t, c, c, handlerFunc(func(context.Context, *call.Call) {
			if arrived.Add(1) == call.Depth {
				close(full)
			}
			<-full
		}))
		r.linked(t)
		var all sync.WaitGroup
		for range 3 * call.Depth {
			all.Go(func() { must(0, r.Do(t.Context(), &call.Call{Out: noise[:maxInline+1]})) })
		}
		all.Wait()
	})
}

func TestAnAbandonedCallKeepsItsMemory(t *testing.T) {
	eachDevice(t, func(t *testing.T, c Config) {
		ctx, cancel := context.WithCancel(t.Context())
		returned := make(chan struct{})
		r := newRig(t, c, c, handlerFunc(func(_ context.Context, x *call.Call) {
			cancel()
			<-returned
			copy(x.In, noise)
		}))
		r.linked(t)
		buffer := r.network.Get(call.MaxBulk)
		err := r.Do(ctx, &call.Call{In: buffer})
		clear(buffer)
		close(returned)
		r.server.Close()
		if !errors.Is(err, context.Canceled) || bytes.Count(buffer, []byte{0}) != len(buffer) {
			t.Errorf("the buffer was written after the call ended with: %v", err)
		}
	})
}

func TestEachCallHasAKeyOfItsOwn(t *testing.T) {
	r := newRig(t, Config{Device: "roce:"}, Config{}, idle)
	x := call.Call{In: r.network.Get(maxInline + 1)}
	for l := r.linked(t); ; l = r.linked(t) {
		window := l.windows[call.Depth-1]
		before := window.Key()
		first := l.do(t.Context(), &x, 0)
		if first != nil || l.do(t.Context(), &x, 0) != nil {
			continue // lost to a loaded machine
		}
		// The device would have refused the second binding, had the first not been revoked.
		if after := window.Key(); uint8(after-before) != 2 {
			t.Errorf("two calls moved the key from %#x to %#x", before, after)
		}
		return
	}
}

func TestANodeThatGoesAndReturns(t *testing.T) {
	var r rig
	var again *Server
	for attempt := 1; again == nil; attempt++ {
		r = newRig(t, Config{}, Config{}, idle)
		r.linked(t)
		r.server.Close()
		if err := r.Do(t.Context(), new(call.Call)); err == nil {
			t.Fatal("a closed node answered")
		}
		// Another program may take the port meanwhile, but not time after time.
		var err error
		if again, err = Listen(Config{}, r.address, idle); err != nil && attempt == 5 {
			t.Fatal(err)
		}
	}
	defer again.Close()
	for before := r.network.Stats().CallsByRDMA; r.network.Stats().CallsByRDMA == before; {
		must(0, r.Do(t.Context(), &call.Call{Out: noise[:1]}))
	}
	r.Close()
	if err := r.Do(t.Context(), new(call.Call)); !errors.Is(err, net.ErrClosed) {
		t.Errorf("after Close: %v", err)
	}
}

func TestOnlyTheSameKeyIsServed(t *testing.T) {
	a, b := newKey(t), newKey(t)
	for _, keys := range [][2]string{{a, b}, {a, ""}, {"", a}} {
		r := newRig(t, Config{KeyFile: keys[0]}, Config{KeyFile: keys[1]}, handlerFunc(func(context.Context, *call.Call) { t.Error("served") }))
		if err := r.Do(t.Context(), new(call.Call)); err == nil || !strings.Contains(err.Error(), "key") {
			t.Errorf("keys %q: %v", keys, err)
		}
	}
}

func TestBadSettings(t *testing.T) {
	for want, c := range map[string]Config{"allowed: rdma, tcp": {Transport: "udp"}, "unknown device": {Device: "eth0"}, "keygen": {KeyFile: "/absent"}} {
		if _, err := NewNetwork(c); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: %v", c, err)
		}
	}
}

func TestBadHellosAreRefusedWithTheCause(t *testing.T) {
	r := newRig(t, Config{}, Config{}, idle)
	for want, offer := range map[string]hello{
		"not allow": {Device: "roce://127.0.0.1"}, "Endpoint": {Device: "roce"}, "malformed": {Device: "roce", Secret: []byte{1}},
	} {
		conn := must(net.Dial("tcp", r.address))
		if _, err := greet(t.Context(), conn, offer); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: %v", offer, err)
		}
		conn.Close()
	}
	conn := must(net.Dial("tcp", r.address))
	defer conn.Close()
	must(conn.Write([]byte(magic + "\x02\x00\x00")))
	if answer := must(readHello(conn)); !strings.Contains(answer.Refusal, "upgrade") {
		t.Errorf("a newer client is told %q", answer.Refusal)
	}
}

func TestABadMessageEndsOnlyItsLink(t *testing.T) {
	eachDevice(t, func(t *testing.T, c Config) {
		r := newRig(t, c, c, idle)
		for _, m := range []message{{bulk: call.MaxBulk + 1}, {bulk: 9, room: 9}, {room: call.MaxBulk + 1, flags: flagLent}, {bulk: 9, flags: flagInline}, {bulk: maxInline, remote: verbs.Remote{Key: 77}}} {
			l := r.linked(t)
			l.slots[0].out.next()
			_ = l.post(l.send(&l.slots[0], &m)) // the link may end first
			<-l.stopped
			must(0, r.Do(t.Context(), new(call.Call)))
		}
	})
}

func TestNoAllocationPerCall(t *testing.T) {
	if testenv.Race {
		t.Skip("the race detector allocates")
	}
	eachDevice(t, func(t *testing.T, c Config) {
		r := newRig(t, c, c, idle)
		x := call.Call{Out: r.network.Get(8192)}
		var allocations float64
		for l := (*caller)(nil); l == nil || l.ctx.Err() != nil; {
			l = r.linked(t)
			allocations = testing.AllocsPerRun(200, func() { _ = l.do(context.Background(), &x, 0) })
		}
		if allocations > 0 {
			t.Errorf("%v allocations a call", allocations)
		}
	})
}
