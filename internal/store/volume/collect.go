package volume

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/index"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/peers"
	"github.com/farwire/farwire/internal/store/slot"
)

// policy says how much garbage is borne: a part of what is live, and some more.
type policy struct {
	part    int // as in a quarter
	extents int
	slots   int
	// On tight disks the part is borne in each extent, and not in the whole
	// volume, beside which the reserves may be small.
	tight bool
	// With no room for more, only tiny extents are emptied.
	cramped bool
}

var (
	whileBusy = policy{part: 1, extents: 2}
	whileIdle = policy{part: 4, slots: 64}
	whileLow  = policy{part: 1, slots: 8, tight: true}
	whileFull = policy{part: 16, slots: 8, tight: true}
)

const (
	// A tiny extent's record and files count as garbage, so that such extents merge.
	tinyExtent, extentOverhead = 16, 4
	// How many rounds in a row may gain nothing.
	futileRounds = 4
	// How long nodes may take to delete what a checkpoint has let go.
	freeingTime = 3 * time.Second
)

// progress notices when collection gains nothing, as its own checkpoints make garbage.
type progress struct {
	least, futile int // the least garbage seen since the user's last change, and rounds since
}

func (p progress) exhausted(garbage int) bool {
	return p.futile >= futileRounds && garbage <= 2*p.least
}

func (p *progress) note(garbage int) {
	if p.futile++; p.least == 0 || garbage < p.least || garbage > 2*p.least && p.futile > futileRounds {
		*p = progress{least: garbage}
	}
}

type holding struct {
	id            slot.ExtentID
	live, garbage int
	cost          int // of moving what is live
}

// holdings lists the extents that only this volume keeps.
func (t *tidier) holdings() (held []holding) {
	v, id := t.v, t.v.writer.Volume.ID
	v.db.View(func(s *meta.State) {
		pinned, usage := s.Pinned(id), s.Roots[id].Usage
		for _, e := range s.Extents {
			if !pinned[e.ID] && (usage[e.ID] > 0 || e.Volume == id && s.InLog(e)) {
				held = append(held, holding{id: e.ID, garbage: e.Length})
			}
		}
	})
	v.mu.Lock()
	defer v.mu.Unlock()
	for i := range held {
		h := &held[i]
		if h.id == v.log.open.id {
			h.garbage = v.log.open.acknowledged
		}
		h.live, h.cost = v.index.Needs(h.id), v.index.CostOfLeaving(h.id)
		if h.garbage = max(h.garbage-h.live, 0); h.live < tinyExtent {
			h.garbage += extentOverhead
		}
	}
	return slices.DeleteFunc(held, func(h holding) bool { return h.live > 0 && (t.stuck[h.id] || v.isAbsentLocked(h.id)) })
}

// victims chooses the extents that free most for least, up to a round's worth.
// Each round walks the index, so rounds grow with the volume.
func (t *tidier) victims(p policy) (victims map[slot.ExtentID]bool, garbage int) {
	held := t.holdings()
	var live, moving int
	for _, h := range held {
		live, garbage = live+h.live, garbage+h.garbage
	}
	t.v.mu.Lock()
	exhausted := t.progress.exhausted(garbage)
	t.v.mu.Unlock()
	borne := live/p.part + p.extents*t.v.ExtentSlots + min(p.slots, t.v.ExtentSlots)
	budget, left := max(t.v.ExtentSlots, live/16), garbage
	if p.tight {
		borne, budget = p.slots, tinyExtent
		held = slices.DeleteFunc(held, func(h holding) bool {
			passed := h.garbage*p.part < h.live || p.cramped && h.cost >= tinyExtent
			if passed {
				left -= h.garbage
			}
			return passed
		})
	}
	if left <= borne || exhausted {
		return nil, garbage
	}
	slices.SortFunc(held, func(a, b holding) int {
		return cmp.Or(cmp.Compare(int64(a.live)*int64(b.garbage), int64(b.live)*int64(a.garbage)), cmp.Compare(a.id, b.id))
	})
	victims, freed := map[slot.ExtentID]bool{}, 0
	for _, h := range held {
		if e, _ := t.v.db.Extent(h.id); h.live > 0 && !slices.ContainsFunc(e.Replicas, t.v.Pool.Up) {
			continue
		}
		if h.live > 0 && (moving >= budget || left <= borne/2 || h.garbage*p.part < h.live) {
			break
		}
		if p.tight && h.live >= tinyExtent && freed >= h.live {
			break // the move is better made once there is that room
		}
		victims[h.id], moving, left, freed = true, moving+h.live, left-h.garbage, freed+h.garbage
	}
	return victims, garbage
}

