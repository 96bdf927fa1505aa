package transport

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/estats"
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/test/testenv"
)

// load is a program that keeps requests outstanding, and a peer that serves it.
type load struct {
	*network
	a, b    *end
	monitor *estats.Monitor // of both

	requests       []rdma.SendWR // posted by turns
	depth          int
	posted, polled int
	pollEvery      time.Duration
	receiveEvery   time.Duration // zero keeps plenty posted
	receives       int
	pollAt, recvAt rdma.Time
}

func newLoad(t *testing.T, config Config, delay time.Duration) *load {
	l := &load{network: newNetwork(t, testenv.Seed(t)), monitor: estats.NewMonitor(time.Now, func() {}), depth: 16}
	l.delay, config.Monitor = delay, l.monitor
	l.monitor.UseClock(func() rdma.Time { return l.now })
	l.a, l.b = l.connect(config, 1<<20, func(a *rdma.QPAttr) { a.RNRRetries = rdma.MaxRetries })
	l.runFor(50 * time.Millisecond)
	return l
}

func (l *load) add(op rdma.Op, size int, flags rdma.SendFlags) {
	l.requests = append(l.requests, rdma.SendWR{Op: op, Flags: flags, Spans: l.a.span(0, size), RKey: l.b.key})
}

func (l *load) run(length time.Duration) {
	for end := l.now.Add(length); l.now < end; l.step(min(end, l.now.Add(time.Millisecond))) {
		if l.now >= l.pollAt {
			l.pollAt = l.now.Add(l.pollEvery)
			for _, ok := poll(l.a.sends); ok; _, ok = poll(l.a.sends) {
				l.polled++
			}
		}
		for _, ok := poll(l.b.recvs); ok; _, ok = poll(l.b.recvs) {
			l.receives--
		}
		for ; l.receives < 64 && l.now >= l.recvAt; l.receives++ {
			l.recvAt = l.now.Add(l.receiveEvery)
			l.b.postRecv(0, l.b.span(0, 1<<20))
		}
		for ; l.posted-l.polled < l.depth && l.a.Cause() == nil; l.posted++ {
			l.a.post(l.requests[l.posted%len(l.requests)])
		}
	}
}

// bottleneck makes the way from a to b carry so many bytes a second, behind a queue.
func (l *load) bottleneck(rate float64) {
	var freeAt rdma.Time
	l.tap = func(p *packet) bool {
		if p.meta.To == l.b.host.addr {
			freeAt = max(freeAt, l.now).Add(time.Duration(float64(len(p.data)) / rate * 1e9))
			p.at = freeAt.Add(l.delay)
		}
		return true
	}
}

func (e *end) report(cpu estats.CPU) estats.QP {
	reading := e.Inspect(e.host.net.now)
	return reading.Report(cpu)
}

func wantCauses(t *testing.T, who string, report estats.QP, want ...estats.Cause) {
	t.Helper()
	var got []estats.Cause
	for _, f := range report.Findings {
		got = append(got, f.Cause)
		t.Logf("%s: %s: %s", who, f.Cause.Title(), f.Evidence)
	}
	if want = slices.DeleteFunc(want, func(c estats.Cause) bool { return c == "" }); !slices.Equal(got, want) {
		t.Errorf("%s has %v, want %v; counters %v, limited %v, round trip %v of at least %v",
			who, got, want, report.Counters, report.Limited, report.RoundTrip, report.LeastRoundTrip)
	}
}

const near, far = 50 * time.Microsecond, 5 * time.Millisecond

