package main

import (
	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/tool/cli"
)

func newAttachCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "attach VOLUME[@SNAPSHOT]...",
		Short: "Serve volumes by NBD",
		Long: `Become the writer of each VOLUME, and serve it and its snapshots by NBD until
stopped. Run this on the machine that uses the disks. Each URI is printed when
it is ready, and the first is the default export.

A volume has one writer. If the last one was killed, this waits a few seconds
for its lease to end.

To serve NBD beyond loopback it needs TLS with --tls-ca, or --insecure.`,
		Example: `  farstore attach disk --nbd unix:/run/disk.sock --etcd http://10.0.0.1:2379`,
	}
	flags := addNBDFlags(cmd)
	all := cmd.Flags().Bool("all", false, "serve every other volume too, attaching it while a client uses it")
	cmd.Args = func(_ *cobra.Command, args []string) error {
		if len(args) == 0 && !*all {
			return cli.Usagef("name a volume, or give --all")
		}
		return nil
	}
	where := addClientFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if err := flags.check(cmd.Context()); err != nil {
			return err
		}
		c, err := where.connect(cmd)
		if err != nil {
			return err
		}
		defer c.close()
		l, err := flags.listen()
		if err != nil {
			return err
		}
		defer l.Close()
		return l.serve(cmd.Context(), cmd, c, args, *all)
	}
	return cmd
}
