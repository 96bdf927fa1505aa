package inspect

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"
)

// maxRows bounds each list in the text; the JSON has the rest.
const maxRows = 30

// WriteText writes the report for people to read.
func (r *Report) WriteText(out io.Writer) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	r.writeTotals(w)

	names := slices.Sorted(maps.Keys(r.Opcodes))
	slices.SortStableFunc(names, func(a, b string) int { return r.Opcodes[b] - r.Opcodes[a] })
	writeTable(w, "OPCODE\tPACKETS", names, func(name string) string { return fmt.Sprintf("%s\t%d", name, r.Opcodes[name]) })

	qps := slices.Clone(r.QPs)
	slices.SortStableFunc(qps, func(a, b *QP) int { return cmp.Or(b.troubles()-a.troubles(), b.Packets-a.Packets) })
	writeTable(w, "FROM\tTO\tQP\tPACKETS\tBYTES\tRESENT\tGAPS\tSEQ NAK\tRNR NAK\tERR NAK\tCNP\tECN", qps, func(q *QP) string {
		return fmt.Sprintf("%s\t%s\t%#x\t%d\t%d\t%d\t%d\t%d\t%d\t%d\t%d\t%d", q.Source, q.Destination, q.QPN,
			q.Packets, q.PayloadBytes, q.Retransmits, q.Gaps, q.SequenceNaks, q.RNRNaks, q.ErrorNaks, q.CNPs, q.ECNMarks)
	})
	writeTable(w, "PAUSES FROM\tPAUSES BY CLASS\tRESUMES BY CLASS", r.PauseSources, func(s *PauseSource) string {
		return fmt.Sprintf("%s\t%v\t%v", s.Source, s.Pauses, s.Resumes)
	})
	event := func(e Event) string { return fmt.Sprintf("%d\t%s\t%s\t%s", e.Frame, e.Source, e.Destination, e.Text) }
	writeTable(w, "FRAME\tFROM\tTO\tCONNECTION MANAGER", r.CM, event)
	writeTable(w, "FRAME\tFROM\tTO\tPROBLEM", r.Problems, event)
	return w.Flush()
}

func (r *Report) writeTotals(w io.Writer) {
	fmt.Fprintf(w, "Frames\t%d in %.6f s, %d of them other traffic\n", r.Frames, r.Seconds, r.OtherFrames)
	fmt.Fprintf(w, "Packets\t%d%s, %d malformed\n", r.Packets, breakdown(r.Framings), r.Malformed)
	fmt.Fprintf(w, "ICRC\t%d ok, %d bad, %d unchecked\n", r.ICRCOK, r.ICRCBad, r.ICRCUnchecked)
	fmt.Fprintf(w, "Resent\t%d\n", r.Retransmits)
	fmt.Fprintf(w, "NAKs\t%d sequence, %d receiver not ready, %d error\n", r.SequenceNaks, r.RNRNaks, r.ErrorNaks)
	fmt.Fprintf(w, "Congestion\t%d ECN marks, %d CNPs, %d pause frames\n", r.ECNMarks, r.CNPs, r.PauseFrames)
	if len(r.VLANs) > 0 {
		fmt.Fprintf(w, "VLANs\t%d%s\n", len(r.VLANs), breakdown(r.VLANs))
	}
}

func breakdown[K cmp.Ordered](counts map[K]int) string {
	if len(counts) == 0 {
		return ""
	}
	var parts []string
	for _, key := range slices.Sorted(maps.Keys(counts)) {
		parts = append(parts, fmt.Sprintf("%v: %d", key, counts[key]))
	}
	return " (" + strings.Join(parts, ", ") + ")"
}

func writeTable[Row any](w io.Writer, heading string, rows []Row, format func(Row) string) {
	if len(rows) == 0 {
		return
	}
	fmt.Fprintf(w, "\n%s\n", heading)
	for _, row := range rows[:min(len(rows), maxRows)] {
		fmt.Fprintln(w, format(row))
	}
	if len(rows) > maxRows {
		fmt.Fprintln(w, "... and more: see --json or --packets")
	}
}

// Notes returns what the reader should know before trusting the counts.
func (r *Report) Notes() (notes []string) {
	add := func(when bool, format string, args ...any) {
		if when {
			notes = append(notes, fmt.Sprintf(format, args...))
		}
	}
	add(r.ShortFrames > 0 && (r.ICRCUnchecked > 0 || r.Packets == 0),
		"the snap length cut %d frames short, so their ICRCs cannot be checked; capture with 'tcpdump -s 0'", r.ShortFrames)
	add(len(r.UnknownLinks) > 0,
		"skipped frames of unknown link types%s; Ethernet, Linux cooked and raw IP are read", breakdown(r.UnknownLinks))
	add(r.Packets+r.PauseFrames == 0 && r.Frames > 0 && len(r.UnknownLinks) == 0,
		"no RoCE found; name its UDP port with --port, and note that RDMA NICs hide their traffic from an ordinary capture")
	add(r.ICRCRxeFlush > 0,
		"%d of the bad ICRCs are on Flush requests, computed as Linux Soft-RoCE does; the packets are intact", r.ICRCRxeFlush)
	add(r.UnlistedPackets > 0,
		"only the first %d QPs are followed; %d packets went to others", maxFlows, r.UnlistedPackets)
	return notes
}
