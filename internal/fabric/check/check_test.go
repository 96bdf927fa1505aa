package check

import (
	"strings"
	"testing"

	"github.com/farwire/farwire/internal/fabric/scenario"
	"github.com/farwire/farwire/internal/fabric/sonic"
	"github.com/farwire/farwire/internal/fabric/text"
)

func rules(all []Finding) string {
	var words []string
	for _, f := range all {
		words = append(words, f.Severity, f.Rule)
	}
	return strings.Join(words, " ")
}

func TestScenarios(t *testing.T) {
	for _, c := range [][3]string{
		{"permutation", "seed=1", ""},
		{"permutation", "switch.pfc.headroom=10KB", "error headroom"},
		{"permutation", "topology.link.length=400km", "error headroom"},
		{"permutation", "switch.pfc.oversubscription=2", "warning headroom"},
		{"permutation", "switch.buffer=1MiB", "error pfc-before-ecn"},
		{"permutation", "switch.watchdog=off", "warning watchdog"},
		{"deadlock", "switch={buffer: 32MiB, watchdog: off}", "warning watchdog error deadlock"},
		{"deadlock", "switch.pfc=off", ""},
	} {
		s, _ := scenario.Load(c[0])
		s, _ = s.With("switch.watchdog=on", c[1])
		m, err := s.Build(s.Variants[0], nil)
		if err != nil {
			t.Fatal(err)
		}
		if got := Model(m); rules(got) != c[2] {
			t.Errorf("%s gives %+v; want %q", c[1], got, c[2])
		}
	}
}

const (
	soundConfig = `{
"PORT": {"Ethernet0": {"speed": "100000", "mtu": 9100}},
"CABLE_LENGTH": {"AZURE": {"Ethernet0": "40m"}},
"BUFFER_POOL": {"lossless": {"size": "12000000", "xoff": "2000000"}},
"BUFFER_PROFILE": {"pg": {"pool": "[BUFFER_POOL|lossless]", "size": "0", "xoff": "60000", "dynamic_th": "0"}},
"BUFFER_PG": {"Ethernet0|3-4": {"profile": "pg"}},
"WRED_PROFILE": {"w": {"ecn": "ecn_all", "green_min_threshold": "250000", "green_max_threshold": "2097152"}},
"QUEUE": {"Ethernet0|3-4": {"wred_profile": "w"}},
"PFC_WD": {"Ethernet0": {"action": "drop", "detection_time": "200"}},
"PORT_QOS_MAP": {"Ethernet0": {"pfc_enable": "3,4"}}}`
	lookup = "# speed cable size xon xoff threshold\n100000 40m 69456 19456 50000 0\n"
)

func checkFiles(json, ini string) ([]Finding, error) {
	config := &sonic.Config{Tables: map[string]sonic.Table{}}
	for _, file := range []text.File{{Name: "db.json", Text: json}, {Name: "pg.ini", Text: ini}} {
		if err := config.Add(file); err != nil {
			return nil, err
		}
	}
	return SONiC(config)
}

func TestSONiC(t *testing.T) {
	for _, c := range [][3]string{
		{"", "", ""}, {"40m", "2000m", "error headroom"}, {"60000", "40000", "error headroom"}, {`"2000000"`, `"0"`, "error headroom"},
		{`"dynamic_th": "0"`, `"dynamic_th": "-8"`, "error pfc-before-ecn"}, {"ecn_all", "ecn_none", "warning pfc-before-ecn"},
		{"PFC_WD", "OTHER", "warning watchdog"}, {"|lossless]", "|losless]", "error reference"}, {`"200"`, `"200ms"`, "error value"},
	} {
		if got, err := checkFiles(strings.Replace(soundConfig, c[0], c[1], 1), lookup); err != nil || rules(got) != c[2] {
			t.Errorf("%s gives %+v, %v; want %q", c[1], got, err, c[2])
		}
	}
	if _, err := checkFiles(strings.Replace(soundConfig, `"40m"`, "40m", 1), lookup); err == nil || !strings.Contains(err.Error(), "db.json:3") {
		t.Errorf("broken JSON gives %v", err)
	}
}

func FuzzSONiC(f *testing.F) {
	f.Add(soundConfig, lookup)
	f.Fuzz(func(t *testing.T, json, ini string) {
		found, _ := checkFiles(json, ini)
		for _, finding := range found {
			if finding.Message == "" || len(finding.Where) == 0 {
				t.Errorf("got %+v", finding)
			}
		}
	})
}
