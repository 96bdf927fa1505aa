package stream

// Who does a connection's work:
//
//   - A blocked call waits on the link's CQ itself, since waking another goroutine
//     costs more than a round trip. One call does so at a time; the rest sleep.
//   - Between calls on a busy connection, a timer polls at each tick.
//   - When the connection is idle, or something waits that should not wait for a
//     tick, the CQ is armed, and the device's dispatcher polls it.
//   - One goroutine reads TCP. Writes to it are tried at once, and what the socket
//     will not take goes to a goroutine of its own.
//
// Methods of Conn in this file need c.mu unless they take it.

import (
	"context"
	"log/slog"
	"math/rand/v2"
	"runtime"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/stream/internal/streamproto"
	"github.com/farwire/farwire/verbs"
)

var origin = time.Now()

func now() rdma.Time { return rdma.Time(time.Since(origin)) }

// do runs f under the lock, and then has blocked calls look again.
func (c *Conn) do(f func()) {
	c.mu.Lock()
	defer c.leave()
	f()
	c.wake()
}

func (c *Conn) wake() {
	c.rouse()
	if c.driving && c.link != nil {
		c.link.interrupt()
	}
}

func (c *Conn) rouse() {
	if c.changes++; c.sleepers > 0 {
		c.changed.Broadcast()
	}
}

// flush carries out what the session wants done.
func (c *Conn) flush() {
	c.session.Flush()
	for c.link != nil && c.link.failure != nil {
		// What arrived before the failure may be the last words of a peer that has exited.
		if c.driving {
			c.link.interrupt()
			break
		}
		for c.pollable() && c.collect() > 0 {
		}
		if c.link != nil {
			c.session.LinkFailed(c.link.failure)
		}
		c.session.Flush()
	}
	c.writeLeg()
	c.tendLeg()
	if !c.ticking && c.session.Busy() {
		c.ticking = true
		c.timer.Reset(streamproto.TickInterval)
	}
}

// pollable reports whether the link has a CQ that nobody waits on.
func (c *Conn) pollable() bool { return c.link != nil && c.link.connected && !c.driving }

// poll takes what the link has ready, and reports whether there was anything.
func (c *Conn) poll() bool {
	if !c.pollable() || c.collect() == 0 && c.link.failure == nil {
		return false
	}
	c.flush()
	return true
}

// collect hands the session a batch of completions, and returns how many.
func (c *Conn) collect() int {
	l, done := c.link, completions.Get().(*completionBatch)
	defer completions.Put(done)
	n, err := l.CQ.Poll(done[:])
	if n > 0 || err != nil {
		l.complete(done[:n], err)
		c.rouse()
	}
	return n
}

// watch has the link's next completion noticed.
func (c *Conn) watch() {
	if !c.pollable() || c.link.armed {
		return
	}
	c.link.arm()
	// What is queued already wakes nobody. Whatever follows it does.
	for left := c.link.capacity(); left > 0 && c.poll(); left-- {
	}
}

// wait returns when something may have changed.
func (c *Conn) wait() {
	before := c.changes
	if c.flush(); c.changes != before {
		return
	}
	if c.ticking && c.session.Up() && !c.driving {
		c.drive()
	} else if c.watch(); c.changes == before {
		c.sleepers++
		c.changed.Wait()
		c.sleepers--
	}
}

func (c *Conn) drive() {
	l, done := c.link, completions.Get().(*completionBatch)
	defer completions.Put(done)
	ctx, spin := l.waiting(), c.settings.Spin
	if c.bulk {
		spin *= bulkSpins
	}
	// A reader that took something and answered nothing has probably handed it to
	// another goroutine, which now waits for this processor.
	handedOver := c.unanswered && !c.bulk
	var sending *verbs.QP
	if c.held && !l.traits.Hardware {
		sending = l.QP
	}
	c.driving, c.unanswered = true, false
	c.mu.Unlock()
	if handedOver && spin > 0 {
		runtime.Gosched()
	}
	n, err := l.spinner.wait(ctx, l.CQ, sending, spin, done[:])
	c.mu.Lock()
	c.driving = false
	if ctx.Err() != nil {
		err = nil
	}
	if c.link == l {
		l.complete(done[:n], err)
	}
	c.rouse()
}

// leave releases the lock, and sees that the work goes on without the caller.
func (c *Conn) leave() {
	c.flush()
	if c.session.Backlogged() {
		c.poll()
	}
	if !c.ticking || c.session.Backlogged() {
		c.watch()
	}
	c.mu.Unlock()
}

// notified is called by the dispatcher of l's device.
func (c *Conn) notified(l *link) {
	c.mu.Lock()
	defer c.leave()
	l.armed = false
	c.poll()
	c.rouse() // a sleeper that relied on the notice must watch or drive again
}

func (c *Conn) tick() {
	c.mu.Lock()
	defer c.leave()
	c.ticking = true
	c.poll()
	busy := c.session.Busy()
	c.session.Tick()
	c.checkLeg()
	c.flush()
	if c.session.Err() != nil {
		return
	}
	if busy || c.session.Busy() {
		c.timer.Reset(streamproto.TickInterval)
		return
	}
	// An idle connection keeps nobody inside the device.
	if c.ticking = false; c.driving {
		c.wake()
	}
	if next := min(c.session.Deadline(), c.leg.checkAt); next != rdma.Never {
		c.timer.Reset(next.Sub(now()))
	}
}

// start has a goroutine run job, without the lock, in place of any that waits.
func (c *Conn) start(job func()) {
	if c.job = job; c.working {
		return
	}
	c.working = true
	go func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		for c.job != nil {
			job := c.job
			c.job = nil
			c.mu.Unlock()
			job()
			c.mu.Lock()
		}
		c.working = false
	}()
}

// host is a Conn as its session sees it.
type host Conn

func (*host) Now() rdma.Time                           { return now() }
func (*host) Jitter(limit time.Duration) time.Duration { return rand.N(limit) }

func (h *host) Offer(candidate int) streamproto.Link {
	c := (*Conn)(h)
	l := c.newLink(c.candidates()[candidate])
	c.start(l.offer)
	return l
}

func (h *host) Answer(offer []byte) streamproto.Link { return (*Conn)(h).answerOffer(offer) }

func (h *host) PathChanged(cause error) {
	c := (*Conn)(h)
	level, message, detail := slog.LevelInfo, "lost the RDMA path", slog.Any("cause", cause)
	switch {
	case cause == nil:
		message, detail = "on an RDMA path", slog.String("path", c.link.name)
		if c.session.Counters.Returns == 0 {
			level = slog.LevelDebug
		}
	case !c.session.Up():
		level, message = slog.LevelDebug, "cannot use an RDMA path"
	}
	c.settings.Logger.LogAttrs(context.Background(), level, message, slog.Any("peer", c.RemoteAddr()), detail)
	c.rouse()
}
