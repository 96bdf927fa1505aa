// Package htsim reads the connection matrices and topologies of the htsim simulator.
package htsim

import (
	"fmt"
	"slices"
	"strings"

	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/text"
	"github.com/farwire/farwire/internal/fabric/units"
)

// Matrix is a .cm file.
type Matrix struct {
	Nodes    int
	Flows    []model.Flow // between hosts, which are numbered from 0
	Failures []Failure
	Notes    []string
}

// Failure is a link that is down from the start: one of a switch's uplinks, or a core's downlinks.
type Failure struct{ Tier, Switch, Link, Line int }

type trigger struct {
	kind             string // "" until it is defined
	count            int
	firers, awaiters []int // flows
	line             int
}

type matrixReader struct {
	Matrix
	announced map[string]int
	triggers  map[int]*trigger
	order     []int // of the triggers' first mention
}

var (
	lineKinds = []string{"nodes", "connections", "triggers", "failures", "trigger", "failure"}
	flowKeys  = []string{"id", "size", "start", "trigger", "send_done_trigger", "recv_done_trigger", "prio"}
	tiers     = []string{"tor", "agg", "core"}
)

// ReadMatrix reads a .cm file.
func ReadMatrix(f text.File) (*Matrix, error) {
	m := &matrixReader{announced: map[string]int{}, triggers: map[int]*trigger{}}
	for _, line := range f.Lines() {
		from, to, isFlow := strings.Cut(strings.Join(line.Fields, " "), "->")
		if isFlow {
			line.Fields = strings.Fields(from + " " + to)
		}
		r := f.Row(line)
		if isFlow {
			m.readFlow(r, line.Number)
		} else {
			m.readOther(r, line.Number)
		}
		if err := r.End(); err != nil {
			return nil, err
		}
	}
	if m.Nodes == 0 {
		return nil, fmt.Errorf("%s has no Nodes line", f.Name)
	}
	found := [...]int{1: len(m.Flows), 2: len(m.triggers), 3: len(m.Failures)}
	for i := 1; i < len(found); i++ {
		if want := m.announced[lineKinds[i]]; want != found[i] {
			return nil, fmt.Errorf("%s announces %d %s but has %d", f.Name, want, lineKinds[i], found[i])
		}
	}
	return &m.Matrix, m.linkTriggers(f)
}

func (m *matrixReader) readOther(r *text.Row, line int) {
	switch kind := strings.ToLower(r.Word("a key")); kind {
	case "nodes":
		if len(m.Flows) > 0 {
			r.Failf("Nodes must come before the connections")
		}
		m.Nodes = r.Int("Nodes", 1, model.MaxNodes)
	case "connections", "triggers", "failures":
		m.announced[kind] = r.Int("the number of "+kind, 0, model.MaxFlows)
	case "trigger":
		expect(r, "id")
		t := m.trigger(r, line)
		if t.kind = expect(r, "oneshot", "multishot", "barrier"); t.kind == "barrier" {
			expect(r, "count")
			t.count = r.Int("the count", 1, model.MaxFlows)
		}
	case "failure":
		expect(r, "switch_type")
		failure := Failure{Tier: slices.Index(tiers, expect(r, tiers...)), Line: line}
		expect(r, "switch_id")
		failure.Switch = r.Int("switch_id", 0, model.MaxNodes)
		expect(r, "link_id")
		failure.Link = r.Int("link_id", 0, model.MaxLinks)
		m.Failures = append(m.Failures, failure)
	default:
		r.Failf("%w", text.Unknown("key", kind, lineKinds))
	}
}

func expect(r *text.Row, valid ...string) string {
	word := strings.ToLower(r.Word(strings.Join(valid, " or ")))
	if !slices.Contains(valid, word) {
		r.Failf("%w", text.Unknown("word", word, valid))
	}
	return word
}

func (m *matrixReader) trigger(r *text.Row, line int) *trigger {
	id := r.Int("a trigger's id", 1, 1<<31)
	if m.triggers[id] == nil {
		m.triggers[id], m.order = &trigger{line: line}, append(m.order, id)
	}
	return m.triggers[id]
}

func (m *matrixReader) readFlow(r *text.Row, line int) {
	if m.Nodes == 0 {
		r.Failf("Nodes must come before the connections")
	}
	index := len(m.Flows)
	flow := model.Flow{From: r.Int("the source", 0, m.Nodes-1), To: r.Int("the destination", 0, m.Nodes-1)}
	for r.More() {
		switch key := expect(r, flowKeys...); key {
		case "size":
			flow.Size = units.Size(r.Int(key, 1, 1<<40))
		case "start":
			if flow.Start = units.Time(r.Float(key, 0, float64(model.MaxTime))); flow.Start > 0 {
				m.note("start times are read as picoseconds, as htsim's parser has them; some of its programs take microseconds")
			}
		case "trigger":
			t := m.trigger(r, line)
			t.awaiters = append(t.awaiters, index)
		case "send_done_trigger", "recv_done_trigger":
			t := m.trigger(r, line)
			if t.firers = append(t.firers, index); key == "recv_done_trigger" {
				m.note("recv_done_trigger fires when the sender has the last ACK, half a round trip later than in htsim")
			}
		case "prio":
			m.note("prio is ignored, as it is by htsim_roce")
			r.Word(key)
		default:
			r.Word(key)
		}
	}
	if flow.Size == 0 {
		r.Failf("the connection has no size")
	}
	m.Flows = append(m.Flows, flow)
}

func (m *matrixReader) note(note string) {
	if !slices.Contains(m.Notes, note) {
		m.Notes = append(m.Notes, note)
	}
}

func (m *matrixReader) linkTriggers(f text.File) error {
	for _, id := range m.order {
		t := m.triggers[id]
		if t.kind == "" {
			return f.Errorf(t.line, "trigger %d is used but not defined", id)
		}
		for turn, index := range t.awaiters {
			needed := max(t.count, 1)
			if t.kind == "multishot" {
				needed = turn + 1
			}
			if needed > len(t.firers) {
				return f.Errorf(t.line, "trigger %d must fire %d times, but only %d connections fire it", id, needed, len(t.firers))
			}
			m.Flows[index].After, m.Flows[index].AfterCount = t.firers, needed
		}
	}
	return nil
}
