package hpcc

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"

	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/sim"
	"github.com/farwire/farwire/internal/fabric/text"
	"github.com/farwire/farwire/internal/fabric/units"
)

// ReadTopology reads topology.txt, in SimAI's dialect too. Nodes are named by
// their numbers, and hosts get nic. What follows the announced links is ignored.
func ReadTopology(f text.File, nic *model.NIC) ([]model.Node, []model.Link, error) {
	lines := f.Lines()
	if len(lines) == 0 {
		return nil, nil, fmt.Errorf("%s is empty; it should start with the numbers of nodes, switches and links", f.Name)
	}
	r := f.Row(lines[0])
	nodes, switches := make([]model.Node, r.Int("the number of nodes", 1, model.MaxNodes)), 0
	const simAIHeader = 6 // nodes, GPUs a server, NVSwitches, switches, links, GPU type
	simAI := len(lines[0].Fields) == simAIHeader && !isNumber(lines[0].Fields[simAIHeader-1])
	if simAI {
		r.Word("the number of GPUs")
		switches = r.Int("the number of NVSwitches", 0, len(nodes))
	}
	switches += r.Int("the number of switches", 0, len(nodes))
	count := r.Int("the number of links", 1, model.MaxLinks)
	if simAI {
		r.Word("the GPU type")
	}
	for i := range nodes {
		nodes[i] = model.Node{Name: strconv.Itoa(i), NIC: nic}
	}
	for lines = lines[1:]; switches > 0 && r.Err == nil; switches-- {
		if !r.More() && len(lines) > 0 {
			r, lines = f.Row(lines[0]), lines[1:]
		}
		nodes[r.Int("a switch's number", 0, len(nodes)-1)].NIC = nil
	}
	if err := r.End(); err != nil {
		return nil, nil, err
	}
	links, err := readLinks(f, lines, count, len(nodes))
	return nodes, links, err
}

func isNumber(word string) bool {
	_, err := strconv.ParseFloat(word, 64)
	return err == nil
}

func readLinks(f text.File, lines []text.Line, count, nodes int) ([]model.Link, error) {
	if len(lines) < count {
		return nil, fmt.Errorf("%s announces %d links but has %d", f.Name, count, len(lines))
	}
	var links []model.Link
	earlier := map[[2]int]int{}
	for _, line := range lines[:count] {
		r := f.Row(line)
		l := model.Link{A: r.Int("the first node", 0, nodes-1), B: r.Int("the second node", 0, nodes-1)}
		r.Quantity("the rate", &l.Rate)
		r.Quantity("the delay", &l.Delay)
		l.PacketLoss = r.Float("the error rate", 0, 1)
		if err := r.End(); err != nil {
			return nil, err
		}
		// Of parallel links, ns-3 uses only the last.
		pair := [2]int{min(l.A, l.B), max(l.A, l.B)}
		if i, ok := earlier[pair]; ok {
			links[i] = l
		} else {
			earlier[pair], links = len(links), append(links, l)
		}
	}
	return links, nil
}

const (
	firstSourcePort = 10000
	backgroundPort  = 100
)

// ReadFlows reads flow.txt, in ConWeave's dialect too, for so many nodes. What
// follows the announced flows is ignored.
func ReadFlows(f text.File, nodes int) ([]model.Flow, error) {
	lines := f.Lines()
	if len(lines) == 0 {
		return nil, fmt.Errorf("%s is empty; it should start with the number of flows", f.Name)
	}
	r := f.Row(lines[0])
	count := r.Int("the number of flows", 1, model.MaxFlows)
	if err := r.End(); err != nil {
		return nil, err
	}
	if len(lines)-1 < count {
		return nil, fmt.Errorf("%s announces %d flows but has %d", f.Name, count, len(lines)-1)
	}
	const conWeaveFields = 5
	hasPort := len(lines[1].Fields) != conWeaveFields
	flows, used := make([]model.Flow, count), map[[2]int]uint16{}
	for i := range flows {
		r, flow := f.Row(lines[1+i]), &flows[i]
		flow.From, flow.To = r.Int("the source", 0, nodes-1), r.Int("the destination", 0, nodes-1)
		if flow.Priority, flow.DestPort = r.Int("the priority", 0, model.Priorities-1), backgroundPort; hasPort {
			flow.DestPort = uint16(r.Int("the port", 0, 1<<16-1))
		}
		flow.Size, flow.Start = units.Size(r.Int("the size", 1, 1<<40)), nanoseconds(r.Float("the start time", 0, 1000))
		if err := r.End(); err != nil {
			return nil, err
		}
		pair := [2]int{flow.From, flow.To}
		flow.SourcePort = firstSourcePort + used[pair]
		used[pair]++
	}
	return flows, nil
}

// WriteFCT writes fct.txt: the flows that finished, in the order in which they did.
func WriteFCT(w io.Writer, r *sim.Result) error {
	var order []int
	for i := range r.Flows {
		if r.Flows[i].Finished {
			order = append(order, i)
		}
	}
	slices.SortStableFunc(order, func(a, b int) int {
		return cmp.Compare(r.Flows[a].Start+r.Flows[a].Time, r.Flows[b].Start+r.Flows[b].Time)
	})
	out := bufio.NewWriter(w)
	for _, i := range order {
		f, got := &r.Model.Flows[i], &r.Flows[i]
		fmt.Fprintf(out, "%08x %08x %d %d %d %d %d %d\n", sim.Address(f.From), sim.Address(f.To), f.SourcePort, f.DestPort,
			f.Size, got.Start.Duration(), got.Time.Duration(), got.Ideal.Duration())
	}
	return out.Flush()
}

// WritePFC writes pfc.txt, from a run that kept a log of pauses.
func WritePFC(w io.Writer, r *sim.Result) error {
	digit := map[bool]int{true: 1}
	out := bufio.NewWriter(w)
	for _, e := range r.PauseLog {
		fmt.Fprintf(out, "%d %d %d %d %d\n", e.At.Duration(), e.Node, digit[r.Model.Nodes[e.Node].IsSwitch()], e.Port, digit[e.Paused])
	}
	return out.Flush()
}
