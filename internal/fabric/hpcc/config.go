// Package hpcc reads and writes the files of HPCC's fork of ns-3.
package hpcc

import (
	"fmt"
	"maps"
	"slices"

	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/text"
	"github.com/farwire/farwire/internal/fabric/units"
)

// config is config.txt.
type config struct {
	nic                         model.NIC
	topologyFile, flowFile      string
	payload, ackInterval        int
	stop                        float64
	buffer                      units.Size
	marking, backToChunk        bool
	varWindow, fastReact, paced bool
	dctcpStep                   units.Rate
	telemetryUnit               int
	errorRate                   float64
	kmin, kmax, pmax            map[units.Rate]float64
	downAt                      units.Time
	downA, downB                int
}

// The values that ns-3 has where a key is left out. It has none for the rates.
func defaultConfig() *config {
	return &config{
		nic: model.NIC{
			Control: model.DCQCN, MinRate: 100 * units.Mbps, Gain: 1.0 / 16, FastStages: 5, Windowed: true, GlobalRTT: true,
			AlphaPeriod: 55 * units.Microsecond, DecreasePeriod: 4 * units.Microsecond, IncreasePeriod: 1500 * units.Microsecond,
			Step: 5 * units.Mbps, HyperStep: 50 * units.Mbps, Target: 0.95, AdditiveStages: 5, RatePerHop: true, AckEvery: 1, AckPriority: -1,
		},
		payload: 1000, stop: 3.01, buffer: 16 * units.MiB,
		marking: true, fastReact: true, paced: true, dctcpStep: units.Gbps, telemetryUnit: 1,
	}
}

var controls = map[int]model.Control{1: model.DCQCN, 3: model.HPCC, 7: model.Timely, 8: model.DCTCP}

type reader func(r *text.Row, key string)

func flag(into *bool) reader   { return func(r *text.Row, key string) { *into = r.Int(key, 0, 1) == 1 } }
func word(into *string) reader { return func(r *text.Row, key string) { *into = r.Word(key) } }

func rate(into *units.Rate) reader { return func(r *text.Row, key string) { r.Quantity(key, into) } }

func whole(into *int, low, high int) reader {
	return func(r *text.Row, key string) { *into = r.Int(key, low, high) }
}

func number(into *float64, low, high float64) reader {
	return func(r *text.Row, key string) { *into = r.Float(key, low, high) }
}

// micros reads a DCQCN timer, which ns-3 cuts down to whole microseconds.
func micros(into *units.Time) reader {
	return func(r *text.Row, key string) { *into = units.Time(r.Float(key, 1, 1e7)) * units.Microsecond }
}

func byRate(into *map[units.Rate]float64, most float64) reader {
	return func(r *text.Row, key string) {
		*into = map[units.Rate]float64{}
		for range r.Int("the count of "+key, 0, 1000) {
			link := units.Rate(r.Float("a link rate of "+key, 1, 1e15))
			(*into)[link] = r.Float("a value of "+key, 0, most)
		}
	}
}

