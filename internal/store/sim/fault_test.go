package sim

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"flag"
	"fmt"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/volume"
	"github.com/farwire/farwire/internal/store/wait"
	"github.com/farwire/farwire/internal/testenv"
)

// The checker sees each half of a block as a register. The cells straddle two
// leaves of the index.
const (
	cellSize  = block.Size / 2
	cells     = 160
	firstByte = 2<<20 - cells/2*cellSize
	runTime   = 90 * time.Second
)

var faultRuns = flag.Uint64("runs", 6, "how many seeds to run with faults; a third of that with the race detector")

type access struct {
	cell  int
	write bool
	value uint64
}

var register = porcupine.Model{
	Init: func() any { return uint64(0) },
	Step: func(state, input, _ any) (bool, any) {
		a := input.(access)
		return a.write || a.value == state, a.value
	},
}

// run is a workload on two hosts that vie for the volume, under faults.
type run struct {
	*cluster
	ctx   context.Context
	clock atomic.Int64
	moved atomic.Int64
	// rebuilt is the most that the nodes' counters showed while there were faults.
	rebuilt int64

	mu      sync.Mutex
	history [cells][]porcupine.Operation
	hosts   [2]*host
	acked   int
}

func (r *run) record(call, finish int64, first int, data []byte, write bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for cell := range slices.Chunk(data, cellSize) {
		value := binary.LittleEndian.Uint64(cell)
		if !bytes.Equal(cell[8:], cell[:cellSize-8]) {
			r.Errorf("cell %d came back damaged", first)
		}
		r.history[first] = append(r.history[first], porcupine.Operation{Input: access{first, write, value}, Call: call, Return: finish})
		first++
	}
	if write && finish != math.MaxInt64 {
		r.acked++
	}
}

// request makes one at random. A blind one writes whole blocks: as it needs no
// lease, a writer that has been taken over goes on trying.
func (r *run) request(v *volume.Volume, d *dice, blind bool) {
	count := []int{1, 2, 2, 3, 8, 24}[d.n(6)]
	// Most requests go to a few cells, so that they race, and the rest grow cold and are moved.
	first := d.n([]int{8, 8, 40, cells - count + 1}[d.n(4)])
	request := block.Request{Op: []block.Op{block.Read, block.Read, block.Read, block.Write, block.Write, block.Write, block.Write, block.Zero}[d.n(8)]}
	if blind {
		request.Op, first, count = block.Write, first&^1, 2
	}
	request.Offset, request.Length, request.Data = firstByte+int64(first)*cellSize, int64(count)*cellSize, make([]byte, count*cellSize)
	call := r.clock.Add(1)
	if request.Op != block.Zero {
		pattern(request.Data, uint64(call))
	}
	err := block.Do(v, request)
	if finish := r.clock.Add(1); err == nil {
		r.record(call, finish, first, request.Data, request.Op != block.Read)
	} else if request.Op != block.Read {
		r.record(call, math.MaxInt64, first, request.Data, true) // it may take effect at any time, or never
	}
}

func (r *run) work(number int) {
	for life := uint64(0); r.ctx.Err() == nil; life++ {
		h := r.newHost(fmt.Sprint("host", number))
		h.config.Timeout = 8 * time.Second
		if (life+r.seed)%3 == 0 {
			h.config.ExtentSlots *= 64 // so that an extent outlasts a lease
		}
		r.mu.Lock()
		r.hosts[number] = h
		r.mu.Unlock()
		stop := context.AfterFunc(r.ctx, h.kill)
		if v, err := h.attach(volumeName); err == nil {
			var clients sync.WaitGroup
			for client := range uint64(4) {
				d := newDice(r.seed, 1000*life+100+10*uint64(number)+client)
				clients.Go(func() {
					for v.Err() == nil && wait.For(h.ctx, []time.Duration{0, 0, time.Millisecond, d.duration(600 * time.Millisecond)}[d.n(4)]) {
						r.request(v, d, client == 0)
					}
				})
			}
			clients.Wait()
			r.moved.Add(v.Stats.MovedBytes.Load())
		}
		stop()
		h.kill()
		time.Sleep(100 * time.Millisecond)
	}
}

