package htsim

import (
	"slices"
	"strings"
	"testing"

	"github.com/farwire/farwire/internal/fabric/text"
	"github.com/farwire/farwire/internal/fabric/units"
)

const (
	matrix = "Nodes 4\nConnections 3\nTriggers 1\nFailures 1\n1->0 id 1 start 5000 size 3000000000 send_done_trigger 1\n" +
		"2->0 id 2 start 0 size 1 recv_done_trigger 1\n3->0 id 3 trigger 1 size 9\ntrigger id 1 barrier count 2\n" +
		"failure switch_type AGG switch_id 1 link_id 0\n"
	clos = "Nodes 8\nTiers 2\nPodsize 8\nTier 0\nDownlink_speed_Gbps 100\nRadix_Down 4\nRadix_Up 2\nDownlink_Latency_ns 500\n" +
		"Tier 1\nDownlink_speed_Gbps 400\nRadix_Down 2\nDownlink_Latency_ns 1000\n"
)

func TestReading(t *testing.T) {
	m, err := ReadMatrix(text.File{Text: matrix})
	if err != nil || m.Flows[0].Size != 3e9 || m.Flows[0].Start != 5*units.Nanosecond || !slices.Equal(m.Flows[2].After, []int{0, 1}) ||
		m.Flows[2].AfterCount != 2 || m.Failures[0] != (Failure{1, 1, 0, 9}) {
		t.Errorf("got %+v, %v", m, err)
	}
	c, err := ReadTopology(text.File{Text: clos})
	if err != nil || c.LeavesPerPod != 2 || c.SpinesPerPod != 2 || c.Links[1].Rate != 400*units.Gbps || c.Links[0].Delay != 500*units.Nanosecond {
		t.Errorf("got %+v, %v", c, err)
	}
}

func TestMistakesAreNamed(t *testing.T) {
	for _, c := range [][3]string{
		{"size 9", "sise 9", `f:7: unknown word "sise"; did you mean "size"?`}, {"3->0", "4->0", "f:7: the source"},
		{"Connections 3", "Connections 4", "announces 4"}, {"count 2", "count 3", "must fire 3 times"},
		{"Radix_Up", "Radix_Upp", `f:7: unknown word`}, {"Radix_Down 2", "Radix_Down 3", "2 links come up"},
	} {
		_, err := ReadMatrix(text.File{Name: "f", Text: strings.Replace(matrix, c[0], c[1], 1)})
		if err == nil {
			_, err = ReadTopology(text.File{Name: "f", Text: strings.Replace(clos, c[0], c[1], 1)})
		}
		if err == nil || !strings.Contains(err.Error(), c[2]) {
			t.Errorf("%q gave %v; want %q", c[1], err, c[2])
		}
	}
}

func FuzzMatrix(f *testing.F) {
	f.Add(matrix)
	f.Fuzz(func(t *testing.T, source string) {
		m, err := ReadMatrix(text.File{Text: source})
		if err != nil {
			return
		}
		for _, flow := range m.Flows {
			if max(flow.From, flow.To) >= m.Nodes || flow.AfterCount > len(flow.After) || flow.Size < 1 {
				t.Errorf("got %+v", flow)
			}
		}
	})
}

func FuzzTopology(f *testing.F) {
	f.Add(clos)
	f.Fuzz(func(t *testing.T, source string) {
		if c, err := ReadTopology(text.File{Text: source}); err == nil && min(c.Pods, c.LeavesPerPod, c.HostsPerLeaf, c.SpinesPerPod) < 1 {
			t.Errorf("got %+v", c)
		}
	})
}
