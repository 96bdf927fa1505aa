package verbs_test

import (
	"errors"
	"slices"
	"sync"
	"testing"

	"github.com/farwire/farwire/verbs"
)

func TestSnapshot(t *testing.T) {
	t.Setenv("FARWIRE_STATS", "")
	a, b := openPair(t, verbs.Config{}, 64)
	write := verbs.SendWR{Op: verbs.OpWrite, Local: a.mr.Span(0, 64), Remote: b.mr.Remote()}
	var looking sync.WaitGroup
	looking.Go(func() {
		for range 20 {
			a.dev.Snapshot()
		}
	})
	for range 100 {
		if err := a.do(write); err != nil {
			t.Fatal(err)
		}
	}
	looking.Wait()
	qp := a.qp.Snapshot()
	var stages []string
	for _, l := range qp.Latencies {
		stages = append(stages, l.Stage)
	}
	if qp.Counters["request_bytes"] != 6400 || qp.RoundTrip == 0 || !slices.Equal(stages, []string{"total", "queue", "send", "network", "complete", "poll"}) {
		t.Errorf("got %+v", qp)
	}

	write.Remote.Addr++
	failure := a.do(write)
	s := a.dev.Snapshot()
	if failure == nil || !slices.ContainsFunc(s.Incidents, func(i verbs.Incident) bool { return errors.Is(i.QP.Err, a.qp.Err()) }) {
		t.Errorf("after %v, the incidents are %+v", failure, s.Incidents)
	}
}

func TestSnapshotWithStatisticsOff(t *testing.T) {
	t.Setenv("FARWIRE_STATS", "off")
	a, b := openPair(t, verbs.Config{}, 64)
	pass(a, b, 0)
	if s := a.dev.Snapshot(); len(s.QPs) != 1 || s.QPs[0].State != verbs.StateRTS || s.Counters["packets_sent"] == 0 || len(s.Latencies) > 0 {
		t.Errorf("got %+v", s)
	}
}
