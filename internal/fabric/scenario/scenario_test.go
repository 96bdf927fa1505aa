package scenario

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/text"
	"github.com/farwire/farwire/internal/fabric/units"
)

const (
	star   = "topology: {kind: star, hosts: 4}\n"
	toZero = "traffic: {kind: incast, to: h0, size: 1MB}\n"
)

func build(source string, settings ...string) (*model.Model, error) {
	s, err := Parse(text.Decode("my.yaml", []byte(source)))
	if err == nil {
		s, err = s.With(settings...)
	}
	if err != nil {
		return nil, err
	}
	m, err := s.Build(s.Variants[0], nil)
	if err != nil {
		return nil, err
	}
	return m, m.Validate()
}

func mustBuild(t *testing.T, source string, settings ...string) *model.Model {
	t.Helper()
	m, err := build(source, settings...)
	if err != nil {
		t.Fatal(err)
	}
	return m
}

func TestMistakesAreNamed(t *testing.T) {
	for source, want := range map[string]string{
		"":                                                                 "is empty",
		star + toZero + "switch:\n  bufer: 1MB":                            `my.yaml:4: unknown key "bufer"; did you mean "buffer"?`,
		star + toZero + "switch: {buffer: 32}":                             "my.yaml:3: buffer: 32 has no unit",
		star + toZero + "switch: {buffer: 32Mb}":                           "is not a size",
		star + toZero + "switch: {buffer: 100KB}":                          "leaves nothing of its 100KB buffer",
		star + toZero + "switch: {ecn: {kmin: 2MB}}":                       "Kmin must not exceed Kmax",
		star + toZero + "switch: {ecn: {pmax: 20}}":                        "out of range",
		star + toZero + "switch: {trim: on}":                               "only extended mode",
		star + toZero + "hosts: {control: dcqnc}":                          `did you mean "dcqcn"`,
		star + toZero + toZero:                                             "traffic is set twice; the first is on line 2",
		star + toZero + "version: 2":                                       "version",
		star + toZero + "variants: {a: {hosts: {mod: x}}}":                 `my.yaml:3: unknown key "mod"`,
		star + toZero + "faults: {link: [h0, h1]}":                         "no link joins",
		star + toZero + "host_groups: {hosts: h1, mode: extended}":         "give both the same",
		star + toZero + "---\n" + star:                                     "more than one YAML document",
		star:                                                               "no flows",
		star + "traffic: {kind: incast, to: h9, size: 1MB}":                `my.yaml:2: unknown node "h9"`,
		star + "traffic: {kind: incast, to: s0, size: 1MB}":                "s0 is not a host",
		star + "traffic: {kind: incast, to: h0, load: 1}":                  "load has no meaning for the kind incast",
		star + "traffic: {kind: poisson, size: 1B, load: 1, duration: 1s}": "more than the limit",
		toZero + "topology: {kind: fat-tree, hosts: 65536, regions: 2}":    "too large",
		toZero + "topology: {kind: graph, switches: [a, b], links: [{between: [h0, a]}, {between: [h1, b]}]}": "no path joins them",
	} {
		if _, err := build(source); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v; want %q", source, err, want)
		}
	}
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	const source = "topology:\n  kind: star\n  hosts: 4\n" + toZero
	want := mustBuild(t, source)
	for _, saved := range []string{
		"\ufeff" + source, strings.ReplaceAll(source, "\n", "\r\n"), strings.ReplaceAll(source, "  ", "\t"),
		strings.ReplaceAll(source, "1MB", "1 MB"), "---\n" + source + "\n\n# the end", "\xff\xfe" + strings.Join(strings.Split(source, ""), "\x00") + "\x00",
	} {
		if !reflect.DeepEqual(mustBuild(t, saved), want) {
			t.Errorf("%q gives another model", saved)
		}
	}
}

func TestSettingsOverrideVariantsOverrideTheFile(t *testing.T) {
	m := mustBuild(t, star+toZero+"switch: {ecn: {kmin: 1KB, kmax: 2KB, pmax: 3%}}\nvariants: {a: {switch: {ecn: {kmax: 4KB, pmax: 5%}}}}",
		"switch.ecn.pmax=1/2", "traffic.0.size=7B")
	if got := m.Links[0].ECN; got != (model.ECN{Kmin: 1000, Kmax: 4000, Pmax: 0.5}) || m.Flows[0].Size != 7 {
		t.Errorf("got %+v and %+v", got, m.Flows[0])
	}
}

