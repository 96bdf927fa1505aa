package estats

import (
	"fmt"
	"net/netip"
	"strconv"
	"time"

	"github.com/farwire/farwire/internal/rdma"
)

// Version is that of the JSON below, which docs/reference/metrics.md describes. Fields may be
// added without changing it.
const Version = 1

// Process is the report of one process.
type Process struct {
	PID     int    `json:"pid"`
	Program string `json:"program"`
	// Error says why the process gave no report.
	Error   string    `json:"error,omitempty"`
	Time    time.Time `json:"time,omitzero"`
	CPU     CPU       `json:"cpu,omitzero"`
	Devices []Device  `json:"devices"`
	QPs     []QP      `json:"qps"`
	// Streams are those still open; StreamCounters covers the closed ones too.
	Streams        []Stream          `json:"streams,omitempty"`
	StreamCounters map[string]uint64 `json:"stream_counters,omitempty"`
}

// MaxListed bounds the QPs of a device, and the streams, in a Process.
const MaxListed = 1024

// CPU is how a process's busy threads fared over some time, all added up.
type CPU struct {
	Over    time.Duration `json:"over_ns"`
	Running time.Duration `json:"running_ns"`
	Waiting time.Duration `json:"waiting_ns"` // ready to run, with no core
}

// Device is the report of one open device.
type Device struct {
	ID        int               `json:"id"` // unique in its process
	Name      string            `json:"name"`
	Work      Work              `json:"work"`
	Counters  map[string]uint64 `json:"counters"`
	States    map[string]int    `json:"qp_states"` // counts all its QPs, listed or not
	Causes    map[Cause]int     `json:"qp_findings,omitempty"`
	Latencies []Latency         `json:"latencies,omitempty"`
	Incidents []Incident        `json:"incidents,omitempty"`
	// These count incidents, whether the recorder kept them or not.
	Spikes   uint64 `json:"latency_spikes"`
	Failures uint64 `json:"qp_errors"`
}

// QP is the report of one queue pair.
type QP struct {
	Device  int            `json:"device"`
	Number  uint32         `json:"qpn"`
	Type    string         `json:"type"`
	State   string         `json:"state"`
	Error   string         `json:"error,omitempty"`
	Source  netip.Addr     `json:"source,omitzero"`
	Peer    netip.AddrPort `json:"peer,omitzero"`
	PeerQPN uint32         `json:"peer_qpn,omitempty"`

	Mode           string        `json:"mode,omitempty"`
	Encrypted      bool          `json:"encrypted"`
	MTU            int           `json:"mtu,omitempty"`
	PacketSize     int           `json:"packet_size,omitempty"`
	Paths          int           `json:"paths,omitempty"`
	Window         int           `json:"window,omitempty"`
	RoundTrip      time.Duration `json:"rtt_ns,omitempty"`
	LeastRoundTrip time.Duration `json:"min_rtt_ns,omitempty"`
	Outstanding    int           `json:"outstanding"`

	Counters  map[string]uint64        `json:"counters"` // those that are not zero
	Limited   map[string]time.Duration `json:"limited_ns,omitempty"`
	Latencies []Latency                `json:"latencies,omitempty"`
	Findings  []Finding                `json:"findings"`

	Facts  Facts `json:"-"`
	Work   Work  `json:"-"` // zero once it is closed
	Active bool  `json:"-"` // in the time that a diagnosis covers
}

// Stream is the report of one end of a byte stream.
type Stream struct {
	Local     string            `json:"local"`
	Remote    string            `json:"remote"`
	Path      string            `json:"path"`
	PathError string            `json:"path_error,omitempty"` // why it last lost or lacked an RDMA path
	Counters  map[string]uint64 `json:"counters"`
}

// Latency is the histogram of one stage of one operation.
type Latency struct {
	Op      string        `json:"op"`
	Status  string        `json:"status"`
	Stage   string        `json:"stage"`
	Samples uint64        `json:"samples"`
	Sum     time.Duration `json:"sum_ns"`
	P50     time.Duration `json:"p50_ns"`
	P99     time.Duration `json:"p99_ns"`
	Max     time.Duration `json:"max_ns"`
	Buckets []Bucket      `json:"buckets"` // those that are not empty, in order

	Code struct {
		Op     rdma.Op
		Status rdma.Status
	} `json:"-"`
}

// Bucket counts the samples that are below a bound, and in no earlier bucket.
type Bucket struct {
	Below   time.Duration `json:"below_ns"`
	Samples uint64        `json:"samples"`
}

// Incident is an entry of the flight recorder.
type Incident struct {
	Time   time.Time `json:"time"`
	Kind   string    `json:"kind"`
	Reason string    `json:"reason"`
	QP     QP        `json:"qp"`
	Events []string  `json:"events,omitempty"`

	Clock rdma.Time `json:"-"` // unlike Time, the same in each report
}

