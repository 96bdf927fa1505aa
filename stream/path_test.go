package stream

import (
	"os"
	"runtime"
	"strings"
	"testing"

	"github.com/farwire/farwire/stream/internal/streamproto"
	"github.com/farwire/farwire/test/limited"
	"github.com/farwire/farwire/verbs"
)

func TestBestPathByDefault(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("shared memory needs Linux")
	}
	for want, listener := range map[string]Config{"shm:": {}, "roce:": on("roce:"), TCP: on(TCP)} {
		l := listen(t, listener)
		a, b := dial(t, Config{}, l.Addr().String()), accept(t, l)
		awaitPath(t, want, a, b)
		transfer(t, a, b, pattern(1, 100_000), 10_000)
	}
}

func TestEndsWithNoDeviceInCommon(t *testing.T) {
	l := listen(t, on("shm:"))
	a, b := dial(t, on("roce:"), l.Addr().String()), accept(t, l)
	transfer(t, a, b, pattern(1, 100_000), 10_000)
	eventually(t, "the refusal", func() bool { return a.Stats().PathErr != nil })
	if s := a.Stats(); s.Path != TCP || !strings.Contains(s.PathErr.Error(), "does not allow") {
		t.Errorf("%+v", s)
	}
	_, err := Config{Devices: []string{"roce:"}, NoFallback: true}.Dial(t.Context(), l.Addr().String())
	wantError(t, err, ErrNoPath, "does not allow")
}

func TestSettingsReachTheQueuePair(t *testing.T) {
	l := listen(t, Config{Devices: []string{"roce:"}, Window: 4 << 20, MTU: 512})
	a := dial(t, Config{Devices: []string{"roce:"}, Window: 1 << 20, Mode: verbs.ModeStandard, TrafficClass: 26 << 2}, l.Addr().String())
	b := accept(t, l)
	awaitPath(t, "roce:", a, b)
	transfer(t, a, b, pattern(1, 100_000), 10_000)
	a.do(func() {
		if attr := a.link.QP.Attr(); attr.Path.TrafficClass>>2 != 26 || attr.MTU != 512 {
			t.Errorf("%+v", attr)
		}
	})
	if s := b.Stats(); s.Window != 1<<20 || s.QP.Mode != verbs.ModeStandard {
		t.Errorf("%+v", s)
	}
}

func TestDrainAndResume(t *testing.T) {
	eachDevice(t, func(t *testing.T, device string) {
		a, b := connect(t, on(device))
		data := pattern(2, 8<<20)
		done := make(chan struct{})
		go func() { transfer(t, a, b, data, 200_000); close(done) }()
		check(Drain(t.Context()))
		defer Resume()
		late := dial(t, on(device), listen(t, on(device)).Addr().String())
		if a.Stats().Path != TCP || b.Stats().Path != TCP || late.Stats().Path != TCP || openDevices() > 0 {
			t.Errorf("%d devices are open after Drain: %+v", openDevices(), a.Stats())
		}
		<-done
		Resume()
		awaitPath(t, device, a, b)
		if transfer(t, b, a, data, 200_000); a.Stats().Failovers == 0 || a.Stats().Returns == 0 {
			t.Errorf("%+v", a.Stats())
		}
	})
}

func openDevices() int {
	devices.mu.Lock()
	defer devices.mu.Unlock()
	return len(devices.open)
}

// As on eRDMA: the connection manager, no windows, no SRQ, one span in a receive, and
// only completions to show that a request has left.
func TestLimitedDevice(t *testing.T) {
	eachDevice(t, func(t *testing.T, device string) {
		a, b := connect(t, on(limited.Name(device)))
		defer a.Abort()
		defer b.Abort()
		for _, size := range []int{100, 1000, 300_000} {
			transfer(t, a, b, pattern(3, 5*size), size)
		}
		a.do(func() {
			if l := a.link; l != nil && l.queues != nil && l.device.shared != nil {
				t.Error("the link used what the device lacks")
			}
		})
	})
}

// A peer that learns another stream's keys still cannot use them, and the pool has none.
func TestPeerReachesOnlyItsOwnMemory(t *testing.T) {
	eachDevice(t, func(t *testing.T, device string) {
		victim, _ := connect(t, on(device))
		targets := map[string]streamproto.Remote{}
		victim.do(func() {
			region := must(victim.link.Expose(4096))
			t.Cleanup(func() { victim.do(region.Close) })
			targets["a ring"] = region.Remote
			victim.link.domain.mu.Lock()
			defer victim.link.domain.mu.Unlock()
			targets["the pool"] = streamproto.Remote{Key: victim.link.domain.regions[victim.link.slots[0].block.Slab].Remote().Key}
		})
		for name, target := range targets {
			for _, op := range []verbs.Op{verbs.OpRead, verbs.OpWrite} {
				_, other := connect(t, on(device))
				other.do(func() { other.link.transfer(op, pool.Get(64), 64, target) })
				eventually(t, "the refusal", func() bool { return other.Stats().Failovers > 0 })
				if err := other.Stats().PathErr; !strings.Contains(strings.ToLower(err.Error()), "access") && !strings.Contains(err.Error(), "peer says") {
					t.Errorf("a %v of %s ended in: %v", op, name, err)
				}
			}
		}
	})
}

func TestEverythingIsGivenBack(t *testing.T) {
	descriptors := func() int { entries, _ := os.ReadDir("/proc/self/fd"); return len(entries) }
	quiet := func() bool {
		size, lent := pool.Usage()
		return size == 0 && lent == 0 && openDevices() == 0 && budget.Used() == 0
	}
	eventually(t, "earlier tests' memory", quiet)
	goroutines, files := runtime.NumGoroutine(), descriptors()
	for _, device := range append(testDevices(), TCP) {
		a, b := connect(t, on(device))
		transfer(t, a, b, pattern(4, 2<<20), 1000)
		transfer(t, b, a, pattern(4, 2<<20), 500_000)
		must(a.Write(make([]byte, 50_000))) // b never reads this, nor closes
		check(a.Close())
	}
	eventually(t, "the pool to shrink and devices to close", quiet)
	eventually(t, "goroutines and descriptors to go", func() bool { return runtime.NumGoroutine() <= goroutines && descriptors() <= files })
}
