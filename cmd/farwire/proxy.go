package main

import (
	"cmp"
	"context"
	"errors"
	"net"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/tool/cli"
	"github.com/farwire/farwire/stream"
)

func init() { register(newProxyCommand) }

const proxyAcceptPause = 100 * time.Millisecond

func newProxyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "proxy --listen ADDRESS --connect ADDRESS",
		Short: "Carry the TCP connections of unchanged programs over streams",
		Long: `Proxy passes each connection from one address on to another, until it is stopped.
One address is tcp://HOST:PORT and the other stream://HOST:PORT, so a pair of
proxies is TCP in, a stream across, and TCP out.

A half-close is passed on as such, and a failure as a reset, after the data that came
before it. With --accept-tcp, a stream:// address takes plain TCP clients too. SIGUSR1
drains every stream to TCP, for servicing a NIC, and SIGUSR2 lets them return.`,
		Example: `  farwire proxy --listen stream://10.0.0.2:7000 --connect tcp://127.0.0.1:6379    # beside the server
  farwire proxy --listen tcp://127.0.0.1:6379 --connect stream://10.0.0.2:7000    # beside the client`,
		Args: cobra.NoArgs,
	}
	flags := addStreamFlags(cmd)
	listen := cmd.Flags().String("listen", "", "`address` to accept connections at")
	connect := cmd.Flags().String("connect", "", "`address` to pass them on to")
	acceptTCP := cmd.Flags().Bool("accept-tcp", false, "take plain TCP clients too at a stream:// address; not with a key")
	memory := cli.Size(stream.DefaultMemoryBudget)
	cmd.Flags().Var(&memory, "memory", "how much the windows of all streams together may grow by")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		fromScheme, from, _ := strings.Cut(*listen, "://")
		toScheme, to, _ := strings.Cut(*connect, "://")
		if pair := fromScheme + " " + toScheme; pair != "tcp stream" && pair != "stream tcp" {
			return cli.Usagef("--listen is %q and --connect is %q; want tcp://HOST:PORT for one and stream://HOST:PORT for the other",
				*listen, *connect)
		}
		if *acceptTCP && fromScheme != "stream" {
			return cli.Usagef("--accept-tcp is for --listen stream://HOST:PORT; %q takes plain TCP clients already", *listen)
		}
		stream.SetMemoryBudget(int64(memory))
		config, err := flags.config(cmd)
		config.AcceptTCP = *acceptTCP
		if err = cmp.Or(err, checkStreamAddress(from), checkStreamAddress(to), blameSettings(config.Check())); err != nil {
			return err
		}
		p := proxy{config: config, to: to, toStream: toScheme == "stream"}
		var listener net.Listener
		if fromScheme == "stream" {
			listener, err = config.Listen(from)
		} else {
			listener, err = net.Listen("tcp", from)
		}
		if err != nil {
			return blameSettings(err)
		}
		drainOnSignal(cmd.Context(), config.Logger)
		config.Logger.Info("listening", "address", listener.Addr())
		p.serve(cmd.Context(), listener)
		return nil
	}
	return cmd
}

type proxy struct {
	config   stream.Config
	to       string
	toStream bool
}

func (p *proxy) serve(ctx context.Context, listener net.Listener) {
	var connections sync.WaitGroup
	defer connections.Wait()
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	for {
		conn, err := listener.Accept()
		switch {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil: // short of descriptors, most likely
			p.config.Logger.Warn("cannot accept a connection", "error", err)
			time.Sleep(proxyAcceptPause)
			continue
		}
		connections.Go(func() {
			if err := p.pass(ctx, conn); err != nil && ctx.Err() == nil {
				p.config.Logger.Warn("connection failed", "client", conn.RemoteAddr(), "error", err)
			}
		})
	}
}

// pass dials for as long as TCP and the stream's handshake allow, as the client itself would.
func (p *proxy) pass(ctx context.Context, accepted net.Conn) error {
	from, finish := p.adopt(ctx, accepted)
	defer finish()
	dial := new(net.Dialer).DialContext
	if p.toStream {
		dial = (&stream.Dialer{Config: p.config}).DialContext
	}
	dialled, err := dial(ctx, "tcp", p.to)
	if err != nil {
		from.Abort()
		return err
	}
	to, finish := p.adopt(ctx, dialled)
	defer finish()
	// The stream goes first, since closing it can still fail, and the program must then hear of that.
	if p.toStream {
		return relayEnds(to, from)
	}
	return relayEnds(from, to)
}

// adopt makes an end of conn, which is aborted if ctx ends before finish is called.
func (p *proxy) adopt(ctx context.Context, conn net.Conn) (end proxyEnd, finish func()) {
	if s, ok := conn.(*stream.Conn); ok {
		stop := context.AfterFunc(ctx, s.Abort)
		return s, func() { stop(); logEnd(p.config.Logger, s) }
	}
	end = newTCPEnd(ctx, conn.(tcpSocket))
	stop := context.AfterFunc(ctx, end.Abort)
	return end, func() { stop() }
}
