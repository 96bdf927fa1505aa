package scenario

import (
	"cmp"

	"go.yaml.in/yaml/v3"

	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/units"
)

// This file is the format, which docs/reference/fabric-scenarios.md describes. Tags give a
// field's key, the range or the words that it takes, and the kinds that it is for.

type document struct {
	Version    int         `key:"version" range:"1 1"`
	Name       string      `key:"name"`
	About      string      `key:"about"`
	Seed       int         `key:"seed" range:"0 9e15"`
	Limit      units.Time  `key:"limit" range:"1 1e15"`
	MTU        units.Size  `key:"mtu" range:"512 9216"`
	Wire       string      `key:"wire" words:"ethernet htsim"`
	Topology   topology    `key:"topology"`
	Switch     switchBlock `key:"switch"`
	Hosts      layers      `key:"hosts"`
	HostGroups []layers    `key:"host_groups"`
	Traffic    []traffic   `key:"traffic"`
	Faults     []fault     `key:"faults"`
	Variants   layers      `key:"variants"`
}

// layers keeps mappings unread, until what they override is known.
type layers []*yaml.Node

// names is a list of nodes, written as a YAML list or with commas.
type names []string

type topology struct {
	Line         int
	Kind         string   `key:"kind" words:"star leaf-spine fat-tree dragonfly graph hpcc htsim"`
	Hosts        int      `key:"hosts" range:"1 65536" for:"star leaf-spine fat-tree dragonfly"`
	Leaves       int      `key:"leaves" range:"1 4096" for:"leaf-spine"`
	Spines       int      `key:"spines" range:"1 1024" for:"leaf-spine"`
	K            int      `key:"k" range:"2 64" for:"fat-tree"`
	Groups       int      `key:"groups" range:"2 256" for:"dragonfly"`
	Routers      int      `key:"routers" range:"1 64" for:"dragonfly"`
	Switches     names    `key:"switches" for:"graph"`
	File         string   `key:"file" for:"hpcc htsim"`
	Regions      int      `key:"regions" range:"1 64" for:"star leaf-spine fat-tree"`
	Link         link     `key:"link"`
	Uplink       layers   `key:"uplink" for:"leaf-spine fat-tree dragonfly"`
	LongLink     layers   `key:"long_link" for:"star leaf-spine fat-tree dragonfly"`
	SpecialLinks []layers `key:"links"`
}

type link struct {
	Line       int
	Between    names        `key:"between"`
	Rate       units.Rate   `key:"rate" range:"1e6 1e14"`
	Length     units.Length `key:"length" clears:"Delay"`
	Delay      units.Time   `key:"delay" clears:"Length"`
	Loss       float64      `key:"loss" range:"0 0.99"`
	BER        float64      `key:"ber" range:"0 0.5"`
	FEC        bool         `key:"fec"`
	Retry      bool         `key:"retry"`
	PausesLost bool         `key:"pauses_lost"`
}

type switchBlock struct {
	SONiC      names      `key:"sonic"`
	Buffer     units.Size `key:"buffer"`
	Latency    units.Time `key:"latency" range:"0 1e9"`
	PFC        pfc        `key:"pfc"`
	ECN        ecn        `key:"ecn"`
	Watchdog   watchdog   `key:"watchdog"`
	LossyAlpha float64    `key:"lossy_alpha" range:"0.001 128"`
	Trim       bool       `key:"trim"`
	Strict     []int      `key:"strict" range:"0 7"`
	Routing    string     `key:"routing" words:"ecmp spray"`
	Reroute    units.Time `key:"reroute"`
}

// A block with an On field also takes on or off in place of its keys.
type pfc struct {
	On               bool
	Priorities       []int      `key:"priorities" range:"0 7"`
	Alpha            float64    `key:"alpha" range:"0.001 128"`
	Threshold        units.Size `key:"threshold"`
	Headroom         units.Size `key:"headroom" range:"1 1e12"`
	HeadroomPool     units.Size `key:"headroom_pool" clears:"Oversubscription"`
	Oversubscription float64    `key:"oversubscription" range:"1 1000" clears:"HeadroomPool"`
	Reserve          units.Size `key:"reserve"`
	XonOffset        units.Size `key:"xon_offset"`
	Quanta           int        `key:"quanta" range:"256 65535"`
}

type ecn struct {
	On    bool
	Kmin  units.Size `key:"kmin"`
	Kmax  units.Size `key:"kmax" range:"1 1e12"`
	Pmax  float64    `key:"pmax" range:"0 1"`
	Learn bool       `key:"learn"`
}

type watchdog struct {
	On      bool
	Detect  units.Time `key:"detect" range:"1e6 1e14"`
	Restore units.Time `key:"restore" range:"1e6 1e14"`
}

