package model

import (
	"cmp"
	"slices"
)

// Port is one direction of a link: twice its index, plus 1 for the way from B to A.
type Port int32

// Link returns the index of the port's link.
func (p Port) Link() int { return int(p / 2) }

// Reverse returns the other direction.
func (p Port) Reverse() Port { return p ^ 1 }

// Ends returns the nodes that p leads from and to.
func (m *Model) Ends(p Port) (from, to int) {
	l := &m.Links[p.Link()]
	if p%2 == 0 {
		return l.A, l.B
	}
	return l.B, l.A
}

// PortName returns a name such as "leaf0>spine1".
func (m *Model) PortName(p Port) string {
	from, to := m.Ends(p)
	return m.Nodes[from].Name + ">" + m.Nodes[to].Name
}

// Routes finds shortest paths. Hosts never forward.
type Routes struct {
	m *Model
	// Ports lists each node's ports by descending neighbour, ns-3's order for ECMP.
	Ports [][]Port
	// SwitchIndex numbers the switches from 0, and is -1 for a host.
	SwitchIndex []int32
	switches    []int
	down        []bool
	tables      []*Table // by root
}

// Table holds every switch's next hops towards one root. The hosts that have a
// single link, to the same switch, share that switch as their root.
type Table struct {
	Root     int
	Next     [][]Port // by SwitchIndex
	distance []int32  // likewise; -1 if there is no path
}

// NewRoutes returns the routes of m with every link up.
func NewRoutes(m *Model) *Routes {
	r := &Routes{
		m: m, Ports: make([][]Port, len(m.Nodes)), SwitchIndex: make([]int32, len(m.Nodes)),
		down: make([]bool, len(m.Links)), tables: make([]*Table, len(m.Nodes)),
	}
	for p := range Port(2 * len(m.Links)) {
		from, _ := m.Ends(p)
		r.Ports[from] = append(r.Ports[from], p)
	}
	for node, ports := range r.Ports {
		slices.SortStableFunc(ports, func(a, b Port) int { return cmp.Compare(r.far(b), r.far(a)) })
		if r.SwitchIndex[node] = -1; m.Nodes[node].IsSwitch() {
			r.SwitchIndex[node] = int32(len(r.switches))
			r.switches = append(r.switches, node)
		}
	}
	return r
}

func (r *Routes) far(p Port) int {
	_, to := r.m.Ends(p)
	return to
}

func (r *Routes) root(host int) int {
	if ports := r.Ports[host]; len(ports) == 1 && r.m.Nodes[r.far(ports[0])].IsSwitch() {
		return r.far(ports[0])
	}
	return host
}

// count returns how many entries all the tables would have.
func (r *Routes) count() int {
	roots := map[int]bool{}
	for node, index := range r.SwitchIndex {
		if index < 0 {
			roots[r.root(node)] = true
		}
	}
	return len(roots) * len(r.switches)
}

// To returns the table for reaching a host. It stays valid through SetDown.
func (r *Routes) To(host int) *Table {
	root := r.root(host)
	if r.tables[root] == nil {
		r.tables[root] = &Table{Root: root}
		r.fill(r.tables[root])
	}
	return r.tables[root]
}

// SetDown routes round a link, or over it again.
func (r *Routes) SetDown(link int, down bool) {
	r.down[link] = down
	for _, t := range r.tables {
		if t != nil {
			r.fill(t)
		}
	}
}

func (r *Routes) fill(t *Table) {
	t.Next, t.distance = make([][]Port, len(r.switches)), slices.Repeat([]int32{-1}, len(r.switches))
	if i := r.SwitchIndex[t.Root]; i >= 0 {
		t.distance[i] = 0
	}
	for queue := []int{t.Root}; len(queue) > 0; queue = queue[1:] {
		for _, p := range r.Ports[queue[0]] {
			if i := r.SwitchIndex[r.far(p)]; i >= 0 && t.distance[i] < 0 && !r.down[p.Link()] {
				t.distance[i] = r.distance(t, queue[0]) + 1
				queue = append(queue, r.far(p))
			}
		}
	}
	for i, node := range r.switches {
		if node != t.Root {
			t.Next[i] = r.nearest(t, node)
		}
	}
}

func (r *Routes) distance(t *Table, node int) int32 {
	switch i := r.SwitchIndex[node]; {
	case node == t.Root:
		return 0
	case i >= 0:
		return t.distance[i]
	}
	return -1
}

// nearest returns the ports of node whose far ends are closest to the root.
func (r *Routes) nearest(t *Table, node int) []Port {
	var best []Port
	var least int32
	for _, p := range r.Ports[node] {
		switch d := r.distance(t, r.far(p)); {
		case d < 0 || r.down[p.Link()]:
		case best == nil || d < least:
			best, least = append(best[:0], p), d
		case d == least:
			best = append(best, p)
		}
	}
	// Neighbours are mostly adjacent in Ports, and sharing its memory keeps large fabrics small.
	if len(best) > 0 {
		all := r.Ports[node][slices.Index(r.Ports[node], best[0]):]
		if slices.Equal(all[:len(best)], best) {
			return all[:len(best)]
		}
	}
	return best
}

// Next returns the ports by which node sends towards a host; none if there is no path.
func (r *Routes) Next(node, host int) []Port {
	switch t := r.To(host); {
	case node == t.Root:
		return []Port{r.Ports[host][0].Reverse()}
	case r.SwitchIndex[node] >= 0:
		return t.Next[r.SwitchIndex[node]]
	default:
		return r.nearest(t, node)
	}
}

// Path returns one shortest path between two hosts, or nil. pick chooses among
// a node's equal ports by index; nil takes the first.
func (r *Routes) Path(from, to int, pick func(node, choices int) int) []Port {
	var path []Port
	for node := from; node != to; node = r.far(path[len(path)-1]) {
		next, choice := r.Next(node, to), 0
		if len(next) == 0 {
			return nil
		}
		if pick != nil {
			choice = pick(node, len(next))
		}
		path = append(path, next[choice])
	}
	return path
}
