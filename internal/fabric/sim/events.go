package sim

import (
	"container/heap"
	"math/bits"
	"slices"
	"sort"
	"unsafe"

	"github.com/farwire/farwire/internal/fabric/units"
)

// A target is what an event happens to. p is nil unless a packet arrives.
type target interface{ fire(p *packet) }

// action is a target for what is too rare to deserve a type.
type action func()

func (a action) fire(*packet) { a() }

type event struct {
	target target
	packet *packet
	order  uint32 // decides among simultaneous events; it wraps
	offset uint16 // picoseconds into its slot
	lines  uint16 // how many of the packet's cache lines the target reads
}

func (e *event) compare(other *event) int {
	if e.offset != other.offset {
		return int(e.offset) - int(other.offset)
	}
	return int(int32(e.order - other.order))
}

// The calendar has a slot for each nanosecond of the near future.
const (
	slotCount = 1 << 13
	slotWidth = units.Nanosecond
)

// calendar yields events by time, and simultaneous ones by their order. Near
// events cost the same however many there are, and only far ones need a heap.
type calendar struct {
	current  []event // the present slot, sorted
	taken    int     // of current
	present  int64   // its number
	slots    [slotCount][]event
	occupied [slotCount / 64]uint64
	spare    [][]event
	far      farEvents
}

func (c *calendar) add(at units.Time, order uint32, to target, p *packet, lines uint16) {
	slot, offset := int64(uint64(at)/uint64(slotWidth)), uint16(uint64(at)%uint64(slotWidth))
	if uint64(slot-c.present-1) >= slotCount-1 {
		c.addElsewhere(slot, event{to, p, order, offset, lines})
		return
	}
	i := uint64(slot) % slotCount
	events := &c.slots[i]
	n := len(*events)
	if n == cap(*events) {
		c.grow(i)
	}
	// Copying a whole event in would wait for earlier stores that missed the cache.
	*events = (*events)[:n+1]
	e := &(*events)[n]
	e.target, e.packet, e.order, e.offset, e.lines = to, p, order, offset, lines
}

func (c *calendar) grow(i uint64) {
	c.occupied[i/64] |= 1 << (i % 64)
	if last := len(c.spare) - 1; c.slots[i] == nil && last >= 0 {
		c.slots[i], c.spare = c.spare[last], c.spare[:last]
	}
	c.slots[i] = slices.Grow(c.slots[i], 1)
}

// addElsewhere adds an event of the present slot or the far future.
func (c *calendar) addElsewhere(slot int64, e event) {
	if slot > c.present {
		c.far = append(c.far, farEvent{e, slot})
		heap.Fix(&c.far, len(c.far)-1)
		return
	}
	rest := c.current[c.taken:]
	i := sort.Search(len(rest), func(i int) bool { return rest[i].compare(&e) > 0 })
	c.current = slices.Insert(c.current, c.taken+i, e)
}

// next removes the earliest event, which is valid until the next add. It returns
// nil if there is none.
func (c *calendar) next() (*event, units.Time) {
	if c.taken == len(c.current) && !c.advance() {
		return nil, 0
	}
	if ahead := c.taken + fetchedEvents; ahead < len(c.current) {
		c.current[ahead].fetch()
	}
	e := &c.current[c.taken]
	c.taken++
	return e, units.Time(c.present)*slotWidth + units.Time(e.offset)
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
	if len(c.far) > 0 && (!near || c.far[0].slot <= slot) {
		slot = c.far[0].slot
	} else if !near {
		return false
	}
	events := c.current[:0]
	for len(c.far) > 0 && c.far[0].slot == slot {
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
	c.current, c.taken, c.present = events, 0, slot
	c.prepare()
	return true
}

// prepare fetches what the coming slots will need. The packets in flight do not
// fit the processor's cache, and waiting for each in turn would take most of the time.
func (c *calendar) prepare() {
	const packetsAhead, eventsAhead = 2, 5
	soon := c.slots[uint64(c.present+packetsAhead)%slotCount]
	for i := range min(len(soon), fetchedEvents) {
		soon[i].fetch()
	}
	if events := c.slots[uint64(c.present+eventsAhead)%slotCount]; len(events) > 0 {
		prefetch(unsafe.Pointer(&events[0]), 1+min(len(events), fetchedEvents)*int(unsafe.Sizeof(event{}))/cacheLine)
	}
}

// fetchedEvents is how many of a slot are prepared for; next sees to the rest.
const fetchedEvents = 16

func (e *event) fetch() {
	if e.lines > 0 {
		prefetch(unsafe.Pointer(e.packet), int(e.lines))
	}
	switch p := e.target.(type) {
	case *port:
		prefetch(unsafe.Pointer(p), 2)
	case *egress:
		prefetch(unsafe.Pointer(p), 2)
	}
}

func sortByTime(events []event) {
	const short = 48
	for i := 1; i < len(events); i++ {
		if events[i-1].compare(&events[i]) <= 0 {
			continue
		}
		if len(events) > short {
			slices.SortFunc(events, func(a, b event) int { return a.compare(&b) })
			return
		}
		e, j := events[i], i
		for ; j > 0 && events[j-1].compare(&e) > 0; j-- {
			events[j] = events[j-1]
		}
		events[j] = e
	}
}

type farEvent struct {
	event
	slot int64
}

// farEvents is kept in order by heap.Fix alone, as Push and Pop would allocate.
type farEvents []farEvent

func (h *farEvents) Len() int      { return len(*h) }
func (h *farEvents) Swap(i, j int) { (*h)[i], (*h)[j] = (*h)[j], (*h)[i] }
func (h *farEvents) Push(any)      {}
func (h *farEvents) Pop() any      { return nil }

func (h *farEvents) Less(i, j int) bool {
	return (*h)[i].slot < (*h)[j].slot
}

func (h *farEvents) take() event {
	first, last := (*h)[0].event, len(*h)-1
	(*h)[0] = (*h)[last]
	if *h = (*h)[:last]; last > 0 {
		heap.Fix(h, 0)
	}
	return first
}
