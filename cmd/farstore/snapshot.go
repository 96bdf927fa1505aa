package main

import (
	"context"
	"errors"
	"strings"

	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/status"
	"github.com/farwire/farwire/internal/store/volume"
)

func newSnapshotCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "snapshot", Short: "Create, list and delete read-only snapshots"}
	create := &cobra.Command{
		Use:   "create VOLUME@NAME",
		Short: "Keep a volume as it is at this moment",
		Long: `Keep a volume as it is at this moment, whether or not it is attached. Nothing is
copied. The snapshot is served read-only under its full name.`,
		Args: cobra.RangeArgs(1, 2),
	}
	remove := &cobra.Command{Use: "delete VOLUME@NAME", Short: "Delete a snapshot that is not being served; its clones stay", Args: cobra.RangeArgs(1, 2)}
	cmd.AddCommand(
		clientCommand(create, func(cmd *cobra.Command, c *client, args []string) error {
			return volume.Snapshot(cmd.Context(), c.volumeConfig(), strings.Join(args, "@"))
		}),
		clientCommand(remove, func(cmd *cobra.Command, c *client, args []string) error {
			return deleteSnapshot(cmd.Context(), c, strings.Join(args, "@"))
		}),
		newListCommand("snapshots", func(s status.Cluster) any { return s.Snapshots }, printSnapshots))
	return cmd
}

// deleteSnapshot also collects the garbage of a volume that has no writer to do so.
func deleteSnapshot(ctx context.Context, c *client, name string) error {
	of, err := meta.SplitSnapshot(name)
	if err == nil {
		err = c.record(ctx, c.DB.DeleteSnapshot(ctx, name))
	}
	var owned bool
	c.DB.View(func(s *meta.State) { _, owned = s.Owners[s.Volumes[of].ID] })
	if err != nil || owned || status.Of(c.DB).Health == status.Unavailable {
		return err
	}
	v, err := volume.Attach(ctx, c.volumeConfig(), of)
	if err == nil {
		err = errors.Join(v.Collect(ctx), v.Close(ctx))
	}
	if err != nil {
		c.logger.Warn("the snapshot is deleted, but some of its space may wait for the volume's next attach", "cause", err)
	}
	return nil
}
