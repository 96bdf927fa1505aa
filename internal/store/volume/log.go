package volume

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/command"
	"github.com/farwire/farwire/internal/store/peers"
	"github.com/farwire/farwire/internal/store/slot"
	"github.com/farwire/farwire/internal/store/wait"
)

// One append is in flight, and changes gather behind it to share a sync.
// More are, when there is enough to fill them.
const maxFlying = 4

// log appends a volume's changes. Its goroutine alone uses the last group of fields.
type log struct {
	v    *Volume
	wake wait.Signal

	// Under the volume's lock.
	fresh, upkeep queue[change] // upkeep goes first, and goes on when disks are full
	waiting       int           // blocks in both
	next          slot.Place    // all before it is in the index
	unsaved       int           // changes since the last checkpoint
	userChanges   int64         // ever
	open          openExtent
	seals         []chan struct{} // each is closed when the open extent has been sealed
	starved       bool            // fresh data waits for room
	low           bool            // the disks were down to their reserves, when last heard from
	pressed       bool            // a checkpoint is due, however little has changed
	stopped       bool
	gathering     gatherer

	flying   queue[*batch]
	spare    []*batch
	returned chan *batch
	done     finished
	turn     bool
	trouble  error // why the last attempt failed
	failures int   // in a row
	*placer
}

// openExtent is zero if there is none.
type openExtent struct {
	id                  slot.ExtentID
	replicas            []slot.DiskID
	acknowledged, limit int
	sent                int
	broken              bool // it takes no more appends
	low                 bool // it takes no fresh data
}

func newLog(v *Volume) *log {
	return &log{v: v, wake: wait.NewSignal(), returned: make(chan *batch, maxFlying), placer: newPlacer(v)}
}

func (l *log) queueFor(c change) *queue[change] {
	if c.fresh {
		return &l.fresh
	}
	return &l.upkeep
}

func (l *log) queueLocked(c change) {
	c.request.Parts++
	l.waiting += len(c.data) / block.Size
	if c.kind == slot.Page {
		l.upkeep.pushFront(c) // on full disks, the trims there wait for it
	} else {
		l.queueFor(c).push(c)
	}
}

type waiter chan struct{}

func (w waiter) Complete([]*block.Request) { close(w) }

// commit logs changes and waits for them.
func (l *log) commit(changes ...change) error {
	done := make(waiter)
	r := &block.Request{Sink: done}
	l.v.mu.Lock()
	if l.stopped {
		l.v.mu.Unlock()
		return l.v.Err()
	}
	for _, c := range changes {
		c.request = r
		l.queueLocked(c)
	}
	l.v.mu.Unlock()
	l.wake.Raise()
	<-done
	return r.Err
}

