package streamproto

import (
	"errors"
	"io"
	"testing"
	"time"

	"github.com/farwire/farwire/test/testenv"
)

// eachEnding writes on seeded schedules, with and without a link, and then has end go on.
func eachEnding(t *testing.T, end func(w *world, writer *end)) {
	eachVariant(t, func(t *testing.T, seed uint64, terms [2]*Terms) {
		for run := range uint64(60) {
			w := newWorld(t, seed<<16+run, terms)
			e := w.ends[run%2]
			if run%3 > 0 {
				w.runUntil("a link", w.up)
			}
			e.writes, e.peer.stopped = mixed()[:1+w.random.IntN(len(mixed()))], run%5 == 0
			w.runUntil("the writes", func() bool { return len(e.writes) == 0 })
			end(w, e)
			w.runUntil("the news", func() bool { return e.peer.Err() != nil })
			if got, err := e.peer.read+e.peer.Buffered(), e.peer.ReadErr(); got != e.written || !errors.Is(err, ErrCut) {
				w.fatalf("the peer has %d bytes of %d, and then %v", got, e.written, err)
			}
			w.checkFreed()
		}
	})
}

func (e *end) exit() { e.dead, e.asleep, e.mute = true, true, true }

func TestWhatHasDepartedOutlivesItsWriter(t *testing.T) {
	eachEnding(t, func(w *world, e *end) {
		w.runUntil("the departure", e.Departed)
		e.exit()
		w.patient = true
	})
}

func TestAbortFollowsTheData(t *testing.T) {
	eachEnding(t, func(w *world, e *end) {
		e.Abort()
		if e.Flush(); !errors.Is(e.Failure(), ErrCut) {
			w.fatalf("after Abort the failure is %v", e.Failure())
		}
	})
}

func TestWriteToASleepingPeerDepartsByTCP(t *testing.T) {
	w, a, b := upWorld(t, Wishes{})
	b.asleep, a.writes = true, []int{30_000} // it needs a ring, which only the peer's program can make
	w.runUntil("the departure", func() bool { return len(a.writes) == 0 && a.Departed() })
	if w.now.Sub(0) > time.Second || !a.Up() {
		w.fatalf("it took too long, or cost the link")
	}
	a.exit()
	b.asleep = false
	if w.runUntil("the news", func() bool { return b.Err() != nil }); b.read+b.Buffered() != a.written {
		w.fatalf("the peer has %d bytes", b.read+b.Buffered())
	}
	w.checkFreed()
}

func TestRejoinedStreamHasItsFallbackAgain(t *testing.T) {
	w, a, b := upWorld(t, Wishes{})
	w.tcpCut = true
	if a.ControlLost(errFake); a.WantsRejoin() {
		w.fatalf("it would dial a peer that may be dead")
	}
	w.runUntil("a wish to rejoin", func() bool { return a.WantsRejoin() && b.DoorWanted() })
	b.SetDoor(7)
	b.Flush()
	w.runUntil("the door", func() bool { return a.Door() == 7 })
	w.rejoin()
	faults["silence"](a)
	a.writes, b.writes = mixed(), mixed()
	w.finish()
}

func TestSilentTCPLeavesTimeToRejoin(t *testing.T) {
	for wait, lives := range map[time.Duration]bool{4 * time.Second: true, 6 * time.Second: false} {
		w := newWorld(t, testenv.Seed(t), agreeOn(Wishes{NoLinks: true}))
		w.tcpCut = true
		for _, e := range w.ends {
			e.writes = mixed()
			e.ControlTimedOut(errFake)
		}
		if w.runFor(wait); w.ends[0].WantsRejoin() != lives || (w.ends[1].Err() == nil) != lives {
			w.fatalf("after %v", wait)
		}
		if lives {
			w.rejoin()
			w.finish()
		}
		w.checkFreed()
	}
}

func TestNoFallbackResumesWithinASecond(t *testing.T) {
	w, a, b := upWorld(t, Wishes{NoFallback: true})
	heal := faults["silence"](a)
	a.writes = []int{100}
	w.runFor(20 * time.Second)
	heal()
	if w.runFor(time.Second); b.read != 100 {
		w.fatalf("the data has not come")
	}
	w.finish()
}

func TestNoFallbackWaitsForASleepingPeer(t *testing.T) {
	for side := range 2 {
		w, a, _ := upWorld(t, Wishes{NoFallback: true})
		faults["queue pair error"](a)
		w.runUntil("the loss", func() bool { return !w.ends[0].Up() && !w.ends[1].Up() })
		w.ends[side].asleep, a.writes = true, mixed()
		w.runFor(5 * time.Minute)
		w.ends[side].asleep = false
		w.runUntil("a link", w.up)
		w.finish()
	}
}

func TestOnlyItsOwnDiallerRejoinsAStream(t *testing.T) {
	for _, wishes := range []Wishes{{}, {Key: testKey}} {
		terms, other := agreeOn(wishes), agreeOn(wishes)
		impostor := *other[0]
		impostor.ID = terms[0].ID
		wishes.Window, wishes.Find = MinWindow, func(id ID) *Terms { return map[ID]*Terms{terms[1].ID: terms[1]}[id] }
		for dialer, welcome := range map[*Terms]bool{terms[0]: true, other[0]: false, &impostor: false} {
			var found *Terms
			var dialErr, acceptErr error
			converse(func(peer io.ReadWriter) {
				var confirmation []byte
				if confirmation, dialErr = Rejoin(peer, dialer, 3); dialErr != nil {
					confirmation = make([]byte, macSize)
				}
				_, _ = peer.Write(confirmation)
			}, func(peer io.ReadWriter) { found, acceptErr = Accept(peer, wishes) })
			if (dialErr == nil) != welcome || (acceptErr == nil) != welcome || welcome && (found.ID != terms[1].ID || found.Attempt != 3) {
				t.Errorf("welcome: %v; got %v and %v", welcome, dialErr, acceptErr)
			}
		}
	}
}
