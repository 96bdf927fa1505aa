package sim

import (
	"cmp"
	"container/heap"
	"math/bits"
	"slices"

	"github.com/farwire/farwire/internal/fabric/units"
)

// A target is what an event happens to. p is nil unless a packet arrives.
type target interface{ fire(p *packet) }

// action is a target for what is too rare to deserve a type.
type action func()

func (a action) fire(*packet) { a() }

type event struct {
	at     units.Time
	target target
	packet *packet
}

// The calendar has a slot for each nanosecond of the near future.
const (
	slotCount = 1 << 13
	slotWidth = units.Nanosecond
)

// calendar yields events by time, and simultaneous ones in the order added. Near
// events cost the same however many there are, and only far ones need a heap.
type calendar struct {
	current  []event // the present slot, sorted
	taken    int     // of current
	present  int64   // its number
	slots    [slotCount][]event
	occupied [slotCount / 64]uint64
	spare    [][]event
	far      farEvents
	added    uint64
	// warmth is a sum of no meaning. Reading a slot's packets for it has their
	// cache misses overlap, which Go has no other way to ask for.
	warmth int
}

func (c *calendar) add(at units.Time, to target, p *packet) {
	slot := int64(at / slotWidth)
	switch {
	case slot <= c.present:
		i := len(c.current)
		for i > c.taken && c.current[i-1].at > at {
			i--
		}
		c.current = slices.Insert(c.current, i, event{at, to, p})
	case slot-c.present < slotCount:
		i := uint64(slot) % slotCount
		events := c.slots[i]
		if last := len(c.spare) - 1; events == nil && last >= 0 {
			events, c.spare = c.spare[last], c.spare[:last]
		}
		// Copying a whole event in would wait for earlier stores that missed the cache.
		events = slices.Grow(events, 1)[:len(events)+1]
		e := &events[len(events)-1]
		e.at, e.target, e.packet = at, to, p
		c.slots[i] = events
		c.occupied[i/64] |= 1 << (i % 64)
	default:
		c.added++
		c.far = append(c.far, farEvent{event{at, to, p}, c.added})
		heap.Fix(&c.far, len(c.far)-1)
	}
}

// next removes the earliest event, which is valid until the next add. It returns
// nil if there is none.
func (c *calendar) next() *event {
	if c.taken == len(c.current) && !c.advance() {
		return nil
	}
	c.taken++
	return &c.current[c.taken-1]
}

func (c *calendar) isEmpty() bool {
	_, near := c.nextOccupied()
	return c.taken == len(c.current) && !near && len(c.far) == 0
}

func (c *calendar) nextOccupied() (slot int64, ok bool) {
	for slot = c.present + 1; slot-c.present < slotCount; slot = slot&^63 + 64 {
		i := uint64(slot) % slotCount
		if word := c.occupied[i/64] >> (i % 64); word != 0 {
			return slot + int64(bits.TrailingZeros64(word)), true
		}
	}
	return 0, false
}

func (c *calendar) advance() bool {
	slot, near := c.nextOccupied()
	if len(c.far) > 0 && (!near || int64(c.far[0].at/slotWidth) <= slot) {
		slot = int64(c.far[0].at / slotWidth)
	} else if !near {
		return false
	}
	// Far events were added before any near one of their slot.
	events := c.current[:0]
	for len(c.far) > 0 && int64(c.far[0].at/slotWidth) == slot {
		events = append(events, c.far.take())
	}
	i := uint64(slot) % slotCount
	if added := c.slots[i]; added != nil {
		if len(events) == 0 {
			events, added = added, events
		}
		events = append(events, added...)
		c.spare, c.slots[i] = append(c.spare, added[:0]), nil
		c.occupied[i/64] &^= 1 << (i % 64)
	}
	sortByTime(events)
	for i := range events {
		if p := events[i].packet; p != nil {
			c.warmth += int(p.size) + len(p.hops)
		}
	}
	c.current, c.taken, c.present = events, 0, slot
	return true
}

func sortByTime(events []event) {
	const short = 48
	for i := 1; i < len(events); i++ {
		if events[i-1].at <= events[i].at {
			continue
		}
		if len(events) > short {
			slices.SortStableFunc(events, func(a, b event) int { return cmp.Compare(a.at, b.at) })
			return
		}
		e, j := events[i], i
		for ; j > 0 && events[j-1].at > e.at; j-- {
			events[j] = events[j-1]
		}
		events[j] = e
	}
}

type farEvent struct {
	event
	order uint64
}

// farEvents is kept in order by heap.Fix alone, as Push and Pop would allocate.
type farEvents []farEvent

func (h *farEvents) Len() int      { return len(*h) }
func (h *farEvents) Swap(i, j int) { (*h)[i], (*h)[j] = (*h)[j], (*h)[i] }
func (h *farEvents) Push(any)      {}
func (h *farEvents) Pop() any      { return nil }

func (h *farEvents) Less(i, j int) bool {
	a, b := &(*h)[i], &(*h)[j]
	return a.at < b.at || a.at == b.at && a.order < b.order
}

func (h *farEvents) take() event {
	first, last := (*h)[0].event, len(*h)-1
	(*h)[0] = (*h)[last]
	if *h = (*h)[:last]; last > 0 {
		heap.Fix(h, 0)
	}
	return first
}
