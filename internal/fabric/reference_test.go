package fabric

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/farwire/farwire/internal/fabric/check"
	"github.com/farwire/farwire/internal/fabric/hpcc"
	"github.com/farwire/farwire/internal/fabric/scenario"
	"github.com/farwire/farwire/internal/fabric/sonic"
	"github.com/farwire/farwire/test/testenv"
)

func glob(t *testing.T, elem ...string) []string {
	t.Helper()
	names := must(filepath.Glob(filepath.Join(elem...)))
	if len(names) == 0 {
		t.Fatalf("nothing matches %q", elem)
	}
	return names
}

// meanField returns the mean of a column of numbers, and the number of lines.
func meanField(text string, column int) (mean float64, lines int) {
	for line := range strings.Lines(text) {
		var value float64
		must(fmt.Sscan(strings.Fields(line)[column], &value))
		mean, lines = mean+value, lines+1
	}
	return mean / float64(max(lines, 1)), lines
}

// compareWithNS3 wants the same files, or where tolerance is not 0 a similar mean.
func compareWithNS3(t *testing.T, config string, tolerance float64) {
	r := simulate(t, must(hpcc.Load(config)).Model)
	var fct, pfc strings.Builder
	if hpcc.WriteFCT(&fct, r) != nil || hpcc.WritePFC(&pfc, r) != nil {
		t.Fatal("cannot write")
	}
	theirs := func(kind string) string {
		return string(must(os.ReadFile(filepath.Join(filepath.Dir(config), strings.Replace(filepath.Base(config), "config", kind, 1)))))
	}
	const timeColumn = 6
	got, finished := meanField(fct.String(), timeColumn)
	want, wantFinished := meanField(theirs("fct"), timeColumn)
	t.Logf("mean %.0f ns, against %.0f", got, want)
	within(t, "flows finished", finished, wantFinished, wantFinished)
	within(t, "the mean time", got, want*(1-tolerance), want*(1+tolerance))
	for kind, ours := range map[string]string{"fct": fct.String(), "pfc": pfc.String()} {
		if tolerance == 0 && !slices.Equal(slices.Sorted(strings.Lines(ours)), slices.Sorted(strings.Lines(theirs(kind)))) {
			t.Errorf("%s.txt differs", kind)
		}
	}
}

func TestSameFilesAsNS3(t *testing.T) {
	for _, config := range glob(t, "testdata", "ns3", "*", "config_*.txt") {
		t.Run(config, func(t *testing.T) { compareWithNS3(t, config, 0) })
	}
}

func TestReferenceRunsOfNS3(t *testing.T) {
	shared := testenv.Shared(t, "fabric")
	for _, config := range glob(t, shared, "*", "config_*.txt") {
		name := must(filepath.Rel(shared, config))
		t.Run(name, func(t *testing.T) {
			if strings.HasPrefix(name, "08") && !testenv.Full() {
				t.Skip("it takes several seconds; set FARWIRE_TEST_FULL=1")
			}
			tolerance := 0.0
			if strings.Contains(name, "dcqcn") || strings.HasPrefix(name, "11") { // marks or losses are random
				tolerance = 0.03
			} else if strings.Contains(name, "hpcc") && (strings.HasPrefix(name, "07") || strings.HasPrefix(name, "08")) {
				tolerance = 0.005 // some flows of these large runs differ
			}
			compareWithNS3(t, config, tolerance)
		})
	}
}

func TestReferenceRunsOfHtsim(t *testing.T) {
	for folder, tolerance := range map[string]float64{"htsim-incast-2to1": 0.01, "htsim-incast-16to1": 0.01, "htsim-permutation-128": 0.1} {
		dir := testenv.Shared(t, "fabric", folder)
		topology := append(must(filepath.Glob(filepath.Join(dir, "*.topo"))), "")[0]
		r := summarise(simulate(t, must(must(scenario.FromHtsim(glob(t, dir, "*.cm")[0], topology)).Build("", nil))))
		const timeColumn = 5
		want, flows := meanField(string(must(os.ReadFile(glob(t, dir, "finished_*.txt")[0]))), timeColumn)
		within(t, folder+": flows finished", r.Finished, flows, flows)
		within(t, folder+": the mean time", r.MeanFCT, want*(1-tolerance), want*(1+tolerance))
	}
}

func TestEverySampleLoads(t *testing.T) {
	shared := testenv.Shared(t, "fabric")
	if m := must(hpcc.Load(filepath.Join(shared, "samples-hpcc", "config.txt"))).Model; m.Validate() != nil || len(m.Flows) != 2 {
		t.Errorf("HPCC's sample has %d flows, and gives %v", len(m.Flows), m.Validate())
	}
	var settings []string
	for pattern, setting := range map[string]string{
		"samples-hpcc/ali_*.txt": "topology={kind: hpcc, file: %q}", "samples-htsim/*.topo": "topology={kind: htsim, file: %q}",
		"samples-htsim/*.cm":   "traffic={kind: htsim, file: %q}",
		"flow-size-cdfs/*.txt": "traffic={kind: poisson, load: 30%%, duration: 100us, sizes: %q}", "sonic/*": "switch.sonic=%q",
	} {
		for _, name := range glob(t, shared, pattern) {
			settings = append(settings, fmt.Sprintf(setting, name))
		}
	}
	for _, setting := range settings {
		m, err := parse("topology: {kind: fat-tree, k: 8}\ntraffic: {kind: permutation, size: 1KB}", setting).Build("", nil)
		if err != nil || m.Validate() != nil {
			t.Errorf("%s: %v, %v", setting, err, m.Validate())
		}
	}
	for _, name := range glob(t, shared, "sonic", "*") {
		must(check.SONiC(must(sonic.Load(name))))
	}
}