// seal waits until whatever extent is open now has been sealed.
func (l *log) seal(ctx context.Context) error {
	sealed := make(chan struct{})
	l.v.mu.Lock()
	l.seals = append(l.seals, sealed)
	l.v.mu.Unlock()
	l.wake.Raise()
	ctx, cancel := context.WithTimeoutCause(ctx, l.v.Timeout, l.v.gaveUp(errors.New("the log cannot be sealed")))
	defer cancel()
	select {
	case <-sealed:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (l *log) run() {
	v := l.v
	for v.ctx.Err() == nil {
		v.mu.Lock()
		l.landLocked()
		var own *batch
		held := l.holdsLocked()
		if !held {
			own = l.launchLocked()
		}
		stuck := !held && l.flying.len() == 0 && (l.fresh.len()+l.upkeep.len()+len(l.seals) > 0 || l.open.broken)
		v.mu.Unlock()
		v.complete(&l.done)
		if own != nil {
			v.send(own)
			own.returned = true
			continue
		}
		if stuck {
			l.advance()
			continue
		}
		select {
		case b := <-l.returned:
			b.returned = true
		case <-l.wake:
		case <-v.ctx.Done():
		}
	}
	for slices.ContainsFunc(l.flying.all(), func(b *batch) bool { return !b.returned }) {
		(<-l.returned).returned = true
	}
	v.mu.Lock()
	l.landLocked()
	l.stopped = true
	l.gathering.stop()
	l.failLocked(func(change) error { return v.Err() })
	v.mu.Unlock()
	v.complete(&l.done)
}

// landLocked applies batches in order. From one that failed, all go back in
// the queues for the next extent, once none is in flight.
func (l *log) landLocked() {
	for l.flying.len() > 0 && (*l.flying.front()).returned && (*l.flying.front()).err == nil {
		b := *l.flying.front()
		l.applyLocked(b)
		l.open.acknowledged += b.slots()
		if b.low && !l.open.low {
			// Trims and pages get an extent of their own, which is cheap to free.
			l.open.low, l.open.limit, l.low = true, l.open.sent, true
		}
		l.failures = 0
		l.flying.pop()
		l.gathering.landed(len(b.changes)+l.fresh.len(), time.Since(b.launched))
		l.spare = append(l.spare, b)
		l.v.tidier.wakeIfDueLocked()
	}
	rest := l.flying.all()
	l.open.broken = l.open.broken || slices.ContainsFunc(rest, func(b *batch) bool { return b.returned && b.err != nil })
	if len(rest) == 0 || slices.ContainsFunc(rest, func(b *batch) bool { return !b.returned }) {
		return
	}
	l.setBack(rest[0].err)
	for _, b := range slices.Backward(rest) {
		for _, c := range slices.Backward(b.changes) {
			l.waiting += len(c.data) / block.Size
			l.queueFor(c).pushFront(c)
		}
	}
	if peers.Is(rest[0].err, command.Full) {
		l.makeRoomLocked()
	}
	l.spare, l.flying = append(l.spare, rest...), queue[*batch]{}
}

// makeRoomLocked lets what can free space have the last of a disk's room.
func (l *log) makeRoomLocked() {
	l.low, l.pressed = true, true
	l.v.tidier.wake.Raise()
	l.upkeep.promote(func(c change) bool { return c.kind == slot.Page })
	if len(l.open.replicas) <= l.leastCopies() {
		// Moved blocks would hold up the trims in their batch.
		l.failLocked(func(c change) error {
			if c.kind == slot.Data && !c.fresh {
				return block.ErrNoSpace
			}
			return nil
		})
	}
}

// holdsLocked reports whether the next append waits for more changes.
func (l *log) holdsLocked() bool {
	if l.flying.len()+l.upkeep.len()+len(l.seals) > 0 || l.waiting >= fullCall || l.open.broken {
		l.gathering.stop()
	}
	return l.gathering.holds(l.fresh.len(), l.wake.Raise)
}

// keepsHoldingLocked reports whether waking the log would be in vain.
func (l *log) keepsHoldingLocked() bool {
	return l.gathering.holding && l.fresh.len() < l.gathering.expected && l.waiting < fullCall && l.upkeep.len() == 0
}

// launchLocked starts what batches it may. It returns one that is small and
// alone, for the caller to send: handing it over would cost two wake-ups.
func (l *log) launchLocked() *batch {
	for o := &l.open; o.sent < o.limit && !o.broken && len(l.seals) == 0; {
		if l.upkeep.len() == 0 && (l.fresh.len() == 0 || o.low) ||
			l.flying.len() == maxFlying || l.flying.len() > 0 && l.waiting < fullCall {
			break
		}
		if len(l.spare) == 0 {
			l.spare = append(l.spare, new(batch))
		}
		b := l.spare[len(l.spare)-1]
		l.spare = l.spare[:len(l.spare)-1]
		clear(b.changes)
		b.changes, b.blocks, b.trims, b.low, b.err = b.changes[:0], 0, 0, false, nil
		b.at, b.acknowledged, b.replicas = slot.At(o.id, o.sent), o.acknowledged, o.replicas

		limit := min(slot.PerCall, o.limit-o.sent)
		first, second := &l.upkeep, &l.fresh
		// The queues take turns to go first, so that neither starves.
		if l.turn = !l.turn; l.turn && !o.low {
			first, second = second, first
		}
		if l.fillLocked(b, first, limit) && !o.low {
			l.fillLocked(b, second, limit)
		}
		o.sent += b.slots()
		b.returned, b.launched = false, time.Now()
		l.flying.push(b)
		if l.flying.len() == 1 && b.slots() < fullCall {
			return b
		}
		l.v.running.Go(func() {
			l.v.send(b)
			l.returned <- b
		})
	}
	return nil
}

// failLocked ends the queued changes for which cause gives an error.
func (l *log) failLocked(cause func(change) error) {
	unwanted := func(c change) bool {
		err := cause(c)
		if err != nil {
			l.waiting -= len(c.data) / block.Size
			l.done.note(c.request, err)
		}
		return err != nil
	}
	l.fresh.drop(unwanted)
	l.upkeep.drop(unwanted)
}

// setBack notes a failure, and reports it unless it is more of the same.
func (l *log) setBack(err error) {
	if l.v.Err() == nil && (l.failures == 0 || err.Error() != l.trouble.Error()) {
		l.v.Logger.Warn("writing is held up", "cause", err)
	}
	l.trouble, l.failures = err, l.failures+1
	l.shun(err)
}

// expire fails the changes that have waited too long, and pauses between failures.
func (l *log) expire() {
	if l.failures == 0 {
		return
	}
	now := time.Now()
	l.v.mu.Lock()
	l.failLocked(func(c change) error {
		if now.After(c.deadline) {
			return l.v.gaveUp(l.trouble)
		}
		return nil
	})
	l.v.mu.Unlock()
	if len(l.done) > 0 {
		l.v.Logger.Error("writes have failed", "count", len(l.done), "cause", l.done[0].Err)
	}
	l.v.complete(&l.done)
	wait.For(l.v.ctx, min(time.Duration(l.failures-1)*retryPause/2, 5*retryPause))
}
