package cc

import (
	"math"
	"time"

	"github.com/farwire/farwire/internal/rdma"
)

const (
	longestSlice = time.Millisecond
	noSample     = time.Duration(math.MaxInt64)
)

// round gathers what is heard until a packet sent after its start is acknowledged.
type round struct {
	start               rdma.Time
	acked, marked, lost int // bytes
	flight              int // the most in flight
	longest             time.Duration

	sliceEnd rdma.Time
	shortest time.Duration // in the current slice
	sum      time.Duration // of the shortest of each finished slice
	slices   int32

	losses  int32 // reports, each of one packet or more
	limited bool
}

func newRound(now rdma.Time) round { return round{start: now, shortest: noSample} }

func (r *round) sample(now rdma.Time, rtt, slice time.Duration) {
	if r.shortest == noSample {
		r.sliceEnd = now.Add(slice)
	} else if now >= r.sliceEnd {
		r.sum += r.shortest
		r.slices++
		r.shortest, r.sliceEnd = noSample, now.Add(slice)
	}
	r.shortest = min(r.shortest, rtt)
}

// rtt is the mean of the shortest round trip of each slice, in seconds. The
// shortest leaves out a host's jitter. Slices keep a long round from finding a
// lower value than a short one does in the same queue.
func (r *round) rtt() (rtt float64, measured bool) {
	if r.shortest == noSample {
		return 0, false
	}
	return (r.sum + r.shortest).Seconds() / float64(r.slices+1), true
}
