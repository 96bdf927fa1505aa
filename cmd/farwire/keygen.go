package main

import (
	"errors"
	"io/fs"

	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/secure/keyfile"
	"github.com/farwire/farwire/internal/tool/cli"
)

func init() { register(newKeygenCommand) }

func newKeygenCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "keygen FILE",
		Short: "Make a shared key that authenticates and encrypts traffic",
		Long: `Write a new random key to FILE, readable only by you. An existing file is never
replaced.

Copy the file to every peer by a secure means, and name it with --key-file or
FARWIRE_KEY_FILE. A device with a key refuses every peer without it.`,
		Example: `  farwire keygen cluster.key
  farwire perf write --key-file cluster.key`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 1 {
				return errors.New("name one file to write, as in `farwire keygen cluster.key`")
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			switch err := keyfile.Create(args[0]); {
			case errors.Is(err, fs.ErrExist):
				return cli.Usagef("%s already exists, and peers may depend on it; remove it or choose another name", args[0])
			case errors.Is(err, fs.ErrNotExist):
				return cli.Usagef("%w; make the folder first", err)
			case err != nil:
				return err
			}
			cmd.PrintErrf("Wrote a new key to %s. Keep it secret, and copy it to every peer.\n", cli.Printable(args[0]))
			return nil
		},
	}
}
