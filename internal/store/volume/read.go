package volume

import (
	"sync"
	"time"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/command"
	"github.com/farwire/farwire/internal/store/peers"
	"github.com/farwire/farwire/internal/store/slot"
)

// Few calls are in flight to a disk, so that small reads gather into large
// calls under load. More are, when there is enough to fill them.
const (
	fewCalls  = 2
	manyCalls = 8
	fullCall  = slot.PerCall / 4
	manySlots = manyCalls * fullCall // more would only fall out of the processor's cache
)

// piece is part of a read that lies in consecutive slots.
type piece struct {
	request  *block.Request
	first    int64
	at       slot.Place
	data     []byte
	deadline time.Time
}

func (p piece) count() int { return len(p.data) / block.Size }

// reader holds the pieces that wait for one disk, under the volume's lock.
type reader struct {
	disk    slot.DiskID
	waiting queue[piece]
	slots   int
	calls   int
	flying  int // slots in those
}

// router remembers the last choice of disk, as reads together tend to share it.
type router struct {
	extent slot.ExtentID
	reader *reader
}

func (v *Volume) routeLocked(route *router, r *block.Request, blocks slot.Range, deadline time.Time) {
	for data := r.Data; blocks.Count > 0; {
		at, n := v.index.Find(blocks)
		if at != 0 {
			n = min(n, slot.PerCall)
		}
		p := piece{request: r, first: blocks.First, at: at, data: data[:n*block.Size], deadline: deadline}
		blocks.First, blocks.Count, data = blocks.First+n, blocks.Count-n, data[n*block.Size:]
		if at == 0 {
			clear(p.data)
			continue
		}
		if at.Extent() != route.extent {
			*route = router{at.Extent(), v.readerLocked(at.Extent())}
		}
		if route.reader == nil {
			v.retryLocked(p)
			continue
		}
		r.Parts++
		route.reader.waiting.push(p)
		route.reader.slots += p.count()
	}
}

// readerLocked returns nil if no copy is known to be up.
func (v *Volume) readerLocked(id slot.ExtentID) *reader {
	e, _ := v.db.Extent(id)
	for _, disk := range e.Replicas {
		if v.Pool.Up(disk) {
			if v.readers[disk] == nil {
				v.readers[disk] = &reader{disk: disk}
			}
			return v.readers[disk]
		}
	}
	return nil
}

func (v *Volume) retryLocked(p piece) {
	v.Stats.Retries.Add(1)
	v.goLocked(p.request, func() error {
		_, err := v.readBlocks(p.first, p.data, p.deadline)
		return err
	})
}

// takeReadsLocked appends the calls that may now be made. Each must be launched.
func (v *Volume) takeReadsLocked(due []*readJob) []*readJob {
	for _, r := range v.readers {
		for r.slots > 0 && r.calls < fewCalls || r.slots >= fullCall && r.flying < manySlots {
			j := jobs.Get().(*readJob)
			j.take(r)
			r.calls++
			v.reading.Add(1)
			due = append(due, j)
		}
	}
	return due
}

// readJob is the memory of one call.
type readJob struct {
	peers.Exchange
	reader *reader
	pieces []piece
	failed []bool
	spans  command.Spans
	data   []byte
	done   finished
}

var jobs = sync.Pool{New: func() any { return new(readJob) }}

func (j *readJob) take(r *reader) {
	j.reader, j.pieces = r, j.pieces[:0]
	slots := 0
	for r.waiting.len() > 0 {
		p := r.waiting.front()
		// A large piece goes alone, and so needs no copying.
		if slots > 0 && (slots+p.count() > slot.PerCall || p.count() >= fullCall || j.pieces[0].count() >= fullCall) {
			break
		}
		j.pieces, slots = append(j.pieces, *p), slots+p.count()
		r.waiting.pop()
	}
	r.slots, r.flying = r.slots-slots, r.flying+slots
}

// launchReads makes calls. Most need no goroutine, unless they fail.
func (v *Volume) launchReads(due []*readJob) {
	for _, j := range due {
		slots := 0
		j.spans, j.data = j.Body[:0], j.pieces[0].data
		for _, p := range j.pieces {
			j.spans, slots = j.spans.Add(slot.Span{Place: p.at, Count: p.count()}), slots+p.count()
		}
		if len(j.pieces) > 1 {
			j.data = v.Get(slots * block.Size)
		}
		ended := func(got slot.Batch, ok bool) {
			if ok {
				v.endRead(j, got, true)
			} else {
				v.running.Go(func() { v.readAndWait(j) })
			}
		}
		if !v.Pool.Up(j.reader.disk) || !v.Pool.StartRead(v.ctx, j.reader.disk, j.spans, j.data, &j.Exchange, ended) {
			ended(slot.Batch{}, false)
		}
	}
}

func (v *Volume) readAndWait(j *readJob) {
	if !v.Pool.Up(j.reader.disk) { // it may have fallen silent while these waited
		v.endRead(j, slot.Batch{}, false)
		return
	}
	got, err := v.Pool.Read(v.ctx, j.reader.disk, j.spans, j.data, &j.Exchange)
	v.endRead(j, got, err == nil)
}

// endRead completes the pieces that the call got intact, and retries the rest.
func (v *Volume) endRead(j *readJob, got slot.Batch, answered bool) {
	defer v.reading.Done()
	j.check(got, answered)
	if len(j.pieces) > 1 {
		v.Put(j.data)
	}
	v.mu.Lock()
	for i, p := range j.pieces {
		if j.failed[i] {
			v.retryLocked(p)
		}
		j.done.note(p.request, nil)
	}
	j.reader.calls--
	j.reader.flying -= len(j.data) / block.Size
	due := v.takeReadsLocked(make([]*readJob, 0, manyCalls))
	v.mu.Unlock()
	v.launchReads(due) // first, so that the node works while the replies are written
	v.complete(&j.done)
	clear(j.pieces)
	j.In, j.data = nil, nil
	jobs.Put(j)
}

// check moves intact pieces to their places, and marks the others as failed.
func (j *readJob) check(got slot.Batch, answered bool) {
	j.failed = j.failed[:0]
	next := 0
	for _, p := range j.pieces {
		intact := answered
		for i := 0; intact && i < p.count(); i++ {
			intact = got.Valid(next+i, p.at.Plus(i)) && holds(got.Tag(next+i), p.first+int64(i))
		}
		if intact && len(j.pieces) > 1 {
			copy(p.data, got.Slice(next, p.count()).Data)
		}
		j.failed, next = append(j.failed, !intact), next+p.count()
	}
}

func holds(t slot.Tag, number int64) bool { return t.Kind() == slot.Data && t.Block() == number }
