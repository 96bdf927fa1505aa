package verbs

import (
	"math"
	"time"

	"github.com/farwire/farwire/internal/estats"
	"github.com/farwire/farwire/internal/estats/local"
)

// Snapshot is what a device knows about its own health. It is what "farwire stat"
// shows, and docs/operating/telemetry.md explains it. It holds no keys and no data.
type Snapshot struct {
	Counters  map[string]uint64 // as [Device.Counters] returns them
	Latencies []Latency         // of every QP that the device has had
	QPs       []QPSnapshot      // those in trouble first, then those at work
	Incidents []Incident        // the latest, oldest first
}

// QPSnapshot is the state of a queue pair, and its diagnosis.
type QPSnapshot struct {
	Number uint32
	State  State
	Path   Path
	Err    error // as [QP.Err] returns it
	QPStats
	// Counters holds those that are not zero, such as "requests" and "timeouts".
	Counters  map[string]uint64
	Latencies []Latency
	// Findings say what has slowed the QP in the last five to ten seconds. A
	// healthy QP has none.
	Findings []Finding
}

// Latency sums up how long a sample of requests spent in one stage.
type Latency struct {
	Op     Op
	Status Status
	// Stage is "total", or one of its parts: "queue", "send", "network",
	// "complete" and "poll". A device gives those that it can see.
	Stage   string
	Samples uint64
	// The percentiles may be up to a quarter too high.
	Mean, P50, P99, Max time.Duration
}

// Cause names a reason for being slow. More may be added.
type Cause string

const (
	CauseSlowPoll         Cause = "slow_poll"         // completions wait for this program
	CauseReceiverShort    Cause = "receiver_short"    // messages find no receive posted
	CauseNetworkLosing    Cause = "network_losing"    // packets are lost, or the peer is silent
	CauseNetworkCongested Cause = "network_congested" // packets are marked, or wait in a queue
	CauseSmallWindow      Cause = "small_window"      // too little may be in flight for the round trip
	CauseFenced           Cause = "fenced"            // requests wait at fences
	CauseShortOfCPU       Cause = "short_of_cpu"      // this process waits for a core
)

// Finding is a cause that holds. Evidence and Fix are for people, and may be reworded.
type Finding struct {
	Cause         Cause
	Evidence, Fix string
}

// Incident is what the flight recorder kept when a QP failed, in which case QP.Err
// is set, or when a request took far longer than usual.
type Incident struct {
	Time   time.Time
	Reason string
	QP     QPSnapshot // as it was then, without Latencies
	Events []string   // the last things to go wrong before it, for people
}

// Snapshot looks at the device and each of its QPs, which go on working meanwhile.
func (d *Device) Snapshot() Snapshot {
	report, qps := d.report(local.CPU(), math.MaxInt)
	s := Snapshot{Counters: report.Counters, Latencies: exportLatencies(report.Latencies)}
	for i := range qps {
		s.QPs = append(s.QPs, exportQP(&qps[i]))
	}
	for _, i := range report.Incidents {
		s.Incidents = append(s.Incidents, Incident{Time: i.Time, Reason: i.Reason, QP: exportQP(&i.QP), Events: i.Events})
	}
	return s
}

// Snapshot diagnoses the QP. It costs far more than [QP.Stats].
func (qp *QP) Snapshot() QPSnapshot { return exportQP(new(qp.report(local.CPU()))) }

func exportQP(report *estats.QP) QPSnapshot {
	f := &report.Facts
	s := QPSnapshot{
		Number: f.Number, State: State(f.Attr.State), Path: Path(f.Attr.Path), Err: f.Err, QPStats: exportStats(f.Stats),
		Counters: report.Counters, Latencies: exportLatencies(report.Latencies),
	}
	for _, finding := range report.Findings {
		s.Findings = append(s.Findings, Finding{Cause(finding.Cause), finding.Evidence, finding.Fix})
	}
	return s
}

func exportLatencies(all []estats.Latency) (exported []Latency) {
	for _, l := range all {
		exported = append(exported, Latency{
			Op: Op(l.Code.Op), Status: Status(l.Code.Status), Stage: l.Stage, Samples: l.Samples,
			Mean: l.Sum / time.Duration(l.Samples), P50: l.P50, P99: l.P99, Max: l.Max,
		})
	}
	return exported
}
