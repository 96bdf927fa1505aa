// Package metrics turns processes' reports into Prometheus metrics. It stands apart so
// that client_golang stays out of the builds of programs that use Farwire.
//
// No label names a QP, a peer or a stream, so the series are bounded by the devices.
package metrics

import (
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/farwire/farwire/internal/estats"
)

// These bound the series. What is beyond them is counted, and left out.
const maxProcesses, maxDevices = 128, 256

type family struct {
	*prometheus.Desc
	kind prometheus.ValueType
}

var families []*prometheus.Desc

func newFamily(name, help string, labels ...string) family {
	f := family{prometheus.NewDesc("farwire_"+name, help, labels, nil), prometheus.GaugeValue}
	if strings.HasSuffix(name, "_total") {
		f.kind = prometheus.CounterValue
	}
	families = append(families, f.Desc)
	return f
}

func ofProcess(name, help string, labels ...string) family {
	return newFamily(name, help, append([]string{"pid", "program"}, labels...)...)
}

func ofDevice(name, help string, labels ...string) family {
	return ofProcess(name, help, append([]string{"device", "device_id"}, labels...)...)
}

// The names are part of the public interface.
var (
	processes = newFamily("processes", "Processes found with a Farwire device or stream open.")
	omitted   = newFamily("omitted", "Processes and devices left out, to bound the series.", "kind")

	up           = ofProcess("process_up", "Whether the process gave its report.")
	cpuWaiting   = ofProcess("process_cpu_waiting_ratio", "Busy threads that were ready to run but had no core, on average since the last look.")
	streamBytes  = ofProcess("stream_bytes_total", "Bytes of streams: sent, received, resent, or sent by TCP.", "kind")
	streamEvents = ofProcess("stream_events_total", "Credit stalls, failovers, returns and damage on streams.", "event")

	qps       = ofDevice("qps", "Queue pairs, by state.", "state")
	findings  = ofDevice("qp_findings", "Queue pairs that a cause is slowing.", "cause")
	roundTrip = ofDevice("longest_round_trip_seconds", "The longest smoothed round trip of any queue pair.")
	messages  = ofDevice("messages_total", "Requests posted and receives completed.", "queue")
	payload   = ofDevice("payload_bytes_total", "Bytes of requests posted and receives completed.", "queue")
	packets   = ofDevice("packets_total", "Packets on the wire.", "direction")
	wireBytes = ofDevice("wire_bytes_total", "Bytes of UDP payload on the wire.", "direction")
	events    = ofDevice("device_events_total", "The device's other counters, by name.", "event")
	incidents = ofDevice("incidents_total", "Latency spikes and queue pair errors.", "kind")
	stages    = ofDevice("stage_seconds", "Time that sampled requests spent in each stage.", "op", "status", "stage")
)

// Collector asks for reports at each scrape.
type Collector func() ([]estats.Process, error)

// Describe implements prometheus.Collector.
func (Collector) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range families {
		out <- desc
	}
}

// Collect implements prometheus.Collector.
func (c Collector) Collect(out chan<- prometheus.Metric) {
	all, err := c()
	if err != nil {
		out <- prometheus.NewInvalidMetric(processes.Desc, err)
		return
	}
	root, devices := scope{out: out}, 0
	for _, p := range all[:min(len(all), maxProcesses)] {
		s := root.within(strconv.Itoa(p.PID), p.Program)
		s.process(&p)
		for _, d := range p.Devices {
			if devices++; devices <= maxDevices {
				s.within(d.Name, strconv.Itoa(d.ID)).device(&d, p.QPs)
			}
		}
	}
	root.add(processes, float64(len(all)))
	root.add(omitted, float64(max(len(all)-maxProcesses, 0)), "process")
	root.add(omitted, float64(max(devices-maxDevices, 0)), "device")
}

// A scope adds metrics that begin with the same labels.
type scope struct {
	out    chan<- prometheus.Metric
	labels []string
}

func (s scope) within(labels ...string) scope {
	inner := scope{s.out, append([]string{}, s.labels...)}
	for _, label := range labels {
		inner.labels = append(inner.labels, strings.ToValidUTF8(label, "?"))
	}
	return inner
}

func (s scope) add(f family, value float64, labels ...string) {
	s.out <- prometheus.MustNewConstMetric(f.Desc, f.kind, value, s.within(labels...).labels...)
}

func (s scope) process(p *estats.Process) {
	if p.Error != "" {
		s.add(up, 0)
		return
	}
	if s.add(up, 1); p.CPU.Over > 0 {
		s.add(cpuWaiting, p.CPU.Waiting.Seconds()/p.CPU.Over.Seconds())
	}
	for name, n := range p.StreamCounters {
		if kind, ok := strings.CutPrefix(name, "bytes_"); ok {
			s.add(streamBytes, float64(n), kind)
		} else {
			s.add(streamEvents, float64(n), name)
		}
	}
}

func (s scope) device(d *estats.Device, listed []estats.QP) {
	for state, n := range d.States {
		s.add(qps, float64(n), strings.ToLower(state))
	}
	for _, cause := range estats.Causes() {
		s.add(findings, float64(d.Causes[cause]), string(cause))
	}
	var longest time.Duration
	for i := range listed {
		if listed[i].Device == d.ID {
			longest = max(longest, listed[i].RoundTrip)
		}
	}
	if longest > 0 {
		s.add(roundTrip, longest.Seconds())
	}
	s.add(messages, float64(d.Work.Requests), "send")
	s.add(messages, float64(d.Work.Receives), "receive")
	s.add(payload, float64(d.Work.RequestBytes), "send")
	s.add(payload, float64(d.Work.ReceiveBytes), "receive")
	s.add(incidents, float64(d.Spikes), "latency_spike")
	s.add(incidents, float64(d.Failures), "qp_error")
	for name, n := range d.Counters {
		switch name {
		case "packets_sent", "packets_received":
			s.add(packets, float64(n), strings.TrimPrefix(name, "packets_"))
		case "bytes_sent", "bytes_received":
			s.add(wireBytes, float64(n), strings.TrimPrefix(name, "bytes_"))
		default:
			s.add(events, float64(n), name)
		}
	}
	for _, l := range d.Latencies {
		s.out <- prometheus.MustNewConstHistogram(stages.Desc, l.Samples, l.Sum.Seconds(), octaves(l.Buckets),
			s.within(l.Op, l.Status, l.Stage).labels...)
	}
}

// octaves merges buckets into fewer, from 256 ns to 8.6 s, whose bounds are bounds of theirs.
func octaves(buckets []estats.Bucket) map[float64]uint64 {
	merged := map[float64]uint64{}
	var count uint64
	for bound := 256 * time.Nanosecond; bound < 10*time.Second; bound *= 2 {
		for ; len(buckets) > 0 && buckets[0].Below <= bound; buckets = buckets[1:] {
			count += buckets[0].Samples
		}
		merged[float64(bound)/1e9] = count
	}
	return merged
}
