package scenario

import (
	"fmt"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/farwire/farwire/internal/fabric/hpcc"
	"github.com/farwire/farwire/internal/fabric/htsim"
	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/text"
)

// importHPCC takes the numbers in flow.txt for those of an imported topology, or else of hosts.
func (w *workload) importHPCC() error {
	file, err := w.readNamed(w.File, w.Line)
	if err != nil {
		return err
	}
	count, imported := len(w.hosts), w.doc.Topology.Kind == "hpcc"
	if imported {
		count = len(w.m.Nodes)
	}
	flows, err := hpcc.ReadFlows(file, count)
	for _, f := range flows {
		if !imported {
			f.From, f.To = w.hosts[f.From], w.hosts[f.To]
		}
		w.add(f)
	}
	return err
}

func (w *workload) importHtsim() error {
	file, err := w.readNamed(w.File, w.Line)
	if err != nil {
		return err
	}
	matrix, err := htsim.ReadMatrix(file)
	if err != nil {
		return err
	}
	if matrix.Nodes > len(w.hosts) {
		return fmt.Errorf("%s has %d nodes, but the topology has %d hosts", file.Name, matrix.Nodes, len(w.hosts))
	}
	first := len(w.m.Flows)
	for _, f := range matrix.Flows {
		f.From, f.To, f.After = w.hosts[f.From], w.hosts[f.To], slices.Clone(f.After)
		for i := range f.After {
			f.After[i] += first
		}
		w.add(f)
	}
	w.m.Notes = append(w.m.Notes, matrix.Notes...)
	for _, failure := range matrix.Failures {
		name := fmt.Sprint([]string{"leaf", "spine", "core"}[failure.Tier], failure.Switch)
		node, known := w.nodes[name]
		var links []int
		for i, l := range w.m.Links {
			// A link goes from the lower tier to the higher.
			if known && (l.A == node || l.B == node && failure.Tier == 2) {
				links = append(links, i)
			}
		}
		if failure.Link >= len(links) {
			return file.Errorf(failure.Line, "the topology has no link %d at switch %s", failure.Link, name)
		}
		w.m.Faults = append(w.m.Faults, model.Fault{Link: links[failure.Link], StormHost: -1})
	}
	return nil
}

// htsimScenario is htsim_roce with -mtu 1000: no congestion control, and queues
// that never overflow, with a pause above 15 packets and a resume below 12.
const htsimScenario = `
wire: htsim
mtu: 1000B
topology: %s
switch:
  buffer: 16GiB
  ecn: off
  reroute: 0
  pfc: {threshold: 15960B, xon_offset: 3192B, reserve: 0}
hosts: {control: none, ack_every: 1, ack_priority: 7}
traffic: {kind: htsim, file: %s}
`

// FromHtsim returns a scenario that runs a .cm file as htsim does. Without a
// .topo file the fabric is the smallest fat tree that holds the hosts.
func FromHtsim(matrixName, topologyName string) (*Scenario, error) {
	file, err := text.Read(matrixName)
	if err != nil {
		return nil, err
	}
	matrix, err := htsim.ReadMatrix(file)
	if err != nil {
		return nil, err
	}
	topology := fmt.Sprintf("{kind: fat-tree, hosts: %d}", matrix.Nodes)
	if topologyName != "" {
		if _, err := text.Read(topologyName); err != nil {
			return nil, err
		}
		if topologyName, err = filepath.Abs(topologyName); err != nil {
			return nil, err
		}
		topology = fmt.Sprintf("{kind: htsim, file: %s}", strconv.Quote(topologyName))
	}
	return Parse(text.File{Name: matrixName, Text: fmt.Sprintf(htsimScenario, topology, strconv.Quote(filepath.Base(matrixName)))})
}
