package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/fabric/batch"
	"github.com/farwire/farwire/internal/fabric/hpcc"
	"github.com/farwire/farwire/internal/fabric/output"
	"github.com/farwire/farwire/internal/fabric/sim"
	"github.com/farwire/farwire/internal/tool/cli"
)

const maxFabricSeeds = 1000

func newFabricRunCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "run SCENARIO",
		Short: "Simulate a scenario and compare its variants",
		Long: `Run simulates a YAML scenario, a built-in one, an htsim .cm file or, with --hpcc,
the files of HPCC's ns-3. Variants and seeds run on all cores.

--out writes report.html, summary.json and flows.csv, and with --hpcc also ns-3's
fct.txt and pfc.txt. The exit status is 1 if a flow does not finish.`,
		Example: `  farwire fabric run incast
  farwire fabric run my.yaml --seeds 3 --set switch.ecn.kmin=100KB --out results
  farwire fabric run --hpcc mix/config.txt --out results
  farwire fabric run perm.cm --topo leaf_spine.topo`,
	}
	input, flags := addFabricInput(cmd, true), cmd.Flags()
	seed := flags.Uint64("seed", 0, "seed of the first run (default the scenario's, or 1)")
	seeds := flags.Int("seeds", 1, "run each variant with this `many` seeds")
	out := flags.String("out", "", "`folder` for the report and data files")
	asJSON := cli.JSONFlag(flags)

	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		first := seed
		if !flags.Changed("seed") {
			first = nil
		}
		if *seeds < 1 || *seeds > maxFabricSeeds {
			return cli.Usagef("--seeds is %d; want 1 to %d", *seeds, maxFabricSeeds)
		}
		runs, err := input.load(args, first, *seeds)
		if err != nil {
			return cli.Usagef("%w", err)
		}
		summary, err := simulateFabric(cmd, runs, *out)
		if summary == nil {
			return err
		}
		if *asJSON {
			err = errors.Join(err, cli.PrintJSON(cmd.OutOrStdout(), summary))
		} else {
			err = errors.Join(err, printFabricText(cmd, summary.Text()))
		}
		if err == nil && summary.Finished < summary.Flows {
			err = fmt.Errorf("%d of %d flows did not finish", summary.Flows-summary.Finished, summary.Flows)
		}
		return err
	}
	return cmd
}

// simulateFabric returns the summary even if the files could not be written.
func simulateFabric(cmd *cobra.Command, runs *fabricRuns, dir string) (*output.Summary, error) {
	for _, m := range runs.models {
		if err := m.Validate(); err != nil {
			return nil, cli.Usagef("%s: %w", m.Name, err)
		}
	}
	if dir != "" {
		if err := os.MkdirAll(dir, 0o777); err != nil {
			return nil, cli.Usagef("--out: %w", err)
		}
	}
	progress, finish := fabricProgress(cmd, "simulating")
	results, err := batch.Run(cmd.Context(), runs.models, sim.Options{Series: dir != "", PauseLog: dir != "" && runs.hpcc != nil, Progress: progress})
	if finish(); err != nil {
		return nil, err
	}
	summary := output.Summarise(runs.name, runs.about, results)
	if dir == "" {
		return summary, nil
	}
	files := map[string]func(io.Writer) error{
		"report.html": summary.WriteHTML, "flows.csv": summary.WriteCSV,
		"summary.json": func(w io.Writer) error { return cli.PrintJSON(w, summary) },
	}
	if runs.hpcc != nil {
		files["fct.txt"] = func(w io.Writer) error { return hpcc.WriteFCT(w, results[0]) }
		files["pfc.txt"] = func(w io.Writer) error { return hpcc.WritePFC(w, results[0]) }
	}
	for name, write := range files {
		err = errors.Join(err, writeFabricFile(dir, name, write))
	}
	return summary, err
}

// fabricProgress shows a bar on a terminal, and elsewhere a line now and then.
func fabricProgress(cmd *cobra.Command, label string) (report func(done float64), finish func()) {
	const steps, logEvery = 1000, 10 * time.Second
	w := cmd.ErrOrStderr()
	bar, logged := cli.Progress(w, label, steps), time.Now()
	return func(done float64) {
		_ = bar.Set(min(int(done*steps), steps-1)) // only the display can fail
		if time.Since(logged) >= logEvery && !cli.IsTerminal(w) {
			logged = time.Now()
			fmt.Fprintf(w, "%s: %.0f%%\n", label, 100*done)
		}
	}, func() { _ = bar.Finish() }
}
