package estats

import (
	"bytes"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/test/testenv"
)

// Package transport tests the diagnosis in virtual time, and test/estats for real.

func TestQuantilesAreAtMostAQuarterHigh(t *testing.T) {
	random := rand.New(rand.NewPCG(testenv.Seed(t), 0))
	for range 200 {
		var h histogram
		all := make([]time.Duration, 1+random.IntN(300))
		for i := range all {
			all[i] = 256 + time.Duration(random.Int64N(1<<random.IntN(36)))
			h.add(all[i])
		}
		slices.Sort(all)
		report, median := h.report(), all[(len(all)-1)/2]
		if report.P50 < median || report.P50 > median+median/4 || report.Max != all[len(all)-1] || report.Samples != uint64(len(all)) {
			t.Fatalf("%+v, of %v", report, all)
		}
	}
}

// rig is a device whose requests each take as long as it is told.
type rig struct {
	*Monitor
	now   rdma.Time
	watch Watch
}

func newRig(qps int) (*rig, []Probe) {
	r, probes := &rig{Monitor: NewMonitor(time.Now, func() {}), now: 1}, make([]Probe, qps)
	r.UseClock(func() rdma.Time { return r.now })
	for i := range probes {
		probes[i].Start(r.Monitor, r)
	}
	return r, probes
}

func (r *rig) Facts(rdma.Time) Facts { return Facts{} }

func (r *rig) request(p *Probe, length time.Duration) {
	index := p.Requests
	p.Post(index, &rdma.SendWR{Op: rdma.OpWrite, Length: 64})
	r.now, r.watch.Added = r.now.Add(length), r.watch.Added+1
	if p.Follows(index) {
		p.Complete(&rdma.Completion{}, &r.watch)
	}
	r.watch.Polled(r.watch.Added)
}

func TestSamplesAreBoundedHoweverManyQPs(t *testing.T) {
	for _, qps := range []int{1, 5000} {
		r, probes := newRig(qps)
		var earlier uint64
		for i := range 2_000_000 { // two seconds
			if r.request(&probes[i%qps], time.Microsecond); i == 1_000_000 {
				earlier = r.Latencies()[0].Samples
			}
		}
		if perSecond := r.Latencies()[0].Samples - earlier; perSecond < 400 || perSecond > 15_000 || r.qpSeries > maxQPSeries {
			t.Errorf("%d QPs gave %d samples in a second, and %d have histograms", qps, perSecond, r.qpSeries)
		}
		if n := testing.AllocsPerRun(10_000, func() { r.request(&probes[0], time.Millisecond) }); n > 0 {
			t.Errorf("a sample makes %v allocations", n)
		}
		for i := range probes {
			probes[i].Close()
		}
		if work := r.Work(func() Work { return Work{} }); work.Requests != 2_010_001 || r.qpSeries != 0 {
			t.Errorf("after closing, %+v and %d histograms", work, r.qpSeries)
		}
	}
}

func TestRecorderIsRateLimitedAndBounded(t *testing.T) {
	r, probes := newRig(1)
	for _, c := range []struct {
		apart time.Duration
		kept  int
	}{{0, incidentBurst}, {incidentInterval, keptIncidents}} {
		for range 100 {
			r.now = r.now.Add(c.apart)
			probes[0].Fail(rdma.EventQPFailed)
		}
		if kept, _, failures := r.Incidents(); len(kept) != c.kept || failures%100 != 0 {
			t.Errorf("%v apart: %d kept of %d", c.apart, len(kept), failures)
		}
	}
}

func TestFullTapCountsWhatItLeavesOut(t *testing.T) {
	tap, sent := NewTap(), Packet{From: netip.MustParseAddrPort("192.0.2.1:1"), To: netip.MustParseAddrPort("[2001:db8::1]:2"), Data: make([]byte, 4096)}
	for range 3000 {
		tap.Add(sent)
	}
	queued := tap.Take(nil)
	tap.Add(sent)
	var got Packet
	accounted := uint32(0)
	for r := bytes.NewReader(append(queued, tap.Take(nil)...)); ReadPacket(r, &got) == nil; {
		accounted += 1 + got.Missed
	}
	if len(queued) > tapBytes || accounted != 3001 || got.Missed == 0 || got.From != sent.From || got.To != sent.To {
		t.Errorf("%d bytes were queued and %d packets accounted for; the last is from %v to %v", len(queued), accounted, got.From, got.To)
	}
}

func FuzzReadPacket(f *testing.F) {
	f.Add((&Packet{Data: []byte("data")}).append(nil))
	f.Fuzz(func(t *testing.T, data []byte) {
		var p Packet
		if ReadPacket(bytes.NewReader(data), &p) == nil && !bytes.HasPrefix(data[packetHeaderLen:], p.Data) {
			t.Errorf("%x gave %+v", data, p)
		}
	})
}