var conditions = []struct {
	name             string
	delay, length    time.Duration
	buffer           int
	cpu              estats.CPU
	arrange          func(*load)
	sender, receiver estats.Cause
}{
	{name: "healthy round trips", delay: near, length: 100 * time.Millisecond,
		arrange: func(l *load) { l.depth = 1; l.add(rdma.OpSend, 64, 0) }},
	{name: "healthy bulk", delay: near, length: 100 * time.Millisecond, buffer: 1 << 20,
		arrange: func(l *load) { l.bottleneck(1e8); l.add(rdma.OpWrite, 64<<10, 0) }},
	{name: "healthy and far", delay: far, length: time.Second,
		arrange: func(l *load) { l.add(rdma.OpSend, 64, 0); l.add(rdma.OpRead, 64, 0) }},
	{name: "slow to poll", delay: near, length: 200 * time.Millisecond, sender: estats.SlowPoll,
		arrange: func(l *load) { l.pollEvery = 10 * time.Millisecond; l.add(rdma.OpWrite, 64, 0) }},
	{name: "never polls", delay: near, length: time.Minute, sender: estats.SlowPoll,
		arrange: func(l *load) { l.pollEvery = time.Hour; l.add(rdma.OpWrite, 64, 0) }},
	{name: "few receives", delay: near, length: 200 * time.Millisecond, sender: estats.ReceiverShort, receiver: estats.ReceiverShort,
		arrange: func(l *load) { l.receiveEvery = 5 * time.Millisecond; l.add(rdma.OpSend, 64, 0) }},
	{name: "no receives", delay: near, length: 12 * time.Second, sender: estats.ReceiverShort, receiver: estats.ReceiverShort,
		arrange: func(l *load) { l.receiveEvery = time.Hour; l.add(rdma.OpSend, 64, 0) }},
	{name: "loss", delay: near, length: 500 * time.Millisecond, sender: estats.NetworkLosing,
		arrange: func(l *load) { l.loss, l.depth = 0.03, 2; l.add(rdma.OpWrite, 16<<10, 0) }},
	{name: "dead path", delay: near, length: 2 * time.Second, sender: estats.NetworkLosing,
		arrange: func(l *load) { l.loss = 1; l.add(rdma.OpWrite, 64, 0) }},
	{name: "ECN marks", delay: near, length: 50 * time.Millisecond, sender: estats.Congested,
		arrange: func(l *load) {
			l.add(rdma.OpWrite, 4096, 0)
			l.tap = func(p *packet) bool {
				if p.meta.To == l.b.host.addr && l.random.IntN(5) == 0 {
					p.meta.TOS |= ecnCongestion
				}
				return true
			}
		}},
	{name: "standing queue", delay: near, length: 12 * time.Second, sender: estats.Congested,
		arrange: func(l *load) {
			l.depth = 1
			l.add(rdma.OpWrite, 64, 0)
			l.run(10 * time.Millisecond)
			l.delay = 3 * time.Millisecond
		}},
	{name: "small buffer", delay: far, length: time.Second, buffer: 64 << 10, sender: estats.SmallWindow,
		arrange: func(l *load) { l.add(rdma.OpWrite, 1<<20, 0) }},
	{name: "few Reads", delay: far, length: time.Second, sender: estats.SmallWindow,
		arrange: func(l *load) { l.a.Attrs.MaxReads = 2; l.add(rdma.OpRead, 64, 0) }},
	{name: "short send queue", delay: far, length: time.Second, sender: estats.SmallWindow,
		arrange: func(l *load) { l.a.MaxSends = int32(l.depth); l.add(rdma.OpWrite, 64, 0) }},
	{name: "fences", delay: far, length: time.Second, sender: estats.Fenced,
		arrange: func(l *load) { l.add(rdma.OpRead, 64, 0); l.add(rdma.OpSend, 64, rdma.Fence) }},
	{name: "no CPU, and so late polls", delay: near, length: 200 * time.Millisecond, sender: estats.ShortOfCPU, receiver: estats.ShortOfCPU,
		cpu:     estats.CPU{Over: time.Second, Running: time.Second / 4, Waiting: time.Second / 2},
		arrange: func(l *load) { l.pollEvery = 10 * time.Millisecond; l.add(rdma.OpSend, 64, 0) }},
}

func TestEachConditionIsNamedAndNoOther(t *testing.T) {
	for _, c := range conditions {
		for _, mode := range modes[:2] {
			t.Run(c.name+"/"+mode.name, func(t *testing.T) {
				mode.config.Buffer = c.buffer
				l := newLoad(t, mode.config, c.delay)
				c.arrange(l)
				l.run(c.length)
				wantCauses(t, "the sender", l.a.report(c.cpu), c.sender)
				wantCauses(t, "the receiver", l.b.report(c.cpu), c.receiver)

				// Once the cause has gone, so has the finding.
				l.loss, l.tap, l.delay, l.pollEvery, l.receiveEvery, l.pollAt, l.recvAt, l.depth = 0, nil, c.delay, 0, 0, 0, 0, 0
				for l.polled < l.posted {
					l.run(100 * time.Millisecond)
				}
				l.runFor(11 * time.Second)
				wantCauses(t, "the sender, later", l.a.report(estats.CPU{}))
				wantCauses(t, "the receiver, later", l.b.report(estats.CPU{}))
			})
		}
	}
}

func TestStagesAddUp(t *testing.T) {
	inEachMode(t, func(t *testing.T, config Config) {
		l := newLoad(t, config, time.Millisecond)
		l.a.post(rdma.SendWR{Op: rdma.OpRead, Flags: rdma.Unsignaled, Spans: l.a.span(0, 8), RKey: l.b.key})
		l.a.post(rdma.SendWR{Op: rdma.OpWrite, Flags: rdma.Fence, Spans: l.a.span(0, 8), RKey: l.b.key})
		l.runUntil(l.a.sends.Ready)
		l.runFor(7 * time.Millisecond)
		poll(l.a.sends)
		var got string
		for _, stage := range l.a.report(estats.CPU{}).Latencies {
			got += fmt.Sprintf("%s %s %v; ", stage.Op, stage.Stage, stage.Sum)
		}
		if want := "write total 11ms; write queue 2ms; write send 0s; write network 2ms; write complete 0s; write poll 7ms; "; got != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	})
}

func TestFlightRecorder(t *testing.T) {
	l := newLoad(t, Config{Mode: rdma.ModeStandard}, near)
	l.depth = 1
	l.add(rdma.OpWrite, 64, 0)
	l.run(100 * time.Millisecond)
	if kept, _, _ := l.monitor.Incidents(); len(kept) != 0 {
		t.Fatalf("a healthy run has incidents: %+v", kept)
	}
	l.loss = 1
	l.run(20 * time.Millisecond)
	l.loss = 0
	l.run(100 * time.Millisecond)
	l.loss = 1
	l.run(10 * time.Second)

	kept, spikes, failures := l.monitor.Incidents()
	if len(kept) != 2 || spikes != 1 || failures != 1 {
		t.Fatalf("%d spikes and %d failures: %+v", spikes, failures, kept)
	}
	for i, want := range []string{"latency_spike Write of 64 bytes took 30.", "qp_error Write of 64 bytes on QP"} {
		if got := kept[i].Kind + " " + kept[i].Reason; !strings.HasPrefix(got, want) || !strings.Contains(strings.Join(kept[i].Events, ""), "timeouts") {
			t.Errorf("got %q after %q, want %q after timeouts", got, kept[i].Events, want)
		}
	}
}
