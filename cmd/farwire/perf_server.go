package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"os/signal"
	"strings"

	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/link"
	"github.com/farwire/farwire/internal/tool/cli"
	"github.com/farwire/farwire/internal/tool/perf"
)

type perfServerFlags struct {
	listen string
	memory cli.Size
	child  bool
}

func addPerfServerFlags(cmd *cobra.Command) *perfServerFlags {
	f, flags := &perfServerFlags{memory: 1 << 30}, cmd.Flags()
	flags.StringVar(&f.listen, "listen", "", "serve tests at `HOST:PORT` until stopped")
	flags.Var(&f.memory, "max-memory", "with --listen, the most that all clients' tests may need together")
	flags.BoolVar(&f.child, "child", false, "print the address, log nothing, and stop when standard input ends")
	flags.Lookup("child").Hidden = true
	for _, clientFlag := range []string{"connect", "duration", "verify", "mtu", "report"} {
		cmd.MarkFlagsMutuallyExclusive("listen", clientFlag)
	}
	return f
}

func (f *perfServerFlags) serve(cmd *cobra.Command, o *perfOptions) error {
	device, err := o.perfDevice()
	if err = errors.Join(err, checkHostPort("listen", f.listen)); err != nil {
		return err
	}
	ctx, stop := context.WithCancel(cmd.Context())
	defer stop()
	server := perf.Server{Device: device, Memory: int64(f.memory), Logger: slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), nil))}
	address, err := server.Listen(ctx, f.listen)
	if err != nil {
		return blameSettings(err)
	}
	if f.child {
		server.Logger = slog.New(slog.DiscardHandler) // the parent reports what fails
		signal.Ignore(os.Interrupt)                   // Ctrl-C reaches both, and the parent must hear it first
		fmt.Fprintln(cmd.OutOrStdout(), address)
		go func() {
			defer stop()
			_, _ = io.Copy(io.Discard, cmd.InOrStdin()) // however it ends, the parent has gone
		}()
	}
	server.Logger.Info("listening", "address", address)
	return server.Serve(ctx)
}

// startChild starts this program as a server on loopback. The child outlives
// neither stop nor this process.
func (o *perfOptions) startChild(cmd *cobra.Command, device perf.Device) (address string, stop func(), err error) {
	self, err := os.Executable()
	if err != nil {
		return "", nil, err
	}
	name, listen := childDevice(device.Name)
	child := exec.Command(self, "perf", "--child", "--listen="+listen, "--max-memory="+cli.Size(perf.MaxMemory).String(),
		"--device="+name, "--mode="+o.device.Mode, "--key-file="+device.KeyFile)
	if o.cpuProfile != "" {
		child.Args = append(child.Args, "--cpu-profile="+o.cpuProfile+".child")
	}
	child.Stderr = cmd.ErrOrStderr()
	stdin, inErr := child.StdinPipe()
	stdout, outErr := child.StdoutPipe()
	if err := errors.Join(inErr, outErr); err != nil {
		return "", nil, err
	}
	if err := child.Start(); err != nil {
		return "", nil, fmt.Errorf("starting the other end: %w", err)
	}
	stop = func() { _, _ = stdin.Close(), child.Wait() } // it explains its own failures
	if _, err := fmt.Fscanln(stdout, &address); err != nil {
		stop()
		if status := child.ProcessState.ExitCode(); status > 0 {
			return "", nil, cli.Exit(status)
		}
		return "", nil, fmt.Errorf("the other end stopped at its start: %v", child.ProcessState)
	}
	return address, stop, nil
}

// childDevice returns the child's device and address. It shares the parent's
// options and IP version, but cannot share a UDP port.
func childDevice(parent string) (name, listen string) {
	named, listen := link.Named(parent), "127.0.0.1:0"
	if !named.UDP {
		return parent, listen
	}
	if strings.Count(named.Place, ":") > 1 {
		listen = "[::1]:0"
	}
	named.Place = ""
	return named.String(), listen
}
