package htsim

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/text"
	"github.com/farwire/farwire/internal/fabric/units"
)

// Topology is a .topo file.
type Topology struct {
	model.Clos
	SwitchLatency units.Time
	Notes         []string
}

var topologyKeys = []string{
	"nodes", "tiers", "podsize", "tier", "downlink_speed_gbps", "radix_down", "radix_up", "downlink_latency_ns",
	"switch_latency_ns", "oversubscribed", "bundle", "queue_up", "queue_down",
}

// ReadTopology reads a .topo file. Its links have only a rate and a delay.
func ReadTopology(f text.File) (*Topology, error) {
	header := map[string]int{}
	blocks := [3]map[string]int{{}, {}, {}}
	into := header
	for _, line := range f.Lines() {
		r := f.Row(line)
		if key := expect(r, topologyKeys...); key == "tier" {
			into = blocks[r.Int("the tier", 0, len(blocks)-1)]
		} else {
			into[key] = r.Int(key, 0, 1<<30)
		}
		if err := r.End(); err != nil {
			return nil, err
		}
	}
	t, err := arrange(header, blocks)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", f.Name, err)
	}
	return t, nil
}

func arrange(header map[string]int, blocks [3]map[string]int) (*Topology, error) {
	tierCount := header["tiers"]
	if tierCount < 2 || tierCount > 3 || header["nodes"] == 0 || header["podsize"] == 0 {
		return nil, errors.New("it must start with Nodes, Podsize, and Tiers of 2 or 3")
	}
	t := &Topology{}
	for i, b := range blocks[:tierCount] {
		if b["downlink_speed_gbps"] == 0 || b["radix_down"] == 0 || b["radix_up"] == 0 && i < tierCount-1 {
			return nil, fmt.Errorf("tier %d needs Downlink_speed_Gbps, Radix_Down and, below the top, Radix_Up", i)
		}
		t.Links[i] = model.Link{Rate: units.Rate(b["downlink_speed_gbps"]) * units.Gbps, Delay: units.Time(b["downlink_latency_ns"]) * units.Nanosecond}
		t.Bundles[i] = cmp.Or(b["bundle"], 1)
		latency := units.Time(b["switch_latency_ns"]) * units.Nanosecond
		if i > 0 && latency != t.SwitchLatency {
			t.Notes = append(t.Notes, "the tiers differ in Switch_Latency_ns; all get the largest")
		}
		if t.SwitchLatency = max(t.SwitchLatency, latency); b["queue_up"]+b["queue_down"] > 0 {
			t.Notes = append(t.Notes, fmt.Sprintf("the queue sizes of tier %d are ignored; the switch's buffer applies", i))
		}
	}
	var problems []string
	divide := func(what string, a, b int) int {
		if a%b != 0 {
			problems = append(problems, fmt.Sprintf("%s is %d/%d, which is not whole", what, a, b))
		}
		return max(a/b, 1)
	}
	t.Pods = divide("the number of pods", header["nodes"], header["podsize"])
	t.HostsPerLeaf = divide("the number of hosts on a ToR", blocks[0]["radix_down"], t.Bundles[0])
	t.LeavesPerPod = divide("the number of ToRs in a pod", header["podsize"], t.HostsPerLeaf)
	t.SpinesPerPod = divide("the number of tier 1 switches in a pod", blocks[0]["radix_up"], t.Bundles[1])
	below := [3]int{t.HostsPerLeaf, t.LeavesPerPod, t.Pods}
	if tierCount == 3 {
		t.CoresPerSpine = divide("the number of cores above a tier 1 switch", blocks[1]["radix_up"], t.Bundles[2])
	} else if t.Pods != 1 {
		problems = append(problems, "with two tiers Podsize must equal Nodes")
	}
	for i := 1; i < tierCount; i++ {
		if want := below[i] * t.Bundles[i]; blocks[i]["radix_down"] != want {
			problems = append(problems, fmt.Sprintf("Radix_Down of tier %d is %d, but %d links come up to it", i, blocks[i]["radix_down"], want))
		}
	}
	if len(problems) > 0 {
		return nil, errors.New(problems[0])
	}
	return t, nil
}