func TestTopologies(t *testing.T) {
	for topology, want := range map[string][3]int{ // nodes, links, and hops from h0 to h7
		"star, hosts: 8": {9, 8, 2}, "leaf-spine, hosts: 8, leaves: 2, spines: 3": {13, 14, 4}, "fat-tree, k: 4": {36, 48, 6},
		"dragonfly, groups: 4, routers: 2, hosts: 8": {16, 18, 4}, "leaf-spine, hosts: 4, leaves: 2, spines: 2, regions: 2": {16, 18, 5},
	} {
		m := mustBuild(t, "topology: {kind: "+topology+"}\ntraffic: {kind: flows, from: h0, to: h7, size: 1B}")
		if got := [3]int{len(m.Nodes), len(m.Links), len(model.NewRoutes(m).Path(m.Flows[0].From, m.Flows[0].To, nil))}; got != want {
			t.Errorf("%s gives %v; want %v", topology, got, want)
		}
	}
}

func TestWorkloads(t *testing.T) {
	for traffic, want := range map[string][2]int{ // flows and bytes
		"permutation, size: 10B": {4, 40}, "all-to-all, size: 10B": {12, 120}, "ring-allreduce, size: 40B": {24, 240},
		"switch-allreduce, size: 10B": {8, 80}, "chain, size: 10B, steps: 7": {7, 70}, "incast, to: h0, size: 10B, repeat: 2": {6, 60},
	} {
		var got [2]int
		for _, f := range mustBuild(t, star+"traffic: {kind: "+traffic+"}").Flows {
			got[0], got[1] = got[0]+1, got[1]+int(f.Size)
		}
		if got != want {
			t.Errorf("%s gives %v; want %v", traffic, got, want)
		}
	}
	for kind, copies := range map[string]float64{"poisson": 1, "storage": 3} {
		var bytes units.Size
		for _, f := range mustBuild(t, star+"traffic: {kind: "+kind+", load: 30%, duration: 20ms, sizes: {1KB: 0, 10KB: 60%, 100KB: 100%}}").Flows {
			bytes += f.Size
		}
		if load := float64(bytes.Per(20*units.Millisecond)) / 400e9 / copies; load < 0.29 || load > 0.31 {
			t.Errorf("%s gives a load of %v", kind, load)
		}
	}
}

func TestSONiCTablesSetTheSwitch(t *testing.T) {
	name := filepath.Join(t.TempDir(), "db.json")
	if err := os.WriteFile(name, []byte(`{
		"BUFFER_POOL": {"p": {"size": "4000000", "xoff": "1000000"}},
		"BUFFER_PROFILE": {"lossless": {"pool": "p", "xoff": "50000", "dynamic_th": "-1"}},
		"WRED_PROFILE": {"w": {"ecn": "ecn_all", "green_min_threshold": "1000", "green_max_threshold": "9000", "green_drop_probability": "5"}},
		"PFC_WD": {"Ethernet0": {"detection_time": "400"}}}`), 0o666); err != nil {
		t.Fatal(err)
	}
	m := mustBuild(t, star+toZero, "switch.sonic="+name, "switch.ecn.kmax=8KB")
	if l, sw := m.Links[0], m.Switch; l.Headroom != 50000 || l.Alpha != 0.5 || l.ECN != (model.ECN{Kmin: 1000, Kmax: 8000, Pmax: 0.05}) ||
		sw.Buffer != 5*units.MB || sw.HeadroomPool != units.MB || sw.WatchdogDetect != 400*units.Millisecond {
		t.Errorf("got %+v and %+v", l, sw)
	}
}

func TestEveryKeyIsDocumented(t *testing.T) {
	manual, err := os.ReadFile("../../../docs/reference/fabric-scenarios.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, block := range []any{document{}, topology{}, link{}, switchBlock{}, pfc{}, ecn{}, watchdog{}, hosts{}, traffic{}, fault{}} {
		for _, key := range keysOf(reflect.TypeOf(block)) {
			if !strings.Contains(string(manual), key+"`") {
				t.Errorf("the manual lacks %s of %T", key, block)
			}
		}
	}
}

func FuzzDistribution(f *testing.F) {
	f.Add("0 0\n1000 50\n9000 100\n")
	f.Add("1e3 0.5\n2e3 1")
	f.Fuzz(func(t *testing.T, source string) {
		if d, err := readDistribution(text.File{Text: source}); err == nil && !(d.mean() >= 1 && d.mean() <= max(d[len(d)-1].size, 1)*1.001) {
			t.Errorf("%v has the mean %v", d, d.mean())
		}
	})
}
