package streamproto

import (
	"testing"
	"time"

	"github.com/farwire/farwire/test/testenv"
)

// A reader that lags leaves part of a segment unread just ahead of where the sender Writes.
func TestRingKeepsWhatIsPartlyRead(t *testing.T) {
	for run := range uint64(4) {
		w := newWorld(t, testenv.Seed(t)<<16+run, agreeOn(Wishes{}))
		w.runUntil("a link", w.up)
		e := w.ends[run%2]
		for range 60 {
			e.writes = append(e.writes, 1+w.random.IntN(100_000))
		}
		for e.peer.stopped = true; len(e.writes) > 0; e.peer.stopped = true {
			w.runFor(2 * TickInterval)
			e.peer.stopped = false
			e.peer.readSome()
			e.peer.Flush()
		}
		e.peer.stopped = false
		w.finish()
	}
}

func TestWindowGrowsWithUseAndIsYieldedWhenIdle(t *testing.T) {
	w, a, b := upWorld(t, Wishes{})
	for range 2 {
		a.writes = []int{100, 3000, 20_000}
		if w.runUntil("delivery", w.delivered); b.rx.window() != MinWindow || b.config.Budget.Used() != 0 || len(b.link.ring.Bytes) > 3*MinWindow {
			w.fatalf("a little data made a window of %d", b.rx.window())
		}
		a.writes, b.stopped = []int{testWindow}, true
		w.runUntil("a full window", func() bool { return b.Buffered() >= testWindow })
		b.stopped = false
		w.runUntil("delivery", w.delivered)
		w.runFor(5 * time.Second)
		receives := int64(b.link.receives-FirstCredits) * FrameSize
		if b.rx.window() != MinWindow || b.config.Budget.Used() != receives || a.tx.keep != MinWindow || w.regions > 0 {
			w.fatalf("an idle stream keeps a window of %d, and %d of the budget", b.rx.window(), b.config.Budget.Used())
		}
	}
	w.finish()
}

func TestBudgetGoesToStreamsThatAreRead(t *testing.T) {
	w, a, b := upWorld(t, Wishes{})
	b.config.Budget.SetLimit(3 * testWindow)
	a.writes, b.stopped = []int{2 << 20}, true
	if w.runFor(time.Second); b.Buffered() >= testWindow || b.config.Budget.Used() > 3*testWindow/8 {
		w.fatalf("a stalled reader holds %d bytes", b.Buffered())
	}
	b.stopped = false
	w.runUntil("growth", func() bool { return b.rx.window() == testWindow })
	b.config.Budget.SetLimit(0)
	for range 8 {
		a.writes = append(a.writes, testWindow)
		w.runFor(sweepInterval)
	}
	if w.runUntil("delivery", w.delivered); b.rx.window() != MinWindow {
		w.fatalf("with no budget left, the window is still %d", b.rx.window())
	}
	w.finish()
}

func TestCreditsGrowForManySmallWrites(t *testing.T) {
	w, a, b := upWorld(t, Wishes{})
	for range 3 {
		for range 100 {
			a.writes = append(a.writes, 10)
		}
		for a.write() {
		}
		a.Flush()
		w.runUntil("delivery", w.delivered)
	}
	if b.link.receives != 64 || a.link.peerReceives != 64 || a.link.receives != FirstCredits {
		w.fatalf("the reader has %d receives and the writer %d", b.link.receives, a.link.receives)
	}
	w.finish()
}
