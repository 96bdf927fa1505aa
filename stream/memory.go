package stream

import "github.com/farwire/farwire/stream/internal/streamproto"

// DefaultMemoryBudget is the budget of a process that has not called [SetMemoryBudget].
const DefaultMemoryBudget = 256 << 20

var budget = streamproto.NewBudget(DefaultMemoryBudget)

// SetMemoryBudget sets how many bytes the windows of all streams in this process may
// grow by, and returns the old budget. Each stream has 64 KiB each way whatever the
// budget, so a small one slows streams down and never stops them. A negative
// number changes nothing.
func SetMemoryBudget(bytes int64) int64 {
	if bytes < 0 {
		return budget.Limit()
	}
	return budget.SetLimit(bytes)
}
