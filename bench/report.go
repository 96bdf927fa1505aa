package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"text/tabwriter"
)

// Verdicts.
const (
	met     = "met"
	short   = "short"
	skipped = "skipped"
	failed  = "failed"
)

// line is one row against one of its targets.
type line struct {
	Row             string    `json:"row"`
	Unit            string    `json:"unit"`
	Ours            float64   `json:"ours"`
	Against         string    `json:"against,omitempty"`
	Baseline        float64   `json:"baseline,omitempty"`
	Ratio           float64   `json:"ratio,omitempty"`
	Target          string    `json:"target,omitempty"`
	Verdict         string    `json:"verdict,omitempty"`
	OursSamples     []float64 `json:"ours_samples"`
	BaselineSamples []float64 `json:"baseline_samples,omitempty"`
}

func median(samples []float64) float64 {
	if len(samples) == 0 {
		return 0
	}
	sorted := slices.Sorted(slices.Values(samples))
	return (sorted[len(sorted)/2] + sorted[(len(sorted)-1)/2]) / 2
}

func compare(all []measured) (lines []line) {
	for _, m := range all {
		for i, t := range m.targets {
			lines = append(lines, t.compare(&m.row, m.oursSeries, m.baselines[i]))
		}
	}
	return lines
}

func (t target) compare(r *row, ours, baseline series) line {
	l := line{
		Row: r.id(), Unit: r.unit, Against: t.name, Ours: median(ours.samples), Baseline: median(baseline.samples),
		OursSamples: ours.samples, BaselineSamples: baseline.samples,
	}
	figure, within := l.Ours, true
	if l.Baseline > 0 {
		l.Ratio = l.Ours / l.Baseline
		figure = l.Ratio
	}
	if t.atLeast > 0 {
		l.Target, within = fmt.Sprint(">= ", t.atLeast), figure >= t.atLeast
	} else if t.atMost > 0 {
		l.Target, within = fmt.Sprint("<= ", t.atMost), figure <= t.atMost
	}
	switch err := cmp.Or(ours.err, baseline.err); {
	case err != nil && !errors.Is(err, errMissing):
		l.Verdict = failed
	case len(ours.samples) == 0 || t.baseline != nil && l.Baseline == 0:
		l.Verdict = skipped
	case !within:
		l.Verdict = short
	case l.Target != "":
		l.Verdict = met
	}
	return l
}

// judge says why the run should exit with a failure, if it should.
func judge(lines []line, strict bool) error {
	for _, l := range lines {
		if l.Verdict == failed || strict && l.Target != "" && l.Verdict != met {
			return fmt.Errorf("%s: %s", l.Row, l.Verdict)
		}
	}
	return nil
}

func printTable(out io.Writer, lines []line) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(w, "ROW\tUNIT\tOURS\tAGAINST\tBASELINE\tRATIO\tTARGET\tVERDICT")
	for _, l := range lines {
		ratio := ""
		if l.Ratio > 0 {
			ratio = digits(l.Ratio)
		}
		fmt.Fprintf(w, "%s\t%s\t%s\t%s\t%s\t%s\t%s\t%s\n",
			l.Row, l.Unit, spread(l.OursSamples), l.Against, spread(l.BaselineSamples), ratio, l.Target, l.Verdict)
	}
	return w.Flush()
}

// spread gives the median and, after it, the range.
func spread(samples []float64) string {
	switch len(samples) {
	case 0:
		return ""
	case 1:
		return digits(samples[0])
	}
	return fmt.Sprintf("%s (%s-%s)", digits(median(samples)), digits(slices.Min(samples)), digits(slices.Max(samples)))
}

func digits(figure float64) string {
	if figure >= 100 {
		return strconv.FormatFloat(figure, 'f', 0, 64)
	}
	return fmt.Sprintf("%#.3g", figure)
}
