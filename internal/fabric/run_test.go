package fabric

import (
	"slices"
	"strings"
	"testing"

	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/output"
	"github.com/farwire/farwire/internal/fabric/scenario"
	"github.com/farwire/farwire/internal/fabric/sim"
	"github.com/farwire/farwire/internal/fabric/text"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func simulate(t *testing.T, m *model.Model) *sim.Result {
	t.Helper()
	if err := m.Validate(); err != nil {
		t.Fatal(err)
	}
	return must(sim.Run(t.Context(), m, sim.Options{PauseLog: true, Series: true}))
}

func summarise(r *sim.Result) *output.Run {
	return &output.Summarise("", "", []*sim.Result{r}).Runs[0]
}

func parseText(source string) (*scenario.Scenario, error) {
	return scenario.Parse(text.File{Name: "test.yaml", Text: source})
}

func parse(source string, settings ...string) *scenario.Scenario {
	return must(must(parseText(source)).With(settings...))
}

// run simulates a scenario that has no variants.
func run(t *testing.T, source string, settings ...string) *output.Run {
	t.Helper()
	return summarise(simulate(t, must(parse(source, settings...).Build("", nil))))
}

// builtin simulates a variant of a built-in scenario.
func builtin(t *testing.T, name, variant string, settings ...string) *output.Run {
	t.Helper()
	return summarise(simulate(t, must(must(must(scenario.Load(name)).With(settings...)).Build(variant, nil))))
}

func group(r *output.Run, name string) output.Figures {
	return r.Groups[slices.IndexFunc(r.Groups, func(g output.Group) bool { return g.Name == name })].Figures
}

func within[T int | int64 | float64](t *testing.T, what string, got, low, high T) {
	t.Helper()
	if inside := got >= low && got <= high; !inside {
		t.Errorf("%s is %v; want %v to %v", what, got, low, high)
	}
}

func allFinish(t *testing.T, runs ...*output.Run) {
	t.Helper()
	for _, r := range runs {
		if len(r.Unfinished) > 0 {
			t.Errorf("%s: %d flows did not finish; the first: %+v", r.Name, len(r.Unfinished), r.Unfinished[0])
		}
	}
}

func dropsFor(t *testing.T, r *output.Run, cause sim.DropCause) {
	t.Helper()
	if len(r.DropCauses) == 0 || r.DropCauses[0].Cause != cause {
		t.Errorf("%s: drops are %+v; want most for %q", r.Name, r.DropCauses, cause)
	}
}

func mentions(t *testing.T, got string, words ...string) {
	t.Helper()
	for _, word := range words {
		if !strings.Contains(got, word) {
			t.Errorf("%q lacks %q", got, word)
		}
	}
}
