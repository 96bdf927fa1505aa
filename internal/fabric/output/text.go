package output

import (
	"encoding/csv"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"

	"github.com/farwire/farwire/internal/fabric/units"
	"github.com/farwire/farwire/internal/tool/report"
)

func micros(us float64) string {
	if us == 0 {
		return "-"
	}
	return units.Time(us * float64(units.Microsecond)).String()
}

func decimal(v float64, suffix string) string {
	if v == 0 {
		return "-"
	}
	return fmt.Sprintf("%.2f%s", v, suffix)
}

// List joins the first few items, and counts the rest.
func List(items []string) string {
	const shown = 5
	if len(items) > shown+1 {
		return fmt.Sprintf("%s and %d more", strings.Join(items[:shown], ", "), len(items)-shown)
	}
	return strings.Join(items, ", ")
}

// comparison has a row for each run, and below it for each of its groups if it has several.
func (s *Summary) comparison() report.Table {
	t := report.Table{Header: []string{"run", "finished", "mean FCT", "p99 FCT", "max FCT", "mean slowdown", "p99 slowdown", "mean rate"}}
	if s.Jobs > 0 {
		t.Header = append(t.Header, "mean job", "p99 job")
	}
	t.Header = append(t.Header, "pauses", "drops", "resent", "peak queue")
	row := func(name string, f *Figures, rest ...any) {
		cells := []string{name, fmt.Sprintf("%d/%d", f.Finished, f.Flows), micros(f.MeanFCT), micros(f.P99FCT), micros(f.MaxFCT),
			decimal(f.MeanSlowdown, ""), decimal(f.P99Slowdown, ""), decimal(f.MeanGbps, "Gbps")}
		if s.Jobs > 0 {
			cells = append(cells, micros(f.MeanJob), micros(f.P99Job))
		}
		for _, cell := range rest {
			cells = append(cells, fmt.Sprint(cell))
		}
		t.Rows = append(t.Rows, cells)
	}
	for i := range s.Runs {
		r := &s.Runs[i]
		var peak units.Size
		if len(r.Queues) > 0 {
			peak = r.Queues[0].Peak
		}
		row(r.label, &r.Figures, r.Pauses, r.Drops, r.Retransmits, peak)
		for _, g := range r.Groups {
			if len(r.Groups) > 1 {
				row("- "+g.Name, &g.Figures, "", "", "", "")
			}
		}
	}
	return t
}

// sentences words the first so many items, and counts the rest.
func sentences[T any](items []T, most int, noun string, word func(T) string) []string {
	var lines []string
	for _, item := range items[:min(len(items), most)] {
		lines = append(lines, word(item))
	}
	if len(items) > most {
		lines = append(lines, fmt.Sprintf("%d more %s are listed in the JSON output.", len(items)-most, noun))
	}
	return lines
}

func (r *Run) flowName(i int) string {
	m := r.result.Model
	return fmt.Sprintf("flow %d (%s to %s)", i, m.Nodes[m.Flows[i].From].Name, m.Nodes[m.Flows[i].To].Name)
}

// failures says what stopped, with so many items of each kind.
func (r *Run) failures(most int) []string {
	return slices.Concat(
		sentences(r.Deadlocks, most, "deadlocks", func(d Deadlock) string {
			return fmt.Sprintf("Deadlock after %s: each of %s waits for the next.", micros(d.At), strings.Join(d.Cycle, ", "))
		}),
		sentences(r.Unfinished, 2*most, "unfinished flows", func(u Unfinished) string {
			return fmt.Sprintf("Unfinished: %s: %s.", r.flowName(u.Flow), u.Cause)
		}))
}

