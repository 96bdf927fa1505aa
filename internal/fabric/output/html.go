package output

import (
	"cmp"
	"fmt"
	"io"
	"slices"

	"github.com/farwire/farwire/internal/fabric/sim"
	"github.com/farwire/farwire/internal/fabric/units"
	"github.com/farwire/farwire/internal/tool/report"
)

// WriteHTML writes the report. The runs must have recorded their series.
func (s *Summary) WriteHTML(w io.Writer) error {
	const listed = 10
	overview := report.Section{
		Heading: "Comparison", Tables: []report.Table{s.comparison()}, Plots: []report.Plot{s.slowdownPlot(50), s.slowdownPlot(99)},
		Text: []string{"FCT is a flow's completion time. Its slowdown is that time over what it would take alone on its path."},
	}
	for _, note := range s.Notes {
		overview.Text = append(overview.Text, "Note: "+note+".")
	}
	page := report.Page{Title: "Fabric simulation: " + s.Name, Intro: s.About, Sections: []report.Section{overview}}
	for i := range s.Runs {
		r := &s.Runs[i]
		queues := report.Table{Header: []string{"longest queues", "peak", "ECN marks", "paused for"}}
		for _, q := range r.Queues[:min(len(r.Queues), listed/2)] {
			queues.Rows = append(queues.Rows, []string{q.Name, q.Peak.String(), fmt.Sprint(q.Marks), micros(q.Paused)})
		}
		page.Sections = append(page.Sections, report.Section{
			Heading: r.label, Warnings: r.failures(listed), Text: r.causes(listed), Tables: []report.Table{queues}, Plots: timePlots(r.result),
		})
	}
	return page.Write(w)
}

// slowdownPlot cuts each run's flows into groups by size, as the HPCC paper does.
func (s *Summary) slowdownPlot(percent int) report.Plot {
	const groups = 20
	plot := report.Plot{
		Title: fmt.Sprintf("Slowdown by size, p%d", percent), Y: report.Axis{Label: "slowdown"},
		X: report.Axis{Label: "flow size", Log: true, Format: func(v float64) string { return units.Size(v + 0.5).String() }},
	}
	for _, run := range s.Runs {
		r, line := run.result, report.Line{Name: run.label}
		var order []int
		for i := range r.Flows {
			if r.Flows[i].Finished {
				order = append(order, i)
			}
		}
		slices.SortFunc(order, func(a, b int) int { return cmp.Compare(r.Model.Flows[a].Size, r.Model.Flows[b].Size) })
		var slowdowns []float64
		for at, i := range order {
			size := r.Model.Flows[i].Size
			slowdowns = append(slowdowns, r.Flows[i].Slowdown())
			if at == len(order)-1 || len(slowdowns) >= len(order)/groups && r.Model.Flows[order[at+1]].Size > size {
				slices.Sort(slowdowns)
				line.X, line.Y, slowdowns = append(line.X, float64(size)), append(line.Y, percentile(slowdowns, percent)), nil
			}
		}
		plot.Lines = append(plot.Lines, line)
	}
	return plot
}

func timePlots(r *sim.Result) []report.Plot {
	series := &r.Series
	times := make([]float64, len(series.Paused))
	for i := range times {
		times[i] = float64(units.Time(i) * series.Interval)
	}
	plot := func(title, unit string, scale float64, lines ...sim.Line) report.Plot {
		p := report.Plot{Title: title, Y: report.Axis{Label: unit}, X: report.Axis{Label: "time", Format: func(v float64) string { return units.Time(v).String() }}}
		for _, l := range lines {
			values := make([]float64, len(l.Values))
			for i, v := range l.Values {
				values[i] = v / scale
			}
			p.Lines = append(p.Lines, report.Line{Name: l.Name, X: times, Y: values})
		}
		return p
	}
	plots := []report.Plot{
		plot("Longest queues", "KB", float64(units.KB), series.Queues...),
		plot("Arrival rates of the largest flows", "Gbps", float64(units.Gbps), series.Rates...),
	}
	if r.Pauses > 0 {
		plots = append(plots, plot("Pauses", "queues paused", 1, sim.Line{Values: series.Paused}))
	}
	return plots
}
