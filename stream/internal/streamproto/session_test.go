package streamproto

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/test/testenv"
)

func agreeOn(w Wishes) [2]*Terms {
	w.Window = testWindow
	terms, errs := shake(w, w)
	return must(terms, errors.Join(errs[:]...))
}

var variants = map[string]Wishes{"plain": {}, "keyed": {Key: testKey}, "no fallback": {NoFallback: true}}

func eachVariant(t *testing.T, test func(t *testing.T, seed uint64, terms [2]*Terms)) {
	for name, wishes := range variants {
		t.Run(name, func(t *testing.T) { test(t, testenv.Seed(t), agreeOn(wishes)) })
	}
}

// mixed uses every way to move data, and goes round the window.
func mixed() []int { return []int{1, 300, 2000, 20_000, 50, 5000, 5000, 40_000, 700, 9000, 1} }

// faults each cut the link in their own way, and return how to heal it.
var faults = map[string]func(e *end) (heal func()){
	"silence": func(e *end) func() {
		e.mute, e.peer.mute = true, true
		return func() { e.mute, e.peer.mute = false, false }
	},
	"silence one way": func(e *end) func() {
		e.mute = true
		return func() { e.mute = false }
	},
	"queue pair error": func(e *end) func() {
		if e.fake != nil {
			e.fake.failure, e.fake.broken = errFake, true
		}
		return func() {}
	},
	"a new TCP connection": func(e *end) func() {
		e.world.rejoin()
		return func() {}
	},
	"drain": func(e *end) func() {
		e.SetDrained(true)
		return func() { e.SetDrained(false) }
	},
}

func TestCutAtEveryStep(t *testing.T) {
	eachVariant(t, func(t *testing.T, seed uint64, terms [2]*Terms) {
		// The first writes race the making of the link, and the rest follow it.
		begin := func() (*world, func() bool) {
			w, more := newWorld(t, seed, terms), true
			w.ends[0].writes, w.ends[1].writes = []int{10, 3000}, []int{3000, 10}
			return w, func() bool {
				if more && w.up() {
					w.ends[0].writes, w.ends[1].writes = append(w.ends[0].writes, mixed()...), append(w.ends[1].writes, mixed()...)
					more = false
				}
				return !more && w.delivered()
			}
		}
		whole, done := begin()
		whole.runUntil("delivery", done)
		steps := whole.steps
		if whole.finish(); whole.ends[0].Counters.Failovers > 0 || slices.ContainsFunc(whole.ends[:], func(e *end) bool {
			return e.Counters.Sends == 0 || e.Counters.Writes == 0
		}) {
			whole.fatalf("the run without a cut must use every way, and keep its link")
		}
		for step := 0; step < steps; step++ {
			for name, fault := range faults {
				for side := range 2 {
					if testenv.Race && (step+side)%16 != 0 {
						continue // there is nothing here for the detector to find
					}
					w, done := begin()
					w.name += fmt.Sprintf(", %s at end %d after step %d", name, side, step)
					w.runUntil("the cut", func() bool { return done() || w.steps == step })
					heal := fault(w.ends[side])
					if terms[0].NoFallback {
						w.runFor(2 * time.Second)
					} else {
						w.runUntil("delivery during the cut", w.delivered)
					}
					heal()
					w.ends[0].writes, w.ends[1].writes = append(w.ends[0].writes, 1), append(w.ends[1].writes, 1)
					w.runUntil("the return", func() bool { return done() && w.up() })
					w.finish()
				}
			}
		}
		t.Logf("cut at each of %d steps", steps)
	})
}

func TestRandomFaultsAndDamage(t *testing.T) {
	names := []string{"silence", "silence one way", "queue pair error", "drain", "a new TCP connection"}
	eachVariant(t, func(t *testing.T, seed uint64, terms [2]*Terms) {
		var total Counters
		for run := range uint64(100) {
			w := newWorld(t, seed<<16+run, terms)
			w.linkDamage, w.tcpDamage = []int{0, 200, 30}[run%3], []int{0, 100, 12}[run/3%3]
			for range 8 {
				for _, e := range w.ends {
					for range w.random.IntN(12) {
						e.writes = append(e.writes, 1+w.random.IntN(1<<w.random.IntN(16)))
					}
				}
				e := w.ends[w.random.IntN(2)]
				e.stopped = w.random.IntN(4) == 0
				until := w.steps + w.random.IntN(200)
				for w.steps < until && w.step() {
				}
				heal := faults[names[w.random.IntN(len(names))]](e)
				w.runFor(time.Duration(w.random.IntN(400)) * time.Millisecond)
				heal()
				e.stopped = false
				w.runUntil("the return", func() bool { return w.random.IntN(500) == 0 || w.up() })
			}
			w.finish()
			for _, e := range w.ends {
				n := e.Counters
				total.Damaged, total.Returns, total.BytesByTCP = total.Damaged+n.Damaged, total.Returns+n.Returns, total.BytesByTCP+n.BytesByTCP
			}
		}
		if total.Damaged < 100 || total.Returns < 100 || (total.BytesByTCP == 0) != terms[0].NoFallback {
			t.Errorf("the runs missed their aim: %+v", total)
		}
	})
}

