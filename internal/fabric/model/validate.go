package model

import (
	"errors"
	"fmt"

	"github.com/farwire/farwire/internal/fabric/units"
)

// Limits of a model, which keep a run within an ordinary machine's memory.
const (
	MaxNodes   = 1 << 16
	MaxLinks   = 1 << 18
	MaxFlows   = 1 << 22
	MaxMessage = 64 * units.MiB
	MaxDepth   = 1 << 15
	MaxBuffer  = 64 << 30
	MinRate    = units.Mbps
	MaxTime    = 1000 * units.Second
	// MaxRoutes bounds the switches times the places that hosts are attached at.
	MaxRoutes = 1 << 25
)

// Validate returns the first reason why m cannot be run. Readers have checked
// that its indices are in range.
func (m *Model) Validate() error {
	if err := m.ValidateFabric(); err != nil {
		return err
	}
	for node, b := range m.Budgets() {
		if m.Nodes[node].IsSwitch() && b.Shared < 2*m.Wire.Frame() {
			return fmt.Errorf("switch %s needs %v of headroom and %v of reserve, which leaves nothing of its %v buffer; "+
				"use a larger buffer, shorter links, fewer lossless priorities or a shared headroom pool",
				m.Nodes[node].Name, b.Headroom, b.Reserved, m.Switch.Buffer)
		}
	}
	if len(m.Flows) == 0 {
		return errors.New("there are no flows to simulate")
	}
	return m.ValidateFlows()
}

// ValidateFlows is the part of Validate that concerns the traffic.
func (m *Model) ValidateFlows() error {
	routes := NewRoutes(m)
	for i := range m.Flows {
		if err := m.validateFlow(routes, &m.Flows[i]); err != nil {
			f := &m.Flows[i]
			return fmt.Errorf("flow %d, from %s to %s: %w", i, m.Nodes[f.From].Name, m.Nodes[f.To].Name, err)
		}
	}
	return nil
}

// ValidateFabric is the part of Validate that holds without buffers or traffic.
func (m *Model) ValidateFabric() error {
	if len(m.Nodes) > MaxNodes || len(m.Links) > MaxLinks {
		return fmt.Errorf("%d nodes and %d links are too many; the limits are %d and %d", len(m.Nodes), len(m.Links), MaxNodes, MaxLinks)
	}
	if m.Switch.Buffer > MaxBuffer {
		return fmt.Errorf("a buffer of %v is too large; the limit is %v", m.Switch.Buffer, units.Size(MaxBuffer))
	}
	for i := range m.Links {
		var problem string
		switch l := &m.Links[i]; {
		case l.A == l.B:
			problem = "joins a node to itself"
		case l.Rate < MinRate:
			problem = fmt.Sprintf("has a rate of %v; the least is %v", l.Rate, MinRate)
		case l.Delay > units.Second:
			problem = fmt.Sprintf("has a delay of %v; the most is 1s", l.Delay)
		case !(l.PacketLoss >= 0 && l.PacketLoss < 1 && l.BitErrors >= 0 && l.BitErrors < 1):
			problem = "has an error rate that is not at least 0 and below 1"
		case l.ECN.Kmin > l.ECN.Kmax:
			problem = fmt.Sprintf("marks from %v up to %v; Kmin must not exceed Kmax", l.ECN.Kmin, l.ECN.Kmax)
		default:
			continue
		}
		return fmt.Errorf("link %s %s", m.PortName(Port(2*i)), problem)
	}
	if count := NewRoutes(m).count(); count > MaxRoutes {
		return fmt.Errorf("the switches would need %d routes; the limit is %d", count, MaxRoutes)
	}
	return nil
}

func (m *Model) validateFlow(routes *Routes, f *Flow) error {
	from, to := m.Nodes[f.From].NIC, m.Nodes[f.To].NIC
	switch {
	case from == nil || to == nil:
		return errors.New("flows run between hosts, not switches")
	case f.Size <= 0:
		return errors.New("its size is 0")
	case f.Start > MaxTime:
		return fmt.Errorf("it starts at %v; the limit is %v", f.Start, MaxTime)
	case f.Message > MaxMessage || f.Depth > MaxDepth:
		return fmt.Errorf("messages may have %v at most, and %d may be outstanding", MaxMessage, MaxDepth)
	case from.Extended != to.Extended:
		return errors.New("one end is in standard mode and the other in extended; give both the same")
	case m.Switch.Trim && !from.Extended:
		return errors.New("only extended mode understands trimmed packets")
	case f.From == f.To && from.PCIe == 0:
		return errors.New("a flow from a host to itself crosses only its PCIe bus, and the host has no PCIe rate")
	case f.From != f.To && len(routes.Next(f.From, f.To)) == 0:
		return errors.New("no path joins them")
	}
	return nil
}
