package volume

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/slot"
	"github.com/farwire/farwire/internal/store/wait"
)

const (
	tidyEvery = time.Second     // while there is activity; an idle volume has no timer
	idleAfter = 2 * time.Second // without a change from the user
	// On low disks, the log since a checkpoint is kept to this part of an extent.
	lowLog = 64
)

// tidier makes checkpoints and snapshots and collects garbage, one at a time.
type tidier struct {
	v     *Volume
	wake  wait.Signal
	tasks chan func()

	// Under the volume's lock.
	asleep   bool // it has no timer
	progress progress
	stuck    map[slot.ExtentID]bool // hold a block that cannot be read

	collected atomic.Int64 // when garbage was last let go, in nanoseconds from born
	born      time.Time
	cramped   atomic.Bool // the last round had no room to move blocks

	gaining     bool  // the last step collected something
	uncommitted bool  // the last checkpoint failed
	changes     int64 // the user's, when last counted
	changedAt   time.Time
	complaint   string
}

func newTidier(v *Volume) *tidier {
	return &tidier{v: v, wake: wait.NewSignal(), tasks: make(chan func()), born: time.Now(), changedAt: time.Now(), stuck: map[slot.ExtentID]bool{}}
}

// dueLocked bounds what an attach must replay, and what trims take of the reserves.
func (t *tidier) dueLocked() bool {
	l := t.v.log
	return l.unsaved >= t.v.ExtentSlots || l.pressed || l.open.low && l.unsaved >= max(l.open.limit/lowLog, tinyExtent)
}

func (t *tidier) changedLocked() bool {
	return t.v.log.unsaved > 0 || t.v.index.Dirty() || t.uncommitted
}

func (t *tidier) wakeIfDueLocked() {
	if t.asleep || t.dueLocked() {
		t.asleep = false
		t.wake.Raise()
	}
}

func (t *tidier) run() {
	v := t.v
	var tick <-chan time.Time
	for {
		ticked := false
		select {
		case <-t.wake:
		case <-tick:
			ticked, tick = true, nil
		case task := <-t.tasks:
			task()
		case <-v.ctx.Done():
			return
		}
		settled, err := t.step(ticked)
		t.report(err)
		v.mu.Lock()
		t.asleep = settled && err == nil && !t.changedLocked()
		if !t.asleep && tick == nil {
			tick = time.After(tidyEvery)
		}
		v.mu.Unlock()
		if err != nil {
			wait.For(v.ctx, retryPause)
		}
	}
}

func (t *tidier) report(err error) {
	if errors.Is(err, meta.ErrFenced) {
		t.v.fail(err)
	}
	if err == nil {
		t.complaint = ""
	} else if t.v.Err() == nil && err.Error() != t.complaint {
		t.complaint = err.Error()
		t.v.Logger.Warn("cannot tidy up yet", "cause", err)
	}
}

// do runs a task between steps. If ctx ends first, the task is not waited for.
func (t *tidier) do(ctx context.Context, task func() error) error {
	result := make(chan error, 1)
	for tasks := t.tasks; ; {
		select {
		case tasks <- func() { result <- task() }:
			tasks = nil
		case err := <-result:
			return err
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-t.v.ctx.Done():
			return t.v.Err()
		}
	}
}

// step does what is urgent and, at a tick, the rest. It reports whether nothing is left.
func (t *tidier) step(ticked bool) (settled bool, err error) {
	v := t.v
	v.mu.Lock()
	if v.log.userChanges != t.changes {
		t.changes, t.changedAt, t.progress = v.log.userChanges, time.Now(), progress{}
	}
	due, starved, low, open := t.dueLocked(), v.log.starved, v.log.low, v.log.open
	v.log.pressed = false
	v.mu.Unlock()
	idle := time.Since(t.changedAt) >= idleAfter
	if asked := t.askedSnapshots(); due || len(asked) > 0 {
		if err := t.checkpoint(asked); err != nil {
			return false, err
		}
	}
	if urgent := starved || due || low && t.gaining; !ticked && !urgent {
		return false, nil
	}
	if ticked && t.misplaced(open, idle) {
		if err := v.log.seal(v.ctx); err != nil {
			return false, err
		}
	}
	policy := whileBusy
	switch {
	case starved, low && idle:
		policy = whileFull
	case low:
		policy = whileLow
	case idle:
		policy = whileIdle
	}
	collected, err := t.collect(policy)
	if t.gaining = collected && err == nil; t.gaining {
		t.wake.Raise()
	}
	if err != nil || collected || !idle {
		return false, err
	}
	return ticked && !t.cramped.Load(), t.checkpoint(nil)
}

// misplaced reports whether the open extent should be sealed: so that the nodes
// can restore its copies, or that the next can have more.
func (t *tidier) misplaced(o openExtent, idle bool) (misplaced bool) {
	v := t.v
	var running []slot.DiskID
	v.db.View(func(s *meta.State) {
		misplaced = s.Domains(func(d meta.Disk) bool { return s.Live[d.ID] && slices.Contains(o.replicas, d.ID) }) < len(o.replicas)
		for id := range s.Live {
			running = append(running, id)
		}
	})
	if o.id == 0 || misplaced || len(o.replicas) == v.writer.Volume.Copies {
		return misplaced
	}
	up := slices.DeleteFunc(running, func(id slot.DiskID) bool { return !v.Pool.Up(id) || v.log.isShunned(id) })
	v.db.View(func(s *meta.State) {
		misplaced = idle || s.Domains(func(d meta.Disk) bool { return slices.Contains(up, d.ID) }) > len(o.replicas)
	})
	return misplaced
}

func (t *tidier) askedSnapshots() (asked []meta.Snapshot) {
	t.v.db.View(func(s *meta.State) {
		for _, snapshot := range s.Snapshots {
			if snapshot.Volume == t.v.writer.Volume.ID && snapshot.Root == nil {
				asked = append(asked, snapshot)
			}
		}
	})
	return asked
}

// checkpoint saves the index if it has changed, and then takes the snapshots.
func (t *tidier) checkpoint(asked []meta.Snapshot) error {
	v := t.v
	v.mu.Lock()
	changed := t.changedLocked()
	v.mu.Unlock()
	if changed {
		if err := t.save(nil); err != nil {
			return err
		}
	}
	for _, snapshot := range asked {
		if err := v.writer.TakeSnapshot(v.ctx, snapshot); err != nil {
			return err
		}
	}
	if len(asked) > 0 && v.isLow() {
		return v.log.seal(v.ctx) // or the snapshots would keep the trims that follow
	}
	return nil
}

// finish leaves nothing for the next writer to recover.
func (t *tidier) finish() error {
	v := t.v
	err := t.checkpoint(t.askedSnapshots())
	if v.isLow() && err == nil {
		_, err = t.collect(whileLow) // nobody else would give the reserves back
	}
	return cmp.Or(err, v.log.seal(v.ctx))
}

// Collect frees the volume's garbage as it would if left idle. If ctx ends
// first, the round in progress goes on.
func (v *Volume) Collect(ctx context.Context) error {
	for v.writer != nil {
		err := v.tidier.do(ctx, func() error {
			policy := whileIdle
			if v.isLow() {
				policy = whileFull
			}
			if more, err := v.tidier.collect(policy); err != nil || !more {
				return cmp.Or(err, errNoGarbage)
			}
			return nil
		})
		if errors.Is(err, errNoGarbage) {
			break
		} else if err != nil {
			return err
		}
	}
	return nil
}

var errNoGarbage = errors.New("there is no garbage worth collecting")
