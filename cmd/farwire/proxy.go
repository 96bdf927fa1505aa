package main

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/cli"
	"github.com/farwire/farwire/stream"
)

func init() { register(newProxyCommand) }

const (
	proxyDialTimeout = 10 * time.Second
	proxyAcceptPause = 100 * time.Millisecond
	// proxyPatience is how long one direction waits to learn how the other ends.
	proxyPatience = time.Second
)

func newProxyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "proxy --listen ADDRESS --connect ADDRESS",
		Short: "Carry the TCP connections of unchanged programs over streams",
		Long: `Proxy passes each connection from one address on to another, until it is stopped.
One address is tcp://HOST:PORT and the other stream://HOST:PORT, so a pair of
proxies is TCP in, a stream across, and TCP out.

A half-close is passed on as such, and a failure as a reset. SIGUSR1 drains every
stream to TCP, for servicing a NIC, and SIGUSR2 lets them return.`,
		Example: `  farwire proxy --listen stream://10.0.0.2:7000 --connect tcp://127.0.0.1:6379    # beside the server
  farwire proxy --listen tcp://127.0.0.1:6379 --connect stream://10.0.0.2:7000    # beside the client`,
		Args: cobra.NoArgs,
	}
	flags := addStreamFlags(cmd)
	listen := cmd.Flags().String("listen", "", "`address` to accept connections at")
	connect := cmd.Flags().String("connect", "", "`address` to pass them on to")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		fromScheme, from, _ := strings.Cut(*listen, "://")
		toScheme, to, _ := strings.Cut(*connect, "://")
		if pair := fromScheme + " " + toScheme; pair != "tcp stream" && pair != "stream tcp" {
			return cli.Usagef("--listen is %q and --connect is %q; want tcp://HOST:PORT for one and stream://HOST:PORT for the other",
				*listen, *connect)
		}
		config, err := flags.config(cmd)
		if err = cmp.Or(err, checkStreamAddress(from), checkStreamAddress(to), blameSettings(config.Check())); err != nil {
			return err
		}
		p := proxy{config: config, to: to}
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
	config stream.Config
	to     string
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

func (p *proxy) pass(ctx context.Context, accepted net.Conn) error {
	dialling, cancel := context.WithTimeout(ctx, proxyDialTimeout)
	defer cancel()
	if tcp, ok := accepted.(*net.TCPConn); ok {
		conn, err := p.config.Dial(dialling, p.to)
		if err != nil {
			reset(tcp)
			return err
		}
		return p.join(ctx, conn, tcp)
	}
	conn := accepted.(*stream.Conn)
	tcp, err := new(net.Dialer).DialContext(dialling, "tcp", p.to)
	if err != nil {
		conn.Abort()
		return err
	}
	return p.join(ctx, conn, tcp.(*net.TCPConn))
}

func (p *proxy) join(ctx context.Context, conn *stream.Conn, tcp *net.TCPConn) error {
	defer logEnd(p.config.Logger, conn)
	abort := func() { reset(tcp); conn.Abort() }
	defer context.AfterFunc(ctx, abort)()
	// Until the orderly end, even this process's death must give the program a reset.
	_ = tcp.SetLinger(0)
	program := &programSocket{tcp: tcp, writing: make(chan struct{}, 1)}
	sent := sendAll(conn, program)
	_, err := conn.WriteTo(program)
	var patience <-chan time.Time
	switch {
	case err == nil:
		_ = tcp.CloseWrite() // a failure shows in the read of the same socket
	case errors.Is(err, stream.ErrCut) || errors.Is(err, net.ErrClosed):
		abort()
		return cmp.Or(sent.cause(), err)
	default:
		// The program has stopped reading, perhaps after an answer that is still to go.
		patience = time.After(proxyPatience)
	}
	select {
	case <-sent.done:
		err = sent.cause()
	case <-conn.Done():
		err = conn.Err()
	case <-patience:
	}
	if err != nil && (conn.Err() != nil || !errors.Is(err, stream.ErrCut)) {
		abort()
		return err
	}
	if err := conn.Close(); conn.Err() != nil {
		abort()
		return err
	}
	return errors.Join(tcp.SetLinger(-1), tcp.Close())
}

// programSocket shows a reset to its reader even if its writer met it first. The
// kernel reports a reset once, and after that a read gives an end of file.
type programSocket struct {
	tcp     *net.TCPConn
	writing chan struct{} // a lock for a Write and for reset, which Read can give up on
	reset   error
}

func (s *programSocket) Write(p []byte) (int, error) {
	s.writing <- struct{}{}
	defer func() { <-s.writing }()
	n, err := s.tcp.Write(p)
	if errors.Is(err, syscall.ECONNRESET) { // after a true end of file it is EPIPE
		s.reset = err
	}
	return n, err
}

func (s *programSocket) Read(p []byte) (int, error) {
	n, err := s.tcp.Read(p)
	if !errors.Is(err, io.EOF) {
		return n, err
	}
	select {
	case s.writing <- struct{}{}:
		defer func() { <-s.writing }()
		return n, cmp.Or(s.reset, err)
	case <-time.After(proxyPatience): // a Write that is still blocked has met no reset
		return n, err
	}
}

func reset(tcp *net.TCPConn) { _, _ = tcp.SetLinger(0), tcp.Close() }