// readAll notes a whole device as read at some moment between call and finish.
func (r *run) readAll(v *volume.Volume, call, finish int64) error {
	data := make([]byte, cells*cellSize)
	err := block.Do(v, block.Request{Offset: firstByte, Data: data})
	if err == nil {
		r.record(call, finish, 0, data, false)
	}
	return err
}

// snapshots reads each snapshot some time after it was taken.
func (r *run) snapshots() {
	h, d := r.newHost("backup"), newDice(r.seed, 2)
	defer h.kill()
	for i := 0; wait.For(r.ctx, d.duration(10*time.Second)); i++ {
		name, call := fmt.Sprint(volumeName, "@", i), r.clock.Add(1)
		err := volume.Snapshot(r.ctx, h.config, name)
		if finish := r.clock.Add(1); err == nil && wait.For(r.ctx, d.duration(8*time.Second)) {
			if v, err := h.attach(name); err == nil {
				_ = r.readAll(v, call, finish)
			}
		}
		for r.admin.DB.DeleteSnapshot(r.Context(), name) == nil {
		}
	}
}

// expendable reports whether the data of node 0, the only one that rots or
// is wiped, can all be had from the others.
func (r *run) expendable() (ok bool) {
	n := r.nodes[0].current()
	time.Sleep(time.Microsecond) // so that the copy of the metadata is current
	r.admin.DB.View(func(s *meta.State) {
		ok = n != nil
		for _, e := range s.Extents {
			ok = ok && !e.Closing && (!slices.Contains(e.Replicas, n.ID()) || len(e.Replicas) >= 3 || e.Sealed && len(e.Replicas) == 2 && !slices.ContainsFunc(e.Replicas, s.Replaced))
		}
	})
	return ok
}

func (r *run) fault() {
	m, other := r.nodes[r.n(len(r.nodes))], r.nodes[r.n(len(r.nodes))]
	r.mu.Lock()
	h := r.hosts[r.n(2)]
	r.mu.Unlock()
	span := r.duration([]time.Duration{time.Second, 4 * time.Second, 12 * time.Second}[r.n(3)])
	kind := r.n(18)
	r.log.Info("fault", "kind", kind, "node", m.name, "other", other.name, "host", h.machine, "span", span)
	switch kind {
	case 0, 1:
		r.crash(m)
	case 2:
		r.kill(m)
	case 3, 4:
		h.kill()
	case 5:
		r.blackOut()
	case 6:
		r.net.cut(m.name, "", span)
	case 7:
		r.net.cut(m.name, []string{other.name, h.machine, etcdName}[r.n(3)], span)
	case 8: // a paused writer
		r.net.cut(r.writer(), "", meta.LeaseTime+span/2)
	case 9: // one that goes on writing while another takes over
		r.net.cut(r.writer(), etcdName, 2*meta.LeaseTime+span/2)
	case 10:
		r.net.cut(etcdName, "", span)
	case 11, 12:
		if names := r.nodes[0].drive.extents(); r.expendable() {
			for _, name := range names {
				r.nodes[0].drive.rot(name, -1)
			}
		}
	case 13:
		if r.expendable() {
			r.wipe(r.nodes[0])
		}
	case 14:
		r.net.set(func(n *network) { n.flaky = []int{0, 3, 20}[r.n(3)] })
	case 15:
		m.drive.set(func(d *drive) { d.syncTime = []time.Duration{1, 20, 150}[r.n(3)] * time.Millisecond })
	case 16:
		full := m.drive
		full.set(func(d *drive) { d.taken += d.freeLocked() })
		r.after(span, func() { full.set(func(d *drive) { d.taken = 0 }) })
	case 17:
		r.drain(m, span)
	}
}

// writer returns the machine that has the volume, or any host if none has.
func (r *run) writer() (machine string) {
	r.admin.DB.View(func(s *meta.State) { machine = s.Owners[s.Volumes[volumeName].ID].Who })
	return cmp.Or(machine, "host0")
}

// after runs do after a while, or when the faults end.
func (r *run) after(span time.Duration, do func()) {
	r.running.Go(func() {
		wait.For(r.ctx, span)
		do()
	})
}

func (r *run) blackOut() {
	r.mu.Lock()
	r.hosts[0].kill()
	r.hosts[1].kill()
	r.mu.Unlock()
	for _, m := range r.nodes {
		m.process.kill()
	}
	for _, m := range r.nodes {
		r.crash(m)
		r.start(m)
	}
}

