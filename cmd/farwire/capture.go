package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/estats"
	"github.com/farwire/farwire/internal/estats/local"
	"github.com/farwire/farwire/internal/tool/capture"
	"github.com/farwire/farwire/internal/tool/cli"
)

func init() { register(newCaptureCommand) }

type captureOptions struct {
	count    uint64
	duration time.Duration
	snap     uint16
}

func newCaptureCommand() *cobra.Command {
	var o captureOptions
	cmd := &cobra.Command{
		Use:   "capture PID FILE",
		Short: "Capture a process's RoCE packets, without root",
		Long: `Capture writes the packets of one of your processes to a new pcapng file, or with
"-" to standard output, until it is interrupted or the process closes its devices.

The process never waits for the capture: packets that find no room are left out,
and counted. Unless the device has a key, the file holds remote keys and data.`,
		Example: `  farwire capture 4242 slow.pcapng --duration 2s
  farwire capture 4242 - --snap 128 | wireshark -k -i -`,
		Args: cobra.ExactArgs(2),
		RunE: o.run,
	}
	cmd.Flags().Uint64Var(&o.count, "count", 0, "stop after so many `packets`")
	cmd.Flags().DurationVar(&o.duration, "duration", 0, "stop after this long, as in 500ms or 10s")
	cmd.Flags().Uint16Var(&o.snap, "snap", 0, "keep only so many `bytes` of each packet, from its IP header on")
	return cmd
}

func (o *captureOptions) run(cmd *cobra.Command, args []string) error {
	pids, err := parsePIDs(args[:1])
	switch {
	case err != nil:
		return err
	case o.duration < 0:
		return cli.Usagef("--duration is %v; want one above zero, as in 10s", o.duration)
	case args[1] == "-" && cli.IsTerminal(cmd.OutOrStdout()):
		return cli.Usagef("a capture is not text; name a file, or pipe it to another program")
	}
	session, err := local.Capture(cmd.Context(), pids[0], answerTimeout)
	if err != nil {
		return err
	}
	defer session.Close()
	if args[1] == "-" {
		return o.copy(cmd, session, cmd.OutOrStdout())
	}
	file, err := os.OpenFile(args[1], os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if errors.Is(err, fs.ErrExist) {
		return cli.Usagef("%s exists; remove it, or choose another name", args[1])
	} else if err != nil {
		return err
	}
	return errors.Join(o.copy(cmd, session, file), file.Close())
}

func (o *captureOptions) copy(cmd *cobra.Command, session *local.Session, out io.Writer) error {
	stop := func() { _ = session.Stop(answerTimeout) } // if that fails, the session has ended
	defer context.AfterFunc(cmd.Context(), stop)()
	if o.duration > 0 {
		defer time.AfterFunc(o.duration, stop).Stop()
	}
	w, err := capture.NewWriter(out, int(o.snap))
	if err != nil {
		return err
	}
	cmd.PrintErrln("Capturing; Ctrl-C stops.")
	var p estats.Packet
	var written, missed uint64
	for err == nil && (o.count == 0 || written < o.count) {
		if session.Buffered() == 0 { // a reader at the end of a pipe is waiting
			if err := w.Flush(); err != nil {
				return err
			}
		}
		if err = estats.ReadPacket(session, &p); err == nil {
			written, missed, err = written+1, missed+uint64(p.Missed), w.Write(&p)
		}
	}
	fmt.Fprintf(cmd.ErrOrStderr(), "%d packets captured, and %d between them left out.\n", written, missed)
	if local.Ended(err) {
		err = nil
	}
	return errors.Join(err, w.Flush())
}
