package main

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/status"
	"github.com/farwire/farwire/internal/store/wait"
	"github.com/farwire/farwire/internal/tool/cli"
)

const scrubPoll = 250 * time.Millisecond

type scrubResult struct {
	Nodes  int   `json:"nodes"`
	Mended int64 `json:"mended_blocks"`
	Lost   int64 `json:"lost_blocks"`
}

func newScrubCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "scrub",
		Short: "Check every copy now, and mend what is damaged",
		Long: `Have every running node check all its data, and wait for them. Nodes also do this
by themselves. The exit status is 1 if some damage cannot be mended.`,
		Args: cobra.NoArgs,
	}
	asJSON := cli.JSONFlag(cmd.Flags())
	return clientCommand(cmd, func(cmd *cobra.Command, c *client, _ []string) error {
		result, err := scrub(cmd.Context(), c)
		if err != nil {
			return err
		}
		if *asJSON {
			err = cli.PrintJSON(cmd.OutOrStdout(), result)
		} else {
			_, err = fmt.Fprintf(cmd.OutOrStdout(), "Scrubbed %d nodes: %d blocks mended, %d lost.\n", result.Nodes, result.Mended, result.Lost)
		}
		if result.Lost > 0 {
			return cli.Exit(cli.StatusFailed)
		}
		return err
	})
}

func scrub(ctx context.Context, c *client) (result scrubResult, err error) {
	asked := map[string]int{}
	for _, n := range status.Ask(ctx, c.Pool).Nodes {
		if n.State != status.Up && n.State != status.Draining {
			continue
		}
		d, err := findDisk(c.DB, n.Disk)
		if err == nil {
			err = c.DB.ChangeDisk(ctx, d.ID, func(d *meta.Disk) { d.Scrubs++; asked[n.Disk] = d.Scrubs })
		}
		if err != nil {
			return result, err
		}
		result.Nodes, result.Mended = result.Nodes+1, result.Mended-n.MendedBlocks
	}
	for len(asked) > 0 && wait.For(ctx, scrubPoll) {
		for _, n := range status.Ask(ctx, c.Pool).Nodes {
			switch number, waiting := asked[n.Disk]; {
			case !waiting:
			case n.State == status.Down || n.State == status.Failed:
				return result, fmt.Errorf("node %s is %s, with its scrub unfinished", n.Name, n.State)
			case n.Scrubs >= number && n.ScrubFailure != "":
				return result, fmt.Errorf("node %s has damage that it cannot mend yet, and will go on trying: %s", n.Name, n.ScrubFailure)
			case n.Scrubs >= number:
				result.Mended, result.Lost = result.Mended+n.MendedBlocks, max(result.Lost, n.LostBlocks)
				delete(asked, n.Disk)
			}
		}
	}
	return result, ctx.Err()
}
