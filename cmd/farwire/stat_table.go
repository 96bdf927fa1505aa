package main

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/farwire/farwire/internal/estats"
	"github.com/farwire/farwire/internal/tool/cli"
)

// qpKey names a QP from one look to the next.
type qpKey struct {
	pid, device int
	number      uint32
}

// A qpRow is a QP, and what it was some seconds before.
type qpRow struct {
	*estats.QP
	key             qpKey
	program, device string
	before          *estats.QP // nil if it is new
	seconds         float64
}

// rows returns the QPs that are listed, those in trouble first, and how many there are in all.
func (l look) rows() (rows []qpRow, total int) {
	for _, p := range l.now {
		earlier, seconds := map[qpKey]*estats.QP{}, 0.0
		if old := findProcess(l.before, p.PID); old != nil {
			seconds = p.Time.Sub(old.Time).Seconds()
			for i, qp := range old.QPs {
				earlier[qpKey{p.PID, qp.Device, qp.Number}] = &old.QPs[i]
			}
		}
		names := map[int]string{}
		for _, d := range p.Devices {
			names[d.ID], _, _ = strings.Cut(d.Name, "//")
			for _, n := range d.States {
				total += n
			}
		}
		for i, qp := range p.QPs {
			key := qpKey{p.PID, qp.Device, qp.Number}
			rows = append(rows, qpRow{&p.QPs[i], key, p.Program, names[qp.Device], earlier[key], seconds})
		}
	}
	slices.SortStableFunc(rows, func(a, b qpRow) int { return cmp.Compare(a.rank(), b.rank()) })
	return rows, total
}

func (r qpRow) troubled() bool { return len(r.Findings) > 0 || r.Error != "" }

func (r qpRow) rank() int {
	switch {
	case r.troubled():
		return 0
	case r.rate("requests")+r.rate("receives")+r.rate("packets_received") > 0:
		return 1
	}
	return 2
}

// rate is that of the first of the counters that the QP has.
func (r qpRow) rate(counters ...string) float64 {
	for _, name := range counters {
		if n := r.Counters[name]; n > 0 && r.before != nil && r.seconds > 0 {
			return float64(n-min(n, r.before.Counters[name])) / r.seconds
		}
	}
	return 0
}

// p99 is that of the slowest kind of request between the two looks.
func (r qpRow) p99() (worst time.Duration) {
	for _, l := range r.Latencies {
		if l.Stage != "total" || r.before == nil {
			continue
		}
		if i := slices.IndexFunc(r.before.Latencies, func(old estats.Latency) bool {
			return old.Op == l.Op && old.Status == l.Status && old.Stage == l.Stage
		}); i >= 0 {
			l = l.Since(r.before.Latencies[i])
		}
		worst = max(worst, l.P99)
	}
	return worst
}

func (r qpRow) diagnosis() string {
	var titles []string
	if r.Error != "" {
		titles = append(titles, "ended")
	}
	for _, f := range r.Findings {
		titles = append(titles, f.Cause.Title())
	}
	return strings.Join(titles, ", ")
}

func (r qpRow) peer() string {
	if !r.Peer.IsValid() {
		return ""
	}
	return r.Peer.String()
}

func rateText(value float64, unit string) string {
	if value == 0 {
		return ""
	}
	return strings.TrimSpace(scaled(value, unit))
}

func timeText(d time.Duration) string {
	if d == 0 {
		return ""
	}
	return estats.Brief(d)
}