// mayFreeSpace reports whether collection has made room or is about to.
func (t *tidier) mayFreeSpace() bool {
	at := time.Duration(t.collected.Load())
	victims, _ := t.victims(whileFull)
	return at > 0 && time.Since(t.born)-at < freeingTime || len(victims) > 0 && !t.cramped.Load()
}

// collect does one round, if the policy calls for one: it moves what is live in
// the victims through the log, and lets them go with a checkpoint.
func (t *tidier) collect(p policy) (collected bool, err error) {
	v := t.v
	victims, garbage := t.victims(p)
	room, err := t.allow(victims, p.tight)
	if p.cramped = errors.Is(err, block.ErrNoSpace); p.cramped {
		victims, _ = t.victims(p)
		room, err = &allowance{v: v, tight: true}, nil
	}
	if t.cramped.Store(p.cramped); err != nil || len(victims) == 0 {
		return false, err
	}
	v.mu.Lock()
	open := v.log.open.id
	v.mu.Unlock()
	if victims[open] {
		if err := v.log.seal(v.ctx); err != nil {
			return false, err
		}
	}
	// If that stops short, the victims that hold next to nothing can still go.
	stopped := t.evict(victims, room)
	v.mu.Lock()
	maps.DeleteFunc(victims, func(id slot.ExtentID, _ bool) bool {
		return v.index.BlocksIn(id) > 0 || stopped != nil && v.index.CostOfLeaving(id) >= tinyExtent
	})
	v.mu.Unlock()
	if len(victims) == 0 && errors.Is(stopped, block.ErrNoSpace) {
		t.cramped.Store(true)
		return false, nil
	} else if len(victims) == 0 && stopped != nil {
		return false, stopped
	}
	t.collected.Store(int64(time.Since(t.born)) + 1)
	if err := t.save(victims); err != nil {
		return false, err
	}
	t.collected.Store(int64(time.Since(t.born)) + 1)
	v.mu.Lock()
	defer v.mu.Unlock()
	t.progress.note(garbage)
	return true, nil
}

// evict moves the blocks that are in some extents.
func (t *tidier) evict(victims map[slot.ExtentID]bool, room *allowance) error {
	v := t.v
	for next := int64(0); next < index.Blocks; {
		var runs []index.Run
		v.mu.Lock()
		if anyKey(victims, func(id slot.ExtentID) bool { return v.index.BlocksIn(id) > 0 }) {
			runs, next = v.index.Select(next, func(at slot.Place) bool { return victims[at.Extent()] })
		} else {
			next = index.Blocks
		}
		v.mu.Unlock()
		if err := t.moveAll(runs, room); err != nil {
			return err
		}
	}
	return nil
}

func anyKey[K comparable](set map[K]bool, test func(K) bool) bool {
	for k := range set {
		if test(k) {
			return true
		}
	}
	return false
}

func (t *tidier) moveAll(runs []index.Run, room *allowance) error {
	for len(runs) > 0 {
		var changes []change
		var places []slot.Place
		for len(runs) > 0 && len(places) < slot.PerCall {
			run := &runs[0]
			n := min(int(run.Count), slot.PerCall-len(places))
			changes = append(changes, change{kind: slot.Data, Range: slot.Range{First: run.First, Count: int64(n)}, conditional: true, expect: run.Place})
			places = append(places, peers.Places(slot.Span{Place: run.Place, Count: n})...)
			if run.First, run.Count, run.Place = run.First+int64(n), run.Count-int64(n), run.Place.Plus(n); run.Count == 0 {
				runs = runs[1:]
			}
		}
		if err := room.take(len(places)); err != nil {
			return err
		}
		if err := t.move(changes, places); err != nil {
			return err
		}
	}
	return nil
}

// move leaves blocks that have changed meanwhile, or are damaged, for another round.
func (t *tidier) move(changes []change, places []slot.Place) error {
	v := t.v
	b := slot.Batch{Tags: make([]byte, len(places)*slot.TagSize), Data: v.Get(len(places) * block.Size)}
	defer v.Put(b.Data)
	if err := v.fetch(places, b); isGone(err) {
		v.Logger.Error("garbage collection passes over damage", "cause", err)
		v.mu.Lock()
		defer v.mu.Unlock()
		for _, at := range places {
			t.stuck[at.Extent()] = true
		}
		return nil
	} else if err != nil {
		return err
	}
	for i, next := 0, 0; i < len(changes); i++ {
		c := &changes[i]
		c.data, c.deadline = b.Slice(next, int(c.Count)).Data, v.deadline()
		next += int(c.Count)
	}
	v.Stats.MovedBytes.Add(int64(len(b.Data)))
	if err := v.log.commit(changes...); !errors.Is(err, errStale) {
		return err
	}
	return nil
}
