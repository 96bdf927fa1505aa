package main

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/secure"
	"github.com/farwire/farwire/internal/secure/keyfile"
	"github.com/farwire/farwire/internal/tool/cli"
)

const keyFix = "make a key with 'farwire keygen' and give it to every farstore process with --key-file"

// key returns nil if there is none.
func (f *networkFlags) key() (*secure.Key, error) {
	if f.KeyFile == "" {
		return nil, nil
	}
	key, err := keyfile.Read(f.KeyFile)
	if err != nil {
		return nil, cli.Usagef("%w", err)
	}
	return key, nil
}

// checkListen refuses to let other hosts reach a node that has no key.
func (f *networkFlags) checkListen(ctx context.Context, insecure cli.Insecure, flag, address string) error {
	if f.KeyFile != "" {
		return nil
	}
	return insecure.CheckListen(ctx, flag, address, keyFix)
}

// checkDevice is checkListen for a device that does not follow the listener's address.
func (f *networkFlags) checkDevice(ctx context.Context, insecure cli.Insecure) error {
	if f.KeyFile != "" || f.transport == "tcp" {
		return nil
	}
	return insecure.CheckDevice(ctx, f.Device, keyFix, keyFix)
}

func newRekeyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "rekey --key-file FILE",
		Short: "Add, change or remove the key that nodes must have",
		Long: `Have the cluster admit only nodes with the key in FILE. Stop every node and writer
first, and start them with the new key afterwards. The old key is not needed, and
no stored data changes.`,
		Args: cobra.NoArgs,
	}
	flags := addClientFlags(cmd)
	none := cmd.Flags().Bool("none", false, "admit only nodes that have no key")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *none == (flags.network.KeyFile != "") {
			return cli.Usagef("give either --key-file FILE (or FARWIRE_KEY_FILE) or --none")
		}
		key, err := flags.network.key()
		if err != nil {
			return err
		}
		c, err := flags.connect(cmd)
		if err != nil {
			return err
		}
		defer c.close()
		if err := c.DB.AwaitNoNodes(cmd.Context()); err != nil {
			return err
		}
		return c.DB.SetKey(cmd.Context(), key)
	}
	return cmd
}
