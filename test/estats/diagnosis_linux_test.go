package estats

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/internal/estats"
	"github.com/farwire/farwire/test/lab"
	"github.com/farwire/farwire/test/testenv"
	"github.com/farwire/farwire/verbs"
)

var (
	send, write, read = verbs.SendWR{Op: verbs.OpSend}, verbs.SendWR{Op: verbs.OpWrite}, verbs.SendWR{Op: verbs.OpRead}
	fencedSend        = verbs.SendWR{Op: verbs.OpSend, Flags: verbs.Fence}
)

const far = 10 * time.Millisecond

var workloads = map[string]workload{
	"healthy":      {requests: []verbs.SendWR{send, write, read}, size: 8 << 10, depth: 16},
	"far":          {requests: []verbs.SendWR{send, write, read}, size: 64, depth: 16, delay: far},
	"late polls":   {requests: []verbs.SendWR{write}, size: 64, depth: 16, pollEvery: 100 * time.Millisecond},
	"few receives": {requests: []verbs.SendWR{send}, size: 64, depth: 16, receiveEvery: 30 * time.Millisecond},
	"small buffer": {requests: []verbs.SendWR{write}, size: 64 << 10, depth: 16, delay: far, options: "&buffer=65536"},
	"few Reads":    {requests: []verbs.SendWR{read}, size: 64, depth: 16, delay: far, maxReads: 2},
	"fences":       {requests: []verbs.SendWR{read, fencedSend}, size: 64, depth: 16, delay: far},
	"rivals":       {requests: []verbs.SendWR{send}, size: 64, depth: 16, rivals: 3},
}

type condition struct {
	workload, devices string
	rule              string // of nftables, for packets on their way to the receiver
	sender, receiver  estats.Cause
}

var conditions = []condition{
	{workload: "healthy", devices: "standard extended shm"},
	{workload: "far", devices: "standard extended"},
	{workload: "late polls", devices: "standard extended shm", sender: estats.SlowPoll},
	{workload: "few receives", devices: "standard extended shm", sender: estats.ReceiverShort, receiver: estats.ReceiverShort},
	{workload: "healthy", devices: "standard extended", rule: "numgen inc mod 11 == 10 drop", sender: estats.NetworkLosing},
	{workload: "healthy", devices: "standard extended", rule: "numgen inc mod 5 == 4 ip ecn set ce", sender: estats.Congested},
	{workload: "small buffer", devices: "standard", sender: estats.SmallWindow},
	{workload: "few Reads", devices: "standard extended", sender: estats.SmallWindow},
	{workload: "fences", devices: "standard extended", sender: estats.Fenced},
}

func TestEachConditionIsNamedAndNoOther(t *testing.T) {
	t.Parallel()
	diagnoseAll(t, newHost(t), foremost(), conditions...)
}

func TestShortOfCPUIsNamedAndNoOther(t *testing.T) {
	testenv.Tools(t, "taskset")
	var allowed unix.CPUSet
	check(unix.SchedGetaffinity(0, &allowed))
	core := 0
	for !allowed.IsSet(core) {
		core++
	}
	diagnoseAll(t, newHost(t), fmt.Sprintf("taskset -c %d env GOMAXPROCS=8", core),
		condition{workload: "rivals", devices: "standard extended shm", sender: estats.ShortOfCPU, receiver: estats.ShortOfCPU})
}

// A trial is a condition on one device.
type trial struct {
	condition
	device, subnet string
	agreed         int // looks in a row
}

// diagnoseAll takes a few trials at a time, as more would make each other short of CPU.
func diagnoseAll(t *testing.T, host lab.Host, under string, all ...condition) {
	var trials []trial
	for _, c := range all {
		for device := range strings.FieldsSeq(c.devices) {
			trials = append(trials, trial{condition: c, device: device, subnet: fmt.Sprintf("127.0.%d", len(trials)+1)})
		}
	}
	for some := range slices.Chunk(trials, 4) {
		diagnose(t, host, under, some)
	}
}

// diagnose waits for each diagnosis, because a busy machine can add true findings of
// its own for a while.
func diagnose(t *testing.T, host lab.Host, under string, some []trial) {
	trials := map[*agent]*trial{}
	for _, c := range some {
		if c.rule != "" {
			host.Run(t, "nft", fmt.Sprintf("table ip faults { chain in { type filter hook input priority 0; ip daddr %s.2 %s; }; }", c.subnet, c.rule))
		}
		trials[startAgent(t, host, under, c.workload, c.device, c.subnet)] = &c
	}
	for a := range trials {
		a.await(t)
	}
	eventually(t, func() (failures error) {
		processes := stat(t, host)
		for a, c := range trials {
			p := processes[a.pid]
			if err := c.judge(&p); err != nil {
				c.agreed, failures = 0, errors.Join(failures, fmt.Errorf("%s %s, %s: %w", c.workload, c.rule, c.device, err))
			} else if c.agreed++; c.agreed < 2 {
				failures = errors.Join(failures, fmt.Errorf("%s, %s: the diagnosis does not last", c.workload, c.device))
			} else {
				t.Logf("%s %s, %s: %+v", c.workload, c.rule, c.device, p.QPs[0].Findings)
				a.Stop()
				delete(trials, a)
			}
		}
		return failures
	})
}

func (c condition) judge(p *estats.Process) error {
	if len(p.QPs) != 2 || p.QPs[0].Counters["requests"] < 50 {
		return fmt.Errorf("too little has happened: %+v", p)
	}
	for i, want := range []estats.Cause{c.sender, c.receiver} {
		var got estats.Cause
		for _, f := range p.QPs[i].Findings {
			if got += f.Cause; f.Evidence == "" || f.Fix == "" {
				return fmt.Errorf("a finding is bare: %+v", f)
			}
		}
		if qp := p.QPs[i]; got != want {
			return fmt.Errorf("end %d has %+v, want %q; counters %v, limited %v, round trip %v of at least %v",
				i, qp.Findings, want, qp.Counters, qp.Limited, qp.RoundTrip, qp.LeastRoundTrip)
		}
	}
	return nil
}
