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

func (v *Volume) startReadersLocked() {
	for _, r := range v.readers {
		for r.slots > 0 && r.calls < fewCalls || r.slots >= fullCall && r.calls < manyCalls {
			job := jobs.Get().(*readJob)
			job.take(r)
			r.calls++
			v.running.Go(func() { v.serveReads(r, job) })
		}
	}
}

// readJob is the memory of one goroutine's calls.
type readJob struct {
	peers.Exchange
	pieces []piece
	failed []bool
	slots  int
	done   finished
}

var jobs = sync.Pool{New: func() any { return new(readJob) }}

func (j *readJob) take(r *reader) {
	clear(j.pieces)
	j.pieces, j.slots = j.pieces[:0], 0
	for r.waiting.len() > 0 {
		p := r.waiting.front()
		// A large piece goes alone, and so needs no copying.
		if j.slots > 0 && (j.slots+p.count() > slot.PerCall || p.count() >= fullCall || j.pieces[0].count() >= fullCall) {
			break
		}
		j.pieces, j.slots = append(j.pieces, *p), j.slots+p.count()
		r.waiting.pop()
	}
	r.slots -= j.slots
}

func (v *Volume) serveReads(r *reader, j *readJob) {
	for len(j.pieces) > 0 {
		v.readPieces(r.disk, j)
		v.mu.Lock()
		for i, p := range j.pieces {
			if j.failed[i] {
				v.retryLocked(p)
			}
			j.done.note(p.request, nil)
		}
		if j.take(r); len(j.pieces) == 0 {
			r.calls--
		}
		v.mu.Unlock()
		v.complete(&j.done)
	}
	j.In = nil
	jobs.Put(j)
}

// readPieces makes one call, and marks the pieces that it did not get intact.
func (v *Volume) readPieces(disk slot.DiskID, j *readJob) {
	spans := command.Spans(j.Body[:0])
	for _, p := range j.pieces {
		spans = spans.Add(slot.Span{Place: p.at, Count: p.count()})
	}
	data := j.pieces[0].data
	if len(j.pieces) > 1 {
		data = v.Get(j.slots * block.Size)
		defer v.Put(data)
	}
	var got slot.Batch
	up := v.Pool.Up(disk) // it may have fallen silent while these waited
	if up {
		var err error
		got, err = v.Pool.Read(v.ctx, disk, spans, data, &j.Exchange)
		up = err == nil
	}
	j.failed = j.failed[:0]
	next := 0
	for _, p := range j.pieces {
		intact := up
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
