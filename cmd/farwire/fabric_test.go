package main

import (
	"encoding/csv"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
)

func fabricFile(t *testing.T, elem ...string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(elem...))
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func TestFabricRunKeepsItsContract(t *testing.T) {
	const reference = "../../internal/fabric/testdata/ns3/priority-0/"
	dir := t.TempDir()
	got := runFarwireJSON(t, 0, "fabric", "run", "--hpcc", reference+"config_pfconly.txt", "--seed", "7", "--out", dir)
	for key, want := range map[string]float64{"flows": 3, "finished": 3, "pauses": 1, "drops": 0} {
		if got[key] != want {
			t.Errorf("%s is %v; want %v", key, got[key], want)
		}
	}
	if got["mean_fct_us"].(float64) > got["max_fct_us"].(float64) {
		t.Errorf("got %v", got)
	}
	for _, kind := range []string{"fct", "pfc"} {
		if fabricFile(t, dir, kind+".txt") != fabricFile(t, reference, kind+"_pfconly.txt") {
			t.Errorf("%s.txt is not that of ns-3", kind)
		}
	}
}

func TestFabricNamesStayText(t *testing.T) {
	dir := t.TempDir()
	stdout, _ := runFarwire(t, 0, "fabric", "run", "victim", "--variant", "pfc-only", "--seeds", "2", "--out", dir, "--set", `traffic.1.name="=<script>\e[2J"`)
	rows, err := csv.NewReader(strings.NewReader(fabricFile(t, dir, "flows.csv"))).ReadAll()
	if err != nil || len(rows) != 23 || !strings.HasPrefix(rows[11][3], "'=") || rows[22][1] != "2" {
		t.Errorf("the CSV is %q, %v", rows, err)
	}
	page := fabricFile(t, dir, "report.html")
	if strings.Contains(stdout, "\x1b") || strings.Contains(page, "<script") || strings.Count(page, "<svg") != 8 {
		t.Errorf("got %q and a page with %d plots", stdout, strings.Count(page, "<svg"))
	}
}

func TestFabricExitStatuses(t *testing.T) {
	for _, c := range []struct {
		status     int
		args, want string
	}{
		{0, "scenarios", "pfc-storm"}, {0, "headroom --speed 100Gbps --cable 300m", "147456"}, {0, "check permutation", "warning [watchdog]"},
		{1, "run deadlock --variant pfc", "Unfinished: flow 4 (h4 to h1)"}, {1, "check deadlock", "error [deadlock]"},
		{2, "run incats", `"incast"`}, {2, "run incast --set switch.bufer=1MB", `"buffer"`}, {2, "run --hpcc missing.txt", "missing.txt"},
		{2, "run", "name one scenario"}, {2, "headroom --speed 100", "no unit"}, {2, "tune incast --variant hpcc", "DCQCN"},
	} {
		if stdout, stderr := runFarwire(t, c.status, strings.Fields("fabric "+c.args)...); !strings.Contains(stdout+stderr, c.want) {
			t.Errorf("%s gave %s%s; want %q", c.args, stdout, stderr, c.want)
		}
	}
}

func TestFabricTuneWritesAPatchWhateverTheCores(t *testing.T) {
	dir := t.TempDir()
	args := strings.Fields("fabric tune incast --set topology.hosts=5 --set mtu=4096B --trials 6 --seeds 1 --confirm 1 --out " + dir)
	first := runFarwireJSON(t, 0, args...)
	t.Setenv("GOMAXPROCS", "1")
	if second := runFarwireJSON(t, 0, args...); !reflect.DeepEqual(first, second) {
		t.Errorf("got %v and then %v", first, second)
	}
	if patch := fabricFile(t, dir, "sonic-patch.json"); !strings.Contains(patch, "/WRED_PROFILE/AZURE_LOSSLESS/green_min_threshold") {
		t.Errorf("the patch is %s", patch)
	}
}
