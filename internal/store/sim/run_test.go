package sim

import (
	"context"
	"flag"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/farwire/farwire/internal/store/kv/kvtest"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/status"
	"github.com/farwire/farwire/internal/store/volume"
	"github.com/farwire/farwire/internal/store/wait"
	"github.com/farwire/farwire/test/testenv"
)

const runTime = 90 * time.Second

var faultRuns = flag.Uint64("runs", 6, "how many seeds to run in parallel with faults; a third of that with the race detector")

// run is a workload on two hosts that vie for the volume, under faults.
type run struct {
	*cluster
	ctx         context.Context // ends with the faults
	clock       atomic.Int64
	rolledBack  time.Time
	etcdBackups []kvtest.Backup

	mu         sync.Mutex
	history    [cells][]porcupine.Operation
	hosts      [2]*host
	writers    map[*volume.Volume]*tenure
	hushed     map[string]time.Time // until when a host makes no request
	tally      tally
	snapshot   string // one that must exist, since snapshotAt
	snapshotAt time.Time
}

// tally counts what runs have done, by name.
type tally map[string]int64

func (t tally) add(other tally) {
	for what, n := range other {
		t[what] += n
	}
}

func (r *run) count(what string, n int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.tally[what] += n
}

// after runs do after a while, or when the faults end.
func (r *run) after(span time.Duration, do func()) {
	r.running.Go(func() {
		wait.For(r.ctx, span)
		do()
	})
}

func (r *run) killHosts() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.hosts[0].kill()
	r.hosts[1].kill()
}

// midRequest waits, for a while at most, until a request has just begun or ended.
func (r *run) midRequest() {
	for then, i := r.clock.Load(), 0; r.clock.Load() == then && i < 300; i++ {
		time.Sleep(time.Millisecond)
	}
	time.Sleep(r.duration(2 * time.Millisecond))
}

// deck returns the faults of one run, each as often as it is likely. Runs
// differ in their mix, since one fault can keep another from doing its worst.
func (r *run) deck() (deck []fault) {
	for len(deck) == 0 {
		for _, f := range faults {
			deck = append(deck, slices.Repeat([]fault{f}, f.weight*[]int{0, 1, 1, 3}[r.n(4)])...)
		}
	}
	return deck
}

func (r *run) strike(f fault) bool {
	a := aim{run: r, node: r.nodes[r.n(len(r.nodes))], other: r.nodes[r.n(len(r.nodes))]}
	a.span = r.duration([]time.Duration{time.Second, 4 * time.Second, 12 * time.Second}[r.n(3)])
	r.mu.Lock()
	a.host = r.hosts[r.n(2)]
	r.mu.Unlock()
	if f.possible != nil && !f.possible(a) {
		return false
	}
	r.log.Info("fault: "+f.name, "node", a.node.name, "other", a.other.name, "host", a.host.machine, "span", a.span)
	r.count(f.name, 1)
	f.strike(a)
	return true
}

func (r *run) strikeUntilTheEnd() {
	var rebuilt int64 // the most that the nodes' counters have shown
	for deck := r.deck(); wait.For(r.ctx, 200*time.Millisecond+r.duration(3*time.Second)); {
		var total int64
		for _, m := range r.nodes {
			if n := m.current(); n != nil {
				total += n.Health().RebuiltBytes
			}
			if r.n(4) == 0 {
				m.drive.backUp()
			}
		}
		if r.n(3) == 0 {
			r.etcdBackups = append(r.etcdBackups, r.etcd.Backup())
		}
		rebuilt = max(rebuilt, total)
		r.attendToHalt()
		r.midRequest()
		for tries := 0; tries < 4 && !r.strike(deck[r.n(len(deck))]); tries++ {
		}
		for _, m := range r.nodes {
			if r.n(3) == 0 {
				r.revive(m)
			}
		}
	}
	r.count("bytes rebuilt", rebuilt)
}

// revive does what an operator would: it replaces a disk that was taken out, and starts a node that is not running.
func (r *run) revive(m *machine) {
	id := m.drive.diskID()
	var failed bool
	m.drive.set(func(d *drive) { failed = d.syncFailed })
	m.mu.Lock()
	refused := m.err != nil && strings.Contains(m.err.Error(), "replace the disk")
	m.mu.Unlock()
	if record, _ := r.admin.DB.Disk(id); failed && (refused || record.Failure != "") {
		r.count("failed disks replaced", 1)
		r.wipe(m)
	} else if m.process.dead() {
		r.kill(m)
		r.start(m)
	}
}

