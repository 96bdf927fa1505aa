// Package node is a storage node. It serves commands from one disk, keeps that
// disk in line with the metadata, and takes its turn at looking after the cluster.
package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/farwire/farwire/internal/secure"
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
	Home     meta.Home
	DB       *meta.DB // Live sets it
	Back     call.Network
	Key      *secure.Key // that of its networks, which Live requires to be the cluster's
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
	witness    *witness
	pool       *peers.Pool
	forwarders wait.Crew

	read, written, rebuilt, scrubbed, mended atomic.Int64

	mu           sync.Mutex
	lost         map[slot.ExtentID]int
	scrubs       int
	scrubFailure string
}

func (c *Config) setDefaults() {
	c.Logger = cmp.Or(c.Logger, slog.New(slog.DiscardHandler))
	c.RebuildAfter, c.RebuildRate = cmp.Or(c.RebuildAfter, DefaultRebuildAfter), cmp.Or(c.RebuildRate, DefaultRebuildRate)
	c.ScrubEvery, c.ScrubRate = cmp.Or(c.ScrubEvery, DefaultScrubEvery), cmp.Or(c.ScrubRate, DefaultScrubRate)
}

// checkMounted refuses an empty directory that is only the mount point of an absent disk.
func (c *Config) checkMounted() (err error) {
	c.DB.View(func(s *meta.State) {
		for _, d := range s.Disks {
			if was := d.Home; was.Host == c.Home.Host && was.Path == c.Home.Path && len(was.Mount) > len(c.Home.Mount) {
				err = fmt.Errorf("%w: it is empty, and nothing is mounted at %s, where node %s had its disk; mount the disk, or choose another directory", disk.ErrRefused, was.Mount, d.Name)
			}
		}
	})
	return err
}

// Open takes the directory, unless etcd is behind it. The node serves calls from then until Close.
func Open(ctx context.Context, c Config) (*Node, error) {
	c.setDefaults()
	t, err := Testify(c.Dir)
	if err == nil && t.Label.ID == 0 {
		err = c.checkMounted()
	}
	if err != nil {
		return nil, err
	}
	stored, position, err := t.Decode()
	if err != nil {
		return nil, err
	}
	var cluster string
	var unused bool
	c.DB.View(func(s *meta.State) { cluster, unused = s.Cluster.ID, s.Unused() })
	switch foreign := t.Label.ID != 0 && t.Label.Cluster != cluster; {
	case foreign && t.Blank(stored):
		if err := disk.Relabel(c.Dir, cluster); err != nil {
			return nil, err
		}
		position = meta.Position{}
	case foreign && unused:
		return nil, meta.ErrEmptied
	}
	d, err := disk.Open(c.Dir, cluster, c.Capacity)
	if err != nil {
		return nil, err
	}
	if record, _ := c.DB.Disk(d.ID()); record.Failure != "" {
		return nil, fmt.Errorf("%s; replace the disk, or empty the directory", record.Failure)
	}
	n := &Node{Config: c, disk: d, lost: map[slot.ExtentID]int{}}
	n.witness = &witness{node: n, turn: make(wait.Places, 1), position: position, journal: d.Journal(t.generation)}
	// A disk too full for its catalog has still been found level with etcd.
	if err := n.witness.now(ctx); err != nil && !errors.Is(err, disk.ErrFull) {
		return nil, unlessFinal(err)
	}
	n.pool = peers.Back(c.DB, c.Back)
	return n, nil
}

// ID returns the ID of the node's disk.
func (n *Node) ID() slot.DiskID { return n.disk.ID() }

// Peers returns the pool through which the node calls the others.
func (n *Node) Peers() *peers.Pool { return n.pool }

// Close may be called once Run and every Handle have returned.
func (n *Node) Close() {
	n.forwarders.Close()
	n.pool.Close()
	n.disk.Close()
}

// Run registers the node under the name, domain and addresses in self, and
// does its background work until ctx ends or the metadata fails it.
func (n *Node) Run(ctx context.Context, self meta.Disk) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		_ = n.DB.Failure(ctx)
		cancel()
	}()
	self.ID, self.Home = n.ID(), n.Home
	var lease *meta.Lease
	if !n.persist(ctx, "cannot register", func() (err error) {
		lease, err = n.DB.Register(ctx, self)
		return err
	}) {
		return n.DB.Err()
	}
	defer lease.Release(context.WithoutCancel(ctx))
	n.Logger.Info("node is up", "name", self.Name, "disk", self.ID, "address", self.Front)

	var chores sync.WaitGroup
	chores.Go(func() { n.onChange(ctx, "cannot store the catalog", n.witness.pass) })
	chores.Go(func() { n.onChange(ctx, "cannot delete an extent", newSweeper(n).pass) })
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
	return n.DB.Err()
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
