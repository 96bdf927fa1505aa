// Package volume attaches a volume or a snapshot as a block.Device.
//
// The index lives here, in the one writer. Changes queue for the log, whose
// goroutine gathers them into batches and enters each in the index, in order,
// once every copy has synced it. So the index only ever shows what is durable,
// and replaying the log gives the same index. Reads go by the index straight
// to a node. A second goroutine makes checkpoints and collects garbage.
package volume

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/index"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/peers"
	"github.com/farwire/farwire/internal/store/slot"
	"github.com/farwire/farwire/internal/store/wait"
)

// DefaultTimeout outlasts a reboot of most machines.
const DefaultTimeout = 90 * time.Second

const retryPause = 100 * time.Millisecond

// Config holds the settings of an attachment.
type Config struct {
	Pool    *peers.Pool
	Who     string        // shown to whoever else wants the volume
	Timeout time.Duration // how long I/O waits for the cluster before it fails
	Salvage bool          // attach with whatever is left, and have the rest read as lost
	Logger  *slog.Logger
	// ExtentSlots, if not zero, makes extents and checkpoint intervals shorter.
	ExtentSlots int
}

// Stats counts what a Volume has done.
type Stats struct {
	Reads, Writes, Zeroes, Failures     atomic.Int64
	ReadBytes, WrittenBytes, MovedBytes atomic.Int64
	Seals, Checkpoints, Retries         atomic.Int64
}

// Volume is an attached volume or snapshot.
type Volume struct {
	Config
	Stats Stats

	name   string
	db     *meta.DB
	writer *meta.Writer // nil for a snapshot
	lease  *meta.Lease
	size   atomic.Int64

	// ctx ends, with the cause, when the volume can do no more I/O.
	ctx     context.Context
	fail    context.CancelCauseFunc
	running wait.Crew
	reading sync.WaitGroup // calls for reads, which may have no goroutine
	closing wait.Places    // a lock

	surveyed chan struct{} // closed when all that is lost is known
	untraced bool          // slots of the log are lost that name no block

	log     *log
	tidier  *tidier
	partial [64]wait.Places // locks, by block, for writes of less than one

	mu      sync.Mutex
	index   *index.Index
	history map[meta.VolumeID]slot.Place // as in the root that was loaded
	absent  map[slot.ExtentID]*slotSet   // what a salvage could not reach; nil for all of an extent
	readers map[slot.DiskID]*reader
}

var _ block.Device = (*Volume)(nil)

func newVolume(c Config, name string) *Volume {
	c.Timeout, c.ExtentSlots = cmp.Or(c.Timeout, DefaultTimeout), cmp.Or(c.ExtentSlots, slot.PerExtent)
	c.Logger = cmp.Or(c.Logger, slog.New(slog.DiscardHandler)).With("volume", name)
	v := &Volume{Config: c, name: name, db: c.Pool.DB, closing: make(wait.Places, 1), readers: map[slot.DiskID]*reader{}}
	v.absent, v.surveyed = map[slot.ExtentID]*slotSet{}, make(chan struct{})
	v.ctx, v.fail = context.WithCancelCause(context.Background())
	for i := range v.partial {
		v.partial[i] = make(wait.Places, 1)
	}
	return v
}

// Attach becomes the volume's writer. It waits for a dead writer's lease, and
// as I/O does for nodes.
func Attach(ctx context.Context, c Config, name string) (*Volume, error) {
	v := newVolume(c, name)
	var err error
	if v.writer, err = v.db.Acquire(ctx, name, c.Who, v.vouch); err != nil {
		return nil, err
	}
	v.lease = v.writer.Lease
	v.size.Store(v.writer.Volume.Size)
	v.log, v.tidier = newLog(v), newTidier(v)
	v.running.Go(v.follow)
	if err := v.start(ctx, v.recover); err != nil {
		return nil, err
	}
	v.running.Go(v.log.run)
	v.running.Go(v.tidier.run)
	return v, nil
}

