package estats

import (
	"cmp"
	"math"
	"math/bits"
	"slices"
	"time"

	"github.com/farwire/farwire/internal/rdma"
)

// Buckets are a quarter of an octave wide, from 64 ns to over two minutes. A general
// library's would be several times the size, and in every user's build.
const (
	unitShift   = 6
	bucketCount = 120
)

type histogram struct {
	counts   [bucketCount]uint64
	sum, max time.Duration
}

func bucketOf(d time.Duration) int {
	units := uint64(d) >> unitShift
	octave := max(bits.Len64(units)-3, 0)
	return min(4*octave+int(units>>octave), bucketCount-1)
}

// bucketEnd returns the least duration beyond a bucket.
func bucketEnd(bucket int) time.Duration {
	octave := max(bucket/4-1, 0)
	return time.Duration(bucket-4*octave+1) << octave << unitShift
}

func (h *histogram) add(d time.Duration) {
	d = max(d, 0)
	h.counts[bucketOf(d)]++
	h.sum, h.max = h.sum+d, max(h.max, d)
}

// Stages are the times between timestamps, after the whole.
var Stages = [stampCount]string{"total", "queue", "send", "network", "complete", "poll"}

// series holds the samples of one operation and status.
type series struct {
	op     rdma.Op
	status rdma.Status
	stages [stampCount]histogram
}

func newSeries(s *sample) *series {
	made := &series{op: s.op, status: s.status}
	made.add(s)
	return made
}

func (e *series) add(s *sample) {
	s.eachStage(func(stage int, d time.Duration) { e.stages[stage].add(d) })
}

// eachStage visits the stages whose two ends are known.
func (s *sample) eachStage(visit func(stage int, d time.Duration)) {
	if first, last := s.ends(); s.at[posted] != 0 {
		visit(0, last.Sub(first))
	}
	for i := 1; i < len(s.at); i++ {
		if s.at[i-1] != 0 && s.at[i] != 0 {
			visit(i, s.at[i].Sub(s.at[i-1]))
		}
	}
}

func addTo(all []*series, s *sample) bool {
	for _, e := range all {
		if e.op == s.op && e.status == s.status {
			e.add(s)
			return true
		}
	}
	return false
}

func copySeries(all []*series) (copies []series) {
	for _, e := range all {
		copies = append(copies, *e)
	}
	return copies
}

func reportSeries(all []series) (latencies []Latency) {
	slices.SortFunc(all, func(a, b series) int { return cmp.Or(cmp.Compare(a.op, b.op), cmp.Compare(a.status, b.status)) })
	for i := range all {
		e := &all[i]
		for stage := range e.stages {
			if l := e.stages[stage].report(); l.Samples > 0 {
				l.Code.Op, l.Code.Status = e.op, e.status
				l.Op, l.Status, l.Stage = opName(e.op), statusName(e.status), Stages[stage]
				latencies = append(latencies, l)
			}
		}
	}
	return latencies
}

func (h *histogram) report() Latency {
	l := Latency{Sum: h.sum, Max: h.max}
	for i, n := range h.counts {
		if n > 0 {
			l.Samples += n
			l.Buckets = append(l.Buckets, Bucket{Below: bucketEnd(i), Samples: n})
		}
	}
	l.P50, l.P99 = l.quantile(0.5), l.quantile(0.99)
	return l
}

// quantile is never too low, and at most a quarter too high.
func (l *Latency) quantile(q float64) time.Duration {
	rank := uint64(math.Ceil(q * float64(l.Samples)))
	for _, b := range l.Buckets {
		if b.Samples >= rank {
			return min(b.Below, l.Max)
		}
		rank -= b.Samples
	}
	return 0
}

// Since returns the samples that came after an earlier report of the same histogram.
func (l Latency) Since(earlier Latency) Latency {
	recent := l
	recent.Buckets, recent.Samples, recent.Sum = nil, 0, l.Sum-earlier.Sum
	for _, b := range l.Buckets {
		if i := slices.IndexFunc(earlier.Buckets, func(e Bucket) bool { return e.Below == b.Below }); i >= 0 {
			b.Samples -= min(earlier.Buckets[i].Samples, b.Samples)
		}
		if b.Samples > 0 {
			recent.Buckets, recent.Samples = append(recent.Buckets, b), recent.Samples+b.Samples
		}
	}
	recent.P50, recent.P99, recent.Max = recent.quantile(0.5), recent.quantile(0.99), recent.quantile(1)
	return recent
}
