// Package tune searches for the ECN, DCQCN and buffer settings that give a
// scenario its best 99th percentile of completion time.
package tune

import (
	"cmp"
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
	Variant string
	// BySlowdown minimises Score.P99Slowdown in place of Score.P99.
	BySlowdown                bool
	Trials                    int
	SearchSeeds, ConfirmSeeds int
	Progress                  func(trials int)
}

// Score is how some settings did. Its percentiles are means over several seeds.
type Score struct {
	P99         float64 `json:"p99_us"` // of job time, or without jobs of flow completion time
	P99Slowdown float64 `json:"p99_slowdown"`
	Pauses      int64   `json:"pauses"`
	Drops       int64   `json:"drops"`
	Unfinished  int     `json:"unfinished"`
}

func (o *Options) cost(s Score) float64 {
	if o.BySlowdown {
		return s.P99Slowdown
	}
	return s.P99
}

// compare puts the better score first. Losing more packets than base did is worst of all.
func (o *Options) compare(a, b, base Score) int {
	return cmp.Or(cmp.Compare(max(a.Drops, base.Drops), max(b.Drops, base.Drops)), cmp.Compare(a.Unfinished, b.Unfinished), cmp.Compare(o.cost(a), o.cost(b)))
}

// Outcome is a search's result. Its scores are on seeds that were not searched.
type Outcome struct {
	Version  int      `json:"version"`
	Trials   int      `json:"trials"`
	Settings []string `json:"settings"` // for --set; none unless the improvement was confirmed
	// Improvement is the share by which Tuned is below Baseline, in what was minimised.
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

// Search tries known recipes, then settings at random, then near the best so far,
// and confirms the best on fresh seeds. The same arguments give the same outcome.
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
	scores, err := s.score(ctx, s.SearchSeeds*(1+finalSeeds), s.ConfirmSeeds, nil, settings, learning)
	if err != nil {
		return nil, err
	}
	o := &Outcome{Version: 1, Trials: s.Trials, Settings: []string{}, Baseline: scores[0], Tuned: scores[1], Learning: scores[2], best: best, lossy: base.Switch.Lossless == 0}
	if before := s.cost(o.Baseline); before > 0 {
		o.Improvement = math.Round(1000*(1-s.cost(o.Tuned)/before)) / 1000
	}
	if s.compare(o.Tuned, o.Baseline, o.Baseline) < 0 {
		o.Settings = settings
	}
	return o, nil
}

const (
	// generation is how many candidates run together. It is fixed, so that the
	// outcome does not depend on the number of cores.
	generation = 4
	// The best few are run again on this many times the search's seeds, as one
	// of them is likely to have been lucky.
	finalists, finalSeeds = 4, 2
)

// recipes are good places to start: Azure's wide and gentle marking, marks only
// for a long queue, and a short queue with slow and with fast recovery.
var recipes = [][knobCount]float64{
	{200e3, 16, 0.05, 1, 55, 2e-3, 5, 55, 50, 1e-2},
	{800e3, 4, 0.2, 1, 20, 5e-3, 5, 4, 16, 1e-1},
	{12e3, 16, 0.2, 1.0 / 2, 55, 1e-3, 5, 1, 4, 1e-2},
	{50e3, 4, 0.5, 1.0 / 2, 10, 5e-3, 5, 4, 4, 3e-2},
}

type trial struct {
	candidate
	score Score
}

func (s *search) explore(ctx context.Context) (candidate, error) {
	base, err := s.score(ctx, 0, s.SearchSeeds, nil)
	if err != nil {
		return candidate{}, err
	}
	var trials []trial // the best first
	for len(trials) < s.Trials {
		next := make([]trial, min(generation, s.Trials-len(trials)))
		for i := range next {
			next[i].candidate = s.next(trials, len(trials)+i)
		}
		if err := s.run(ctx, next, 0, s.SearchSeeds); err != nil {
			return candidate{}, err
		}
		trials = append(trials, next...)
		slices.SortStableFunc(trials, func(a, b trial) int { return s.compare(a.score, b.score, base[0]) })
		if s.Progress != nil {
			s.Progress(len(trials))
		}
	}
	trials = trials[:min(len(trials), finalists)]
	err = s.run(ctx, trials, s.SearchSeeds, finalSeeds*s.SearchSeeds)
	base[0].Drops *= finalSeeds
	return slices.MinFunc(trials, func(a, b trial) int { return s.compare(a.score, b.score, base[0]) }).candidate, err
}

func (s *search) run(ctx context.Context, trials []trial, skip, seeds int) error {
	var settings [][]string
	for _, t := range trials {
		settings = append(settings, s.settings(t.candidate))
	}
	scores, err := s.score(ctx, skip, seeds, settings...)
	for i, score := range scores {
		trials[i].score = score
	}
	return err
}

// next returns the candidate of this number.
func (s *search) next(sorted []trial, number int) (c candidate) {
	if number >= len(recipes) {
		const parents = 2
		return s.propose(sorted[number%parents].candidate, 4*(number-len(recipes)) < s.Trials)
	}
	for knob, value := range recipes[number] {
		c[knob] = slices.Index(scales[knob], value)
	}
	for !s.marksFirst(c) && c[kmin] > 0 {
		c[kmin]--
	}
	s.tried[c] = true
	return c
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
		score.P99Slowdown += run.P99Slowdown / float64(seeds)
		score.Pauses, score.Drops, score.Unfinished = score.Pauses+run.Pauses, score.Drops+run.Drops, score.Unfinished+run.Flows-run.Finished
	}
	return scores, nil
}
