package hpcc

import (
	"reflect"
	"strings"
	"testing"

	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/sim"
	"github.com/farwire/farwire/internal/fabric/text"
	"github.com/farwire/farwire/internal/fabric/units"
)

type files [3]string // config, topology and flows

var sample = files{
	"TOPOLOGY_FILE t\nFLOW_FILE f\nCC_MODE 3\nLINK_DOWN 0 0 0\nKMIN_MAP 1 100000000000 400\nKMAX_MAP 1 100000000000 1600\nPMAX_MAP 1 100000000000 0.2\n",
	"3 1 2\n2\n0 2 100Gbps 1000ns 0\n1 2 100Gbps 0.001ms 0\n",
	"2\n0 1 3 100 5000 2\n0 1 3 100 1 2.001\n",
}

func (f files) load() (*model.Model, error) {
	c, err := readConfig(text.Decode("config", []byte(f[0])))
	if err != nil {
		return nil, err
	}
	m, err := c.build(text.Decode("topology", []byte(f[1])), text.Decode("flow", []byte(f[2])))
	if err != nil {
		return nil, err
	}
	return m, m.Validate()
}

func (f files) with(old, new string) files {
	for i := range f {
		f[i] = strings.ReplaceAll(f[i], old, new)
	}
	return f
}

func TestDialectsAndHabitsGiveOneModel(t *testing.T) {
	want, err := sample.load()
	if err != nil || want.Flows[1].Start != 2000999999*units.Nanosecond || want.Flows[1].SourcePort != 10001 {
		t.Fatalf("got %+v, %v", want, err)
	}
	for _, f := range []files{
		sample.with("\n", "\r\n"), sample.with(" ", "\t"), sample.with("\n", " \n\n"), sample.with("3 1 2\n", "3 8 0 1 2 A100\n"), sample.with(" 3 100 ", " 3 "),
		{"\ufeff" + sample[0], "\ufeff" + sample[1] + "9 9 1Gbps 1ms 0\nFirst line: total node #", sample[2] + "\nsrc dst priority"},
	} {
		if got, err := f.load(); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%q gives another model, or %v", f, err)
		}
	}
}

func TestMistakesAreNamed(t *testing.T) {
	for _, c := range [][3]string{
		{"CC_MODE", "CC_MOD", `config:3: unknown key "CC_MOD"; did you mean "CC_MODE"?`}, {"CC_MODE 3", "CC_MODE 4", "not simulated"},
		{"0 1 3 100 5000", "0 7 3 100 5000", "flow:2: the destination"}, {"0 1 3 100 5000", "0 2 3 100 5000", "not switches"},
		{"3 1 2\n", "3 1 3\n", "announces 3 links but has 2"}, {"1000ns", "1000", "topology:3: the delay: 1000 has no unit"},
		{"1 2 100Gbps", "1 2 25Gbps", "add 25000000000"}, {"1000ns", "1ms", "leaves nothing"}, {"0 0 0", "5 0 1", "no link joins"},
	} {
		if _, err := sample.with(c[0], c[1]).load(); err == nil || !strings.Contains(err.Error(), c[2]) {
			t.Errorf("%q gave %v; want %q", c[1], err, c[2])
		}
	}
}

func FuzzFiles(f *testing.F) {
	f.Add(sample[0], sample[1], sample[2])
	f.Add(strings.Replace(sample[0], "0 0 0", "1 0 2", 1)+"CC_MODE 1\nVAR_WIN 1\nERROR_RATE_PER_LINK 0.1", sample[1], sample[2])
	f.Fuzz(func(t *testing.T, config, topology, flows string) {
		if m, err := (files{config, topology, flows}).load(); err == nil && len(m.Nodes) < 100 {
			m.Limit = min(m.Limit, m.Flows[0].Start+20*units.Microsecond)
			for i := range m.Flows {
				m.Flows[i].Size = min(m.Flows[i].Size, units.MB)
			}
			if _, err := sim.Run(t.Context(), m, sim.Options{}); err != nil {
				t.Fatal(err)
			}
		}
	})
}
