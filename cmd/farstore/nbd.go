package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"go.etcd.io/etcd/client/pkg/v3/tlsutil"

	"github.com/farwire/farwire/internal/store/exports"
	"github.com/farwire/farwire/internal/store/nbd"
	"github.com/farwire/farwire/internal/tool/cli"
)

// lastRequestsTime is how long a shutdown waits for the I/O in progress.
const lastRequestsTime = 5 * time.Second

const (
	// defaultTimeout has every request answered before Linux's driver gives up.
	defaultTimeout = nbd.LinuxTimeout - 3*time.Second
	// lastWordTime lets a volume fail a request itself, which gives the cause.
	lastWordTime = time.Second
)

// nbdFlags say how volumes are served.
type nbdFlags struct {
	address, cert, key, authority string
	timeout                       time.Duration
	salvage                       bool
	metrics                       *string
	insecure                      *cli.Insecure
}

func addNBDFlags(cmd *cobra.Command) *nbdFlags {
	f := &nbdFlags{metrics: addMetricsFlag(cmd), insecure: cli.InsecureFlag(cmd.Flags())}
	flags := cmd.Flags()
	flags.StringVar(&f.address, "nbd", "127.0.0.1:10809", "`HOST:PORT`, or unix:PATH, to serve NBD at")
	flags.StringVar(&f.cert, "tls-cert", "", "`file` with a certificate; NBD clients must then use TLS")
	flags.StringVar(&f.key, "tls-key", "", "`file` with that certificate's key")
	flags.StringVar(&f.authority, "tls-ca", "", "`file` with an authority; NBD clients must then have its certificates")
	flags.DurationVar(&f.timeout, "io-timeout", defaultTimeout, "how long I/O waits for nodes or etcd before it fails")
	flags.BoolVar(&f.salvage, "salvage", false, "attach even if too few copies are left to be sure of the last writes")
	return f
}

func (f *nbdFlags) tlsConfig() (*tls.Config, error) {
	if f.cert+f.key+f.authority == "" {
		return nil, nil
	}
	certificate, err := tls.LoadX509KeyPair(f.cert, f.key)
	if err != nil {
		return nil, cli.Usagef("--tls-cert and --tls-key: %w", err)
	}
	config := &tls.Config{Certificates: []tls.Certificate{certificate}}
	if f.authority != "" {
		config.ClientAuth = tls.RequireAndVerifyClientCert
		if config.ClientCAs, err = tlsutil.NewCertPool([]string{f.authority}); err != nil {
			return nil, cli.Usagef("--tls-ca: %w", err)
		}
	}
	return config, nil
}

// nbdListener is made early, so that a taken port is found out before
// anything starts. Clients wait in its backlog.
type nbdListener struct {
	net.Listener
	*nbdFlags
	tls *tls.Config
}

// socketPath reports whether the address is that of a Unix socket.
func (f *nbdFlags) socketPath() (path string, unix bool) {
	path, unix = strings.CutPrefix(f.address, "unix:")
	return path, unix || strings.Contains(path, "/")
}

func (f *nbdFlags) check(ctx context.Context) error {
	if f.timeout <= 0 {
		return cli.Usagef("--io-timeout must be above zero")
	}
	if _, unix := f.socketPath(); unix {
		return nil
	}
	if _, _, err := net.SplitHostPort(f.address); err != nil {
		return cli.Usagef("--nbd %q: want HOST:PORT or unix:PATH", f.address)
	}
	// Only an authority keeps anyone out: the server's own certificate does not.
	if f.authority != "" {
		return nil
	}
	return f.insecure.CheckListen(ctx, "--nbd", f.address,
		"serve on loopback or unix:PATH, or demand client certificates with --tls-ca as well as --tls-cert and --tls-key")
}

// listen follows check.
func (f *nbdFlags) listen() (l nbdListener, err error) {
	l.nbdFlags = f
	if l.tls, err = f.tlsConfig(); err != nil {
		return l, err
	}
	if path, unix := f.socketPath(); unix {
		removeDeadSocket(path)
		l.Listener, err = net.Listen("unix", path)
	} else {
		l.Listener, err = net.Listen("tcp", path)
	}
	if err != nil {
		err = fmt.Errorf("%w; choose another --nbd", err)
	}
	return l, err
}

// removeDeadSocket clears away what a killed process has left.
func removeDeadSocket(path string) {
	if info, err := os.Lstat(path); err != nil || info.Mode().Type() != os.ModeSocket {
		return
	}
	if conn, err := net.Dial("unix", path); err == nil {
		conn.Close()
	} else if errors.Is(err, syscall.ECONNREFUSED) {
		os.Remove(path)
	}
}

func (l nbdListener) uri(export string) string {
	u := url.URL{Scheme: "nbd", Host: l.Addr().String(), Path: "/" + export}
	if l.tls != nil {
		u.Scheme = "nbds"
	}
	if l.Addr().Network() == "unix" {
		u.Scheme, u.Host = u.Scheme+"+unix", ""
		u.RawQuery = "socket=" + strings.ReplaceAll(url.PathEscape(l.Addr().String()), "%2F", "/")
	}
	return u.String()
}

// serve attaches the named volumes, prints their URIs and serves until ctx
// ends. Unless it serves all, it fails when one of them is taken over.
func (l nbdListener) serve(ctx context.Context, cmd *cobra.Command, c *client, named []string, all bool) (err error) {
	config := c.volumeConfig()
	config.Timeout, config.Salvage = l.timeout, l.salvage
	set := exports.New(config, named, all)
	defer func() {
		if err := set.Close(); err != nil {
			c.logger.Warn("detached without a checkpoint; nothing is lost, but the next attach will take longer", "cause", err)
		}
	}()
	stopMetrics, err := serveClusterMetrics(*l.metrics, c.logger, c.Pool, volumeMetrics(set), frontMetrics(c.Network))
	if err != nil {
		return err
	}
	defer stopMetrics()
	serving, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	go func() { stop(c.DB.Failure(serving)) }()
	for _, name := range named {
		v, release, err := set.Use(ctx, name)
		if err != nil {
			return err
		}
		release()
		if !all {
			go func() { <-v.Done(); stop(fmt.Errorf("%s: %w", name, v.Err())) }()
		}
		fmt.Fprintln(cmd.OutOrStdout(), l.uri(name))
	}
	if len(named) == 0 {
		fmt.Fprintln(cmd.OutOrStdout(), l.uri(""))
	}

	served := make(chan error, 1)
	server := &nbd.Server{Exports: set, TLS: l.tls, Logger: c.logger, Timeout: l.timeout + lastWordTime}
	go func() { served <- server.Serve(serving, l.Listener) }()
	select {
	case err = <-served:
	case <-serving.Done():
		select {
		case err = <-served:
		case <-time.After(lastRequestsTime):
		}
	}
	if ctx.Err() == nil && err == nil {
		err = context.Cause(serving)
	}
	return err
}
