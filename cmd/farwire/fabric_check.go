package main

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/fabric/check"
	"github.com/farwire/farwire/internal/fabric/output"
	"github.com/farwire/farwire/internal/fabric/sonic"
	"github.com/farwire/farwire/internal/tool/cli"
)

func newFabricCheckCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "check SCENARIO | SONIC-FILE...",
		Short: "Find mistakes in a scenario or a SONiC config",
		Long: `Check looks for too little headroom, PFC that fires before ECN, a missing watchdog,
dangling references and routes that can deadlock. SONiC's .json files and
pg_profile_lookup.ini are read together, as one switch.

The exit status is 1 if there is an error, and 0 if there are only warnings.`,
		Example: `  farwire fabric check my.yaml
  farwire fabric check buffers.json qos.json pg_profile_lookup.ini`,
	}
	input, asJSON := addFabricInput(cmd, true), cli.JSONFlag(cmd.Flags())
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		findings, err := checkFabric(input, args)
		if err != nil {
			return cli.Usagef("%w", err)
		}
		var text strings.Builder
		errorCount := 0
		for _, f := range findings {
			fmt.Fprintf(&text, "%s [%s]: %s\n  at %s\n", f.Severity, f.Rule, f.Message, output.List(f.Where))
			if f.Severity == check.Error {
				errorCount++
			}
		}
		warnings := len(findings) - errorCount
		if *asJSON {
			err = cli.PrintJSON(cmd.OutOrStdout(), map[string]any{"version": 1, "errors": errorCount, "warnings": warnings, "findings": append([]check.Finding{}, findings...)})
		} else {
			err = printFabricText(cmd, fmt.Sprintf("%serrors: %d, warnings: %d\n", &text, errorCount, warnings))
		}
		if err == nil && errorCount > 0 {
			return cli.Exit(cli.StatusFailed)
		}
		return err
	}
	return cmd
}

func checkFabric(input *fabricInput, args []string) ([]check.Finding, error) {
	if len(args) > 0 && slices.Contains([]string{".json", ".ini"}, strings.ToLower(filepath.Ext(args[0]))) {
		config, err := sonic.Load(args...)
		if err != nil {
			return nil, err
		}
		return check.SONiC(config)
	}
	runs, err := input.load(args, nil, 1)
	if err != nil {
		return nil, err
	}
	var all []check.Finding
	for _, m := range runs.models {
		if err := cmp.Or(m.ValidateFabric(), m.ValidateFlows()); err != nil {
			return nil, fmt.Errorf("%s: %w", m.Name, err)
		}
		for _, f := range check.Model(m) {
			if len(runs.models) > 1 {
				f.Message = m.Name + ": " + f.Message
			}
			all = append(all, f)
		}
	}
	return all, nil
}
