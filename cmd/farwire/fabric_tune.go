package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/fabric/output"
	"github.com/farwire/farwire/internal/fabric/scenario"
	"github.com/farwire/farwire/internal/fabric/tune"
	"github.com/farwire/farwire/internal/tool/cli"
	"github.com/farwire/farwire/internal/tool/report"
)

func newFabricTuneCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "tune SCENARIO",
		Short: "Search for the best ECN, DCQCN and buffer settings",
		Long: `Tune searches for the settings that give the lowest 99th percentile of completion
time, of jobs if the traffic has any and else of flows. It confirms them on seeds
that it did not search, and compares switches that learn their ECN thresholds.

It tunes the first variant unless told. --out writes sonic-patch.json, for
'config apply-patch', and tune.json.`,
		Example: "  farwire fabric tune storage --out tuned",
		Args:    cobra.ExactArgs(1),
	}
	input, flags := addFabricInput(cmd, false), cmd.Flags()
	var options tune.Options
	flags.IntVar(&options.Trials, "trials", 32, "try this `many` settings")
	flags.IntVar(&options.SearchSeeds, "seeds", 2, "score each on this `many` seeds")
	flags.IntVar(&options.ConfirmSeeds, "confirm", 4, "confirm the best on this `many` other seeds")
	flags.BoolVar(&options.BySlowdown, "slowdown", false, "minimise the p99 of flows' slowdown instead, which favours short flows")
	seed := flags.Uint64("seed", 0, "the first seed (default the scenario's, or 1)")
	out, asJSON := flags.String("out", "", "`folder` for the SONiC patch"), cli.JSONFlag(flags)

	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if min(options.Trials, options.SearchSeeds, options.ConfirmSeeds) < 1 || max(options.SearchSeeds, options.ConfirmSeeds) > maxFabricSeeds || len(input.variants) > 1 {
			return cli.Usagef("want one --variant at most, --trials of 1 or more, and --seeds and --confirm from 1 to %d", maxFabricSeeds)
		}
		if flags.Changed("seed") {
			input.settings = append(input.settings, fmt.Sprint("seed=", *seed))
		}
		s, err := input.scenario(args[0])
		if err == nil && *out != "" {
			err = os.MkdirAll(*out, 0o777)
		}
		if err != nil {
			return cli.Usagef("%w", err)
		}
		progress, finish := fabricProgress(cmd, "searching")
		options.Variant = append(input.variants, s.Variants...)[0]
		options.Progress = func(trials int) { progress(float64(trials) / float64(options.Trials)) }
		outcome, err := tune.Search(cmd.Context(), s, options)
		if finish(); errors.As(err, new(tune.InputError)) {
			return cli.Usagef("%w", err)
		} else if err != nil {
			return err
		}
		if *asJSON {
			err = cli.PrintJSON(cmd.OutOrStdout(), outcome)
		} else {
			err = printFabricText(cmd, describeTuning(outcome, options.ConfirmSeeds))
		}
		return errors.Join(err, saveTuning(*out, s, options.Variant, outcome))
	}
	return cmd
}

func describeTuning(o *tune.Outcome, seeds int) string {
	table := report.Table{Header: []string{fmt.Sprintf("on %d fresh seeds", seeds), "p99", "p99 slowdown", "pauses", "drops", "unfinished"}}
	for i, s := range []tune.Score{o.Baseline, o.Tuned, o.Learning} {
		name := []string{"as given", "best found", "best found, but learning ECN"}[i]
		table.Rows = append(table.Rows, []string{name, fmt.Sprintf("%.1fus", s.P99), fmt.Sprintf("%.2f", s.P99Slowdown),
			fmt.Sprint(s.Pauses), fmt.Sprint(s.Drops), fmt.Sprint(s.Unfinished)})
	}
	if len(o.Settings) == 0 {
		return output.Columns(table) + "\nNothing found beats the scenario's own settings. Keep them, or raise --trials.\n"
	}
	return fmt.Sprintf("%s\nThe p99 is %.0f%% lower with:\n  --set %s\n", output.Columns(table), 100*o.Improvement, strings.Join(o.Settings, " \\\n  --set "))
}

// saveTuning writes an empty patch if nothing was confirmed, so that no older one is left.
func saveTuning(dir string, s *scenario.Scenario, variant string, o *tune.Outcome) error {
	if dir == "" {
		return nil
	}
	config, err := s.SONiC(variant)
	patch := []tune.Operation{}
	if len(o.Settings) > 0 {
		patch = o.Patch(config)
	}
	return errors.Join(err,
		writeFabricFile(dir, "tune.json", func(w io.Writer) error { return cli.PrintJSON(w, o) }),
		writeFabricFile(dir, "sonic-patch.json", func(w io.Writer) error { return cli.PrintJSON(w, patch) }))
}
