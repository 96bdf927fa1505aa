package main

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/status"
	"github.com/farwire/farwire/internal/tool/cli"
)

const defaultCopies = 3

func newVolumeCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "volume", Short: "Create, list, grow, clone and delete volumes"}
	cmd.AddCommand(newCreateCommand(), newGrowCommand(), newCloneCommand(),
		newListCommand("volumes", func(s status.Cluster) any { return s.Volumes }, printVolumes),
		clientCommand(&cobra.Command{Use: "delete NAME", Short: "Delete a volume that is not attached and has no snapshots", Args: cobra.ExactArgs(1)},
			func(cmd *cobra.Command, c *client, args []string) error {
				return c.record(cmd.Context(), c.DB.DeleteVolume(cmd.Context(), args[0]))
			}))
	return cmd
}

// nameAndSize takes NAME SIZE, or NAME:SIZE as `farstore dev` does.
func nameAndSize(args []string) (name string, size int64, err error) {
	name, text, found := strings.Cut(strings.Join(args, ":"), ":")
	if !found {
		return "", 0, cli.Usagef("give a name and a size, as in: disk 10GiB")
	}
	parsed, err := cli.ParseSize(text)
	if err != nil {
		return "", 0, cli.Usagef("size %q: %w", text, err)
	}
	return name, int64(parsed), nil
}

func newCreateCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "create NAME SIZE",
		Short:   "Make a volume of zeroes, which takes no space until written",
		Example: "  farstore volume create disk 10GiB",
		Args:    cobra.RangeArgs(1, 2),
	}
	copies := cmd.Flags().Int("copies", defaultCopies, "how many copies to keep")
	return clientCommand(cmd, func(cmd *cobra.Command, c *client, args []string) error {
		name, size, err := nameAndSize(args)
		if err == nil {
			err = c.record(cmd.Context(), c.DB.CreateVolume(cmd.Context(), name, size, *copies))
		}
		var domains int
		c.DB.View(func(s *meta.State) { domains = s.Domains(func(meta.Disk) bool { return true }) })
		if err == nil && domains < *copies {
			cmd.PrintErrf("Warning: %d copies need as many failure domains, and the cluster has %d. Add nodes.\n", *copies, domains)
		}
		return err
	})
}

func newGrowCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "grow NAME SIZE", Short: "Make a volume larger; clients see it when they reconnect", Args: cobra.RangeArgs(1, 2)}
	return clientCommand(cmd, func(cmd *cobra.Command, c *client, args []string) error {
		name, size, err := nameAndSize(args)
		if err != nil {
			return err
		}
		return c.record(cmd.Context(), c.DB.Grow(cmd.Context(), name, size))
	})
}

func newCloneCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "clone VOLUME@SNAPSHOT NAME", Short: "Make a volume from a snapshot, copying nothing", Args: cobra.ExactArgs(2)}
	return clientCommand(cmd, func(cmd *cobra.Command, c *client, args []string) error {
		if _, err := meta.SplitSnapshot(args[0]); err != nil {
			return fmt.Errorf("%w; make one with `farstore snapshot create`", err)
		}
		return c.record(cmd.Context(), c.DB.Clone(cmd.Context(), args[0], args[1]))
	})
}

func newListCommand(what string, list func(status.Cluster) any, print func(*table, status.Cluster)) *cobra.Command {
	cmd := &cobra.Command{Use: "list", Short: "List the " + what, Args: cobra.NoArgs}
	asJSON := cli.JSONFlag(cmd.Flags())
	return clientCommand(cmd, func(cmd *cobra.Command, c *client, _ []string) error {
		s := status.Of(c.DB)
		if *asJSON {
			return cli.PrintJSON(cmd.OutOrStdout(), map[string]any{what: list(s)})
		}
		t := newTable(cmd.OutOrStdout())
		print(t, s)
		return t.Flush()
	})
}
