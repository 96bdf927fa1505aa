package pmem

import (
	"context"
	"crypto/sha256"
	"errors"
	"iter"
	"maps"
	"slices"

	"github.com/farwire/farwire/internal/rdma"
)

const (
	// chunkSize is the unit in which mirrors are compared and copied.
	chunkSize      = 256 << 10
	chunksPerBatch = maxTransfer / chunkSize
	// Writers go on during a catch-up, and wait only for its last round. That comes
	// when a batch is left, or after this many.
	maxRounds = 8
)

// catchUp makes one mirror like the others.
type catchUp struct {
	target *conn
	source func([]*call) error
	label  label // the source's
}

// difference is a chunk that the target must be sent.
type difference struct {
	extent
	held [sha256.Size]byte
}

func (j *catchUp) allChunks() iter.Seq[[]int64] {
	return func(yield func([]int64) bool) {
		var chunks []int64
		for offset := int64(0); offset < j.target.Size; offset += chunkSize {
			if chunks = append(chunks, offset); len(chunks) == chunksPerBatch || j.target.Size-offset <= chunkSize {
				if !yield(chunks) {
					return
				}
				chunks = chunks[:0]
			}
		}
	}
}

func (j *catchUp) hashCalls(offsets []int64) (calls []*call) {
	for _, offset := range offsets {
		calls = append(calls, &call{hash: extent{offset, min(chunkSize, j.target.Size-offset)}})
	}
	return calls
}

// copyAll refuses to overwrite a file that has data of its own and was never a mirror.
func (j *catchUp) copyAll() error {
	if j.target.Label.isBlank() {
		if err := j.compare(j.allChunks(), j.checkBlank); err != nil {
			return err
		}
	}
	return j.compare(j.allChunks(), j.copy)
}

// compare passes the differences in each batch of chunks to act.
func (j *catchUp) compare(batches iter.Seq[[]int64], act func([]difference) error) error {
	for offsets := range batches {
		ours, theirs := j.hashCalls(offsets), j.hashCalls(offsets)
		j.target.begin(theirs, true)
		sourceErr := j.source(ours)
		if err := j.target.finish(theirs, true); err != nil {
			return about(j.target.address, err)
		} else if sourceErr != nil {
			return sourceErr
		}
		var differences []difference
		for i, k := range theirs {
			if k.sum != ours[i].sum {
				differences = append(differences, difference{k.hash, k.sum})
			}
		}
		if len(differences) > 0 {
			if err := act(differences); err != nil {
				return err
			}
		}
	}
	return nil
}

func (j *catchUp) checkBlank(differences []difference) error {
	zeros := make([]byte, chunkSize)
	for _, d := range differences {
		if d.held != sha256.Sum256(zeros[:d.length]) {
			return about(j.target.address, rdma.Errorf(ErrDiverged,
				"it is new to this pool, but has other data near offset %d; name it first if that is the data to keep, or else remove its file", d.offset))
		}
	}
	return nil
}

func (j *catchUp) copy(differences []difference) error {
	if !j.target.Label.Partial {
		mixed := j.label.withUnused(j.target.Label.Unused...)
		mixed.Partial, mixed.Doubt = true, doubtNone
		if err := j.target.setLabel(mixed); err != nil {
			return about(j.target.address, err)
		}
	}
	calls := make([]*call, len(differences))
	for i, d := range differences {
		calls[i] = &call{data: make([]byte, d.length), offset: d.offset, read: true}
	}
	if err := j.source(calls); err != nil {
		return err
	}
	for _, k := range calls {
		k.read = false
	}
	return j.target.run(calls)
}

func (j *catchUp) copyChunks(offsets map[int64]struct{}) error {
	return j.compare(slices.Chunk(slices.Sorted(maps.Keys(offsets)), chunksPerBatch), j.copy)
}

// rejoin catches up a mirror while the pool is in use, and makes it present.
func (p *Pool) rejoin(m *mirror, c *conn) error {
	p.mu.Lock()
	job := catchUp{target: c, label: p.label, source: func(calls []*call) error {
		p.mu.Lock()
		defer p.mu.Unlock()
		return p.askSourceLocked(calls)
	}}
	m.err, m.written = about(m.address, errors.New("it is being caught up")), map[int64]struct{}{}
	p.mu.Unlock()
	everything := []*call{{persist: extent{0, p.size}}}
	err := p.checkKin(c, job.label)
	if err == nil {
		err = job.copyAll()
	}
	for round := 1; err == nil; round++ {
		if err = c.run(everything); err != nil {
			break
		}
		p.mu.Lock()
		written := m.written
		if m.written = map[int64]struct{}{}; len(written) <= chunksPerBatch || round == maxRounds {
			defer p.mu.Unlock()
			job.source = p.askSourceLocked
			return p.admitLocked(m, &job, written)
		}
		p.mu.Unlock()
		err = job.copyChunks(written)
	}
	return err
}

// admitLocked is the last round of a catch-up.
func (p *Pool) admitLocked(m *mirror, job *catchUp, written map[int64]struct{}) error {
	if err := job.copyChunks(written); err != nil {
		return err
	}
	if err := job.target.run([]*call{{persist: extent{0, p.size}}}); err != nil {
		return err
	}
	if c := job.target; c.Label.Partial {
		// Too few may be present to begin an epoch, and it may yet be the source for those.
		if err := c.setLabel(p.caughtUpLocked(c)); err != nil {
			return about(c.address, err)
		}
	}
	m.conn, m.err, m.written = job.target, nil, nil
	p.present = append(p.present, m)
	p.beginEpochLocked()
	return nil
}

func (p *Pool) askSourceLocked(calls []*call) error {
	if err := context.Cause(p.ctx); err != nil {
		return err
	}
	return p.present[0].conn.run(calls)
}

// noteWritesLocked tells each catch-up what a batch changes.
func (p *Pool) noteWritesLocked(calls []*call) {
	for _, m := range p.mirrors {
		if m.written == nil {
			continue
		}
		for _, k := range calls {
			if k.store {
				m.written[k.word-k.word%chunkSize] = struct{}{}
			}
			for at := k.offset - k.offset%chunkSize; !k.read && at < k.offset+int64(len(k.data)); at += chunkSize {
				m.written[at] = struct{}{}
			}
		}
	}
}
