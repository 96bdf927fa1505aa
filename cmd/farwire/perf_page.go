package main

import (
	"bytes"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/farwire/farwire/internal/estats"
	"github.com/farwire/farwire/internal/tool/cli"
	"github.com/farwire/farwire/internal/tool/perf"
	"github.com/farwire/farwire/internal/tool/report"
)

// checkReportPath finds a bad path before a long test, and leaves an old report alone.
func checkReportPath(path string) error {
	if info, err := os.Stat(path); err == nil {
		if info.IsDir() {
			return cli.Usagef("--report is %q, a folder; name a file, as in report.html", path)
		}
		return nil
	}
	trial, err := os.CreateTemp(filepath.Dir(path), ".farwire")
	if err != nil {
		return cli.Usagef("--report is %q, and no file can be made in %s; choose another folder", path, filepath.Dir(path))
	}
	trial.Close()
	return os.Remove(trial.Name())
}

// sweepTests returns the tests that show how figures change with the size of a message.
func sweepTests() (tests []perf.Test) {
	for _, kind := range []perf.Test{{Op: perf.Write}, {Op: perf.TCP}, {Op: perf.Send, Latency: true}, {Op: perf.TCP, Latency: true}} {
		for kind.Size = 64; kind.Size <= 1<<20; kind.Size *= 4 {
			tests = append(tests, kind)
		}
	}
	return tests
}

func (o *perfOptions) writeReport(results, sweep []perf.Result) error {
	if o.report == "" {
		return nil
	}
	peer := "a child process on loopback"
	if o.connect != "" {
		peer = o.connect
	}
	page := report.Page{
		Title: "farwire perf",
		Intro: fmt.Sprintf("Measured on %s, from %s/%s with %d cores, against %s. Path: %s. Data: %s.",
			time.Now().Format("2 January 2006 at 15:04 MST"), runtime.GOOS, runtime.GOARCH, runtime.NumCPU(), peer,
			pathText(results[0]), verifiedText(results[0].Verified)),
		Sections: []report.Section{{Heading: "Results", Tables: []report.Table{resultsTable(results)}, Plots: sweepPlots(sweep)}},
	}
	for _, r := range results {
		page.Sections = append(page.Sections, resultSection(r))
	}
	var html bytes.Buffer
	if err := page.Write(&html); err != nil {
		return err
	}
	return os.WriteFile(o.report, html.Bytes(), 0o666)
}

func testName(r perf.Result) string {
	name := fmt.Sprintf("%s of %s", r.Test, sizeText(r.Size))
	if r.Latency {
		name += ", one at a time"
	}
	return name + ", --wait " + r.Wait
}

func resultsTable(results []perf.Result) report.Table {
	table := report.Table{Header: []string{"Test", "Throughput", "Messages", "Median", "p99", "Longest", "Resent"}}
	micros := func(us float64) string { return timeText(time.Duration(us * 1e3)) }
	for _, r := range results {
		table.Rows = append(table.Rows, []string{
			testName(r), scaled(r.BytesPerSecond, "B/s"), scaled(r.MessagesPerSecond, "msg/s"),
			micros(r.RTTP50), micros(r.RTTP99), micros(r.RTTMax), countText(r.Retransmits),
		})
	}
	return table
}

func sweepPlots(sweep []perf.Result) []report.Plot {
	size := report.Axis{Label: "bytes in a message", Log: true, Format: func(v float64) string { return strings.Replace(scaled(v, ""), ".00", "", 1) }}
	plots := []report.Plot{
		{Title: "Throughput by size", X: size, Y: report.Axis{Label: "GB/s"}},
		{Title: "Median round trip by size", X: size, Y: report.Axis{Label: "µs", Log: true}},
	}
	for _, r := range sweep {
		plot, y := &plots[0], r.BytesPerSecond/1e9
		if r.Latency {
			plot, y = &plots[1], r.RTTP50
		}
		if !slices.ContainsFunc(plot.Lines, func(l report.Line) bool { return l.Name == string(r.Test) }) {
			plot.Lines = append(plot.Lines, report.Line{Name: string(r.Test)})
		}
		line := &plot.Lines[len(plot.Lines)-1]
		line.X, line.Y = append(line.X, float64(r.Size)), append(line.Y, y)
	}
	return plots
}

func resultSection(r perf.Result) report.Section {
	section := report.Section{Heading: testName(r), Plots: []report.Plot{throughputPlot(r), latencyPlot(r)}}
	for _, f := range r.Detail.QP.Findings {
		section.Warnings = append(section.Warnings, fmt.Sprintf("%s: %s. Fix: %s.", estats.Cause(f.Cause).Title(), f.Evidence, f.Fix))
	}
	stages := report.Table{Header: []string{"Stage of a sampled request", "Samples", "Median", "p99", "Longest"}}
	for _, l := range r.Detail.QP.Latencies {
		stages.Rows = append(stages.Rows, []string{
			fmt.Sprintf("%v: %s", l.Op, l.Stage), countText(l.Samples), estats.Brief(l.P50), estats.Brief(l.P99), estats.Brief(l.Max),
		})
	}
	section.Tables = []report.Table{stages}
	return section
}

func throughputPlot(r perf.Result) report.Plot {
	unit, perMessage := "GB/s", float64(r.Size)/1e9
	if r.Latency || r.Size < 1024 {
		unit, perMessage = "thousand messages/s", 1e-3
	}
	var line report.Line
	var last perf.Mark
	for _, mark := range r.Detail.Marks {
		rate := float64(mark.Messages-last.Messages) / (mark.At - last.At).Seconds()
		line.X, line.Y, last = append(line.X, mark.At.Seconds()), append(line.Y, rate*perMessage), mark
	}
	return report.Plot{Title: "Throughput over time", X: report.Axis{Label: "seconds"}, Y: report.Axis{Label: unit}, Lines: []report.Line{line}}
}

// latencyPlot stretches the tail: each step along it is ten times rarer.
func latencyPlot(r perf.Result) report.Plot {
	percentile := func(oneIn float64) string { return strconv.FormatFloat(100-100/oneIn, 'g', 8, 64) }
	plot := report.Plot{
		Title: "Time from post to completion", X: report.Axis{Label: "percentile", Log: true, Format: percentile},
		Y: report.Axis{Label: "µs", Log: true}, Lines: make([]report.Line, 1),
	}
	if r.Latency {
		plot.Title = "Round trip"
	}
	trips, line := r.Detail.Trips, &plot.Lines[0]
	for oneIn := 1.05; oneIn <= max(float64(trips.TotalCount()), 2); oneIn *= math.Pow(10, 0.05) {
		line.X, line.Y = append(line.X, oneIn), append(line.Y, float64(trips.ValueAtQuantile(100-100/oneIn))/1e3)
	}
	return plot
}