func (r *run) drain(m *machine, span time.Duration) {
	if n := m.current(); n != nil {
		set := func(draining bool) {
			_ = r.admin.DB.ChangeDisk(r.Context(), n.ID(), func(d *meta.Disk) { d.Draining = draining }) // it may have been forgotten
		}
		set(true)
		r.after(span, func() { set(false) })
	}
}

// midRequest waits, for a while at most, until a request has just begun or ended.
func (r *run) midRequest() {
	for then, i := r.clock.Load(), 0; r.clock.Load() == then && i < 300; i++ {
		time.Sleep(time.Millisecond)
	}
	time.Sleep(r.duration(2 * time.Millisecond))
}

func (r *run) faults() {
	for wait.For(r.ctx, 200*time.Millisecond+r.duration(3*time.Second)) {
		var total int64
		for _, m := range r.nodes {
			if n := m.current(); n != nil {
				total += n.Health().RebuiltBytes
			}
		}
		r.rebuilt = max(r.rebuilt, total)
		r.midRequest()
		r.fault()
		for _, m := range r.nodes {
			if m.process.dead() && r.n(3) == 0 {
				r.start(m)
			}
		}
	}
	r.net.set(func(n *network) { n.flaky = 0; clear(n.cuts) })
	for _, m := range r.nodes {
		if m.process.dead() {
			r.start(m)
		}
	}
}

// linearisable leaves out the failed writes that nobody read, which might
// have come last, and would only make the search long.
func linearisable(history []porcupine.Operation) bool {
	read := map[uint64]bool{}
	for _, op := range history {
		if a := op.Input.(access); !a.write {
			read[a.value] = true
		}
	}
	return porcupine.CheckOperations(register, slices.DeleteFunc(slices.Clone(history), func(op porcupine.Operation) bool {
		return op.Return == math.MaxInt64 && !read[op.Input.(access).value]
	}))
}

func TestFaultsLoseNothing(t *testing.T) {
	runs := *faultRuns
	if testenv.Race {
		runs = (runs + 2) / 3
	}
	var moved, acked, copied atomic.Int64
	first := testenv.Seed(t)
	t.Run("seed", func(t *testing.T) {
		for seed := first; seed != first+runs; seed++ {
			t.Run(fmt.Sprint(seed), func(t *testing.T) {
				t.Parallel()
				simulateSeed(t, seed, 3+int(seed%3), func(c *cluster) {
					r := faultRun(c)
					moved.Add(r.moved.Load())
					acked.Add(int64(r.acked))
					copied.Add(r.rebuilt)
				})
			})
		}
	})
	t.Logf("%d writes acknowledged, %d bytes moved, at least %d rebuilt", acked.Load(), moved.Load(), copied.Load())
	if acked.Load() == 0 || moved.Load() == 0 || copied.Load() == 0 {
		t.Error("the runs did too little to show anything")
	}
}

func faultRun(c *cluster) *run {
	ctx, cancel := context.WithTimeout(c.Context(), runTime)
	defer cancel()
	r := &run{cluster: c, ctx: ctx}
	var all sync.WaitGroup
	all.Go(func() { r.work(0) })
	all.Go(func() { r.work(1) })
	all.Go(r.snapshots)
	r.faults()
	all.Wait()

	last := c.attach("last", volumeName)
	c.must(r.readAll(last.Volume, r.clock.Add(1), r.clock.Add(1)))
	c.awaitHealth()
	// Once it is healthy, no two nodes matter.
	c.crash(c.nodes[0])
	c.crash(c.nodes[1])
	c.must(r.readAll(last.Volume, r.clock.Add(1), r.clock.Add(1)))
	for cell, history := range r.history {
		if !linearisable(history) {
			c.Fatalf("the history of cell %d is not linearisable: %v", cell, history[max(len(history)-40, 0):])
		}
	}
	return r
}

func TestTheCheckerSeesALostWrite(t *testing.T) {
	write := porcupine.Operation{Input: access{write: true, value: 7}, Call: 1, Return: 2}
	read := porcupine.Operation{Input: access{value: 0}, Call: 3, Return: 4}
	if linearisable([]porcupine.Operation{write, read}) {
		t.Error("a lost write passed")
	}
	if write.Return = math.MaxInt64; !linearisable([]porcupine.Operation{write, read}) {
		t.Error("a write that failed was required")
	}
}
