package scenario

import (
	"slices"

	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/units"
)

func (w *workload) allToAll() error {
	n := len(w.members)
	if err := w.room(float64(n * n)); err != nil {
		return err
	}
	w.jobs++
	for shift := 1; shift < n; shift++ {
		for i, from := range w.members {
			w.addToJob(model.Flow{From: from, To: w.members[(i+shift)%n], Size: w.Size})
		}
	}
	return nil
}

// ringAllreduce passes each of n parts of the vector twice round the ring.
func (w *workload) ringAllreduce() error {
	n := len(w.members)
	if err := w.room(float64(2 * n * n)); err != nil {
		return err
	}
	w.jobs++
	part := (w.Size + units.Size(n) - 1) / units.Size(n)
	received := make([][]int, n) // by each rank in the last step
	for range 2 * (n - 1) {
		next := make([][]int, n)
		for i, from := range w.members {
			next[(i+1)%n] = []int{w.addToJob(model.Flow{From: from, To: w.members[(i+1)%n], Size: part, After: received[i]})}
		}
		received = next
	}
	return nil
}

// reductionChunk is how much a switch sums at a time.
const reductionChunk = 64 * units.KiB

// switchAllreduce sums in the switches, on a tree that ends at the first host's
// switch. As in SHARP, each has a reducer that is an endpoint of the transport.
func (w *workload) switchAllreduce() error {
	routes := model.NewRoutes(w.m)
	children := map[int][]int{}
	root := routes.To(w.members[0]).Root
	for _, host := range w.members {
		path := routes.Path(host, w.members[0], nil)
		if host == w.members[0] && len(routes.Ports[host]) > 0 {
			path = []model.Port{routes.Ports[host][0], 0}
		}
		if len(path) == 0 || !w.m.Nodes[root].IsSwitch() {
			return w.errorAt(w.Line, "switch-allreduce needs a path from %s to a first host that has one link, to a switch", w.m.Nodes[host].Name)
		}
		for _, p := range path[:len(path)-1] {
			if from, to := w.m.Ends(p); !slices.Contains(children[to], from) {
				children[to] = append(children[to], from)
			}
		}
	}
	if err := w.room(2 * float64(len(w.members)+len(children)) * float64(w.Size/reductionChunk+1)); err != nil {
		return err
	}
	w.jobs++
	for left := w.Size; left > 0; left -= reductionChunk {
		r := reduction{w, routes, children, min(left, reductionChunk)}
		r.spread(root, r.gather(root))
	}
	return nil
}

// reduction is one chunk's way up and down the tree.
type reduction struct {
	*workload
	routes   *model.Routes
	children map[int][]int
	chunk    units.Size
}

// gather returns the flows that bring node the sums of its children.
func (r *reduction) gather(node int) []int {
	var flows []int
	for _, child := range r.children[node] {
		flows = append(flows, r.addToJob(model.Flow{From: r.endpoint(child), To: r.endpoint(node), Size: r.chunk, After: r.gather(child)}))
	}
	return flows
}

func (r *reduction) spread(node int, after []int) {
	for _, child := range r.children[node] {
		r.spread(child, []int{r.addToJob(model.Flow{From: r.endpoint(node), To: r.endpoint(child), Size: r.chunk, After: after})})
	}
}

// endpoint returns a host, or a switch's reducer, which is as fast as all its ports together.
func (r *reduction) endpoint(node int) int {
	if !r.m.Nodes[node].IsSwitch() {
		return node
	}
	name := r.m.Nodes[node].Name + ".reducer"
	if _, ok := r.nodes[name]; !ok {
		var inside model.Link
		for _, p := range r.routes.Ports[node] {
			inside.Rate += r.m.Links[p.Link()].Rate
		}
		// It keeps no more in flight than a path holds, as it could flood any one port.
		nic := *r.nic
		nic.Control, nic.Windowed, nic.PCIe = model.NoControl, true, 0
		r.join(r.addNode(name, &nic), node, inside, 1)
	}
	return r.nodes[name]
}