// qpColumns that are more dispensable go first from a narrow terminal.
var qpColumns = []struct {
	title       string
	dispensable int
	cell        func(qpRow) string
}{
	{"PID", 0, func(r qpRow) string { return strconv.Itoa(r.key.pid) }},
	{"PROGRAM", 1, func(r qpRow) string { return fmt.Sprintf("%.16s", r.program) }},
	{"DEVICE", 9, func(r qpRow) string { return r.device }},
	{"QPN", 5, func(r qpRow) string { return fmt.Sprintf("%#x", r.Number) }},
	{"STATE", 10, func(r qpRow) string { return r.State }},
	{"MODE", 11, func(r qpRow) string { return r.Mode }},
	{"PEER", 4, qpRow.peer},
	{"OUT", 0, func(r qpRow) string { return rateText(r.rate("bytes_sent", "request_bytes"), "B/s") }},
	{"IN", 2, func(r qpRow) string { return rateText(r.rate("bytes_received", "receive_bytes"), "B/s") }},
	{"REQ/S", 7, func(r qpRow) string { return rateText(r.rate("requests"), "") }},
	{"P99", 3, func(r qpRow) string { return timeText(r.p99()) }},
	{"RTT", 6, func(r qpRow) string { return timeText(r.RoundTrip) }},
	{"RESENT/S", 8, func(r qpRow) string { return rateText(r.rate("retransmits"), "") }},
	{"DIAGNOSIS", 0, qpRow.diagnosis},
}

// qpTable returns a header and a line for each row, within a width unless that is zero.
func qpTable(rows []qpRow, width int) (lines []string) {
	for kept := len(qpColumns); len(rows) > 0; kept-- {
		cells := make([][]string, 1+len(rows))
		for _, column := range qpColumns {
			if column.dispensable > kept {
				continue
			}
			cells[0] = append(cells[0], column.title)
			for i, r := range rows {
				cells[1+i] = append(cells[1+i], cmp.Or(column.cell(r), "-"))
			}
		}
		lines = align("", cells)
		if width == 0 || kept == 0 || !slices.ContainsFunc(lines, func(line string) bool { return utf8.RuneCountInString(line) > width }) {
			break
		}
	}
	return lines
}

// oneLine makes another process's text safe for a line of a terminal.
func oneLine(text string) string {
	return strings.NewReplacer("\n", " ", "\t", " ").Replace(cli.Printable(text))
}

func align(indent string, cells [][]string) (lines []string) {
	widths := make([]int, len(cells[0]))
	for _, row := range cells {
		for i, cell := range row {
			widths[i] = max(widths[i], utf8.RuneCountInString(cell))
		}
	}
	for _, row := range cells {
		line := indent
		for i, cell := range row {
			line += fmt.Sprintf("%-*s  ", widths[i], cell)
		}
		lines = append(lines, oneLine(strings.TrimRight(line, " ")))
	}
	return lines
}

// notes are lines of text, each safe for a terminal.
type notes []string

func (n *notes) addf(format string, args ...any) {
	*n = append(*n, oneLine(fmt.Sprintf(format, args...)))
}

// details explains the diagnosis and, if verbose, where the time goes.
func (r qpRow) details(verbose bool) (n notes) {
	n.addf("%s (%d), %s QP %#x%s", r.program, r.key.pid, r.Type, r.Number, r.pathText())
	if r.Error != "" {
		n.addf("  Ended: %s", r.Error)
	}
	for _, f := range r.Findings {
		n.addf("  Cause: %s: %s", f.Cause.Title(), f.Evidence)
		n.addf("  Fix: %s", f.Fix)
	}
	if !verbose {
		return n
	}
	if len(r.Latencies) > 0 {
		n = append(n, align("  ", stageCells(r.Latencies))...)
	}
	if len(r.Limited) > 0 {
		n.addf("  Held back by: %s", pairs(r.Limited, estats.Brief))
	}
	if len(r.Counters) > 0 {
		n.addf("  Counters: %s", pairs(r.Counters, countText))
	}
	return n
}

func (r qpRow) pathText() (text string) {
	if r.Peer.IsValid() {
		text = fmt.Sprintf(" to QP %#x at %v, MTU %d", r.PeerQPN, r.Peer, r.MTU)
	}
	if r.Window > 0 {
		text += fmt.Sprintf(", window %d KiB", r.Window>>10)
	}
	if r.Paths > 1 {
		text += fmt.Sprintf(", %d paths", r.Paths)
	}
	if r.Encrypted {
		text += ", encrypted"
	}
	return text
}

