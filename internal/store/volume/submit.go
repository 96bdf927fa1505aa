package volume

import (
	"bytes"
	"errors"
	"fmt"
	"time"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/slot"
)

var zeroes [block.Size]byte

// finished gathers requests, to be completed once the volume's lock is released.
type finished []*block.Request

// note ends one part of a request. The caller holds the volume's lock.
func (f *finished) note(r *block.Request, err error) {
	if r.Err == nil {
		r.Err = err
	}
	if r.Parts--; r.Parts == 0 {
		*f = append(*f, r)
	}
}

func (v *Volume) complete(f *finished) {
	for _, r := range *f {
		if r.Err != nil && !errors.Is(r.Err, errStale) {
			v.Stats.Failures.Add(1)
		}
	}
	for rest := *f; len(rest) > 0; {
		n := 1
		for n < len(rest) && rest[n].Sink == rest[0].Sink {
			n++
		}
		rest[0].Sink.Complete(rest[:n])
		rest = rest[n:]
	}
	clear(*f)
	*f = (*f)[:0]
}

// Submit implements block.Device.
func (v *Volume) Submit(requests []*block.Request) {
	var done finished
	var reads router
	deadline, logged := v.deadline(), false
	v.mu.Lock()
	// The lease is checked with the lock held, and the index cannot change
	// meanwhile: so it is the newest there is.
	current := v.leaseErr() == nil
	for _, r := range requests {
		r.Err, r.Parts = nil, 1
		length, err := v.admitLocked(r)
		blocks := slot.Range{First: r.Offset / block.Size, Count: length / block.Size}
		switch aligned := (r.Offset|length)%block.Size == 0; {
		case err != nil || length == 0:
		case r.Op == block.Read && aligned && current:
			v.routeLocked(&reads, r, blocks, deadline)
		case r.Op == block.Read:
			v.goLocked(r, func() error { return v.readBytes(r.Offset, r.Data, deadline) })
		case aligned:
			v.changeLocked(r, blocks, r.Data, deadline)
			logged = true
		default:
			v.changeBytesLocked(r, length, deadline)
			logged = true
		}
		done.note(r, err)
	}
	logged = logged && !v.log.keepsHoldingLocked()
	due := v.takeReadsLocked(make([]*readJob, 0, manyCalls))
	v.mu.Unlock()
	v.launchReads(due)
	if logged {
		v.log.wake.Raise()
	}
	v.complete(&done)
}

func (v *Volume) admitLocked(r *block.Request) (length int64, err error) {
	length = int64(len(r.Data))
	switch r.Op {
	case block.Read:
		v.Stats.Reads.Add(1)
		v.Stats.ReadBytes.Add(length)
	case block.Write:
		v.Stats.Writes.Add(1)
		v.Stats.WrittenBytes.Add(length)
	default:
		v.Stats.Zeroes.Add(1)
		length = r.Length
	}
	if r.Op != block.Read && v.ReadOnly() {
		return 0, block.ErrReadOnly
	}
	return length, v.check(r.Offset, length)
}

func (v *Volume) check(offset, length int64) error {
	if offset < 0 || length < 0 || length > v.Size()-offset {
		return fmt.Errorf("%d bytes at %d are %w", length, offset, block.ErrRange)
	}
	if v.ctx.Err() != nil {
		return v.Err()
	}
	return nil
}

// goLocked does part of a request in a goroutine of its own.
func (v *Volume) goLocked(r *block.Request, part func() error) {
	r.Parts++
	v.running.Go(func() {
		err := part()
		var done finished
		v.mu.Lock()
		done.note(r, err)
		v.mu.Unlock()
		v.complete(&done)
	})
}

// changeLocked queues whole blocks. Those that are all zeroes become trims.
func (v *Volume) changeLocked(r *block.Request, blocks slot.Range, data []byte, deadline time.Time) {
	if r.Op != block.Write {
		v.log.queueLocked(change{request: r, kind: slot.Trims, Range: blocks, deadline: deadline})
		return
	}
	isZero := func(i int64) bool { return bytes.Equal(data[i*block.Size:][:block.Size], zeroes[:]) }
	for i := int64(0); i < blocks.Count; {
		start, zero := i, isZero(i)
		for i++; i < blocks.Count && isZero(i) == zero; i++ {
		}
		c := change{request: r, kind: slot.Trims, Range: slot.Range{First: blocks.First + start, Count: i - start}, deadline: deadline}
		if !zero {
			c.kind, c.data, c.fresh = slot.Data, data[start*block.Size:i*block.Size], true
		}
		v.log.queueLocked(c)
	}
}

// changeBytesLocked splits a write or zeroing into whole blocks and ragged ends.
func (v *Volume) changeBytesLocked(r *block.Request, length int64, deadline time.Time) {
	for offset, end := r.Offset, r.Offset+length; offset < end; {
		start, size := offset, (end-offset)/block.Size*block.Size
		whole := start%block.Size == 0 && size > 0
		if !whole {
			size = min(end-start, block.Size-start%block.Size)
		}
		offset += size
		data := zeroes[:min(size, block.Size)]
		if r.Op == block.Write {
			data = r.Data[start-r.Offset:][:size]
		}
		if whole {
			v.changeLocked(r, slot.Range{First: start / block.Size, Count: size / block.Size}, data, deadline)
		} else {
			v.goLocked(r, func() error { return v.patch(start, data, r.Op == block.Write, deadline) })
		}
	}
}

// patch changes part of a block: it reads the block, and logs the result on
// condition that nothing else has changed it.
func (v *Volume) patch(offset int64, part []byte, fresh bool, deadline time.Time) error {
	blocks := slot.Range{First: offset / block.Size, Count: 1}
	lock := v.partial[blocks.First%int64(len(v.partial))]
	if err := lock.Take(v.ctx); err != nil {
		return err
	}
	defer lock.Leave()
	data := v.Get(block.Size)
	defer v.Put(data)
	for {
		places, err := v.readBlocks(blocks.First, data, deadline)
		if err != nil {
			return err
		}
		copy(data[offset%block.Size:], part)
		c := change{kind: slot.Data, Range: blocks, data: data, fresh: fresh, conditional: true, expect: places[0], deadline: deadline}
		if bytes.Equal(data, zeroes[:]) {
			c.kind, c.data, c.fresh = slot.Trims, nil, false
		}
		if err := v.log.commit(c); !errors.Is(err, errStale) {
			return err
		}
	}
}

// Runs implements block.Device.
func (v *Volume) Runs(offset, length int64, limit int) (runs []block.Run, err error) {
	if err := v.check(offset, length); err != nil {
		return nil, err
	}
	const maxLookups = 1 << 16 // bounds the time for which the lock is held
	err = v.whileCurrent(v.deadline(), func() {
		end := offset + length
		for lookups := 0; offset < end && lookups < maxLookups; lookups++ {
			first := offset / block.Size
			at, n := v.index.Find(slot.Range{First: first, Count: (end-1)/block.Size + 1 - first})
			run := block.Run{Length: min((first+n)*block.Size, end) - offset, Hole: at == 0}
			offset += run.Length
			if last := len(runs) - 1; last >= 0 && runs[last].Hole == run.Hole {
				runs[last].Length += run.Length
			} else if len(runs) < limit {
				runs = append(runs, run)
			} else {
				break
			}
		}
	})
	return runs, err
}