// causes explains the drops and pauses likewise.
func (r *Run) causes(most int) []string {
	lines := slices.Concat(
		sentences(r.Watchdogs, most, "watchdog actions", func(w Watchdog) string {
			return fmt.Sprintf("The watchdog emptied %s after %s.", w.Queue, micros(w.At))
		}),
		sentences(r.DropCauses, most, "causes of drops", func(d DropCause) string {
			return fmt.Sprintf("Dropped %d on %s: %s.", d.Packets, d.Link, d.Cause)
		}),
		sentences(r.Trees, most, "congestion trees", func(t Tree) string {
			line := fmt.Sprintf("Congestion tree at %s (%s) paused %s; pauses: %d.", t.Root, t.Cause, List(t.Queues), t.Pauses)
			var victims []string
			for _, i := range t.Victims {
				victims = append(victims, r.flowName(i))
			}
			if len(victims) > 0 {
				line += " Victims: " + List(victims) + "."
			}
			return line
		}))
	if r.PausesLost > 0 {
		lines = append(lines, fmt.Sprintf("Pause frames lost or discarded as corrupt: %d.", r.PausesLost))
	}
	if r.Trims > 0 {
		lines = append(lines, fmt.Sprintf("Packets trimmed by full queues: %d.", r.Trims))
	}
	if r.LinkRetries > 0 {
		lines = append(lines, fmt.Sprintf("Frames sent again by links: %d.", r.LinkRetries))
	}
	return lines
}

// Columns returns a table as aligned text.
func Columns(t report.Table) string {
	var out strings.Builder
	w := tabwriter.NewWriter(&out, 0, 0, 2, ' ', 0)
	for _, row := range append([][]string{t.Header}, t.Rows...) {
		fmt.Fprintln(w, strings.Join(row, "\t"))
	}
	w.Flush()
	return out.String()
}

// Text returns the runs side by side, and what went wrong in each. It holds the user's names as they are.
func (s *Summary) Text() string {
	const listed = 3
	var out strings.Builder
	if s.About != "" {
		out.WriteString(s.About + "\n\n")
	}
	out.WriteString(Columns(s.comparison()))
	for i := range s.Runs {
		r := &s.Runs[i]
		if lines := append(r.failures(listed), r.causes(listed)...); len(lines) > 0 {
			fmt.Fprintf(&out, "\n%s:\n  %s\n", r.label, strings.Join(lines, "\n  "))
		}
	}
	for _, note := range s.Notes {
		fmt.Fprintf(&out, "\nNote: %s.\n", note)
	}
	return out.String()
}

// cell keeps a spreadsheet from taking a name for a formula.
func cell(text string) string {
	if strings.IndexAny(text, "=+-@\t\r") == 0 {
		return "'" + text
	}
	return text
}

// WriteCSV writes a row for each flow of each run.
func (s *Summary) WriteCSV(w io.Writer) error {
	out := csv.NewWriter(w)
	number := func(v float64) string { return strconv.FormatFloat(thousandths(v), 'f', -1, 64) }
	// Error reports what any Write met.
	_ = out.Write([]string{"run", "seed", "flow", "group", "job", "from", "to", "priority", "bytes", "start_us", "fct_us", "ideal_us", "slowdown", "retransmits", "cause"})
	for _, run := range s.Runs {
		m := run.result.Model
		for i, got := range run.result.Flows {
			f := &m.Flows[i]
			var start, time, slowdown string
			if got.Started {
				start = number(got.Start.Micros())
			}
			if got.Finished {
				time, slowdown = number(got.Time.Micros()), number(got.Slowdown())
			}
			_ = out.Write([]string{
				cell(run.Name), fmt.Sprint(run.Seed), strconv.Itoa(i), cell(f.Group), strconv.Itoa(f.Job), cell(m.Nodes[f.From].Name), cell(m.Nodes[f.To].Name),
				strconv.Itoa(f.Priority), fmt.Sprint(int64(f.Size)), start, time, number(got.Ideal.Micros()), slowdown, fmt.Sprint(got.Retransmits), cell(got.Cause),
			})
		}
	}
	out.Flush()
	return out.Error()
}
