package fabric

import (
	"fmt"
	"math"
	"math/rand/v2"
	"reflect"
	"strings"
	"testing"

	"github.com/farwire/farwire/internal/fabric/sim"
	"github.com/farwire/farwire/test/testenv"
)

const (
	lonePacket = "topology: {kind: star, hosts: 2}\ntraffic: {kind: flows, from: h0, to: h1, size: 1024B}"
	incast     = "topology: {kind: star, hosts: 9}\nswitch: {buffer: 1MiB}\nhosts: {control: none}\ntraffic: {kind: incast, to: h0, size: 500KB}"
	twoSpines  = "topology: {kind: leaf-spine, hosts: 8, leaves: 2, spines: 2}\nhosts: {resend_timeout: 100us}\n" +
		"traffic: {kind: flows, from: h0-h3, to: h4-h7, size: 300KB}"
)

func TestOnePacketTakesItsTimeOnTheWire(t *testing.T) {
	const (
		around    = 20 + 14 + 20 + 8 + 12 + 4 + 4 // gap, Ethernet, IP, UDP, BTH, ICRC, FCS
		data, ack = around + 16 + 1024, around + 4
		plain     = 4 + 2*(data+ack)*80e-6
	)
	for setting, want := range map[string]float64{
		"seed=1": plain, "switch.latency=300ns": plain + 0.6, "topology.link.fec=on": plain + 4*(0.0514+0.05),
		"topology.link.length=80km": plain - 4 + 1600, "topology.link.rate=800Gbps": 4 + (plain-4)/8,
	} {
		within(t, setting, run(t, lonePacket, setting).MaxFCT, want-0.001, want+0.001)
	}
}

func TestPCIeLimitsTheRate(t *testing.T) {
	within(t, "the rate", run(t, lonePacket, "hosts.pcie=50Gbps", "traffic.0.size=5MB").MeanGbps, 45, 50)
}

func TestFullBuffers(t *testing.T) {
	lossless := run(t, incast)
	within(t, "drops with PFC", lossless.Drops, 0, 0)
	within(t, "pauses", lossless.Pauses, 8, math.MaxInt64)
	within(t, "drops with short pauses", run(t, incast, "switch.pfc.quanta=256").Drops, 0, 0)
	if larger := run(t, incast, "switch.pfc.alpha=1"); larger.Queues[0].Peak <= lossless.Queues[0].Peak {
		t.Errorf("a larger alpha gave a queue of %v, against %v", larger.Queues[0].Peak, lossless.Queues[0].Peak)
	}
	for setting, cause := range map[string]sim.DropCause{
		"switch.pfc.headroom=5KB": sim.DropHeadroom, "switch.pfc.oversubscription=8": sim.DropHeadroomPool,
		"switch.pfc=off": sim.DropQueueFull, "traffic.0.priority=1": sim.DropQueueFull,
	} {
		r := run(t, incast, setting)
		dropsFor(t, r, cause)
		allFinish(t, r)
	}
}

func TestTrimmingTakesThePlaceOfDrops(t *testing.T) {
	r := run(t, incast, "switch.pfc=off", "switch.trim=on", "hosts.mode=extended")
	allFinish(t, r)
	within(t, "trims", r.Trims, 100, math.MaxInt64)
	within(t, "drops", r.Drops, 0, 0)
	within(t, "the slowdown", r.P99Slowdown, 7, 12)
}

func TestStrictPriorityPassesAQueue(t *testing.T) {
	const traffic = "traffic=[{kind: incast, from: h2-h8, to: h0, size: 500KB}, {kind: chain, hosts: h0-h1, size: 64B, steps: 10, start: 20us, priority: %d}]"
	within(t, "a strict chain's time", group(run(t, incast, fmt.Sprintf(traffic, 6)), "chain").MeanJob, 40, 43)
	within(t, "its time behind the incast", group(run(t, incast, fmt.Sprintf(traffic, 3)), "chain").MeanJob, 150, 400)
}

func TestLinkFailures(t *testing.T) {
	for _, mode := range []string{"standard", "extended"} {
		r := run(t, twoSpines, "hosts.mode="+mode, "faults={link: [leaf0, spine0], at: 20us}")
		allFinish(t, r, run(t, twoSpines, "hosts.mode="+mode, "faults={link: [h0, leaf0], at: 20us, for: 150us}"))
		dropsFor(t, r, sim.DropLinkDown)
		cut := run(t, twoSpines, "hosts.mode="+mode, "faults={link: [h0, leaf0], at: 20us}")
		within(t, "unfinished flows", len(cut.Unfinished), 4, 4)
		mentions(t, cut.Unfinished[0].Cause, "h0>leaf0", "link down")
	}
}