// AttachSnapshot opens VOLUME@NAME for reading. Any number may do so, and while
// one does it cannot be deleted.
func AttachSnapshot(ctx context.Context, c Config, name string) (*Volume, error) {
	v := newVolume(c, name)
	snapshot, lease, err := v.db.Read(ctx, name, c.Who)
	if err != nil {
		return nil, err
	}
	v.lease = lease
	v.size.Store(snapshot.Size)
	v.running.Go(func() {
		gone := func(s *meta.State) bool { return s.Snapshots[name].Created != snapshot.Created }
		v.fail(cmp.Or(v.db.Await(v.ctx, gone), errors.New("the snapshot has been deleted")))
	})
	if err := v.start(ctx, func(s *salvager) error { return v.load(*snapshot.Root, s) }); err != nil {
		return nil, err
	}
	return v, nil
}

func (v *Volume) start(ctx context.Context, prepare func(*salvager) error) error {
	stop := context.AfterFunc(ctx, func() { v.fail(context.Cause(ctx)) })
	err := withAdvice(v.persist(v.deadline(), func() error { return v.vouch(v.ctx) }))
	if err == nil {
		err = v.open(prepare)
	}
	if !stop() {
		err = context.Cause(ctx)
	}
	if err != nil {
		v.end(context.WithoutCancel(ctx))
		return fmt.Errorf("attach %s: %w", v.name, err)
	}
	return nil
}

// vouch makes sure that etcd has not gone back to an older state of the volume.
func (v *Volume) vouch(ctx context.Context) error {
	err := v.Pool.Vouch(ctx)
	if v.Salvage && errors.Is(err, peers.ErrUnwitnessed) {
		v.Logger.Warn("going by etcd's word", "cause", err)
		return nil
	}
	return err
}

// follow passes on changes in the metadata.
func (v *Volume) follow() {
	for v.ctx.Err() == nil {
		var record meta.Volume
		changed := v.db.View(func(s *meta.State) { record = s.Volumes[v.name] })
		if err := v.db.Err(); err != nil || !v.writer.Owns(record) {
			v.fail(cmp.Or(err, meta.ErrFenced))
			return
		}
		v.size.Store(record.Size)
		v.tidier.wake.Raise()
		select {
		case <-changed:
		case <-v.ctx.Done():
		}
	}
}

// Done is closed when the volume can do no more I/O, and Err then says why.
func (v *Volume) Done() <-chan struct{} { return v.ctx.Done() }

// Err is nil until Done is closed.
func (v *Volume) Err() error { return context.Cause(v.ctx) }

// Close detaches, and fails the I/O in progress. Until ctx ends it tries to
// leave a checkpoint and a sealed log. If it cannot, nothing is lost: the next
// attach takes longer.
func (v *Volume) Close(ctx context.Context) (err error) {
	v.closing <- struct{}{}
	defer v.closing.Leave()
	if v.writer != nil && v.Err() == nil {
		err = v.tidier.do(ctx, v.tidier.finish)
	}
	v.end(ctx)
	return err
}

func (v *Volume) end(ctx context.Context) {
	v.mu.Lock() // so that no Submit is half-way to starting a goroutine
	v.fail(block.ErrClosed)
	v.mu.Unlock()
	v.reading.Wait()
	v.running.Close()
	v.lease.Release(ctx)
}

// persist repeats try until it succeeds, fails for good, or the deadline passes.
func (v *Volume) persist(deadline time.Time, try func() error) error {
	for {
		err := try()
		if errors.Is(err, meta.ErrFenced) {
			v.fail(err)
		}
		switch {
		case err == nil, isGone(err):
			return err
		case time.Now().After(deadline):
			return v.gaveUp(err)
		case !wait.For(v.ctx, retryPause):
			return v.Err()
		}
	}
}

func (v *Volume) deadline() time.Time { return time.Now().Add(v.Timeout) }

func (v *Volume) gaveUp(cause error) error {
	return fmt.Errorf("gave up after %v: %w", v.Timeout, cause)
}

// Size implements block.Device.
func (v *Volume) Size() int64 { return v.size.Load() }

// ReadOnly implements block.Device.
func (v *Volume) ReadOnly() bool { return v.writer == nil }

// Get implements block.Device.
func (v *Volume) Get(n int) []byte { return v.Pool.Network.Get(n) }

// Put implements block.Device.
func (v *Volume) Put(b []byte) { v.Pool.Network.Put(b) }