type hosts struct {
	Line       int
	Names      names  `key:"hosts"`
	Mode       string `key:"mode" words:"standard extended"`
	Control    string `key:"control" words:"none dcqcn timely hpcc dctcp farwire"`
	Generation int    `key:"generation" range:"1 3"`

	Window         bool       `key:"window"`
	MinRate        units.Rate `key:"min_rate" range:"1e6 1e14"`
	Step           units.Rate `key:"step"`
	HyperStep      units.Rate `key:"hyper_step"`
	Gain           float64    `key:"gain" range:"0 1"`
	AlphaPeriod    units.Time `key:"alpha_period" range:"1e5 1e12"`
	DecreasePeriod units.Time `key:"decrease_period" range:"0 1e12"`
	IncreasePeriod units.Time `key:"increase_period" range:"1e6 1e12"`
	FastStages     int        `key:"fast_stages" range:"0 1000"`
	ClampTarget    bool       `key:"clamp_target"`
	Target         float64    `key:"target" range:"0.1 1"`

	CNPInterval   units.Time `key:"cnp_interval"`
	Burst         units.Size `key:"burst" range:"0 1e8"`
	AckEvery      int        `key:"ack_every" range:"1 256"`
	AckPriority   int        `key:"ack_priority" range:"0 7"`
	ResendTimeout units.Time `key:"resend_timeout" range:"1e6 5e11"`
	Grant         units.Size `key:"grant" range:"16384 1e9"`
	PCIe          units.Rate `key:"pcie" range:"1e6 1e14"`
	HiddenFence   bool       `key:"hidden_fence"`
	HeadOfLine    bool       `key:"head_of_line"`
}

type traffic struct {
	Line     int
	Kind     string     `key:"kind" words:"flows incast permutation poisson ring-allreduce switch-allreduce all-to-all chain storage hpcc htsim"`
	Name     string     `key:"name"`
	From     names      `key:"from" for:"flows incast poisson storage"`
	To       names      `key:"to" for:"flows incast poisson storage"`
	Hosts    names      `key:"hosts" for:"permutation ring-allreduce switch-allreduce all-to-all chain"`
	Size     units.Size `key:"size" range:"1 1e13" for:"flows incast permutation poisson ring-allreduce switch-allreduce all-to-all chain storage" clears:"Sizes"`
	Sizes    layers     `key:"sizes" for:"poisson storage" clears:"Size"`
	Load     float64    `key:"load" range:"0.0001 2" for:"poisson storage"`
	Duration units.Time `key:"duration" range:"1 1e15" for:"poisson storage"`
	Replicas int        `key:"replicas" range:"1 16" for:"storage"`
	Reads    float64    `key:"reads" range:"0 1" for:"storage"`
	Steps    int        `key:"steps" range:"1 1e6" for:"chain"`
	Think    units.Time `key:"think" range:"0 1e12" for:"chain"`
	File     string     `key:"file" for:"hpcc htsim"`
	Start    units.Time `key:"start" range:"0 1e15"`
	Repeat   int        `key:"repeat" range:"1 1e6"`
	Every    units.Time `key:"every" range:"0 1e12"`
	Priority *int       `key:"priority" range:"0 7"`
	Message  units.Size `key:"message" range:"1 67108864"`
	Depth    int        `key:"depth" range:"1 32768"`
}

type fault struct {
	Line  int
	At    units.Time `key:"at" range:"0 1e15"`
	For   units.Time `key:"for" range:"0 1e15"`
	Link  names      `key:"link"`
	Storm string     `key:"storm"`
}

const (
	losslessPriority = 3
	// The size of each step of DCQCN's defaults is for a link of this rate.
	referenceRate = 100 * units.Gbps
)

func defaultDocument() *document {
	return &document{
		Version: 1, Seed: 1, Limit: 10 * units.Second, MTU: 1024, Wire: "ethernet",
		Topology: topology{Regions: 1, Link: link{Rate: referenceRate, Delay: units.Microsecond}},
		Switch: switchBlock{
			Buffer: 32 * units.MiB, LossyAlpha: 0.5, Strict: []int{6, 7}, Routing: "ecmp", Reroute: 100 * units.Microsecond,
			PFC:      pfc{On: true, Priorities: []int{losslessPriority}, Alpha: 1.0 / 8, Reserve: 4 * units.KiB, XonOffset: 3 * units.KiB, Quanta: 65535},
			ECN:      ecn{On: true, Kmin: 400 * units.KB, Kmax: 1600 * units.KB, Pmax: 0.2},
			Watchdog: watchdog{Detect: 200 * units.Millisecond, Restore: 200 * units.Millisecond},
		},
	}
}

// defaultHosts returns the defaults that go with the mode, control and generation
// of chosen. They are those of the HPCC paper's scripts, which follow Mellanox NICs.
func defaultHosts(chosen *hosts, rate units.Rate) hosts {
	scaled := func(r units.Rate) units.Rate { return units.Rate(float64(r) * float64(rate) / float64(referenceRate)) }
	h := hosts{
		Mode: "standard", Control: chosen.Control, MinRate: max(scaled(units.Gbps), units.Mbps),
		Step: scaled(20 * units.Mbps), HyperStep: scaled(200 * units.Mbps), Gain: 1.0 / 256, FastStages: 1, Target: 0.95,
		AlphaPeriod: units.Microsecond, DecreasePeriod: 4 * units.Microsecond, IncreasePeriod: 300 * units.Microsecond,
		AckEvery: 1, AckPriority: -1,
	}
	if h.Control == "" && chosen.Mode == "extended" {
		h.Control = string(model.Farwire)
	}
	switch model.Control(h.Control) {
	case "", model.DCQCN, model.NoControl:
		h.Control, h.AckEvery = cmp.Or(h.Control, string(model.DCQCN)), 4
	case model.Timely:
		h.Step, h.HyperStep = scaled(100*units.Mbps), scaled(500*units.Mbps)
	case model.HPCC:
		h.Step, h.Window = scaled(40*units.Mbps), true
	case model.DCTCP:
		h.Step, h.Gain, h.Window = scaled(615*units.Mbps), 1.0/16, true
	}
	if chosen.Generation == 1 {
		h.CNPInterval, h.DecreasePeriod, h.Burst = 50*units.Microsecond, 0, 16*units.KiB
	}
	return h
}