func TestUnfinishedFlowsNameTheLimitOrWhatTheyAwait(t *testing.T) {
	r := run(t, lonePacket, "limit=10us", "traffic=[{kind: chain, size: 1MB}, {kind: flows, from: h0, to: h1, size: 1B, start: 1ms}]")
	for i, want := range []string{"time limit of 10us came first", "waits for flow 0", "start after the time limit"} {
		mentions(t, r.Unfinished[i].Cause, want)
	}
}

// randomScenario draws from nearly every feature at once.
func randomScenario(random *rand.Rand) (source string, lossless bool) {
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	topology := pick("star, hosts: 8", "leaf-spine, hosts: 8, leaves: 2, spines: 2", "fat-tree, k: 4",
		"dragonfly, groups: 3, routers: 2, hosts: 12", "star, hosts: 4, regions: 2, long_link: {length: 2km}")
	link := pick("{}", "{rate: 25Gbps}", "{rate: 800Gbps, length: 5m}", "{ber: 1e-7}", "{ber: 1e-7, retry: on}", "{fec: on}")
	hosts := pick("control: none", "control: dcqcn", "generation: 1", "control: timely", "control: hpcc", "control: dctcp",
		"control: farwire", "pcie: 60Gbps", "mode: extended", "mode: extended, control: dcqcn", "mode: extended, grant: 300KB")
	fabric := pick("pfc: on", "pfc: on", "pfc: off", "routing: spray", "ecn: {kmin: 10KB, kmax: 50KB, learn: on}")
	traffic := pick("incast, to: h0, size: 100KB", "permutation, size: 200KB", "all-to-all, size: 10KB", "ring-allreduce, size: 100KB",
		"switch-allreduce, size: 100KB", "chain, size: 100B, steps: 20", "poisson, load: 40%, duration: 50us, sizes: {1B: 0, 30KB: 100%}",
		"storage, load: 10%, duration: 100us, size: 8KB, reads: 50%")
	source = fmt.Sprintf("{seed: %d, mtu: %s, topology: {kind: %s, link: %s}, hosts: {%s}, switch: {buffer: 4MiB, %s}, traffic: {kind: %s}}",
		random.IntN(1000), pick("1024B", "4096B"), topology, link, hosts, fabric, traffic)
	return source, fabric != "pfc: off" && !strings.Contains(link, "ber")
}

func TestAnyScenarioFinishesAndRepeats(t *testing.T) {
	random := rand.New(rand.NewPCG(testenv.Seed(t), 0))
	for range 200 {
		source, lossless := randomScenario(random)
		m := must(parse(source).Build("", nil))
		r := simulate(t, m)
		if !reflect.DeepEqual(r, simulate(t, m)) {
			t.Errorf("two runs differ: %s", source)
		}
		if lossless && len(r.Drops) > 0 {
			t.Errorf("%+v in %s", r.Drops, source)
		}
		for i, f := range r.Flows {
			if !f.Finished {
				t.Errorf("flow %d is %+v in %s", i, f, source)
				break
			}
		}
	}
}

func FuzzScenario(f *testing.F) {
	random := rand.New(rand.NewPCG(1, 0))
	for range 20 {
		source, _ := randomScenario(random)
		f.Add(source)
	}
	f.Add(twoSpines + "\nfaults: [{link: [leaf0, spine0], at: 2us}, {storm: h4, for: 5us}]\nvariants: {a: {switch: {watchdog: {detect: 1us}}}}")
	f.Add("topology: {kind: graph, switches: s, links: [{between: [a, s]}, {between: [b, s]}]}\nhost_groups: {hosts: a, burst: 4KB}\ntraffic: {kind: chain, size: 1B}")
	f.Fuzz(func(t *testing.T, source string) {
		if strings.ContainsAny(source, `/\`) {
			t.Skip("it may name a file")
		}
		s, err := parseText(source)
		if err != nil {
			return
		}
		m, err := s.Build(s.Variants[0], nil)
		if err != nil || len(m.Links)+len(m.Flows) > 1000 || m.Validate() != nil {
			return
		}
		m.Limit = min(m.Limit, 20e6)
		for i, flow := range simulate(t, m).Flows {
			if !flow.Finished && flow.Cause == "" {
				t.Errorf("flow %d did not finish, for no cause", i)
			}
		}
	})
}

func TestASlowBusLosesNothingUnderPFC(t *testing.T) {
	m := must(parse(`{seed: 18, mtu: 4096B, hosts: {pcie: 60Gbps}, switch: {buffer: 4MiB, pfc: on},
		topology: {kind: dragonfly, groups: 3, routers: 2, hosts: 12, link: {rate: 800Gbps, length: 5m}},
		traffic: {kind: poisson, load: 40%, duration: 50us, sizes: {1B: 0, 30KB: 100%}}}`).Build("", nil))
	if r := simulate(t, m); len(r.Drops) > 0 {
		t.Errorf("%+v", r.Drops)
	}
}
