package main

import (
	"context"
	"log/slog"
	"net"

	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/cli"
	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/stream"
	"github.com/farwire/farwire/verbs"
)

// The two ends have traffic classes of their own, so that a switch can keep a
// rebuild from holding up the volumes. These are DSCP 26 and 18.
const (
	frontClass = 26 << 2
	backClass  = 18 << 2
)

// backWindow lets a few appends be on their way, and bounds what many
// primaries can send to one replica at once.
const backWindow = 2 << 20

// networkFlags say how the store's own traffic travels.
type networkFlags struct {
	*cli.DeviceFlags
	transport string
}

func addNetworkFlags(cmd *cobra.Command) *networkFlags {
	f := &networkFlags{DeviceFlags: cli.AddDeviceFlags(cmd, ""), transport: "rdma"}
	cli.ChoiceFlag(cmd, &f.transport, "transport", "rdma takes the best path and falls back to TCP", "rdma", "tcp")
	return f
}

// args returns the flags for a child process.
func (f *networkFlags) args() []string {
	return []string{"--transport", f.transport, "--device", f.Device, "--mode", f.Mode, "--key-file", f.KeyFile}
}

// plainTCP reports whether package stream would only add to the cost.
func (f *networkFlags) plainTCP() bool { return f.transport == "tcp" && f.KeyFile == "" }

func (f *networkFlags) streamConfig(class uint8, logger *slog.Logger) (stream.Config, error) {
	// A node sleeps on its disks between messages, so spinning would gain nothing.
	c := stream.Config{KeyFile: f.KeyFile, TrafficClass: class, Window: backWindow, Spin: -1, Logger: logger}
	c.Mode = map[string]verbs.Mode{"standard": verbs.ModeStandard, "extended": verbs.ModeExtended}[f.Mode]
	if f.transport == "tcp" {
		c.Devices = []string{stream.TCP}
	} else if f.Device != "" {
		c.Devices = []string{f.Device}
	}
	if err := c.Check(); err != nil {
		return c, cli.Usagef("%w", err)
	}
	return c, nil
}

func (f *networkFlags) dialler(class uint8, logger *slog.Logger) (call.Dialler, error) {
	config, err := f.streamConfig(class, logger)
	dial := (&stream.Dialer{Config: config}).DialContext
	if f.plainTCP() {
		dial = new(net.Dialer).DialContext
	}
	return func(ctx context.Context, address string) (net.Conn, error) { return dial(ctx, "tcp", address) }, err
}

// server is a listening front or back end. Its stop waits for the handlers.
type server struct {
	address string
	stop    func()
}

func (f *networkFlags) serve(class uint8, address string, h call.Handler, logger *slog.Logger) (server, error) {
	config, err := f.streamConfig(class, logger)
	var ln net.Listener
	if err == nil && f.plainTCP() {
		ln, err = net.Listen("tcp", address)
	} else if err == nil {
		ln, err = config.Listen(address)
	}
	if err != nil {
		return server{}, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	stopped := make(chan error)
	go func() { stopped <- call.Serve(ctx, ln, h) }()
	return server{ln.Addr().String(), func() { cancel(); <-stopped }}, nil
}

func (f *networkFlags) frontNetwork(logger *slog.Logger) (network call.Network, stop func(), err error) {
	network, err = f.dialler(frontClass, logger)
	return network, func() {}, err
}

func (f *networkFlags) serveFront(address string, h call.Handler, logger *slog.Logger) (server, error) {
	return f.serve(frontClass, address, h, logger)
}
