// Package tune searches for the ECN, DCQCN and buffer settings that give a
// scenario its best 99th percentile of completion time.
package tune

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/farwire/farwire/internal/fabric/batch"
	"github.com/farwire/farwire/internal/fabric/check"
	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/output"
	"github.com/farwire/farwire/internal/fabric/scenario"
	"github.com/farwire/farwire/internal/fabric/sim"
	"github.com/farwire/farwire/internal/fabric/units"
)

// Options bound a search.
type Options struct {
	Variant                   string
	Trials                    int
	SearchSeeds, ConfirmSeeds int
	Progress                  func(trials int)
}

// Score is how some settings did over several seeds.
type Score struct {
	// P99 is the mean over the seeds of the 99th percentile of job time, or
	// without jobs of flow completion time.
	P99        float64 `json:"p99_us"`
	Pauses     int64   `json:"pauses"`
	Drops      int64   `json:"drops"`
	Unfinished int     `json:"unfinished"`
}

// beats allows no more lost packets or unfinished flows than base had.
func (s Score) beats(other, base Score) bool {
	return s.Drops <= base.Drops && (s.Unfinished < other.Unfinished || s.Unfinished == other.Unfinished && s.P99 < other.P99)
}

// Outcome is a search's result. Its scores are on seeds that were not searched.
type Outcome struct {
	Version  int      `json:"version"`
	Trials   int      `json:"trials"`
	Settings []string `json:"settings"` // for --set; none unless the improvement was confirmed
	// Improvement is the share by which Tuned.P99 is below Baseline.P99.
	Improvement float64 `json:"improvement"`
	Baseline    Score   `json:"baseline"`
	Tuned       Score   `json:"tuned"`
	// Learning has the tuned hosts and buffers, and switches that start from the
	// baseline's ECN thresholds and adapt them.
	Learning Score `json:"learning"`

	best  candidate
	lossy bool // alpha is that of lossy queues
}

// A candidate has a place on each knob's scale.
type candidate [knobCount]int

const (
	kmin = iota
	kmaxFactor
	pmax
	alpha
	increasePeriod
	step
	hyperFactor
	alphaPeriod
	decreasePeriod
	minRate
	knobCount
)

// Rates are shares of the slowest link's.
var scales = [knobCount][]float64{
	kmin:           {12e3, 25e3, 50e3, 100e3, 200e3, 400e3, 800e3, 1600e3, 3200e3},
	kmaxFactor:     {2, 4, 8, 16},
	pmax:           {0.01, 0.02, 0.05, 0.1, 0.2, 0.5},
	alpha:          {1.0 / 16, 1.0 / 8, 1.0 / 4, 1.0 / 2, 1},
	increasePeriod: {10, 20, 55, 100, 300, 900},
	step:           {2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 1e-2},
	hyperFactor:    {2, 5, 10},
	alphaPeriod:    {1, 4, 16, 55},
	decreasePeriod: {4, 16, 50},
	minRate:        {1e-3, 1e-2, 3e-2, 1e-1},
}

func (c candidate) value(knob int) float64 { return scales[knob][c[knob]] }

type search struct {
	Options
	scenario *scenario.Scenario
	base     *model.Model
	rate     float64
	random   *rand.Rand
	tried    map[candidate]bool
}

// ecnSettings is how many of the settings, at their start, are ECN's.
const ecnSettings = 3

func (s *search) settings(c candidate) []string {
	return []string{
		fmt.Sprint("switch.ecn.kmin=", units.Size(c.value(kmin))),
		fmt.Sprint("switch.ecn.kmax=", units.Size(c.value(kmin)*c.value(kmaxFactor))),
		fmt.Sprint("switch.ecn.pmax=", c.value(pmax)),
		fmt.Sprint(s.alphaKey(), c.value(alpha)),
		fmt.Sprint("hosts.increase_period=", c.value(increasePeriod), "us"),
		fmt.Sprint("hosts.step=", units.Rate(c.value(step)*s.rate)),
		fmt.Sprint("hosts.hyper_step=", units.Rate(c.value(step)*c.value(hyperFactor)*s.rate)),
		fmt.Sprint("hosts.alpha_period=", c.value(alphaPeriod), "us"),
		fmt.Sprint("hosts.decrease_period=", c.value(decreasePeriod), "us"),
		fmt.Sprint("hosts.min_rate=", max(units.Rate(c.value(minRate)*s.rate), units.Mbps)),
	}
}

func (s *search) alphaKey() string {
	if s.base.Switch.Lossless == 0 {
		return "switch.lossy_alpha="
	}
	return "switch.pfc.alpha="
}

// InputError is a fault of the scenario and not of the search.
type InputError struct{ error }

