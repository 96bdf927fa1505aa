package main

import (
	"bufio"
	"errors"
	"io"
	"math"
	"os"

	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/tool/capture"
	"github.com/farwire/farwire/internal/tool/cli"
	"github.com/farwire/farwire/internal/tool/inspect"
)

func init() { register(newInspectCommand) }

func newInspectCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "inspect FILE",
		Short: "Decode and check a capture of RoCE traffic",
		Long: `Inspect reads a pcap or pcapng capture, gzipped or not; "-" is standard input.
It decodes RoCEv2 and RoCEv1, connection manager messages, CNPs and pause frames,
checks each ICRC, and sums up retransmissions and NAKs for each QP.

The exit status is 0 if the whole capture was read, whatever it holds. A capture
that is cut off or damaged gives status 2, after a report on the part before.`,
		Example: `  farwire inspect traffic.pcap
  farwire inspect traffic.pcap --packets | grep NAK
  tcpdump -i eth0 -c 10000 -w - udp port 4791 | farwire inspect - --json`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 1 {
				return errors.New("name one capture file; 'mergecap' joins several")
			}
			return nil
		},
	}
	asJSON := cli.JSONFlag(cmd.Flags())
	listing := cmd.Flags().BoolP("packets", "p", false, "print a line for each packet before the summary")
	ports := cmd.Flags().UintSlice("port", nil, "further UDP `ports` to read as RoCEv2, even where no ICRC is correct")
	cmd.Flags().Lookup("port").DefValue = ""
	cmd.MarkFlagsMutuallyExclusive("json", "packets")

	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		var options inspect.Options
		for _, port := range *ports {
			if port > math.MaxUint16 {
				return cli.Usagef("--port %d: ports end at 65535", port)
			}
			options.Ports = append(options.Ports, uint16(port))
		}
		out := bufio.NewWriter(cmd.OutOrStdout())
		if *listing {
			options.Listing = out
		}
		report, err := inspectFile(cmd, args[0], options)
		if report == nil {
			return err
		}
		return errors.Join(err, printInspection(cmd, out, report, *asJSON))
	}
	return cmd
}

func inspectFile(cmd *cobra.Command, name string, options inspect.Options) (*inspect.Report, error) {
	input := cmd.InOrStdin()
	if name == "-" {
		name = "standard input"
	} else {
		file, err := os.Open(name)
		if err != nil {
			return nil, cli.Usagef("%w", err)
		}
		defer file.Close()
		input = file
		if info, err := file.Stat(); err == nil && info.Size() > 64<<20 && options.Listing == nil {
			bar := cli.Progress(cmd.ErrOrStderr(), "reading", info.Size())
			defer bar.Finish() //nolint:errcheck // only the display can fail
			input = io.TeeReader(file, bar)
		}
	}
	report, err := inspect.Run(cmd.Context(), input, options)
	badInput := report == nil || errors.Is(err, capture.ErrCutOff) || errors.Is(err, capture.ErrDamaged)
	if badInput {
		err = cli.Usagef("%s: %w", name, err)
	}
	return report, err
}

func printInspection(cmd *cobra.Command, out *bufio.Writer, report *inspect.Report, asJSON bool) error {
	var err error
	if asJSON {
		err = cli.PrintJSON(out, report)
	} else {
		err = report.WriteText(out)
	}
	if err == nil {
		err = out.Flush()
	}
	for _, note := range report.Notes() {
		cmd.PrintErrln("note:", note)
	}
	return err
}