// Reading is a copy of a Probe.
type Reading struct {
	now     rdma.Time
	facts   Facts
	probe   Probe
	used    bool
	record  record
	trouble trouble
	series  []series
}

// Report puts the reading into words, given how its process has fared.
func (r *Reading) Report(cpu CPU) QP {
	f, e := &r.facts, r.evidence(cpu)
	qp := QP{
		Number: f.Number, Type: f.Type.String(), State: f.Attr.State.String(),
		Source: f.Attr.Path.Source, Peer: f.Attr.Path.Peer, PeerQPN: f.Attr.PeerQPN,
		Encrypted: f.Stats.Encrypted, MTU: f.Attr.MTU, PacketSize: f.Stats.PacketSize, Paths: f.Stats.Paths,
		Window: f.Stats.Window, RoundTrip: f.Stats.RoundTrip, LeastRoundTrip: r.probe.leastRTT, Outstanding: f.Outstanding,
		Counters: r.counters(), Latencies: reportSeries(r.series), Findings: e.diagnose(), Facts: *f, Active: e.active(),
	}
	if f.Stats.Mode != rdma.ModeAuto {
		qp.Mode = f.Stats.Mode.String()
	}
	if r.probe.On() {
		qp.Work = r.probe.Work
	}
	if f.Err != nil {
		qp.Error = f.Err.Error()
	}
	for limit := Unlimited + 1; limit < limitCount; limit++ {
		if d := r.record.limited[limit]; d > 0 {
			if qp.Limited == nil {
				qp.Limited = map[string]time.Duration{}
			}
			qp.Limited[limitNames[limit]] = d
		}
	}
	return qp
}

func (r *Reading) counters() map[string]uint64 {
	t, counters := &r.probe.Traffic, map[string]uint64{}
	add := func(name string, n uint64) {
		if n > 0 {
			counters[name] = n
		}
	}
	add("requests", t.Requests)
	add("request_bytes", t.RequestBytes)
	add("receives", t.Receives)
	add("receive_bytes", t.ReceiveBytes)
	add("packets_sent", t.PacketsSent)
	add("bytes_sent", t.BytesSent)
	add("packets_received", t.PacketsReceived)
	add("bytes_received", t.BytesReceived)
	for event, n := range r.trouble.events {
		add(eventNames[event], n)
	}
	return counters
}

var opNames = map[rdma.Op]string{
	rdma.OpSend: "send", rdma.OpSendImm: "send_imm", rdma.OpSendInvalidate: "send_invalidate",
	rdma.OpWrite: "write", rdma.OpWriteImm: "write_imm", rdma.OpRead: "read",
	rdma.OpCompareSwap: "compare_swap", rdma.OpFetchAdd: "fetch_add",
	rdma.OpFlush: "flush", rdma.OpAtomicWrite: "atomic_write", rdma.OpVerify: "verify",
	rdma.OpLocalInvalidate: "local_invalidate", rdma.OpBind: "bind", rdma.OpRecv: "recv", rdma.OpRecvWriteImm: "recv_write_imm",
}

func opName(op rdma.Op) string { return opNames[op] }

var statusNames = map[rdma.Status]string{
	rdma.StatusSuccess: "success", rdma.StatusLocalLength: "local_length", rdma.StatusLocalOperation: "local_operation",
	rdma.StatusLocalProtection: "local_protection", rdma.StatusFlushed: "flushed", rdma.StatusBind: "bind",
	rdma.StatusBadResponse: "bad_response", rdma.StatusLocalAccess: "local_access", rdma.StatusRemoteInvalid: "remote_invalid",
	rdma.StatusRemoteAccess: "remote_access", rdma.StatusRemoteOperation: "remote_operation",
	rdma.StatusRetryExceeded: "retry_exceeded", rdma.StatusRNRRetryExceeded: "rnr_retry_exceeded",
	rdma.StatusGeneral: "general", rdma.StatusMismatch: "mismatch",
}

func statusName(status rdma.Status) string {
	if name, ok := statusNames[status]; ok {
		return name
	}
	return "status_" + strconv.Itoa(int(status))
}

// Brief writes a duration with about three figures.
func Brief(d time.Duration) string {
	value, unit := d.Seconds(), "s"
	if d < time.Millisecond {
		value, unit = value*1e6, "µs"
	} else if d < time.Second {
		value, unit = value*1e3, "ms"
	}
	if value < 100 {
		return fmt.Sprintf("%.1f %s", value, unit)
	}
	return fmt.Sprintf("%.0f %s", value, unit)
}
