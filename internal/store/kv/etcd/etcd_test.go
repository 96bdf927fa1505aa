//go:build linux || darwin

package etcd

import (
	"context"
	"errors"
	"flag"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/internal/store/disk"
	"github.com/farwire/farwire/internal/store/kv"
	"github.com/farwire/farwire/internal/store/kv/kvtest"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/node"
	"github.com/farwire/farwire/internal/store/slot"
	"github.com/farwire/farwire/test/testenv"
)

var seals = flag.Int("seals", map[bool]int{false: 1500, true: 400}[testenv.Race], "how many extents to seal within the quota")

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func shortDir(t *testing.T) string {
	dir, err := os.MkdirTemp("/tmp", "etcd") // short enough for a socket
	must(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	return dir
}

// start returns two clusters in one etcd.
func start(t *testing.T, quota int64, history time.Duration) (ours, other *Store) {
	dir := shortDir(t)
	socket := filepath.Join(dir, "socket")
	server, err := embedWith(t.Context(), filepath.Join(dir, "data"), socket, quota, history)
	must(t, err)
	t.Cleanup(server.Close)
	connect := func(name string) *Store {
		store, err := Connect([]string{"unix://" + socket}, nil, name)
		must(t, err)
		t.Cleanup(func() { store.Close() })
		return store
	}
	return connect("a"), connect("ab")
}

func TestEtcdKeepsTheContract(t *testing.T) {
	t.Parallel()
	ours, other := start(t, 64<<20, time.Hour)
	must(t, meta.Create(t.Context(), other))
	kvtest.Contract(t, ours, func(revision int64) {
		_, err := ours.members.all[0].client.Compact(t.Context(), revision)
		must(t, err)
	})
}

// insist outlasts the timeouts of a loaded machine.
func insist(t *testing.T, try func() error) {
	t.Helper()
	var err error
	for range 20 {
		if err = try(); err == nil {
			return
		}
	}
	t.Fatal(err)
}

func TestSealsStayWithinASmallQuota(t *testing.T) {
	t.Parallel()
	const quota = 4 << 20
	ctx, cancel := context.WithCancel(t.Context())
	store, _ := start(t, quota, 500*time.Millisecond)
	insist(t, func() error { return meta.Create(ctx, store) })
	db, err := meta.Open(ctx, store)
	must(t, err)
	defer db.Close()
	dir, err := disk.Lock(t.TempDir())
	must(t, err)
	defer dir.Close()
	n, err := node.Open(ctx, node.Config{Dir: dir, DB: db, Back: call.Dialler(nil)})
	must(t, err)
	defer n.Close()
	var running sync.WaitGroup
	defer running.Wait()
	defer cancel()
	running.Go(func() { _ = n.Run(ctx, meta.Disk{Name: "keeper"}) })

	must(t, db.CreateVolume(ctx, "disk", 1<<20, 1))
	w, err := db.Acquire(ctx, "disk", "test", nil)
	must(t, err)
	defer w.Release(context.Background())
	var open slot.ExtentID
	for i := range *seals {
		insist(t, func() error {
			next, err := w.Rotate(ctx, slot.At(open, 0), []slot.DiskID{n.ID()})
			if err == nil && i%10 == 0 {
				err = w.Checkpoint(ctx, meta.Root{Log: slot.At(next, 0)})
			}
			open = max(open, next)
			return err
		})
	}
	must(t, db.Await(ctx, func(s *meta.State) bool { return len(s.Extents) <= 20 }))
	insist(t, func() error {
		watch, stop := context.WithCancel(ctx)
		defer stop()
		if _ = store.Watch(watch, 1, func([]kv.Item) { stop() }); watch.Err() == nil {
			return nil
		}
		time.Sleep(time.Second)
		return errors.New("the history was never compacted")
	})
}
