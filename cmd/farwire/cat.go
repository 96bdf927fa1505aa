package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"time"

	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/host/env"
	"github.com/farwire/farwire/internal/tool/cli"
	"github.com/farwire/farwire/stream"
)

func init() { register(newCatCommand) }

func newCatCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "cat [--listen] HOST:PORT",
		Short: "Copy standard input and output over a stream, like netcat",
		Long: `Cat joins standard input and output to a stream. The stream takes the best path
that both ends have, or the one that --device names, and uses TCP whenever that fails.

The end of input is passed on, and cat exits when both directions have ended.
If the stream is cut, the status is 1.`,
		Example: `  farwire cat --listen 10.0.0.2:7000 </dev/null >disk.img    # on one host
  farwire cat 10.0.0.2:7000 <disk.img                        # on another`,
		Args: cobra.ExactArgs(1),
	}
	flags := addStreamFlags(cmd)
	listen := cmd.Flags().BoolP("listen", "l", false, "wait at HOST:PORT for one peer")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		config, err := flags.config(cmd)
		if err = cmp.Or(err, checkStreamAddress(args[0])); err != nil {
			return err
		}
		var conn *stream.Conn
		if *listen {
			conn, err = acceptOne(cmd, config, args[0])
		} else {
			conn, err = config.Dial(cmd.Context(), args[0])
		}
		if err != nil {
			return blameSettings(err)
		}
		defer conn.Abort()
		defer context.AfterFunc(cmd.Context(), conn.Abort)()
		defer showProgress(cmd, conn)()
		err = relay(conn, cmd.InOrStdin(), cmd.OutOrStdout())
		logEnd(config.Logger, conn)
		if err != nil {
			return cmp.Or(cmd.Context().Err(), err)
		}
		return nil
	}
	return cmd
}

// streamFlags holds the flags of the commands that make streams.
type streamFlags struct {
	device     *cli.DeviceFlags
	window     cli.Size
	keepAlive  time.Duration
	noFallback bool
	verbose    bool
}

func addStreamFlags(cmd *cobra.Command) *streamFlags {
	f, flags := &streamFlags{device: cli.AddDeviceFlags(cmd, ""), window: 2 << 20}, cmd.Flags()
	cmd.PersistentFlags().Lookup("device").Usage = "`name` of the device to prefer, or tcp (default: the best) [$FARWIRE_DEVICE]"
	flags.BoolVar(&f.noFallback, "no-fallback", false, "never carry data by TCP")
	flags.Var(&f.window, "window", "the largest window, 64KiB to 16MiB; raise it at both ends of a long path")
	flags.DurationVar(&f.keepAlive, "keepalive", 30*time.Second, "fail when the peer's host has been silent for this long")
	flags.BoolVarP(&f.verbose, "verbose", "v", false, "log each attempt at a path, and each stream's totals")
	return f
}

func (f *streamFlags) config(cmd *cobra.Command) (stream.Config, error) {
	env.ForgetDevice() // the flags have taken their defaults from there, and must be able to clear them
	options := &slog.HandlerOptions{}
	if f.verbose {
		options.Level = slog.LevelDebug
	}
	config := stream.Config{
		KeyFile: f.device.KeyFile, NoFallback: f.noFallback, Window: int(f.window), KeepAlive: f.keepAlive,
		Logger: slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), options)),
	}
	if f.device.Device != "" {
		config.Devices = []string{f.device.Device}
	}
	return config, config.Mode.UnmarshalText([]byte(f.device.Mode))
}

func checkStreamAddress(address string) error {
	if checkHostPort("", address) != nil {
		return cli.Usagef("the address is %q; want HOST:PORT, as in 10.0.0.2:7000", address)
	}
	return nil
}

func acceptOne(cmd *cobra.Command, config stream.Config, address string) (*stream.Conn, error) {
	listener, err := config.Listen(address)
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	defer context.AfterFunc(cmd.Context(), func() { _ = listener.Close() })()
	config.Logger.Info("listening", "address", listener.Addr())
	conn, err := listener.AcceptStream()
	if err != nil {
		return nil, cmp.Or(cmd.Context().Err(), err)
	}
	return conn, nil
}

// relay copies both ways and closes conn. It does not wait for input that the
// peer no longer wants.
func relay(conn *stream.Conn, in io.Reader, out io.Writer) error {
	sent := sendAll(conn, in)
	_, err := conn.WriteTo(out)
	if err == nil {
		select {
		case <-sent.done:
		case <-conn.Done():
		}
	}
	if err = cmp.Or(sent.cause(), err); err != nil {
		return err
	}
	return conn.Close()
}

// sending is a copy to a stream that runs in the background.
type sending struct {
	done chan struct{}
	err  error
}

// sendAll copies in to conn and passes on its end. If in fails it aborts conn.
func sendAll(conn *stream.Conn, in io.Reader) *sending {
	s := &sending{done: make(chan struct{})}
	go func() {
		_, err := conn.ReadFrom(in)
		if err == nil {
			err = conn.CloseWrite()
		}
		s.err = err
		close(s.done)
		// A stream that has ended by itself may still hold data for its reader.
		if err != nil && !errors.Is(err, stream.ErrCut) {
			conn.Abort()
		}
	}()
	return s
}

// cause returns why the copy failed, or nil if it has not.
func (s *sending) cause() error {
	select {
	case <-s.done:
		return s.err
	default:
		return nil
	}
}

func logEnd(logger *slog.Logger, conn *stream.Conn) {
	s := conn.Stats()
	logger.Debug("ended", "peer", conn.RemoteAddr(), "path", s.Path, "encrypted", s.Encrypted, "sent", s.BytesSent,
		"received", s.BytesReceived, "sent_by_tcp", s.BytesByTCP, "failovers", s.Failovers, "returns", s.Returns)
}

// showProgress keeps a line on a terminal, for as long as no data shares it.
func showProgress(cmd *cobra.Command, conn *stream.Conn) (stop func()) {
	typing, _ := cmd.InOrStdin().(io.Writer)
	sharing := cli.IsTerminal(cmd.OutOrStdout())
	if !cli.IsTerminal(cmd.ErrOrStderr()) || sharing && cli.IsTerminal(typing) {
		return func() {}
	}
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		const period = 250 * time.Millisecond
		bar := cli.Progress(cmd.ErrOrStderr(), "", -1)
		var last uint64
		for ticks := time.Tick(period); ; {
			select {
			case <-ticks:
			case <-ctx.Done():
			}
			s := conn.Stats()
			if ctx.Err() != nil || sharing && s.BytesReceived > 0 {
				if last > 0 {
					_ = bar.Finish() // a copy does not fail with its display
				}
				return
			}
			if total := s.BytesSent + s.BytesReceived; total > 0 {
				bar.Describe(fmt.Sprintf("%s sent, %s received, %s by %s", scaled(float64(s.BytesSent), "B"),
					scaled(float64(s.BytesReceived), "B"), scaled(float64(total-last)/period.Seconds(), "B/s"), s.Path))
				last = total
			}
		}
	}()
	return func() { cancel(); <-done }
}