// heal ends the faults that would last.
func (r *run) heal() {
	time.Sleep(time.Second)               // for the drains to be taken back
	r.admin.DB.View(func(s *meta.State) { // which a recovery may have undone
		for id, d := range s.Disks {
			if d.Draining {
				r.running.Go(func() { _ = r.adminDB().ChangeDisk(r.Context(), id, func(d *meta.Disk) { d.Draining = false }) })
			}
		}
	})
	r.net.set(func(n *network) { n.flaky = 0; clear(n.cuts) })
	for range 3 { // a node may start only to report that its disk has failed
		for _, m := range r.nodes {
			r.revive(m)
		}
		time.Sleep(2 * meta.LeaseTime / 3)
		r.attendToHalt()
	}
}

// scrub has every node check its disk, and waits for them.
func (r *run) scrub() {
	for _, m := range r.nodes {
		r.must(r.admin.DB.ChangeDisk(r.Context(), m.drive.diskID(), func(d *meta.Disk) { d.Scrubs++ }))
	}
	r.eventually("every disk is scrubbed", func(status.Cluster) bool {
		return !slices.ContainsFunc(r.nodes, func(m *machine) bool {
			record, _ := r.admin.DB.Disk(m.drive.diskID())
			h := m.current().Health()
			return h.Scrubs != record.Scrubs || h.ScrubFailure != ""
		})
	})
}

// check reads everything from a new writer, before and after the cluster has mended itself.
func (r *run) check() {
	last := r.attach("last", volumeName)
	r.must(r.readNow(last.Volume))
	r.awaitHealth()
	r.scrub()
	r.awaitHealth()
	// Once it is healthy, no two nodes matter.
	first := r.n(len(r.nodes))
	r.crash(r.nodes[first])
	r.crash(r.nodes[(first+1+r.n(len(r.nodes)-1))%len(r.nodes)])
	r.must(r.readNow(last.Volume))
	for cell, history := range r.history {
		if !linearisable(history) {
			r.Fatalf("the history of cell %d is not linearisable: %v", cell, shortestFailure(history))
		}
	}
}

func runSeed(t *testing.T, seed uint64) tally {
	done := tally{}
	simulateSeed(t, seed, 3+int(seed%3), func(c *cluster) {
		ctx, cancel := context.WithTimeout(c.Context(), runTime)
		defer cancel()
		r := &run{cluster: c, ctx: ctx, tally: done, writers: map[*volume.Volume]*tenure{}, hushed: map[string]time.Time{}}
		c.net.set(func(n *network) { n.witness = r.checkAppend })
		var all sync.WaitGroup
		all.Go(func() { r.work(0) })
		all.Go(func() { r.work(1) })
		all.Go(r.snapshots)
		r.strikeUntilTheEnd()
		r.heal()
		all.Wait()
		r.check()
		r.count("calls begun by Start", c.net.started.Load())
		r.count("calls served by TryHandle", c.net.quick.Load())
	})
	return done
}

// wantWork fails runs that did too little to show anything.
func wantWork(t *testing.T, total tally) {
	t.Helper()
	for _, what := range []string{"writes acknowledged", "bytes moved", "bytes rebuilt", "calls begun by Start", "calls served by TryHandle"} {
		if total[what] == 0 {
			t.Errorf("the runs had no %s", what)
		}
	}
}

// These runs are truly parallel, for the race detector's sake, and so do not replay.
func TestFaultsLoseNothing(t *testing.T) {
	runs := *faultRuns
	if testenv.Race {
		runs = (runs + 2) / 3
	}
	var mu sync.Mutex
	first, total := testenv.Seed(t), tally{}
	t.Run("seed", func(t *testing.T) {
		for seed := first; seed != first+runs; seed++ {
			t.Run(fmt.Sprint(seed), func(t *testing.T) {
				t.Parallel()
				done := runSeed(t, seed)
				mu.Lock()
				defer mu.Unlock()
				total.add(done)
			})
		}
	})
	t.Log(total)
	wantWork(t, total)
}
