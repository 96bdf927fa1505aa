package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/fabric/hpcc"
	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/output"
	"github.com/farwire/farwire/internal/fabric/scenario"
	"github.com/farwire/farwire/internal/tool/cli"
	"github.com/farwire/farwire/internal/tool/report"
)

func init() { register(newFabricCommand) }

func newFabricCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "fabric",
		Short: "Simulate, check and tune a RoCE fabric",
		Long: `Fabric simulates switches and links packet by packet, under hosts that run
Farwire's own transport. It names the cause of every drop, pause and unfinished flow.`,
		Example: `  farwire fabric scenarios                  list the built-in scenarios
  farwire fabric run victim --out results   run one, and write a report
  farwire fabric scenarios incast > my.yaml start a scenario of your own
  farwire fabric check config_db.json       find mistakes in a SONiC config`,
	}
	cmd.AddCommand(newFabricRunCommand(), newFabricScenariosCommand(), newFabricHeadroomCommand(), newFabricCheckCommand(), newFabricTuneCommand())
	return cmd
}

func newFabricScenariosCommand() *cobra.Command {
	return &cobra.Command{
		Use: "scenarios [NAME]", Short: "List the built-in scenarios, or print one",
		Args: cobra.MaximumNArgs(1), ValidArgs: scenario.Builtins(),
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 1 {
				file, err := scenario.Builtin(args[0])
				if err != nil {
					return cli.Usagef("%w", err)
				}
				return printFabricText(cmd, file.Text)
			}
			table := report.Table{Header: []string{"scenario", "shows"}}
			for _, name := range scenario.Builtins() {
				file, _ := scenario.Builtin(name)
				s, err := scenario.Parse(file)
				if err != nil {
					return err
				}
				firstLine, _, _ := strings.Cut(s.About, "\n")
				table.Rows = append(table.Rows, []string{name, firstLine})
			}
			return printFabricText(cmd, output.Columns(table))
		},
	}
}

func printFabricText(cmd *cobra.Command, text string) error {
	_, err := io.WriteString(cmd.OutOrStdout(), cli.Printable(text))
	return err
}

// fabricInput holds the flags that say what to simulate.
type fabricInput struct {
	hpcc, topo         string
	settings, variants []string
}

func addFabricInput(cmd *cobra.Command, withHPCC bool) *fabricInput {
	in, flags := &fabricInput{}, cmd.Flags()
	if withHPCC {
		flags.StringVar(&in.hpcc, "hpcc", "", "`config` file of HPCC's ns-3, in place of a scenario")
	}
	flags.StringVar(&in.topo, "topo", "", "htsim topology `file`, for a .cm file")
	flags.StringArrayVar(&in.settings, "set", nil, "override a `key=value` of the scenario, such as switch.ecn.kmin=100KB")
	flags.StringSliceVar(&in.variants, "variant", nil, "take only the variants of these `names`")
	return in
}

func (in *fabricInput) scenario(name string) (s *scenario.Scenario, err error) {
	switch {
	case strings.EqualFold(filepath.Ext(name), ".cm"):
		s, err = scenario.FromHtsim(name, in.topo)
	case in.topo != "":
		err = errors.New("--topo goes with an htsim .cm file; a scenario names its own topology")
	default:
		s, err = scenario.Load(name)
	}
	if err != nil {
		return nil, err
	}
	return s.With(in.settings...)
}

// fabricRuns is what an input asks to be run.
type fabricRuns struct {
	name, about string
	models      []*model.Model
	hpcc        *hpcc.Input // nil for a scenario
}

// load builds each variant with count seeds, from first or else its own.
func (in *fabricInput) load(args []string, first *uint64, count int) (*fabricRuns, error) {
	runs, variants := &fabricRuns{}, []string{""}
	var build func(variant string, seed *uint64) (*model.Model, error)
	switch {
	case in.hpcc == "" && len(args) == 1:
		s, err := in.scenario(args[0])
		if err != nil {
			return nil, err
		}
		if runs.name, runs.about, variants, build = s.Name, s.About, s.Variants, s.Build; len(in.variants) > 0 {
			variants = in.variants
		}
	case in.hpcc == "" || len(args) > 0:
		return nil, errors.New("name one scenario, or give --hpcc CONFIG; 'farwire fabric scenarios' lists the built-in ones")
	case in.topo != "" || len(in.settings)+len(in.variants) > 0:
		return nil, errors.New("--set, --variant and --topo do not go with --hpcc; a scenario can import HPCC's topology and flows")
	default:
		var err error
		if runs.hpcc, err = hpcc.Load(in.hpcc); err != nil {
			return nil, err
		}
		runs.name, build = runs.hpcc.Model.Name, runs.hpcc.Build
	}
	for _, variant := range variants {
		for i, seed := 0, first; i < count; i++ {
			m, err := build(variant, seed)
			if err != nil {
				return nil, err
			}
			runs.models, seed = append(runs.models, m), new(m.Seed+1)
		}
	}
	return runs, nil
}

func writeFabricFile(dir, name string, write func(io.Writer) error) error {
	file, err := os.Create(filepath.Join(dir, name))
	if err != nil {
		return err
	}
	if err := errors.Join(write(file), file.Close()); err != nil {
		return fmt.Errorf("writing %s: %w", file.Name(), err)
	}
	return nil
}