func upWorld(t *testing.T, wishes Wishes) (w *world, dialer, listener *end) {
	w = newWorld(t, testenv.Seed(t), agreeOn(wishes))
	w.runUntil("a link", w.up)
	return w, w.ends[0], w.ends[1]
}

func TestFailoverIsPrompt(t *testing.T) {
	w, a, _ := upWorld(t, Wishes{})
	faults["silence"](a)
	cut := w.now
	a.writes = []int{100}
	w.runUntil("delivery", func() bool { return a.peer.read == 100 })
	if took := w.now.Sub(cut); took > 200*time.Millisecond {
		t.Errorf("data flowed again after %v", took)
	}
	w.finish()
}

func TestSleepingPeerKeepsItsLink(t *testing.T) {
	w, a, b := upWorld(t, Wishes{})
	b.asleep, a.writes = true, mixed()
	w.runFor(time.Minute)
	b.asleep = false
	if w.finish(); a.Counters.Failovers > 0 {
		t.Errorf("%+v", a.Counters)
	}
}

func TestIdleSessionFreesRegionsAndStopsTicking(t *testing.T) {
	w, a, b := upWorld(t, Wishes{})
	for range 2 {
		a.writes, b.writes, b.stopped = []int{2000, 20_000, 3000}, mixed(), true
		w.runUntil("a ring at each end", func() bool { return w.regions == 2 })
		if w.runFor(time.Minute); w.regions > 0 || w.advance(rdma.Never) {
			w.fatalf("%d regions are left, or a timer", w.regions)
		}
		b.stopped = false
		w.runUntil("delivery", w.delivered)
	}
	w.finish()
}

func TestReturnsBackOffAndSpreadOut(t *testing.T) {
	returns := map[time.Duration]bool{}
	for seed := range uint64(20) {
		w := newWorld(t, seed, agreeOn(Wishes{}))
		a := w.ends[0]
		heal := faults["silence"](a)
		if w.runFor(time.Minute); a.path.epoch < 5 || a.path.epoch > 13 {
			w.fatalf("an idle stream made %d attempts in a minute", a.path.epoch)
		}
		for range 5 {
			a.writes = []int{1}
			w.runFor(time.Second)
		}
		heal()
		a.writes = []int{1}
		healed := w.now
		if w.runUntil("the return", w.up); w.now.Sub(healed) > 2*busyBackoff*a.config.Backoff {
			w.fatalf("a stream in use took %v to return", w.now.Sub(healed))
		}
		returns[time.Duration(w.now)] = true
		w.finish()
	}
	if len(returns) < 15 {
		t.Errorf("20 streams returned at %d moments", len(returns))
	}
}

func wantCut(w *world, e *end, kind error) {
	w.t.Helper()
	w.runUntil("the error", func() bool { return e.Err() != nil })
	if err := e.ReadErr(); !errors.Is(err, ErrCut) || !errors.Is(err, kind) || errors.Is(err, io.EOF) || e.Failure() == nil {
		w.fatalf("the reader gets %v", err)
	}
	e.peer.Abort()
	w.checkFreed()
}

func TestLinkOutlivesTCP(t *testing.T) {
	w, a, b := upWorld(t, Wishes{})
	w.tcpCut = true
	for _, e := range w.ends {
		e.ControlLost(errFake)
	}
	w.runFor(2 * time.Minute)
	a.writes, b.writes = mixed(), mixed()
	w.runUntil("delivery", w.delivered)
	faults["silence"](a)
	wantCut(w, a, errFake)
}