// Search tries settings at random and then near the best so far, and confirms
// the best on fresh seeds. The same arguments give the same outcome.
func Search(ctx context.Context, sc *scenario.Scenario, options Options) (*Outcome, error) {
	base, err := sc.Build(options.Variant, nil)
	if err == nil {
		err = base.Validate()
	}
	if err != nil {
		return nil, InputError{err}
	}
	if !slices.ContainsFunc(base.Nodes, func(n model.Node) bool { return n.NIC != nil && n.NIC.Control == model.DCQCN }) {
		return nil, InputError{errors.New("tune adjusts DCQCN, and no host here has control: dcqcn")}
	}
	s := &search{Options: options, scenario: sc, base: base, rate: math.Inf(1), random: rand.New(rand.NewPCG(base.Seed, 2)), tried: map[candidate]bool{}}
	for _, l := range base.Links {
		s.rate = min(s.rate, float64(l.Rate))
	}
	best, err := s.explore(ctx)
	if err != nil {
		return nil, err
	}
	settings := s.settings(best)
	learning := append(slices.Clone(settings[ecnSettings:]), "switch.ecn.learn=on")
	scores, err := s.score(ctx, s.SearchSeeds, s.ConfirmSeeds, nil, settings, learning)
	if err != nil {
		return nil, err
	}
	o := &Outcome{Version: 1, Trials: s.Trials, Settings: []string{}, Baseline: scores[0], Tuned: scores[1], Learning: scores[2], best: best, lossy: base.Switch.Lossless == 0}
	if o.Baseline.P99 > 0 {
		o.Improvement = math.Round(1000*(1-o.Tuned.P99/o.Baseline.P99)) / 1000
	}
	if o.Tuned.beats(o.Baseline, o.Baseline) {
		o.Settings = settings
	}
	return o, nil
}

// generation is how many candidates run together. It is fixed, so that the
// outcome does not depend on the number of cores.
const generation = 4

func (s *search) explore(ctx context.Context) (best candidate, err error) {
	base, err := s.score(ctx, 0, s.SearchSeeds, nil)
	if err != nil {
		return best, err
	}
	bestScore := Score{Unfinished: math.MaxInt}
	for done := 0; done < s.Trials; done += generation {
		var candidates []candidate
		var settings [][]string
		for range min(generation, s.Trials-done) {
			c := s.propose(best, 3*done < s.Trials)
			candidates, settings = append(candidates, c), append(settings, s.settings(c))
		}
		scores, err := s.score(ctx, 0, s.SearchSeeds, settings...)
		if err != nil {
			return best, err
		}
		for i, score := range scores {
			if score.beats(bestScore, base[0]) {
				best, bestScore = candidates[i], score
			}
		}
		if s.Progress != nil {
			s.Progress(done + len(candidates))
		}
	}
	return best, nil
}

// propose prefers a candidate that is new, and whose ECN comes before PFC.
func (s *search) propose(near candidate, anywhere bool) (c candidate) {
	const attempts, knobsMoved = 50, 3
	for range attempts {
		for knob, scale := range scales {
			switch c[knob] = near[knob]; {
			case anywhere:
				c[knob] = s.random.IntN(len(scale))
			case s.random.IntN(knobCount) < knobsMoved:
				c[knob] = min(max(near[knob]+2*s.random.IntN(2)-1, 0), len(scale)-1)
			}
		}
		if !s.tried[c] && s.marksFirst(c) {
			break
		}
	}
	s.tried[c] = true
	return c
}

func (s *search) marksFirst(c candidate) bool {
	for node, budget := range s.base.Budgets() {
		if s.base.Nodes[node].IsSwitch() && units.Size(c.value(kmin)*c.value(kmaxFactor)) > check.TwoSendersPausedAt(budget.Shared, c.value(alpha)) {
			return false
		}
	}
	return true
}

// score runs each list of settings on so many seeds, after skipping some.
func (s *search) score(ctx context.Context, skip, seeds int, all ...[]string) ([]Score, error) {
	var models []*model.Model
	for _, settings := range all {
		changed, err := s.scenario.With(settings...)
		if err != nil {
			return nil, err
		}
		for i := range seeds {
			m, err := changed.Build(s.Variant, new(s.base.Seed+uint64(skip+i)))
			if err == nil {
				err = m.Validate()
			}
			if err != nil {
				return nil, InputError{err}
			}
			models = append(models, m)
		}
	}
	results, err := batch.Run(ctx, models, sim.Options{})
	if err != nil {
		return nil, err
	}
	scores := make([]Score, len(all))
	for i, run := range output.Summarise("", "", results).Runs {
		score, p99 := &scores[i/seeds], run.P99FCT
		if run.Jobs > 0 {
			p99 = run.P99Job
		}
		score.P99 += p99 / float64(seeds)
		score.Pauses, score.Drops, score.Unfinished = score.Pauses+run.Pauses, score.Drops+run.Drops, score.Unfinished+run.Flows-run.Finished
	}
	return scores, nil
}
