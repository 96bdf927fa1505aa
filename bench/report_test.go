package main

import (
	"context"
	"errors"
	"testing"
)

func TestVerdicts(t *testing.T) {
	var order string
	figures := func(name string, err error, samples ...float64) probe {
		return func(context.Context, *env) (figure float64, _ error) {
			if order += name; err == nil {
				figure, samples = samples[0], samples[1:]
			}
			return figure, err
		}
	}
	r := row{ours: figures("o", nil, 9, 100, 8), targets: []target{
		{baseline: figures("a", nil, 10, 1, 11), atLeast: 0.85},
		{baseline: figures("b", nil, 10, 10, 10), atMost: 0.85},
		{atMost: 9},
		{baseline: figures("c", nil, 1, 1, 1)},
		{baseline: figures("d", errMissing), atLeast: 1},
		{baseline: figures("e", errors.New("broke")), atLeast: 1},
	}}
	lines := compare(measure(t.Context(), &env{}, []row{r}, 3))
	for i, want := range []string{met, short, met, "", skipped, failed} {
		if lines[i].Verdict != want {
			t.Errorf("target %d: got %+v, want %q", i, lines[i], want)
		}
	}
	if lines[0].Ratio != 0.9 || order != "oabcdeoabcoabc" {
		t.Errorf("ratio %v, from runs in the order %s", lines[0].Ratio, order)
	}
	if judge(lines[:5], false) != nil || judge(lines[:2], true) == nil || judge(lines, false) == nil {
		t.Error("a failure always counts, and a shortfall only when strict")
	}
}
