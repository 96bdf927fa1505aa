package scenario

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/farwire/farwire/internal/fabric/hpcc"
	"github.com/farwire/farwire/internal/fabric/htsim"
	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/text"
)

func (l *link) model() model.Link {
	return model.Link{
		Rate: l.Rate, Delay: l.Delay + l.Length.Delay(), PacketLoss: l.Loss, BitErrors: l.BER,
		FEC: l.FEC, Retry: l.Retry, LosesPauses: l.PausesLost,
	}
}

func (b *builder) addNode(name string, nic *model.NIC) int {
	b.nodes[name] = len(b.m.Nodes)
	b.m.Nodes = append(b.m.Nodes, model.Node{Name: name, NIC: nic})
	return b.nodes[name]
}

func (b *builder) addHost(name string) int {
	b.hosts = append(b.hosts, b.addNode(name, b.nic))
	return b.nodes[name]
}

func (b *builder) addSwitches(prefix string, count int) []int {
	nodes := make([]int, count)
	for i := range nodes {
		nodes[i] = b.addNode(fmt.Sprint(prefix, i), nil)
	}
	return nodes
}

func (b *builder) join(a, z int, l model.Link, parallel int) {
	l.A, l.B = a, z
	for range max(parallel, 1) {
		b.m.Links = append(b.m.Links, l)
	}
}

// attach gives each switch so many hosts, until there are total.
func (b *builder) attach(switches []int, each, total int, l model.Link, parallel int) {
	for i := range total {
		b.join(b.addHost(fmt.Sprint("h", len(b.hosts))), switches[i/each], l, parallel)
	}
}

func (b *builder) addTopology() error {
	t := &b.doc.Topology
	up := t.Link
	if err := b.decodeAll(t.Uplink, &up, "uplink"); err != nil {
		return err
	}
	long := up
	if err := b.decodeAll(t.LongLink, &long, "long_link"); err != nil {
		return err
	}
	if len(t.Link.Between)+len(long.Between) > 0 {
		return b.errorAt(long.Line, "between belongs in the list called links")
	}
	var err error
	switch t.Kind {
	case "star", "leaf-spine", "fat-tree":
		err = b.addRegions(t, up.model(), long.model())
	case "dragonfly":
		err = b.addDragonfly(t, up.model(), long.model())
	case "graph":
		for _, name := range t.Switches {
			if _, known := b.nodes[name]; !known {
				b.addNode(name, nil)
			}
		}
	case "hpcc", "htsim":
		err = b.importTopology(t)
	default:
		err = b.errorAt(cmp.Or(t.Line, 1), "a scenario needs a topology with a kind, such as star, leaf-spine or fat-tree")
	}
	if err != nil {
		return err
	}
	return b.addSpecialLinks(t)
}

func (b *builder) shape(t *topology) (c model.Clos, err error) {
	switch {
	case t.Kind == "star" && t.Hosts > 0:
		return model.Clos{Pods: 1, LeavesPerPod: 1, HostsPerLeaf: t.Hosts}, nil
	case t.Kind == "star":
		return c, b.errorAt(t.Line, "a star needs the number of hosts")
	case t.Kind == "leaf-spine" && (t.Hosts == 0 || t.Leaves == 0 || t.Spines == 0 || t.Hosts%t.Leaves != 0):
		return c, b.errorAt(t.Line, "a leaf-spine needs leaves, spines, and a number of hosts that divides among the leaves")
	case t.Kind == "leaf-spine":
		return model.Clos{Pods: 1, LeavesPerPod: t.Leaves, HostsPerLeaf: t.Hosts / t.Leaves, SpinesPerPod: t.Spines}, nil
	}
	k := t.K
	if k == 0 && t.Hosts > 0 {
		for k = 2; k*k*k/4 < t.Hosts; k += 2 {
		}
	}
	if k == 0 || k%2 != 0 || t.Hosts > k*k*k/4 {
		return c, b.errorAt(t.Line, "a fat tree needs hosts or an even k, and has room for k*k*k/4 hosts")
	}
	return model.Clos{Pods: k, LeavesPerPod: k / 2, HostsPerLeaf: k / 2, SpinesPerPod: k / 2, CoresPerSpine: k / 2}, nil
}

// addRegions joins each top switch of a region to its like in every other.
func (b *builder) addRegions(t *topology, up, long model.Link) error {
	c, err := b.shape(t)
	if err != nil {
		return err
	}
	c.Links = [3]model.Link{t.Link.model(), up, up}
	var tops [][]int
	for region := range t.Regions {
		prefix := ""
		if t.Regions > 1 {
			prefix = fmt.Sprintf("r%d.", region)
		}
		top, err := b.addClos(&c, prefix, t.Hosts)
		if err != nil {
			return err
		}
		for _, earlier := range tops {
			for i := range top {
				b.join(earlier[i], top[i], long, 1)
			}
		}
		tops = append(tops, top)
	}
	return nil
}

func (b *builder) checkSize(nodes, links float64) error {
	if float64(len(b.m.Nodes))+nodes > model.MaxNodes || float64(len(b.m.Links))+links > model.MaxLinks {
		return b.errorAt(b.doc.Topology.Line, "the topology is too large; the limits are %d nodes and %d links", model.MaxNodes, model.MaxLinks)
	}
	return nil
}

