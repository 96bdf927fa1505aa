// Package node is a storage node. It serves commands from one disk, keeps that
// disk in line with the metadata, and takes its turn at looking after the cluster.
package node

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/internal/store/command"
	"github.com/farwire/farwire/internal/store/disk"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/peers"
	"github.com/farwire/farwire/internal/store/slot"
	"github.com/farwire/farwire/internal/store/wait"
)

// Defaults of a Config.
const (
	DefaultRebuildAfter = 5 * time.Minute
	DefaultRebuildRate  = 128 << 20
	DefaultScrubEvery   = 7 * 24 * time.Hour
	DefaultScrubRate    = 32 << 20
)

const (
	settleTime = 200 * time.Millisecond // lets changes gather before a pass over the metadata
	retryPause = time.Second
	// A pass may read whole extents before it fails, so one that keeps failing
	// waits up to this long, unless the metadata changes.
	longestPause = 30 * time.Second
)

// Config holds a node's settings. Rates are in bytes a second.
type Config struct {
	Dir      disk.Dir
	Capacity int64 // zero means the whole file system
	DB       *meta.DB
	Back     call.Network
	Logger   *slog.Logger

	RebuildAfter time.Duration // how long a node may be away before its copies are replaced
	RebuildRate  int64
	ScrubEvery   time.Duration
	ScrubRate    int64
}

// Node is a call.Handler for both its front end and its back end.
type Node struct {
	Config
	disk       *disk.Disk
	pool       *peers.Pool
	forwarders wait.Crew

	read, written, rebuilt, scrubbed, mended atomic.Int64

	mu           sync.Mutex
	lost         map[slot.ExtentID]int
	scrubs       int
	scrubFailure string
}

// Open takes the directory. The node serves calls from then until Close.
func Open(c Config) (*Node, error) {
	c.Logger = cmp.Or(c.Logger, slog.New(slog.DiscardHandler))
	c.RebuildAfter, c.RebuildRate = cmp.Or(c.RebuildAfter, DefaultRebuildAfter), cmp.Or(c.RebuildRate, DefaultRebuildRate)
	c.ScrubEvery, c.ScrubRate = cmp.Or(c.ScrubEvery, DefaultScrubEvery), cmp.Or(c.ScrubRate, DefaultScrubRate)
	var cluster string
	var counter uint64
	c.DB.View(func(s *meta.State) { cluster, counter = s.Cluster.ID, s.Counter })
	d, err := disk.Open(c.Dir, cluster, c.Capacity)
	if err != nil {
		return nil, err
	}
	if held := d.Extents(); len(held) > 0 && uint64(held[len(held)-1]) > counter {
		return nil, fmt.Errorf("%w: it holds extent %d, which etcd has yet to give out; etcd has lost data or was restored from a backup", disk.ErrRefused, held[len(held)-1])
	}
	if record, _ := c.DB.Disk(d.ID()); record.Failure != "" {
		return nil, fmt.Errorf("%s; replace the disk, or empty the directory", record.Failure)
	}
	return &Node{Config: c, disk: d, pool: peers.Back(c.DB, c.Back), lost: map[slot.ExtentID]int{}}, nil
}

// ID returns the ID of the node's disk.
func (n *Node) ID() slot.DiskID { return n.disk.ID() }

// Close may be called once Run and every Handle have returned.
func (n *Node) Close() {
	n.forwarders.Close()
	n.pool.Close()
	n.disk.Close()
}

// Run registers the node under the name, domain and addresses in self, and
// does its background work until ctx ends.
func (n *Node) Run(ctx context.Context, self meta.Disk) {
	self.ID = n.ID()
	var lease *meta.Lease
	if !n.persist(ctx, "cannot register", func() (err error) {
		lease, err = n.DB.Register(ctx, self)
		return err
	}) {
		return
	}
	defer lease.Release(context.WithoutCancel(ctx))
	n.Logger.Info("node is up", "name", self.Name, "disk", self.ID, "address", self.Front)

	var chores sync.WaitGroup
	chores.Go(func() { n.onChange(ctx, "cannot delete an extent", n.sweep) })
	chores.Go(func() { n.onChange(ctx, "cannot rebuild yet", n.rebuild) })
	chores.Go(func() { n.onChange(ctx, "cannot scrub yet", newScrubber(n).pass) })
	chores.Go(func() { n.onChange(ctx, "cannot look after the cluster", newKeeper(n).pass) })
	select {
	case <-n.disk.Failed():
		n.Logger.Error("the disk is taken out, and will serve only reads", "cause", n.disk.Err())
		n.persist(ctx, "cannot report the failed disk", func() error {
			return n.DB.ChangeDisk(ctx, n.ID(), func(d *meta.Disk) { d.Failure = n.disk.Err().Error() })
		})
	case <-ctx.Done():
	}
	chores.Wait()
}

// persist tries until it succeeds or ctx ends, and reports which.
func (n *Node) persist(ctx context.Context, complaint string, try func() error) bool {
	var last string
	for longer := time.Duration(0); ; longer = min(longer+retryPause/4, longestPause-retryPause) {
		changed := n.DB.View(func(*meta.State) {})
		err := try()
		if err == nil || ctx.Err() != nil {
			return err == nil
		}
		if err.Error() != last {
			last = err.Error()
			n.Logger.Warn(complaint, "cause", err)
		}
		if !wait.For(ctx, retryPause) {
			return false
		}
		select {
		case <-changed:
		case <-time.After(longer):
		case <-ctx.Done():
			return false
		}
	}
}

// onChange runs pass whenever the metadata has changed, after a failure, and
// at the time that it asks for, if any.
func (n *Node) onChange(ctx context.Context, complaint string, pass func(context.Context) (again time.Duration, err error)) {
	for wait.For(ctx, settleTime) {
		var changed <-chan struct{}
		var again time.Duration
		n.persist(ctx, complaint, func() (err error) {
			changed = n.DB.View(func(*meta.State) {})
			again, err = pass(ctx)
			return err
		})
		var due <-chan time.Time
		if again > 0 {
			due = time.After(again)
		}
		select {
		case <-changed:
		case <-due:
		case <-ctx.Done():
		}
	}
}

// Health returns the node's counters.
func (n *Node) Health() command.Health {
	space := n.disk.Space()
	h := command.Health{
		TotalBytes: space.Total, FreeBytes: space.Free, UsedBytes: space.Used, Full: space.Low(),
		ReadBytes: n.read.Load(), WrittenBytes: n.written.Load(), RebuiltBytes: n.rebuilt.Load(),
		ScrubbedBytes: n.scrubbed.Load(), MendedBlocks: n.mended.Load(),
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	h.Scrubs, h.ScrubFailure = n.scrubs, n.scrubFailure
	for _, slots := range n.lost {
		h.LostBlocks += int64(slots)
	}
	return h
}
