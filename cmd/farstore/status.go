package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/store/status"
	"github.com/farwire/farwire/internal/tool/cli"
)

func newStatusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show the cluster's health, nodes, volumes and space",
		Long: `Show the cluster's health, nodes, volumes and space. Any health but healthy comes
with its reasons. The exit status is 1 if the cluster is unavailable.

Live, snapshot and garbage bytes are for one copy, as of each volume's last
checkpoint. A volume makes one a few seconds after its last write.`,
		Args: cobra.NoArgs,
	}
	asJSON := cli.JSONFlag(cmd.Flags())
	flags := addClientFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		var s status.Cluster
		c, err := flags.connect(cmd)
		if _, unreachable := errors.AsType[unreachableError](err); unreachable {
			s = status.Unreachable(err)
		} else if err != nil {
			return err
		} else {
			defer c.close()
			s = status.Ask(cmd.Context(), c.Pool)
		}
		if err := cmd.Context().Err(); err != nil {
			return err
		}
		if *asJSON {
			err = cli.PrintJSON(cmd.OutOrStdout(), s)
		} else {
			err = printStatus(newTable(cmd.OutOrStdout()), s)
		}
		if err == nil && s.Health == status.Unavailable {
			err = fmt.Errorf("the cluster is unavailable: %s", s.Reasons[0])
		}
		return err
	}
	return cmd
}

func printStatus(t *table, s status.Cluster) error {
	t.row("Health:", s.Health)
	for _, reason := range s.Reasons {
		t.row("Reason:", reason)
	}
	for _, warning := range s.Warnings {
		t.row("Warning:", warning)
	}
	if s.ID != "" {
		printSummary(t, s)
		t.row()
		printNodes(t, s)
		t.row()
		printVolumes(t, s)
	}
	return t.Flush()
}

type table struct{ *tabwriter.Writer }

func newTable(w io.Writer) *table { return &table{tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)} }

func (t *table) row(cells ...any) {
	texts := make([]string, len(cells))
	for i, cell := range cells {
		texts[i] = strings.Join(strings.Fields(cli.Printable(fmt.Sprint(cell))), " ")
	}
	fmt.Fprintln(t, strings.TrimRight(strings.Join(texts, "\t"), "\t"))
}

func size(n int64) string { return humanize.IBytes(uint64(n)) }

func printSummary(t *table, s status.Cluster) {
	t.row("Space:", fmt.Sprintf("%s live, %s for snapshots, %s garbage, in each copy", size(s.Live), size(s.Snapshot), size(s.Garbage)))
	t.row("Extents:", fmt.Sprintf("%d, of which %d short of copies and %d unavailable", s.Extents, s.DegradedExtents, s.UnavailableExtents))
	if s.RebuildingExtents > 0 {
		t.row("Rebuild:", fmt.Sprintf("%s left, in %d extents", size(s.RebuildBytesLeft), s.RebuildingExtents))
	}
}

func printNodes(t *table, s status.Cluster) {
	t.row("NODE", "STATE", "DOMAIN", "ADDRESS", "EXTENTS", "USED", "FREE", "NOTE")
	for _, n := range s.Nodes {
		notes := []string{n.Cause, n.ScrubFailure}
		if n.Full {
			notes = append(notes, "full.")
		}
		if n.MendedBlocks+n.LostBlocks > 0 {
			notes = append(notes, fmt.Sprintf("%d blocks mended, %d lost.", n.MendedBlocks, n.LostBlocks))
		}
		used, free := "-", "-"
		if n.TotalBytes > 0 {
			used, free = size(n.UsedBytes), size(n.FreeBytes)
		}
		t.row(n.Name, n.State, n.Domain, n.Address, n.Extents, used, free, cmp.Or(strings.TrimSpace(strings.Join(notes, " ")), "-"))
	}
}

func printVolumes(t *table, s status.Cluster) {
	t.row("VOLUME", "SIZE", "HEALTH", "COPIES", "LIVE", "SNAPSHOT", "GARBAGE", "ATTACHED TO")
	for _, v := range s.Volumes {
		t.row(v.Name, size(v.Size), v.Health, fmt.Sprintf("%d/%d", v.LeastCopies, v.Copies),
			size(v.Live), size(v.Snapshot), size(v.Garbage), cmp.Or(v.AttachedTo, "-"))
	}
}

func printSnapshots(t *table, s status.Cluster) {
	t.row("SNAPSHOT", "SIZE", "ALLOCATED", "CREATED")
	for _, snapshot := range s.Snapshots {
		t.row(snapshot.Name, size(snapshot.Size), size(snapshot.Allocated), snapshot.Created.Format(time.RFC3339))
	}
}