func stageCells(latencies []estats.Latency) [][]string {
	cells := [][]string{{"OPERATION", "STATUS", "STAGE", "SAMPLES", "P50", "P99", "MAX"}}
	for _, l := range latencies {
		cells = append(cells, []string{l.Op, l.Status, l.Stage, countText(l.Samples), estats.Brief(l.P50), estats.Brief(l.P99), estats.Brief(l.Max)})
	}
	return cells
}

func countText(n uint64) string { return strconv.FormatUint(n, 10) }

// pairs lists the values that are not zero, by name.
func pairs[V comparable](values map[string]V, format func(V) string) string {
	var zero V
	var list []string
	for _, name := range slices.Sorted(maps.Keys(values)) {
		if values[name] != zero {
			list = append(list, name+" "+format(values[name]))
		}
	}
	return strings.Join(list, ", ")
}

func (l look) streamTable(verbose bool) []string {
	cells := [][]string{{"PID", "STREAM", "PEER", "PATH", "SENT", "RECEIVED", "CREDIT STALLS", "FAILOVERS", "LAST PATH ERROR"}}
	total := 0
	for _, p := range l.now {
		for _, s := range p.Streams {
			if total++; total > statRows && !verbose {
				continue
			}
			n := s.Counters
			cells = append(cells, []string{
				strconv.Itoa(p.PID), s.Local, s.Remote, cmp.Or(s.Path, "none"),
				scaled(float64(n["bytes_sent"]), "B"), scaled(float64(n["bytes_received"]), "B"),
				countText(n["credit_stalls"]), countText(n["failovers"]), cmp.Or(s.PathError, "-"),
			})
		}
	}
	if total == 0 {
		return nil
	}
	lines := align("", cells)
	if more := total - len(cells) + 1; more > 0 {
		lines = append(lines, fmt.Sprintf("and %d more streams", more))
	}
	return lines
}

// routineCounters are those of devices that tell of no trouble.
var routineCounters = []string{
	"packets_", "bytes_", "frames_", "direct_operations", "doorbells", "regions_granted", "regions_mapped", "links_opened", "cm_sent", "cm_received",
	"port_xmit_data", "port_rcv_data", "port_xmit_packets", "port_rcv_packets", "unicast_", "sent_pkts", "rcvd_pkts", "rdma_", "rx_read", "rx_write",
}

func isRoutine(counter string, _ uint64) bool {
	return counter != "packets_lost" && slices.ContainsFunc(routineCounters, func(prefix string) bool { return strings.HasPrefix(counter, prefix) })
}

// processNotes tells what belongs to no QP that is listed.
func processNotes(p *estats.Process, verbose bool) (n notes) {
	if p.Error != "" {
		n.addf("%s (%d) gave no report: %s", p.Program, p.PID, p.Error)
	}
	for _, d := range p.Devices {
		counters, incidents := maps.Clone(d.Counters), d.Incidents
		if !verbose {
			maps.DeleteFunc(counters, isRoutine)
			incidents = incidents[max(len(incidents)-3, 0):]
		}
		counted := pairs(counters, countText)
		if len(d.States) == 0 || counted != "" || len(incidents) > 0 {
			n.addf("%s (%d), device %s%s", p.Program, p.PID, d.Name, map[bool]string{true: ", with no queue pairs"}[len(d.States) == 0])
		}
		if counted != "" {
			n.addf("  Counters: %s", counted)
		}
		for _, i := range incidents {
			n.addf("  %s QP %#x: %s", i.Time.Local().Format("15:04:05.000"), i.QP.Number, i.Reason)
			for _, event := range i.Events {
				if verbose {
					n.addf("    %s", event)
				}
			}
		}
	}
	return n
}
