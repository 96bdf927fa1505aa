package check

import (
	"slices"
	"strings"

	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/units"
)

// Model checks a scenario's fabric.
func Model(m *model.Model) []Finding {
	if m.Switch.Lossless == 0 {
		return nil
	}
	var f findings
	routes := model.NewRoutes(m)
	for node, budget := range m.Budgets() {
		if m.Nodes[node].IsSwitch() {
			f.checkSwitch(m, node, routes.Ports[node], budget)
		}
	}
	if m.Switch.WatchdogDetect == 0 {
		f.add(Warning, ruleWatchdog, "all switches", "there is no PFC watchdog, so a pause storm or a deadlock lasts for ever")
	}
	if cycle := dependencyCycle(m, routes); cycle != nil {
		severity := Error
		if m.Switch.WatchdogDetect > 0 {
			severity = Warning
		}
		f.add(severity, ruleDeadlock, strings.Join(cycle, ", "), "shortest paths make these queues wait for each other in a cycle, which PFC can deadlock")
	}
	return f
}

func (f *findings) checkSwitch(m *model.Model, node int, ports []model.Port, budget model.Budget) {
	name := m.Nodes[node].Name
	if budget.Shared <= 0 {
		f.add(Error, ruleHeadroom, name, "%v of headroom and %v of reserve do not fit the %v buffer", budget.Headroom, budget.Reserved, m.Switch.Buffer)
		return
	}
	var total units.Size
	for _, p := range ports {
		l := &m.Links[p.Link()]
		needed := m.NeededHeadroom(l)
		if total += needed; l.Headroom < needed {
			f.add(Error, ruleHeadroom, m.PortName(p.Reverse()), "headroom is %v, but %v can arrive after a pause at %v over %v", l.Headroom, needed, l.Rate, l.Delay)
		}
		if l.LosesPauses {
			f.add(Error, ruleHeadroom, m.PortName(p.Reverse()), "the link loses pauses, so no headroom is enough")
		}
		pausedAt := 2 * m.Switch.Threshold
		if pausedAt == 0 {
			pausedAt = TwoSendersPausedAt(budget.Shared, l.Alpha)
		}
		f.checkMarking(name, l.ECN, pausedAt)
	}
	if pool := m.Switch.HeadroomPool; pool > 0 && pool < total {
		f.add(Warning, ruleHeadroom, name, "the headroom pool has %v; if all ports pause one priority at once they need %v", pool, total)
	}
}

// vertex is a port or a set of next hops. Many routes share a set, so letting
// ports lead to sets, and those to ports, keeps the graph small.
type vertex struct {
	port model.Port
	set  *model.Port // its first member, or nil for a port
	size int
}

// dependencies is the graph of which switch port feeds which, on routes between hosts.
type dependencies struct {
	m      *model.Model
	routes *model.Routes
	ports  []vertex
	next   map[vertex][]vertex
}

func dependencyCycle(m *model.Model, routes *model.Routes) []string {
	var edge []int // the switches that hosts send to
	var tables []*model.Table
	for node, ports := range routes.Ports {
		if m.Nodes[node].IsSwitch() {
			continue
		}
		tables = append(tables, routes.To(node))
		for _, p := range ports {
			_, to := m.Ends(p)
			edge = append(edge, to)
		}
	}
	edge = slices.Compact(edge)
	d := dependencies{m: m, routes: routes, next: map[vertex][]vertex{}}
	for _, t := range slices.Compact(tables) {
		visited := make([]bool, len(m.Nodes))
		for _, node := range edge {
			d.follow(t, node, visited)
		}
	}
	var names []string
	for _, v := range model.FindCycle(d.ports, d.next) {
		if v.set == nil {
			names = append(names, m.PortName(v.port))
		}
	}
	return names
}

// follow adds the routes from a node towards a table's root, and returns its next hops.
func (d *dependencies) follow(t *model.Table, node int, visited []bool) []model.Port {
	index := d.routes.SwitchIndex[node]
	if index < 0 {
		return nil
	}
	if !visited[node] {
		visited[node] = true
		for _, p := range t.Next[index] {
			_, to := d.m.Ends(p)
			d.add(p, d.follow(t, to, visited))
		}
	}
	return t.Next[index]
}

func (d *dependencies) add(p model.Port, following []model.Port) {
	if len(following) == 0 {
		return
	}
	from, set := vertex{port: p}, vertex{set: &following[0], size: len(following)}
	if slices.Contains(d.next[from], set) {
		return
	}
	if d.next[set] == nil {
		for _, member := range following {
			d.next[set] = append(d.next[set], vertex{port: member})
		}
	}
	d.next[from], d.ports = append(d.next[from], set), append(d.ports, from)
}