func (c *config) readers() map[string]reader {
	n := &c.nic
	readers := map[string]reader{
		"CC_MODE": c.readControl, "LINK_DOWN": c.readLinkDown, "ENABLE_QCN": flag(&c.marking),
		"PACKET_PAYLOAD_SIZE": whole(&c.payload, 64, 9216), "SIMULATOR_STOP_TIME": number(&c.stop, 0, 1000),
		"BUFFER_SIZE":   func(r *text.Row, key string) { c.buffer = units.Size(r.Int(key, 1, 4095)) * units.MiB },
		"TOPOLOGY_FILE": word(&c.topologyFile), "FLOW_FILE": word(&c.flowFile),
		"KMIN_MAP": byRate(&c.kmin, 4e6), "KMAX_MAP": byRate(&c.kmax, 4e6), "PMAX_MAP": byRate(&c.pmax, 1),
		"ALPHA_RESUME_INTERVAL": micros(&n.AlphaPeriod), "RATE_DECREASE_INTERVAL": micros(&n.DecreasePeriod), "RP_TIMER": micros(&n.IncreasePeriod),
		"EWMA_GAIN": number(&n.Gain, 0, 1), "FAST_RECOVERY_TIMES": whole(&n.FastStages, 0, 1000), "CLAMP_TARGET_RATE": flag(&n.ClampTarget),
		"RATE_AI": rate(&n.Step), "RATE_HAI": rate(&n.HyperStep), "MIN_RATE": rate(&n.MinRate), "DCTCP_RATE_AI": rate(&c.dctcpStep),
		"HAS_WIN": flag(&n.Windowed), "VAR_WIN": flag(&c.varWindow), "GLOBAL_T": flag(&n.GlobalRTT),
		"U_TARGET": number(&n.Target, 0.01, 10), "MI_THRESH": whole(&n.AdditiveStages, 0, 1<<30), "FAST_REACT": flag(&c.fastReact),
		"INT_MULTI": whole(&c.telemetryUnit, 1, 1024), "MULTI_RATE": flag(&n.RatePerHop), "SAMPLE_FEEDBACK": flag(&n.SkipEmpty),
		"ACK_HIGH_PRIO": flag(&n.AcksIgnorePause), "ERROR_RATE_PER_LINK": number(&c.errorRate, 0, 1), "L2_BACK_TO_ZERO": flag(&c.backToChunk),
		"RATE_BOUND":      flag(&c.paced),
		"L2_ACK_INTERVAL": whole(&c.ackInterval, 1, 1<<30),
	}
	// These have no effect in ns-3, or only on where it writes what.
	for _, key := range []string{
		"USE_DYNAMIC_PFC_THRESHOLD", "PAUSE_TIME", "L2_CHUNK_SIZE", "PINT_LOG_BASE", "PINT_PROB", "DATA_RATE", "LINK_DELAY",
		"FCT_OUTPUT_FILE", "PFC_OUTPUT_FILE", "TRACE_FILE", "TRACE_OUTPUT_FILE", "ENABLE_TRACE", "QLEN_MON_FILE", "QLEN_MON_START", "QLEN_MON_END",
	} {
		readers[key] = word(new(string))
	}
	return readers
}

func (c *config) readControl(r *text.Row, key string) {
	mode := r.Int(key, 0, 100)
	if c.nic.Control = controls[mode]; c.nic.Control == "" {
		r.Failf("CC_MODE %d is not simulated; use 1 (DCQCN), 3 (HPCC), 7 (TIMELY) or 8 (DCTCP)", mode)
	}
}

// trafficStart is when flows start by convention, and what LINK_DOWN counts from.
const trafficStart = 2 * units.Second

func (c *config) readLinkDown(r *text.Row, key string) {
	c.downAt = units.Time(r.Int("the time of "+key, 0, 1e9)) * units.Microsecond
	c.downA, c.downB = r.Int("a node of "+key, 0, model.MaxNodes), r.Int("a node of "+key, 0, model.MaxNodes)
}

func readConfig(f text.File) (*config, error) {
	c := defaultConfig()
	readers := c.readers()
	for _, line := range f.Lines() {
		r := f.Row(line)
		for r.More() {
			key := r.Word("a key")
			if read := readers[key]; read != nil {
				read(r, key)
			} else {
				r.Failf("%w", text.Unknown("key", key, slices.Sorted(maps.Keys(readers))))
			}
		}
		if r.Err != nil {
			return nil, r.Err
		}
	}
	// ns-3 compares the interval with the sequence number, so up to a payload it has no effect.
	if c.ackInterval > c.payload {
		return nil, fmt.Errorf("%s: L2_ACK_INTERVAL %d is not simulated, as in ns-3 it does not coalesce ACKs; use 1", f.Name, c.ackInterval)
	}
	if c.topologyFile == "" || c.flowFile == "" {
		return nil, fmt.Errorf("%s: TOPOLOGY_FILE and FLOW_FILE are both needed", f.Name)
	}
	c.nic.FixedWindow, c.nic.OncePerRound, c.nic.Unpaced = !c.varWindow, !c.fastReact, !c.paced
	c.nic.MinRate = max(c.nic.MinRate, units.Mbps)
	if c.nic.Control == model.DCTCP {
		c.nic.Step = c.dctcpStep
	}
	return c, nil
}