// addClos adds the first so many of its hosts, or for 0 all, and returns its top tier.
func (b *builder) addClos(c *model.Clos, prefix string, hosts int) ([]int, error) {
	pods, spinesEach := float64(c.Pods), float64(c.SpinesPerPod)
	full := pods * float64(c.LeavesPerPod) * float64(c.HostsPerLeaf)
	links := full + pods*spinesEach*float64(c.LeavesPerPod+c.CoresPerSpine)
	if err := b.checkSize(full, links*float64(max(slices.Max(c.Bundles[:]), 1))); err != nil {
		return nil, err
	}
	leafName := "leaf"
	if c.SpinesPerPod == 0 {
		leafName = "s"
	}
	leaves, spines := b.addSwitches(prefix+leafName, c.Pods*c.LeavesPerPod), b.addSwitches(prefix+"spine", c.Pods*c.SpinesPerPod)
	cores := b.addSwitches(prefix+"core", c.SpinesPerPod*c.CoresPerSpine)
	b.attach(leaves, c.HostsPerLeaf, cmp.Or(hosts, int(full)), c.Links[0], c.Bundles[0])
	for i, leaf := range leaves {
		for _, spine := range spines[i/c.LeavesPerPod*c.SpinesPerPod:][:c.SpinesPerPod] {
			b.join(leaf, spine, c.Links[1], c.Bundles[1])
		}
	}
	for i, spine := range spines {
		for _, core := range cores[i%c.SpinesPerPod*c.CoresPerSpine:][:c.CoresPerSpine] {
			b.join(spine, core, c.Links[2], c.Bundles[2])
		}
	}
	tiers := [][]int{cores, spines, leaves}
	return tiers[slices.IndexFunc(tiers, func(tier []int) bool { return len(tier) > 0 })], nil
}

// addDragonfly meshes the routers of each group, and joins each pair of groups by one link.
func (b *builder) addDragonfly(t *topology, local, global model.Link) error {
	count := t.Groups * t.Routers
	if count == 0 || t.Hosts == 0 || t.Hosts%count != 0 {
		return b.errorAt(t.Line, "a dragonfly needs groups, routers in each, and a number of hosts that divides among them all")
	}
	if err := b.checkSize(float64(t.Hosts+count), float64(t.Hosts+count*t.Routers/2)); err != nil {
		return err
	}
	var groups [][]int
	for g := range t.Groups {
		routers := b.addSwitches(fmt.Sprintf("g%d.s", g), t.Routers)
		b.attach(routers, t.Hosts/count, t.Hosts/t.Groups, t.Link.model(), 1)
		for i, router := range routers {
			for _, earlier := range routers[:i] {
				b.join(earlier, router, local, 1)
			}
		}
		for other, earlier := range groups {
			b.join(earlier[(g-1)%t.Routers], routers[other%t.Routers], global, 1)
		}
		groups = append(groups, routers)
	}
	return nil
}

func (b *builder) readNamed(name string, line int) (text.File, error) {
	if name == "" {
		return text.File{}, b.errorAt(line, "this kind needs a file")
	}
	file, err := text.Read(b.beside(name))
	if err != nil {
		return file, b.errorAt(line, "%w", err)
	}
	return file, nil
}

func (b *builder) importTopology(t *topology) error {
	file, err := b.readNamed(t.File, t.Line)
	if err != nil {
		return err
	}
	// The file gives rates and delays, and the scenario all else.
	merge := func(l *model.Link) {
		merged := t.Link.model()
		merged.A, merged.B, merged.Rate, merged.Delay, merged.PacketLoss = l.A, l.B, l.Rate, l.Delay, cmp.Or(l.PacketLoss, merged.PacketLoss)
		*l = merged
	}
	if t.Kind == "hpcc" {
		b.m.Nodes, b.m.Links, err = hpcc.ReadTopology(file, b.nic)
		for node, n := range b.m.Nodes {
			if b.nodes[n.Name] = node; !n.IsSwitch() {
				b.hosts = append(b.hosts, node)
			}
		}
	} else {
		var found *htsim.Topology
		if found, err = htsim.ReadTopology(file); err == nil {
			b.m.Switch.Latency, b.m.Notes = cmp.Or(b.m.Switch.Latency, found.SwitchLatency), append(b.m.Notes, found.Notes...)
			_, err = b.addClos(&found.Clos, "", 0)
		}
	}
	for i := range b.m.Links {
		merge(&b.m.Links[i])
	}
	return err
}

// addSpecialLinks changes the links that exist, and adds those that do not. In a
// graph, a name that is not a switch's is a host's.
func (b *builder) addSpecialLinks(t *topology) error {
	for _, entry := range t.SpecialLinks {
		l := t.Link
		if err := b.decodeAll(entry, &l, "a link"); err != nil {
			return err
		}
		for _, name := range l.Between {
			if _, known := b.nodes[name]; !known && t.Kind == "graph" {
				b.addHost(name)
			}
		}
		ends, existing, err := b.findLinks(l.Between, l.Line)
		if err != nil {
			return err
		}
		if len(existing) == 0 || t.Kind == "graph" {
			b.join(ends[0], ends[1], l.model(), 1)
			continue
		}
		for _, i := range existing {
			old := &b.m.Links[i]
			l = link{Rate: old.Rate, Delay: old.Delay, Loss: old.PacketLoss, BER: old.BitErrors, FEC: old.FEC, Retry: old.Retry, PausesLost: old.LosesPauses}
			if err := b.decodeAll(entry, &l, "a link"); err != nil {
				return err
			}
			*old = l.model()
			old.A, old.B = ends[0], ends[1]
		}
	}
	return nil
}
