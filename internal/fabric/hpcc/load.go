package hpcc

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/text"
	"github.com/farwire/farwire/internal/fabric/units"
)

// Input is a config with the files that it names.
type Input struct{ Model *model.Model }

// Load reads a config into a model that behaves as ns-3 does.
func Load(name string) (*Input, error) {
	file, err := text.Read(name)
	if err != nil {
		return nil, err
	}
	c, err := readConfig(file)
	if err != nil {
		return nil, err
	}
	topology, err := readBeside(name, c.topologyFile)
	if err != nil {
		return nil, err
	}
	flows, err := readBeside(name, c.flowFile)
	if err != nil {
		return nil, err
	}
	m, err := c.build(topology, flows)
	if err != nil {
		return nil, err
	}
	m.Name = filepath.Base(name)
	return &Input{m}, nil
}

// readBeside looks beside the config, then in the working folder as ns-3 does,
// and last for the bare name beside the config, as "mix/flow.txt" usually is.
func readBeside(config, name string) (text.File, error) {
	name = filepath.FromSlash(strings.ReplaceAll(name, `\`, "/"))
	places := []string{filepath.Join(filepath.Dir(config), name), name, filepath.Join(filepath.Dir(config), filepath.Base(name))}
	if filepath.IsAbs(name) {
		places = places[1:]
	}
	for _, place := range places {
		if _, err := os.Stat(place); !errors.Is(err, fs.ErrNotExist) {
			return text.Read(place)
		}
	}
	return text.File{}, fmt.Errorf("%s names %s, which is neither beside it nor in the working folder", config, name)
}

// controlPriority is 0, which goes first and bypasses the buffer.
const controlPriority model.PrioritySet = 1

// ns-3's constants.
const (
	baseHeader, ackHeader, leastAck, pauseSize = 48, 46, 60, 43
	timestampLen                               = 8
	reserve, xonOffset                         = 4096, 3072
	headroomDelays                             = 3
	firstAlpha                                 = 1.0 / 8
	telemetryBytes, telemetryQueue             = 128, 80
)

func (c *config) build(topology, flows text.File) (*model.Model, error) {
	extra := map[model.Control]int{model.HPCC: model.TelemetryLen, model.Timely: timestampLen}[c.nic.Control]
	m := &model.Model{
		Seed: 1, Limit: nanoseconds(c.stop),
		Wire: model.Wire{Dialect: model.NS3, MTU: c.payload, Header: baseHeader + extra, Ack: max(leastAck, ackHeader+extra), Pause: pauseSize},
		Switch: model.Switch{
			Buffer: c.buffer, Lossless: ^controlPriority, Strict: controlPriority, Reserve: reserve, XonOffset: xonOffset,
			TelemetryBytes: telemetryBytes * c.telemetryUnit, TelemetryQueue: telemetryQueue * c.telemetryUnit,
		},
	}
	var err error
	if m.Nodes, m.Links, err = ReadTopology(topology, &c.nic); err != nil {
		return nil, err
	}
	if m.Flows, err = ReadFlows(flows, len(m.Nodes)); err != nil {
		return nil, err
	}
	if c.backToChunk {
		m.Notes = append(m.Notes, "L2_BACK_TO_ZERO 1 is simulated as go-back-N, which resends a few packets fewer for each loss")
	}
	if err := c.configureLinks(m); err != nil {
		return nil, err
	}
	if c.downAt > 0 {
		link := findLink(m.Links, c.downA, c.downB)
		if link < 0 {
			return nil, fmt.Errorf("LINK_DOWN names nodes %d and %d, which no link joins", c.downA, c.downB)
		}
		m.Faults = []model.Fault{{Link: link, StormHost: -1, At: trafficStart + c.downAt}}
	}
	return m, nil
}

func findLink(links []model.Link, a, b int) int {
	return slices.IndexFunc(links, func(l model.Link) bool { return l.A == a && l.B == b || l.A == b && l.B == a })
}

func (c *config) configureLinks(m *model.Model) error {
	firstHost := slices.IndexFunc(m.Nodes, func(n model.Node) bool { return !n.IsSwitch() })
	first := slices.IndexFunc(m.Links, func(l model.Link) bool { return l.A == firstHost || l.B == firstHost })
	if first < 0 {
		return fmt.Errorf("%s has no host, or its first host has no link", c.topologyFile)
	}
	for i := range m.Links {
		l := &m.Links[i]
		l.Headroom, l.Alpha = l.Rate.Carries(headroomDelays*l.Delay), firstAlpha
		for rate := l.Rate; rate > m.Links[first].Rate && l.Alpha < 1; rate /= 2 {
			l.Alpha *= 2
		}
		if l.PacketLoss == 0 {
			l.PacketLoss = c.errorRate
		}
		if !c.marking {
			continue
		}
		kmin, hasKmin := c.kmin[l.Rate]
		kmax, hasKmax := c.kmax[l.Rate]
		pmax, hasPmax := c.pmax[l.Rate]
		if !hasKmin || !hasKmax || !hasPmax {
			return fmt.Errorf("%s has links of %v; add %d to each of KMIN_MAP, KMAX_MAP and PMAX_MAP", c.topologyFile, l.Rate, int64(l.Rate))
		}
		l.ECN = model.ECN{Kmin: units.Size(kmin) * units.KB, Kmax: units.Size(kmax) * units.KB, Pmax: pmax}
	}
	return nil
}

// nanoseconds truncates as ns-3 does, so 2.001 s is 2000999999 ns.
func nanoseconds(seconds float64) units.Time {
	whole, fraction := math.Modf(seconds)
	ns := math.Floor(fraction * 1e9)
	if math.FMA(fraction, 1e9, -ns) < 0 { // the product was rounded up
		ns--
	}
	return units.Time(whole)*units.Second + units.Time(ns)*units.Nanosecond
}

// Build returns the model with another seed, unless that is nil. It takes the
// arguments of a scenario's Build, but a config has no variants.
func (in *Input) Build(_ string, seed *uint64) (*model.Model, error) {
	m := *in.Model
	if seed != nil {
		m.Seed = *seed
	}
	return &m, nil
}
