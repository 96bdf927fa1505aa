package stream

import (
	"io"
	"sync"
	"testing"

	"github.com/farwire/farwire/stream/internal/streamproto"
)

func TestStalledReadersKeepToTheBudget(t *testing.T) {
	const count, limit = 40, 16 << 20
	eachPath(t, func(t *testing.T, device string) {
		eventually(t, "earlier tests' windows", func() bool { return budget.Used() == 0 })
		defer SetMemoryBudget(SetMemoryBudget(limit))
		var writers sync.WaitGroup
		defer writers.Wait()
		var stalled []*Conn
		data := make([]byte, 32<<10)
		for range count {
			a, b := connect(t, on(device))
			defer a.Abort()
			writers.Go(func() {
				for err := error(nil); err == nil; _, err = a.Write(data) {
				}
			})
			eventually(t, "a full window", func() bool { return b.Stats().BytesReceived >= streamproto.MinWindow })
			stalled = append(stalled, b)
		}
		// A stream that is read still gets a window beyond the least.
		a, b := connect(t, on(device))
		transfer(t, a, b, pattern(1, 4<<20), 4<<20)
		eventually(t, "growth", func() bool {
			n := takesAtOnce(a)
			must(io.CopyN(io.Discard, b, int64(n)))
			return n > streamproto.MinWindow
		})
		var held uint64
		for _, c := range stalled {
			held += c.Stats().BytesReceived
		}
		if most := uint64(count*streamproto.MinWindow + limit/8); held > most {
			t.Errorf("%d stalled readers hold %d bytes; allowed: %d", count, held, most)
		}
	})
}

// takesAtOnce fills the window without waiting for the peer, and returns how much that took.
func takesAtOnce(c *Conn) (total int) {
	c.do(func() {
		for n, data := 1, make([]byte, 64<<10); n > 0; total += n {
			n = c.session.Write(data)
		}
	})
	return total
}
