package stream

import (
	"context"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/farwire/farwire/verbs"
)

const (
	defaultSpin = 50 * time.Microsecond
	// bulkSpins stretches the spin over the time that a long segment takes to arrive.
	bulkSpins = 5
	// forgivenMisses is how many spins in a row may find nothing. Each further
	// one doubles the number of waits that sleep at once, up to 2^maxPenalty.
	forgivenMisses = 4
	maxPenalty     = 6
)

// waiters counts the goroutines that wait on a CQ, and spinners those of them that
// spin. Half of the processors are left to goroutines that have work.
var (
	waiters     atomic.Int32
	spinners    atomic.Int32
	maxSpinners = int32(max(runtime.GOMAXPROCS(0)/2, 1))
)

// spinner decides whether one link's waits poll before they sleep. The spin
// inside CQ.Wait knows nothing of a stream's habits, and yields to the Go
// scheduler, which wakes a thread that then competes with the peer for a core.
type spinner struct {
	misses int
	skip   int // waits to come that will not spin
}

// wait is CQ.Wait, but its spin also ends once sending, if not nil, has sent all
// that it holds. One goroutine calls it at a time.
func (s *spinner) wait(ctx context.Context, cq *verbs.CQ, sending *verbs.QP, limit time.Duration, out []verbs.Completion) (int, error) {
	waiters.Add(1)
	defer waiters.Add(-1)
	if s.skip > 0 {
		s.skip--
	} else if limit > 0 {
		if n, over, err := s.spin(ctx, cq, sending, limit, out); over {
			return n, err
		}
	}
	return cq.Wait(ctx, out)
}

func (s *spinner) spin(ctx context.Context, cq *verbs.CQ, sending *verbs.QP, limit time.Duration, out []verbs.Completion) (n int, over bool, err error) {
	defer spinners.Add(-1)
	if spinners.Add(1) > maxSpinners {
		return 0, false, nil
	}
	for end := now().Add(limit); now() < end; {
		if n, err := cq.Poll(out); n > 0 || err != nil || sending != nil && sending.Push() {
			s.misses = 0
			return n, true, err
		}
		if err := ctx.Err(); err != nil {
			return 0, true, err
		}
		if waiters.Load() > maxSpinners+1 {
			runtime.Gosched() // the poll may have woken one of them, behind us on this processor
		}
	}
	if s.misses++; s.misses > forgivenMisses {
		s.skip = 1 << min(s.misses-forgivenMisses, maxPenalty)
	}
	return 0, false, nil
}
