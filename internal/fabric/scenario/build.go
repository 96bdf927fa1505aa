package scenario

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/sonic"
	"github.com/farwire/farwire/internal/fabric/text"
	"github.com/farwire/farwire/internal/fabric/units"
)

// builder turns one variant into a model.
type builder struct {
	*Scenario
	doc    *document
	sonic  *sonic.Config // nil if there is none
	notes  []string
	m      *model.Model
	nodes  map[string]int
	hosts  []int // in order, without the switches' reducers
	nic    *model.NIC
	random *rand.Rand

	jobs        int
	connections map[[3]int]int // by ends and priority
}

// read decodes the document. A SONiC config lies between the defaults and the file.
func (b *builder) read(all layers) error {
	if err := b.decodeAll(all, b.doc, "a scenario"); err != nil || len(b.doc.Switch.SONiC) == 0 {
		return err
	}
	var files []string
	for _, name := range b.doc.Switch.SONiC {
		files = append(files, b.beside(name))
	}
	var err error
	if b.sonic, err = sonic.Load(files...); err != nil {
		return err
	}
	b.doc = defaultDocument()
	sw, found := &b.doc.Switch, b.sonic.Settings()
	if found.Pool > 0 {
		sw.Buffer, sw.PFC.HeadroomPool = found.Pool+found.HeadroomPool, found.HeadroomPool
	}
	if found.Lossless != nil {
		sw.PFC.Priorities = found.Lossless
	}
	if len(b.sonic.Lookup) == 0 {
		sw.PFC.Headroom = found.Xoff
	}
	sw.PFC.Alpha, sw.PFC.XonOffset = cmp.Or(found.Alpha, sw.PFC.Alpha), cmp.Or(found.XonOffset, sw.PFC.XonOffset)
	if sw.LossyAlpha = cmp.Or(found.LossyAlpha, sw.LossyAlpha); found.WREDName != "" {
		sw.ECN = ecn{On: true, Kmin: found.ECN.Kmin, Kmax: found.ECN.Kmax, Pmax: found.ECN.Pmax}
	} else {
		b.notes = append(b.notes, "the SONiC files have no WRED profile that marks, so the scenario's ECN settings apply")
	}
	if found.WatchdogDetect > 0 {
		sw.Watchdog = watchdog{On: true, Detect: found.WatchdogDetect, Restore: found.WatchdogRestore}
	}
	return b.decodeAll(all, b.doc, "a scenario")
}

// SONiC returns the settings of the SONiC files that a variant names; they are zero without any.
func (s *Scenario) SONiC(variant string) (sonic.Settings, error) {
	b, err := s.newBuilder(variant)
	if err != nil || b.sonic == nil {
		return sonic.Settings{}, err
	}
	return b.sonic.Settings(), nil
}

// htsim gives every packet this header, and an ACK is nothing else.
const htsimHeader = 64

func (b *builder) build() (err error) {
	b.random, b.connections = rand.New(rand.NewPCG(b.m.Seed, 1)), map[[3]int]int{}
	if b.m.Wire = model.EthernetWire(int(b.doc.MTU)); b.doc.Wire == "htsim" {
		b.m.Wire = model.Wire{Dialect: model.Htsim, MTU: int(b.doc.MTU), Header: htsimHeader, Ack: htsimHeader, Pause: htsimHeader}
	}
	b.m.Switch = b.doc.Switch.model()
	var chosen names
	if b.nic, chosen, _, err = b.readHosts(b.doc.Hosts); err != nil {
		return err
	}
	if len(chosen) > 0 {
		return b.errorAt(b.doc.Hosts[0].Line, "hosts applies to all; name some of them under host_groups")
	}
	for _, step := range []func() error{b.addTopology, b.addHostGroups, b.addTraffic, b.addFaults} {
		if err := step(); err != nil {
			return err
		}
	}
	b.configurePorts()
	return nil
}

func prioritySet(priorities []int) (set model.PrioritySet) {
	for _, p := range priorities {
		set |= 1 << p
	}
	return set
}

func (s *switchBlock) model() model.Switch {
	sw := model.Switch{
		Buffer: s.Buffer, Latency: s.Latency, Strict: prioritySet(s.Strict), LossyAlpha: s.LossyAlpha,
		Trim: s.Trim, Spray: s.Routing == "spray", LearnECN: s.ECN.Learn, Reroute: s.Reroute,
	}
	if p := &s.PFC; p.On {
		sw.Lossless, sw.Reserve, sw.HeadroomPool = prioritySet(p.Priorities), p.Reserve, p.HeadroomPool
		sw.Threshold, sw.XonOffset, sw.Quanta = p.Threshold, p.XonOffset, p.Quanta
	}
	if s.Watchdog.On {
		sw.WatchdogDetect, sw.WatchdogRestore = s.Watchdog.Detect, s.Watchdog.Restore
	}
	return sw
}

func (b *builder) configurePorts() {
	s := &b.doc.Switch
	for i := range b.m.Links {
		l := &b.m.Links[i]
		if l.Alpha, l.Headroom = s.PFC.Alpha, s.PFC.Headroom; l.Headroom == 0 && b.sonic != nil {
			row, _ := b.sonic.Find(l.Rate, units.Length(l.Delay/units.Length(1).Delay()))
			l.Headroom = row.Xoff
		}
		if l.Headroom = cmp.Or(l.Headroom, b.m.NeededHeadroom(l)); s.ECN.On {
			l.ECN = model.ECN{Kmin: s.ECN.Kmin, Kmax: s.ECN.Kmax, Pmax: s.ECN.Pmax}
		}
	}
	if s.PFC.On && s.PFC.Oversubscription > 0 {
		var most units.Size
		for node, budget := range b.m.Budgets() {
			if b.m.Nodes[node].IsSwitch() {
				most = max(most, budget.Headroom)
			}
		}
		b.m.Switch.HeadroomPool = units.Size(float64(most) / s.PFC.Oversubscription)
	}
}

