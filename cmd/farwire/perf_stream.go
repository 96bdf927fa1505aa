package main

import (
	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/tool/perf"
)

func init() { perfCommands = append(perfCommands, newPerfStreamCommand) }

func newPerfStreamCommand(o *perfOptions) *cobra.Command {
	cmd, test := o.testCommand(perf.Stream, "Measure a stream, with one write for each message")
	addMTUFlag(cmd, test)
	return cmd
}
