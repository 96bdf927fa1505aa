package streamproto

import "sync/atomic"

// Budget bounds what the sessions of a process hold beyond MinWindow each way.
// It is safe for concurrent use.
type Budget struct {
	limit, used atomic.Int64
}

// NewBudget returns a budget of so many bytes.
func NewBudget(limit int64) *Budget {
	b := new(Budget)
	b.limit.Store(limit)
	return b
}

// SetLimit changes the budget, and returns what it was. Windows shrink to fit as they are read.
func (b *Budget) SetLimit(limit int64) int64 { return b.limit.Swap(limit) }

// Limit returns the budget.
func (b *Budget) Limit() int64 { return b.limit.Load() }

// Used returns how much of the budget is taken.
func (b *Budget) Used() int64 { return b.used.Load() }

// need is why a session wants memory, which decides how much must stay free.
type need uint8

const (
	// forSpeed is for data that is being read. A window may grow as long as twice
	// its size stays free, so that the streams of a busy process get equal shares.
	forSpeed need = iota
	// forCredits is for receives, which stay as long as their link.
	forCredits
	// forWaiting is for data that nobody reads yet.
	forWaiting
)

// take adds extra to a holding that then has this size, or reports that it may not.
func (b *Budget) take(extra, size uint64, why need) bool {
	limit := b.limit.Load()
	ceiling := [...]int64{forSpeed: limit - 2*int64(size), forCredits: limit / 2, forWaiting: limit / 8}[why]
	for used := b.used.Load(); used+int64(extra) <= ceiling; used = b.used.Load() {
		if b.used.CompareAndSwap(used, used+int64(extra)) {
			return true
		}
	}
	return false
}

func (b *Budget) give(bytes uint64) { b.used.Add(-int64(bytes)) }

// crowded reports whether a holding of this size is more than what is free, and so more than its share.
func (b *Budget) crowded(size uint64) bool { return b.limit.Load()-b.used.Load() < int64(size) }