// readHosts decodes twice, as the defaults depend on what is chosen.
func (b *builder) readHosts(all layers) (nic *model.NIC, chosen names, line int, err error) {
	var h hosts
	if err := b.decodeAll(all, &h, "hosts"); err != nil {
		return nil, nil, 0, err
	}
	h = defaultHosts(&h, b.doc.Topology.Link.Rate)
	err = b.decodeAll(all, &h, "hosts")
	return &model.NIC{
		Extended: h.Mode == "extended", Control: model.Control(h.Control),
		MinRate: h.MinRate, Step: h.Step, HyperStep: h.HyperStep, Gain: h.Gain, Windowed: h.Window, Target: h.Target,
		AlphaPeriod: h.AlphaPeriod, DecreasePeriod: h.DecreasePeriod, IncreasePeriod: h.IncreasePeriod,
		FastStages: h.FastStages, ClampTarget: h.ClampTarget, CNPInterval: h.CNPInterval, Burst: h.Burst,
		AckEvery: h.AckEvery, AckPriority: h.AckPriority, ResendDelay: h.ResendTimeout, Grant: h.Grant, PCIe: h.PCIe,
		HiddenFence: h.HiddenFence, HeadOfLine: h.HeadOfLine,
	}, h.Names, h.Line, err
}

func (b *builder) addHostGroups() error {
	for _, group := range b.doc.HostGroups {
		nic, chosen, line, err := b.readHosts(slices.Concat(b.doc.Hosts, group))
		if err != nil {
			return err
		}
		if len(chosen) == 0 {
			return b.errorAt(line, "a host group needs hosts, such as h0-h3")
		}
		members, err := b.findHosts(chosen, line)
		if err != nil {
			return err
		}
		for _, node := range members {
			b.m.Nodes[node].NIC = nic
		}
	}
	return nil
}

func (b *builder) findNode(name string, line int) (int, error) {
	if node, ok := b.nodes[name]; ok {
		return node, nil
	}
	known := make([]string, len(b.m.Nodes))
	for i, n := range b.m.Nodes {
		known[i] = n.Name
	}
	return 0, b.errorAt(line, "%w", text.Unknown("node", name, known))
}

// findHosts resolves names and ranges such as h0-h7. No name, or "all", is every host.
func (b *builder) findHosts(chosen names, line int) ([]int, error) {
	if len(chosen) == 0 || len(chosen) == 1 && chosen[0] == "all" {
		return slices.Clone(b.hosts), nil
	}
	var found []int
	for _, name := range chosen {
		ends := [2]string{name, name}
		if _, exact := b.nodes[name]; !exact && strings.Count(name, "-")%2 == 1 {
			parts := strings.Split(name, "-")
			ends = [2]string{strings.Join(parts[:len(parts)/2], "-"), strings.Join(parts[len(parts)/2:], "-")}
		}
		var at [2]int
		for i, end := range ends {
			node, err := b.findNode(strings.TrimSpace(end), line)
			if err != nil {
				return nil, err
			}
			if at[i] = slices.Index(b.hosts, node); at[i] < 0 {
				return nil, b.errorAt(line, "%s is not a host", end)
			}
		}
		if at[0] > at[1] {
			return nil, b.errorAt(line, "the range %s runs backwards", name)
		}
		found = append(found, b.hosts[at[0]:at[1]+1]...)
	}
	if len(slices.Compact(slices.Sorted(slices.Values(found)))) < len(found) {
		return nil, b.errorAt(line, "%s names a host twice", strings.Join(chosen, ", "))
	}
	return found, nil
}

// findLinks returns the links between two nodes, which may be none.
func (b *builder) findLinks(between names, line int) (ends [2]int, links []int, err error) {
	if len(between) != 2 {
		return ends, nil, b.errorAt(line, "a link is named by its two ends, such as [leaf0, spine1]")
	}
	for i, name := range between {
		if ends[i], err = b.findNode(name, line); err != nil {
			return ends, nil, err
		}
	}
	for i, l := range b.m.Links {
		if ends == [2]int{l.A, l.B} || ends == [2]int{l.B, l.A} {
			links = append(links, i)
		}
	}
	return ends, links, nil
}

func (b *builder) addFaults() error {
	for _, f := range b.doc.Faults {
		fault := model.Fault{Link: -1, StormHost: -1, At: f.At, For: f.For}
		if (f.Storm == "") == (len(f.Link) == 0) {
			return b.errorAt(f.Line, "a fault needs either link or storm")
		}
		if f.Storm != "" {
			hosts, err := b.findHosts(names{f.Storm}, f.Line)
			for _, fault.StormHost = range hosts {
				b.m.Faults = append(b.m.Faults, fault)
			}
			if err != nil {
				return err
			}
			continue
		}
		_, links, err := b.findLinks(f.Link, f.Line)
		if err != nil {
			return err
		}
		if len(links) == 0 {
			return b.errorAt(f.Line, "no link joins %s and %s", f.Link[0], f.Link[1])
		}
		fault.Link = links[0]
		b.m.Faults = append(b.m.Faults, fault)
	}
	return nil
}
