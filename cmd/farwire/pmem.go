package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/tool/cli"
	"github.com/farwire/farwire/pmem"
	"github.com/farwire/farwire/verbs"
)

func init() { register(newPmemCommand) }

func newPmemCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "pmem",
		Short: "Serve a file as durable remote memory, and write or read it",
		Long: `Pmem serves a file, on persistent memory or any disk, as memory that clients write
directly and make durable in one round trip. A client that names several servers
keeps them as mirrors.`,
		Example: `  farwire pmem serve pool.img --size 1GiB --listen 127.0.0.1:7100
  echo hello | farwire pmem write 127.0.0.1:7100 --offset 4096
  farwire pmem read 127.0.0.1:7100 --offset 4096 --length 6`,
	}
	flags := &pmemFlags{device: cli.AddDeviceFlags(cmd, "")}
	cmd.PersistentFlags().Lookup("device").Usage = "`name` of the only device to use (default: the best that both ends have) [$FARWIRE_DEVICE]"
	cmd.PersistentFlags().BoolVarP(&flags.verbose, "verbose", "v", false, "log more, such as why each session ended")
	cmd.AddCommand(flags.newServeCommand(), flags.newWriteCommand(), flags.newReadCommand(), flags.newInfoCommand())
	return cmd
}

type pmemFlags struct {
	device  *cli.DeviceFlags
	verbose bool
	client  pmem.Config
}

func (f *pmemFlags) verbs(cmd *cobra.Command) (verbs.Config, error) {
	c, err := (&streamFlags{device: f.device, verbose: f.verbose}).config(cmd)
	return verbs.Config{Mode: c.Mode, KeyFile: c.KeyFile, Logger: c.Logger}, err
}

func (f *pmemFlags) newServeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "serve FILE --size N --listen HOST:PORT",
		Short: "Serve a file until stopped",
		Long: `Serve makes FILE if it is missing, reserves its blocks, and serves it on a TCP and
UDP port until stopped. To serve other hosts it needs --key-file, or --insecure,
with which whoever can reach that port can read and write the file.`,
		Args: cobra.ExactArgs(1),
	}
	var size cli.Size
	var config pmem.ServerConfig
	flags := cmd.Flags()
	flags.Var(&size, "size", "length of the file; one that exists must have it (default: its own)")
	listen := flags.String("listen", "", "`HOST:PORT` to serve on")
	flags.BoolVar(&config.WritesAreDurable, "writes-are-durable", false, "state that writes survive a power cut unaided, as on DAX with eADR")
	flags.DurationVar(&config.Verbs.Spin, "spin", 50*time.Microsecond, "how long to poll for the next request before sleeping")
	insecure := cli.InsecureFlag(flags)
	_ = cmd.MarkFlagRequired("listen") // fails only for a flag that is missing
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if flags.Changed("size") && size == 0 {
			return cli.Usagef("--size is 0; want at least 1")
		}
		settings, err := f.verbs(cmd)
		if err == nil && settings.KeyFile == "" {
			err = checkPmemReach(cmd.Context(), *insecure, *listen, f.device.Device)
		}
		if err != nil {
			return err
		}
		settings.Spin = cmp.Or(config.Verbs.Spin, -1)
		config.Device, config.Verbs = f.device.Device, settings
		found, missing := os.Stat(args[0])
		server, err := config.Listen(*listen, args[0], int64(size))
		if err != nil {
			return blameSettings(err)
		}
		if missing != nil || found.Size() == 0 {
			settings.Logger.Info("made a blank file; leave out --size to serve only one that exists", "file", args[0])
		}
		if server.Medium() == pmem.MediumMemory {
			settings.Logger.Warn("the file is in memory: it outlives this server, but not a restart of its host")
		}
		settings.Logger.Info("listening", "address", server.Addr(), "size", cli.Size(server.Size()), "medium", server.Medium())
		<-cmd.Context().Done()
		return server.Close()
	}
	return cmd
}

// checkPmemReach refuses a keyless server that other hosts could reach, by TCP or
// through its device.
func checkPmemReach(ctx context.Context, insecure cli.Insecure, listen, device string) error {
	const fix = "make a key with 'farwire keygen' and give it to the server and its clients with --key-file"
	if err := checkHostPort("listen", listen); err != nil {
		return err
	}
	if err := insecure.CheckListen(ctx, "--listen", listen, fix); err != nil {
		return err
	}
	return insecure.CheckDevice(ctx, device, fix, "use a roce: device, which can have a key")
}

// newClientCommand returns a command that dials its arguments, and then calls use.
func (f *pmemFlags) newClientCommand(access func() pmem.Access, use func(*cobra.Command, *pmem.Pool) error) *cobra.Command {
	cmd := &cobra.Command{Args: cobra.MinimumNArgs(1)}
	cmd.Flags().IntVar(&f.client.MinMirrors, "min-mirrors", 0, "go on with this many of the servers; starting takes more than half (default: all)")
	cmd.Flags().DurationVar(&f.client.Timeout, "timeout", 10*time.Second, "give up on a server that is silent for this long")
	cli.ChoiceFlag(cmd, (*string)(&f.client.Method), "method", "way to persist (default: the best on offer)",
		string(pmem.MethodFlush), string(pmem.MethodRead), string(pmem.MethodRequest))
	cmd.RunE = func(cmd *cobra.Command, addresses []string) (err error) {
		ctx, config := cmd.Context(), f.client
		config.Device, config.Access = f.device.Device, access()
		if config.Verbs, err = f.verbs(cmd); err != nil {
			return err
		}
		pool, err := config.Dial(ctx, addresses...)
		if err != nil {
			return blameSettings(err)
		}
		defer pool.Close() // all that matters is durable by then
		defer context.AfterFunc(ctx, func() { _ = pool.Close() })()
		if err := use(cmd, pool); err != nil {
			return cmp.Or(ctx.Err(), err)
		}
		return nil
	}
	return cmd
}

func readOnly() pmem.Access { return pmem.ReadOnly }

type pmemMirror struct {
	Address string      `json:"address"`
	Error   string      `json:"error,omitempty"`
	Device  string      `json:"device,omitempty"`
	Method  pmem.Method `json:"method,omitempty"`
	Medium  pmem.Medium `json:"medium,omitempty"`
}

func (f *pmemFlags) newInfoCommand() *cobra.Command {
	var asJSON *bool
	cmd := f.newClientCommand(readOnly, func(cmd *cobra.Command, pool *pmem.Pool) error {
		var mirrors []pmemMirror
		text := fmt.Sprintf("size %v\n", cli.Size(pool.Size()))
		for _, m := range pool.Mirrors() {
			mirror := pmemMirror{Address: m.Addr, Device: m.Device, Method: m.Method, Medium: m.Medium}
			line := fmt.Sprintf("%s: on %s, over %s persisted by %s", m.Addr, m.Medium, m.Device, m.Method)
			if m.Err != nil {
				mirror.Error, line = m.Err.Error(), m.Err.Error()
			}
			mirrors, text = append(mirrors, mirror), text+line+"\n"
		}
		if *asJSON {
			return cli.PrintJSON(cmd.OutOrStdout(), map[string]any{"size": pool.Size(), "mirrors": mirrors})
		}
		_, err := fmt.Fprint(cmd.OutOrStdout(), cli.Printable(text))
		return err
	})
	cmd.Use, cmd.Short = "info HOST:PORT...", "Show a pool's size, and each server's medium and way to persist"
	asJSON = cli.JSONFlag(cmd.Flags())
	return cmd
}