func TestOnlyASilentTCPLeavesTimeForAPausedPeer(t *testing.T) {
	w, a, b := upWorld(t, Wishes{})
	w.tcpCut, b.asleep = true, true
	a.ControlTimedOut(errFake)
	w.runFor(2 * time.Second)
	b.asleep, a.writes = false, mixed()
	w.runUntil("delivery", w.delivered)
	faults["silence"](a)
	wantCut(w, a, errFake)

	w, a, b = upWorld(t, Wishes{})
	w.tcpCut, b.asleep = true, true
	a.ControlLost(errFake)
	if w.runFor(time.Second); a.Err() == nil {
		w.fatalf("the stream outlived its peer")
	}
	wantCut(w, a, errFake)
}

func TestRegistrationFails(t *testing.T) {
	w, a, b := upWorld(t, Wishes{})
	b.noMemory, a.writes = true, mixed()
	if w.runUntil("delivery", w.delivered); a.Counters.BytesByTCP == 0 {
		w.fatalf("the stream did not fall back")
	}
	w.finish()
}

func TestNoFallbackRunsOutOfPatience(t *testing.T) {
	w, a, _ := upWorld(t, Wishes{NoFallback: true})
	faults["silence"](a)
	a.writes = []int{100}
	w.runUntil("an error", func() bool { return a.Err() != nil || a.peer.Err() != nil })
	wantCut(w, w.ends[slices.IndexFunc(w.ends[:], func(e *end) bool { return e.Err() != nil })], ErrNoPath)
}

func TestCloseReportsWhatIsUndelivered(t *testing.T) {
	for _, size := range []int{0, 100} {
		w, a, b := upWorld(t, Wishes{})
		b.asleep = true
		if size > 0 {
			a.writes = []int{size}
			a.write()
		}
		a.Close()
		began := w.now
		w.runUntil("the close", func() bool { return a.Err() != nil })
		if lingered := w.now.Sub(began) > time.Second; lingered != (size > 0) || errors.Is(a.CloseErr(), ErrCut) != (size > 0) {
			w.fatalf("Close gave %v after %v", a.CloseErr(), w.now.Sub(began))
		}
		b.asleep = false
		w.runUntil("the news", func() bool { return b.Err() != nil })
		// The data and its end may yet overtake the news of the abort.
		if clean := errors.Is(b.ReadErr(), io.EOF); clean && b.read+b.Buffered() != size || !clean && size == 0 {
			w.fatalf("the peer reads %v", b.ReadErr())
		}
		w.checkFreed()
	}
}

func TestLastingDamageEndsTheStream(t *testing.T) {
	w, a, b := upWorld(t, Wishes{})
	a.writes = []int{100}
	a.write()
	a.Flush()
	a.tx.segments.Front().block.Bytes[0]++
	a.fake.failure, a.fake.broken = errFake, true
	if wantCut(w, b, ErrCut); b.read > 0 {
		t.Error("damage was delivered")
	}
}

func TestKeyHidesDataOnEveryCarrier(t *testing.T) {
	w, a, _ := upWorld(t, Wishes{Key: testKey})
	for _, drained := range []bool{false, true} {
		a.SetDrained(drained)
		for _, size := range []int{100, 3000, 12_000} {
			secret := testData[a.written:][:32]
			a.writes = []int{size}
			w.runUntil("delivery", func() bool {
				seen := [][]byte{a.wire}
				for _, e := range w.ends {
					if e.fake != nil {
						for _, m := range e.fake.received {
							seen = append(seen, m.frame)
						}
						for _, r := range e.fake.regions {
							seen = append(seen, r.Bytes)
						}
					}
				}
				if bytes.Contains(bytes.Join(seen, nil), secret) {
					w.fatalf("a write of %d bytes can be seen", size)
				}
				return w.delivered()
			})
		}
	}
	w.finish()
}

func TestNoFallbackDialOutlastsOneSilence(t *testing.T) {
	for silence, wantUp := range map[time.Duration]bool{time.Second: true, 5 * time.Second: false} {
		w := newWorld(t, testenv.Seed(t), agreeOn(Wishes{NoFallback: true}))
		dialer := w.ends[0]
		heal := faults["silence"](dialer)
		w.runUntil("a verdict", func() bool { return dialer.Settled() || w.now.Sub(0) >= silence })
		heal()
		if w.runUntil("the end of the dial", dialer.Settled); dialer.Up() != wantUp {
			w.fatalf("after %v of silence, the link is up: %v", silence, dialer.Up())
		}
		w.runUntil("a link", w.up)
		w.finish()
	}
}
