package main

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/tool/cli"
	"github.com/farwire/farwire/internal/tool/perf"
)

var tourStops = []struct {
	name string
	test perf.Test
}{
	{"Write, 1 MiB", perf.Test{Op: perf.Write, Size: 1 << 20}},
	{"Read, 1 MiB", perf.Test{Op: perf.Read, Size: 1 << 20}},
	{"Write, 64 B", perf.Test{Op: perf.Write, Size: 64}},
	{"Send round trip, 64 B, polling", perf.Test{Op: perf.Send, Size: 64, Latency: true}},
	{"Send round trip, 64 B, CQ.Wait", perf.Test{Op: perf.Send, Size: 64, Latency: true, Block: true}},
	{"Fetch-and-add round trip, polling", perf.Test{Op: perf.Atomic, Size: 8, Latency: true}},
}

// tourOverTCP is what the stops are compared with, by size and latency.
var tourOverTCP = []perf.Test{
	{Op: perf.TCP, Size: 1 << 20}, {Op: perf.TCP, Size: 64}, {Op: perf.TCP, Size: 64, Latency: true},
}

// tour runs each stop with the duration, checking and MTU of settings.
func (o *perfOptions) tour(cmd *cobra.Command, settings perf.Test) error {
	var tests []perf.Test
	for _, stop := range tourStops {
		tests = append(tests, stop.test)
	}
	tests = append(tests, tourOverTCP...)
	toured := len(tests)
	if o.report != "" {
		tests = append(tests, sweepTests()...)
	}
	for i := range tests {
		tests[i].Duration, tests[i].Verify, tests[i].MTU = settings.Duration, settings.Verify, settings.MTU
		if i >= toured {
			tests[i].Duration = max(settings.Duration/2, time.Millisecond)
		}
	}
	results, err := o.runTests(cmd, tests...)
	if err != nil {
		return err
	}
	results, sweep := results[:toured], results[toured:]
	if *o.asJSON {
		err = cli.PrintJSON(cmd.OutOrStdout(), map[string]any{"results": results})
	} else {
		err = printTour(cmd.OutOrStdout(), results[:len(tourStops)], results[len(tourStops):])
	}
	return errors.Join(err, o.writeReport(results, sweep))
}

func printTour(out io.Writer, ours, tcp []perf.Result) error {
	w := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	fmt.Fprintf(w, "RDMA between two processes on %s\n\n\tFarwire\tGo TCP\n", pathText(ours[0]))
	var retransmits uint64
	for i, r := range ours {
		beside := "-"
		if at := slices.IndexFunc(tcp, func(t perf.Result) bool { return t.Size == r.Size && t.Latency == r.Latency }); at >= 0 {
			beside = headline(tcp[at])
		}
		fmt.Fprintf(w, "%s\t%s\t%s\n", tourStops[i].name, headline(r), beside)
		retransmits += r.Retransmits
	}
	fmt.Fprintf(w, "\nData: %s. Packets resent: %d. TCP blocks, and makes one write for each message.\n",
		verifiedText(ours[0].Verified), retransmits)
	return w.Flush()
}

func headline(r perf.Result) string {
	switch {
	case r.Latency:
		return fmt.Sprintf("%.1f µs", r.RTTP50)
	case r.Size < 1024:
		return scaled(r.MessagesPerSecond, "msg/s")
	}
	return scaled(r.BytesPerSecond, "B/s")
}
