package main

import (
	"fmt"
	"io"
	"net/netip"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/tool/cli"
	"github.com/farwire/farwire/verbs"
)

func init() { register(newDevicesCommand) }

func newDevicesCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "devices",
		Short: "List the devices that can be opened here",
		Long: `Devices lists this machine's devices, the default first. Pass a name to --device,
or put it in FARWIRE_DEVICE. To tie the RoCE device to one of its addresses, or to
another UDP port, write roce://ADDRESS or roce://ADDRESS:PORT.`,
		Args: cobra.NoArgs,
	}
	asJSON := cli.JSONFlag(cmd.Flags())
	verbose := cmd.Flags().BoolP("verbose", "v", false, "show each device's limits too")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *asJSON {
			return cli.PrintJSON(cmd.OutOrStdout(), devicesJSON(verbs.Devices()))
		}
		return printDevices(cmd.OutOrStdout(), verbs.Devices(), *verbose)
	}
	return cmd
}

type deviceLimit struct {
	name  string
	value any
}

func deviceLimits(l verbs.Limits) []deviceLimit {
	return []deviceLimit{
		{"max_qps", l.MaxQPs}, {"max_cqs", l.MaxCQs}, {"max_mrs", l.MaxMRs}, {"max_pds", l.MaxPDs},
		{"max_srqs", l.MaxSRQs}, {"max_mws", l.MaxMWs}, {"max_ahs", l.MaxAHs},
		{"max_sends", l.MaxSends}, {"max_recvs", l.MaxRecvs}, {"max_cq_entries", l.MaxCQEntries},
		{"max_send_spans", l.MaxSendSpans}, {"max_recv_spans", l.MaxRecvSpans}, {"max_inline", l.MaxInline},
		{"max_reads", l.MaxReads}, {"max_mtu", l.MaxMTU}, {"max_message", l.MaxMessage}, {"max_region", l.MaxRegion},
		{"uc", l.UC}, {"ud", l.UD}, {"atomics", l.Atomics},
	}
}

func devicesJSON(infos []verbs.Info) map[string]any {
	devices := []any{}
	for _, info := range infos {
		limits := map[string]any{}
		for _, limit := range deviceLimits(info.Limits) {
			limits[limit.name] = limit.value
		}
		devices = append(devices, map[string]any{
			"name": info.Name, "description": info.Description,
			"addresses": append([]netip.Addr{}, info.Addrs...), "limits": limits,
		})
	}
	return map[string]any{"devices": devices}
}

func printDevices(out io.Writer, infos []verbs.Info, verbose bool) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	for _, info := range infos {
		fmt.Fprintf(w, "%s\t%s\n", cli.Printable(info.Name), cli.Printable(info.Description))
		if len(info.Addrs) > 0 {
			fmt.Fprintf(w, "  addresses\t%s\n", cli.Printable(strings.Trim(fmt.Sprint(info.Addrs), "[]")))
		}
		if verbose {
			for _, limit := range deviceLimits(info.Limits) {
				fmt.Fprintf(w, "  %s\t%v\n", limit.name, limit.value)
			}
		}
	}
	return w.Flush()
}
