// Farstore is replicated block storage over RDMA.
package main

import (
	"errors"
	"log/slog"

	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/store/disk"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/tool/cli"
)

func main() { cli.Main(newRoot()) }

func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use:   "farstore",
		Short: "Replicated block storage over RDMA",
		Long: `Farstore keeps virtual disks in three copies, and serves them by NBD.

Results go to standard output, and progress and logs to standard error. The exit
status is 0 when done, 1 on failure, and 2 for wrong usage or input.`,
		Example: `  farstore dev --dir cluster --volume disk:10GiB    a whole cluster on this machine
  qemu-img info nbd://127.0.0.1:10809/disk
  farstore status --dir cluster`,
	}
	root.AddCommand(newDevCommand(), newNodeCommand(), newAttachCommand(), newVolumeCommand(),
		newSnapshotCommand(), newStatusCommand(), newScrubCommand(), newRecoverCommand(), newRekeyCommand())
	blameInput(root)
	return root
}

// blameInput makes the errors that come of a bad argument usage errors.
func blameInput(cmd *cobra.Command) {
	if run := cmd.RunE; run != nil {
		cmd.RunE = func(cmd *cobra.Command, args []string) error {
			err := run(cmd, args)
			for _, kind := range []error{meta.ErrInvalid, meta.ErrNotFound, meta.ErrExists, meta.ErrWrongKey, disk.ErrRefused} {
				if errors.Is(err, kind) {
					return cli.Usagef("%w", err)
				}
			}
			return err
		}
	}
	for _, sub := range cmd.Commands() {
		blameInput(sub)
	}
}

func newLogger(cmd *cobra.Command) *slog.Logger {
	return slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), nil))
}
