package lifeline

import (
	"errors"
	"net"
	"time"
)

const (
	// The end with the higher ID dials only if the other has not after this long.
	headStart = 100 * time.Millisecond
	// The pause between dials doubles, until a line has lasted for steadyLine.
	firstPause, failedPause, longestPause = 5 * time.Millisecond, time.Second, 30 * time.Second
	steadyLine                            = 250 * time.Millisecond

	// A peer with no line is asked this often in each KeepAlive.
	asksPerKeepAlive = 40
	// One in doubt is asked in haste. What comes from it during the first
	// staleAsks may have been sent before its end.
	hastyAsks, staleAsks, hastyGap = 24, 8, 25 * time.Millisecond
)

// watcher is the state of a peer's goroutine. It counts ticks and not time, so
// that a pause of our own process is not held against the peer.
type watcher struct {
	*Peer
	pause   time.Duration
	redial  *time.Timer
	dialing chan error // nil unless a dial is under way
	tick    *time.Ticker
	silence time.Duration

	// The peer is in doubt from when TCP says that it has gone until it answers,
	// or has a line again. doubts counts the Asks since, from one.
	doubts int
	// walled is set once TCP has said so falsely, as behind some firewalls. It is
	// not believed again until a line has been steady.
	walled bool
}

func (p *Peer) watch() {
	first := time.Duration(0)
	if p.hub.id > p.route.name.ID {
		first = headStart
	}
	w := watcher{Peer: p, redial: time.NewTimer(first)}
	w.tick = time.NewTicker(w.idleGap())
	defer w.redial.Stop()
	defer w.tick.Stop()
	for p.life.Err() == nil {
		p.hub.mu.Lock()
		l := p.lineLocked()
		p.hub.mu.Unlock()
		if l != nil {
			w.follow(l)
			continue
		}
		select {
		case <-p.life.Done():
		case <-p.changed:
		case <-p.answered:
			w.heard()
		case <-w.redial.C:
			w.startDial()
		case err := <-w.dialing:
			w.endDial(err)
		case <-w.tick.C:
			w.ask()
		}
	}
}

func (w *watcher) idleGap() time.Duration { return w.hub.config.KeepAlive / asksPerKeepAlive }

// follow waits for the end of a line.
func (w *watcher) follow(l *line) {
	began := time.Now()
	w.endDoubt()
	select {
	case <-w.life.Done():
		return
	case <-l.done:
	}
	w.hub.mu.Lock()
	if w.dialled == l {
		w.dialled = nil
	} else if w.accepted == l {
		w.accepted = nil
	}
	w.hub.mu.Unlock()
	if time.Since(began) >= steadyLine {
		w.pause, w.silence, w.walled = 0, 0, false
	}
	switch {
	case errors.Is(l.err, errNotThere):
		w.pause = longestPause
		w.doubt()
	case isHangUp(l.err):
		w.doubt()
	case !errors.Is(l.err, net.ErrClosed): // TCP has given up
		w.silence = w.hub.tcpTimeout()
	}
	w.dialLater(firstPause)
}

func (w *watcher) doubt() {
	if w.walled || w.doubts > 0 {
		return
	}
	select {
	case <-w.answered: // to an earlier Ask
	default:
	}
	w.doubts = 1
	w.tick.Reset(hastyGap)
	w.hub.config.Ask(w.Peer)
}

func (w *watcher) endDoubt() {
	if w.doubts > 0 {
		w.doubts = 0
		w.tick.Reset(w.idleGap())
	}
}

func (w *watcher) heard() {
	w.silence, w.walled = 0, w.walled || w.doubts > 0
	w.endDoubt()
}

func (w *watcher) ask() {
	config := &w.hub.config
	switch silence := config.Ask(w.Peer); {
	case w.doubts == 0:
		if w.silence = min(w.silence+w.idleGap(), silence); w.silence >= config.KeepAlive {
			config.OnSilent(w.Peer, w.silence)
		}
	case silence < time.Duration(w.doubts-staleAsks)*hastyGap:
		w.heard()
	case w.doubts < hastyAsks:
		w.doubts++
	default:
		w.hub.mu.Lock()
		w.dropLocked()
		w.hub.mu.Unlock()
		config.OnEnded(w.Peer)
	}
}

func (w *watcher) dialLater(least time.Duration) {
	w.pause = min(max(2*w.pause, least), longestPause)
	w.redial.Reset(w.pause)
}

func (w *watcher) startDial() {
	if w.dialing != nil || w.route.name.Port == 0 || w.hub.config.NoTCP {
		return
	}
	done := make(chan error, 1)
	w.dialing = done
	w.hub.workers.Go(func() { done <- w.dial() })
}

func (w *watcher) endDial(err error) {
	if w.dialing = nil; err == nil {
		w.redial.Reset(w.pause) // the line may have ended already, and its redial found us busy
		return
	}
	if isRefusal(err) || isHangUp(err) {
		w.doubt()
	}
	w.dialLater(failedPause)
}
