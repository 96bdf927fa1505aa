package main

import (
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/schollz/progressbar/v3"

	"github.com/farwire/farwire/internal/estats"
	"github.com/farwire/farwire/internal/tool/cli"
	"github.com/farwire/farwire/internal/tool/perf"
)

func printResult(out io.Writer, r perf.Result) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintf(w, "Test\t%s of %s, --wait %s", r.Test, sizeText(r.Size), r.Wait)
	if !r.Latency && r.QPs > 0 {
		fmt.Fprintf(w, " --qps %d --depth %d --batch %d", r.QPs, r.Depth, r.Batch)
	}
	fmt.Fprintf(w, "\nPath\t%s\n", pathText(r))
	fmt.Fprintf(w, "Throughput\t%s (%s), %s\n", scaled(r.BytesPerSecond, "B/s"), scaled(8*r.BytesPerSecond, "bit/s"),
		scaled(r.MessagesPerSecond, "msg/s"))
	if r.RTTP50 > 0 {
		label := "Completion"
		if r.Latency {
			label = "Round trip"
		}
		fmt.Fprintf(w, "%s\t%.1f µs median, %.1f µs p99, %.1f µs longest\n", label, r.RTTP50, r.RTTP99, r.RTTMax)
	}
	fmt.Fprintf(w, "Messages\t%d in %.2f s, %d packets resent\n", r.Messages, r.Seconds, r.Retransmits)
	fmt.Fprintf(w, "Data\t%s\n", verifiedText(r.Verified))
	for _, f := range r.Detail.QP.Findings {
		fmt.Fprintf(w, "Diagnosis\t%s: %s\n", estats.Cause(f.Cause).Title(), f.Evidence)
	}
	return w.Flush()
}

func pathText(r perf.Result) string {
	text := r.Device
	if !strings.HasPrefix(r.Device, r.Mode) {
		text += fmt.Sprintf(", %s mode", r.Mode)
	}
	if r.MTU > 0 {
		text += fmt.Sprintf(", MTU %d", r.MTU)
	}
	if r.Encrypted {
		text += ", encrypted"
	}
	return text
}

func verifiedText(verified bool) string {
	if verified {
		return "every byte verified"
	}
	return "not compared (see --verify)"
}

func sizeText(size int64) string {
	text := cli.Size(size).String()
	if strings.HasSuffix(text, "iB") {
		return text[:len(text)-3] + " " + text[len(text)-3:]
	}
	return text + " B"
}

// scaled writes a figure with a decimal prefix.
func scaled(value float64, unit string) string {
	prefixes := []string{"", "k", "M", "G", "T"}
	for value >= 1000 && len(prefixes) > 1 {
		value, prefixes = value/1000, prefixes[1:]
	}
	return fmt.Sprintf("%.2f %s%s", value, prefixes[0], unit)
}

// perfProgress shows a bar on a terminal, and elsewhere a line now and then.
type perfProgress struct {
	out   io.Writer
	bar   *progressbar.ProgressBar
	ahead time.Duration // the length of the tests begun so far
}

const logProgressEvery = 5 // seconds

func newPerfProgress(out io.Writer, tests []perf.Test) *perfProgress {
	var total time.Duration
	for _, test := range tests {
		total += test.Duration
	}
	bar := cli.Progress(out, "", int64(total))
	progressbar.OptionThrottle(0)(bar) // updates are few, and each has two steps
	return &perfProgress{out: out, bar: bar}
}

// begin moves on to the next test, and returns its perf.Client.Progress.
func (p *perfProgress) begin(test perf.Test) func(time.Duration, uint64) {
	before, name := p.ahead, fmt.Sprintf("%s of %s", test.Op, sizeText(test.Size))
	p.ahead += test.Duration
	p.show(name, before)
	var calls int
	var lastElapsed time.Duration
	var lastMessages uint64
	return func(elapsed time.Duration, messages uint64) {
		rate := float64(messages-lastMessages) / (elapsed - lastElapsed).Seconds()
		calls, lastElapsed, lastMessages = calls+1, elapsed, messages
		text := fmt.Sprintf("%s: %s, %s", name, scaled(rate*float64(test.Size), "B/s"), scaled(rate, "msg/s"))
		p.show(text, before+min(elapsed, test.Duration-1))
		if !cli.IsTerminal(p.out) && calls%logProgressEvery == 0 {
			fmt.Fprintf(p.out, "%v of %v, %s\n", elapsed.Round(time.Second), test.Duration, text)
		}
	}
}

func (p *perfProgress) show(text string, done time.Duration) {
	p.bar.Describe(text)
	_ = p.bar.Set64(int64(done)) // a test does not fail with its display
}

func (p *perfProgress) finish() { _ = p.bar.Finish() }
