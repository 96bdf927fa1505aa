package volume

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/peers"
	"github.com/farwire/farwire/internal/store/slot"
)

var errLease = errors.New("etcd has not confirmed that this is still the volume's writer")

// leaseErr is nil if no other writer can have changed the volume.
func (v *Volume) leaseErr() error {
	if v.writer != nil && !v.writer.Held() {
		return errLease
	}
	return nil
}

// whileCurrent calls look with the lock held, once the index is sure to be the newest.
func (v *Volume) whileCurrent(deadline time.Time, look func()) error {
	return v.persist(deadline, func() error {
		v.mu.Lock()
		defer v.mu.Unlock()
		err := v.leaseErr()
		if err == nil {
			look()
		}
		return err
	})
}

// readBytes is the patient way to read anything.
func (v *Volume) readBytes(offset int64, data []byte, deadline time.Time) error {
	for len(data) > 0 {
		skip := int(offset % block.Size)
		buffer := v.Get(min((skip+len(data)+block.Size-1)/block.Size, slot.PerCall) * block.Size)
		_, err := v.readBlocks(offset/block.Size, buffer, deadline)
		n := 0
		if err == nil {
			n = copy(data, buffer[skip:])
		}
		v.Put(buffer)
		if err != nil {
			return err
		}
		offset, data = offset+int64(n), data[n:]
	}
	return nil
}

func (v *Volume) placesLocked(first int64, count int) []slot.Place {
	places := make([]slot.Place, 0, count)
	for len(places) < count {
		at, n := v.index.Find(slot.Range{First: first + int64(len(places)), Count: int64(count - len(places))})
		places = append(places, peers.Places(slot.Span{Place: at, Count: int(n)})...)
	}
	return places
}

// readBlocks reads up to slot.PerCall blocks from whichever copy has them, and
// returns where they were. It looks them up for each attempt, as they may move.
func (v *Volume) readBlocks(first int64, data []byte, deadline time.Time) (places []slot.Place, err error) {
	b := slot.Batch{Tags: make([]byte, len(data)/block.Size*slot.TagSize), Data: data}
	err = v.persist(deadline, func() error {
		if err := v.whileCurrent(deadline, func() { places = v.placesLocked(first, b.Len()) }); err != nil {
			return err
		}
		err := v.fetch(places, b)
		if isGone(err) {
			v.mu.Lock()
			defer v.mu.Unlock()
			if !slices.Equal(places, v.placesLocked(first, b.Len())) {
				return errStale
			}
		}
		return err
	})
	for i := 0; err == nil && i < len(places); i++ {
		if places[i] != 0 && !holds(b.Tag(i), first+int64(i)) {
			err = fmt.Errorf("%v does not hold block %d", places[i], first+int64(i))
		}
	}
	if err != nil {
		clear(data)
		if v.Err() == nil {
			v.Logger.Error("a read has failed", "offset", first*block.Size, "cause", err)
		}
	}
	return places, err
}

// fetch fills b from up to slot.PerCall places, with zeroes for no place.
func (v *Volume) fetch(places []slot.Place, b slot.Batch) error {
	if slices.Contains(places, slot.Lost) {
		return ErrLost
	}
	return byExtent(places, b, func(id slot.ExtentID, places []slot.Place, b slot.Batch) error {
		e, exists := v.db.Extent(id)
		if !exists {
			return fmt.Errorf("extent %d has been deleted", id)
		}
		v.mu.Lock()
		absent := v.isAbsentLocked(id)
		v.mu.Unlock()
		if absent {
			return v.fetchAbsent(e, places, b)
		}
		return v.Pool.Fetch(v.ctx, e.Replicas, places, b)
	})
}

// byExtent has fill get the slots of one extent at a time.
func byExtent(places []slot.Place, b slot.Batch, fill func(slot.ExtentID, []slot.Place, slot.Batch) error) error {
	groups := map[slot.ExtentID][]int{}
	for i, at := range places {
		if at == 0 {
			clear(b.Block(i))
		} else {
			groups[at.Extent()] = append(groups[at.Extent()], i)
		}
	}
	for _, id := range slices.Sorted(maps.Keys(groups)) {
		indices := groups[id]
		if len(indices) == len(places) {
			return fill(id, places, b)
		}
		some, part := make([]slot.Place, len(indices)), slot.NewBatch(len(indices))
		for j, i := range indices {
			some[j] = places[i]
		}
		if err := fill(id, some, part); err != nil {
			return err
		}
		for j, i := range indices {
			copy(b.Tag(i), part.Tag(j))
			copy(b.Block(i), part.Block(j))
		}
	}
	return nil
}
