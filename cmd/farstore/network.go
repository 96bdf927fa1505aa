package main

import (
	"context"
	"log/slog"
	"net"

	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/link"
	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/internal/store/frontend"
	"github.com/farwire/farwire/internal/tool/cli"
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

func (f *networkFlags) mode() verbs.Mode {
	return map[string]verbs.Mode{"standard": verbs.ModeStandard, "extended": verbs.ModeExtended}[f.Mode]
}

// plainTCP reports whether package stream would only add to the cost.
func (f *networkFlags) plainTCP() bool { return f.transport == "tcp" && f.KeyFile == "" }

func (f *networkFlags) streamConfig(class uint8, logger *slog.Logger) (stream.Config, error) {
	// A node sleeps on its disks between messages, so spinning would gain nothing.
	c := stream.Config{KeyFile: f.KeyFile, Mode: f.mode(), TrafficClass: class, Window: backWindow, Spin: -1, Logger: logger}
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
		dial = func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := new(net.Dialer).DialContext(ctx, network, address)
			return marked(conn, class), err
		}
	}
	return func(ctx context.Context, address string) (net.Conn, error) { return dial(ctx, "tcp", address) }, err
}

// marked gives a TCP connection, if there is one, its traffic class.
func marked(conn net.Conn, class uint8) net.Conn {
	if conn != nil {
		_ = link.Mark(conn, class) // the front end warns of a system that refuses
	}
	return conn
}

type markingListener struct {
	net.Listener
	class uint8
}

func (l markingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	return marked(conn, l.class), err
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
		ln = markingListener{ln, class}
	} else if err == nil {
		ln, err = config.Listen(address)
	}
	if err != nil {
		return server{}, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		if err := call.Serve(ctx, ln, h); err != nil {
			logger.Error("the back end has stopped", "cause", err)
		}
	}()
	return server{ln.Addr().String(), func() { cancel(); <-stopped }}, nil
}

func (f *networkFlags) frontConfig(logger *slog.Logger) frontend.Config {
	return frontend.Config{Transport: f.transport, Device: f.Device, Mode: f.mode(), KeyFile: f.KeyFile, TrafficClass: frontClass, Logger: logger}
}

func (f *networkFlags) frontNetwork(logger *slog.Logger) (call.Network, func(), error) {
	network, err := frontend.NewNetwork(f.frontConfig(logger))
	if err != nil {
		return nil, nil, cli.Usagef("%w", err)
	}
	return network, func() { network.Close() }, nil
}

func (f *networkFlags) serveFront(address string, h call.Handler, logger *slog.Logger) (server, error) {
	front, err := frontend.Listen(f.frontConfig(logger), address, h)
	if err != nil {
		return server{}, err
	}
	return server{front.Addr(), func() { front.Close() }}, nil
}

// frontMetrics shows which way the calls of a network from frontNetwork go.
func frontMetrics(network call.Network) collector {
	return func(out samples) {
		s := network.(*frontend.Network).Stats()
		for path, count := range map[string]uint64{"rdma": s.CallsByRDMA, "tcp": s.CallsByTCP} {
			out.counter("frontend_calls", "Calls that nodes answered.", int64(count), "path", path)
		}
		out.counter("frontend_failovers", "RDMA links lost.", int64(s.Failovers))
	}
}
