package streamproto

// A window starts at MinWindow. It grows when the sender has filled it and says that
// it is hungry, if the receiver's budget allows. A grant cannot be taken back, so a
// window shrinks only as it is read, or when an idle sender yields what it holds.
//
// Hunger and yielding are states that every frame shows, and the newest frame counts.
// So neither is lost with a carrier.

const (
	growthFactor = 4
	// earlyWindow is the most that a peer may send before Accepted is called.
	earlyWindow = 128 << 10
)

// grant is the window that this end gives the peer.
type grant struct {
	limit   uint64 // the peer may send up to here
	room    uint64 // how far ahead of the reader the limit is kept
	ceiling uint64 // of room
	charged uint64 // to the budget

	hungry, yielded      bool   // as the peer's newest frame has them
	receivedAt, readUpTo uint64 // the stream at the last growth
}

// allowance is the window that the peer gives this end.
type allowance struct {
	limit    uint64 // what the peer has granted
	consumed uint64 // what its program has read
	keep     uint64 // the most that this end keeps unacknowledged, within its own budget

	hungry, yielded bool
	toldHungry      bool
	yielding        bool   // the peer has not shown that it knows of the last yield
	endAtSweep      uint64 // how much had been written then
}

func (r *receiver) window() uint64 { return r.limit - r.consumed }
func (t *sender) window() uint64   { return max(t.limit-min(t.limit, t.consumed), MinWindow) }

func (s *Session) windowFlags() (flags uint8) {
	if s.tx.hungry {
		flags |= flagHungry
	}
	if s.tx.yielded {
		flags |= flagYield
	}
	if s.rx.yielded {
		flags |= flagYieldSeen
	}
	return flags
}

// handleWindow applies the peer's newest frame.
func (s *Session) handleWindow(f *frame) {
	t, r := &s.tx, &s.rx
	t.consumed = f.limit - uint64(f.window)
	if t.yielding = (f.flags&flagYieldSeen != 0) != t.yielded; !t.yielding {
		t.limit = f.limit
	}
	if yielded := f.flags&flagYield != 0; yielded != r.yielded {
		r.yielded, r.urgent = yielded, true
		r.room, r.limit = MinWindow, min(r.limit, r.received+MinWindow)
		s.advanceLimit()
	}
	if r.hungry = f.flags&flagHungry != 0; r.hungry {
		r.urgent = r.urgent || r.stale()
		s.growWindow()
	}
}

// growWindow serves a hungry peer that has used the window that it has.
func (s *Session) growWindow() {
	r := &s.rx
	window := r.window()
	if window >= r.ceiling || r.closed || r.received < r.limit && r.received-r.receivedAt < window/2 {
		return
	}
	why := forWaiting
	if r.consumed-r.readUpTo >= window/2 {
		why = forSpeed
	}
	for size := min(growthFactor*window, r.ceiling); size > window; size /= 2 {
		if s.config.Budget.take(size-window, size, why) {
			r.room, r.limit, r.charged = size, r.consumed+size, r.charged+size-window
			r.receivedAt, r.readUpTo, r.hungry, r.urgent = r.received, r.consumed, false, true
			return
		}
	}
}

// advanceLimit follows the reader, and gives the budget what the window has shrunk by.
func (s *Session) advanceLimit() {
	r := &s.rx
	r.limit = max(r.limit, r.consumed+r.room)
	if due := r.window() - MinWindow; due < r.charged {
		s.config.Budget.give(r.charged - due)
		r.charged = due
	}
}

// room is how much Write would take. It takes only what the receiver has granted,
// so delivery never waits for the peer's program.
func (s *Session) room() int {
	t := &s.tx
	if t.end >= t.limit {
		return 0
	}
	// Even the shortest segment holds a block.
	if t.end >= t.acked+t.keep || uint64(t.segments.Len())*FrameSize >= t.keep {
		size := min(2*t.keep, s.maxWindow)
		if size == t.keep || !s.config.Budget.take(size-t.keep, size, forSpeed) {
			return 0
		}
		t.keep = size
	}
	return int(min(t.limit, t.acked+t.keep) - min(t.end, t.acked+t.keep))
}

// hunger tells the peer that Write waits, if a larger window or an acknowledgement would help.
func (s *Session) hunger() {
	if t := &s.tx; !t.hungry && (t.window() < s.maxWindow || t.end < t.limit) {
		t.hungry, s.rx.urgent, s.active = true, true, true
		s.poke()
	}
}

// shrinkable reports whether a sweep could give anything back to either end's budget.
func (s *Session) shrinkable() bool {
	t := &s.tx
	return t.keep > MinWindow || t.limit > t.end+MinWindow || s.rx.room > MinWindow && s.rx.consumed != s.readAtSweep
}

func (s *Session) sweepWindows() {
	t, r, budget := &s.tx, &s.rx, s.config.Budget
	idle := t.end-t.endAtSweep < t.window()/4 && t.segments.Len() == 0
	t.endAtSweep, s.readAtSweep = t.end, r.consumed
	if idle && !t.yielding && t.limit > t.end+MinWindow {
		t.limit, t.yielded, t.yielding = t.end+MinWindow, !t.yielded, true
		r.urgent, s.active = true, true
	}
	if idle {
		s.setKeep(MinWindow)
	} else if budget.crowded(t.keep) {
		s.setKeep(max(t.keep/2, MinWindow))
	}
	if budget.crowded(r.room) {
		r.room = max(r.room/2, MinWindow)
	}
}

func (s *Session) setKeep(smaller uint64) {
	s.config.Budget.give(s.tx.keep - smaller)
	s.tx.keep = smaller
}

func (s *Session) closeWindows() {
	s.setKeep(MinWindow)
	s.config.Budget.give(s.rx.charged)
	s.rx.charged = 0
}
