package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"go.etcd.io/etcd/client/pkg/v3/transport"

	"github.com/farwire/farwire/internal/store/kv/etcd"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/peers"
	"github.com/farwire/farwire/internal/store/volume"
	"github.com/farwire/farwire/internal/tool/cli"
)

const defaultCluster = "default"

// etcdFlags say where a cluster's metadata is.
type etcdFlags struct {
	urls, name string
	tls        transport.TLSInfo
}

func addEtcdFlags(cmd *cobra.Command) *etcdFlags {
	f := new(etcdFlags)
	text := func(value *string, name, fallback, usage string) {
		variable := "FARSTORE_" + strings.ToUpper(strings.ReplaceAll(name, "-", "_"))
		cmd.Flags().StringVar(value, name, cmp.Or(os.Getenv(variable), fallback), usage+" [$"+variable+"]")
	}
	text(&f.urls, "etcd", "", "`URLS` of etcd's members, with commas between")
	text(&f.tls.TrustedCAFile, "etcd-ca", "", "`file` with the authority that signed etcd's certificates")
	text(&f.tls.CertFile, "etcd-cert", "", "`file` with a client certificate for etcd")
	text(&f.tls.KeyFile, "etcd-key", "", "`file` with that certificate's key")
	text(&f.name, "cluster", defaultCluster, "`name` of the cluster, if several share one etcd")
	return f
}

func (f *etcdFlags) connect() (*etcd.Store, error) {
	if f.urls == "" {
		return nil, cli.Usagef("say where the cluster is with --etcd URLS")
	}
	if err := meta.CheckName(f.name); err != nil {
		return nil, fmt.Errorf("--cluster: %w", err)
	}
	urls := strings.FieldsFunc(f.urls, func(r rune) bool { return r == ',' || r == ' ' })
	some := func(prefix string) bool {
		return slices.ContainsFunc(urls, func(url string) bool { return strings.HasPrefix(url, prefix) })
	}
	var config *tls.Config
	if some("https://") || f.tls.TrustedCAFile+f.tls.CertFile+f.tls.KeyFile != "" {
		if some("http://") {
			return nil, cli.Usagef("--etcd has an http:// URL, which would go without TLS; use https:// throughout")
		}
		var err error
		if config, err = f.tls.ClientConfig(); err != nil {
			return nil, cli.Usagef("TLS for etcd: %w", err)
		}
	}
	return etcd.Connect(urls, config, f.name)
}

// clientFlags are those of a command that uses a running cluster.
type clientFlags struct {
	etcd    *etcdFlags
	devDir  string
	network *networkFlags
}

func addClientFlags(cmd *cobra.Command) *clientFlags {
	f := &clientFlags{etcd: addEtcdFlags(cmd), network: addNetworkFlags(cmd)}
	cmd.Flags().StringVar(&f.devDir, "dir", defaultDevDir(), "`directory` of a running 'farstore dev', in place of --etcd [$FARSTORE_DIR]")
	return f
}

// client is a connection to a cluster.
type client struct {
	*peers.Pool
	logger *slog.Logger
	close  func()
}

// unreachableError is a failure to connect that is the cluster's, and not the flags'.
type unreachableError struct{ error }

func (e unreachableError) Unwrap() error { return e.error }

func (f *clientFlags) connect(cmd *cobra.Command) (*client, error) {
	if f.devDir != "" && !cmd.Flags().Changed("etcd") {
		url, err := os.ReadFile(filepath.Join(f.devDir, devURLFile))
		if errors.Is(err, os.ErrNotExist) {
			return nil, unreachableError{fmt.Errorf("no cluster is running in %s; start it with `farstore dev --dir %[1]s`", f.devDir)}
		} else if err != nil {
			return nil, err
		}
		f.etcd = &etcdFlags{urls: strings.TrimSpace(string(url)), name: defaultCluster}
	}
	if f.etcd.urls == "" {
		return nil, cli.Usagef("say where the cluster is: --etcd URLS, or --dir DIR for one run by `farstore dev`")
	}
	return connect(cmd.Context(), f.etcd, f.network, newLogger(cmd))
}

func connect(ctx context.Context, where *etcdFlags, how *networkFlags, logger *slog.Logger) (*client, error) {
	network, closeNetwork, err := how.frontNetwork(logger)
	if err != nil {
		return nil, err
	}
	store, err := where.connect()
	if err != nil {
		closeNetwork()
		return nil, err
	}
	db, err := meta.Open(ctx, store)
	if err != nil {
		store.Close()
		closeNetwork()
		return nil, unreachableError{err}
	}
	pool := peers.Front(db, network)
	return &client{pool, logger, func() {
		pool.Close()
		db.Close()
		store.Close()
		closeNetwork()
	}}, nil
}

func (c *client) volumeConfig() volume.Config {
	host, _ := os.Hostname() // it is only a label
	return volume.Config{Pool: c.Pool, Who: fmt.Sprintf("process %d on %s", os.Getpid(), host), Logger: c.logger}
}

// clientCommand gives cmd the flags of a client, and has it run with one.
func clientCommand(cmd *cobra.Command, run func(cmd *cobra.Command, c *client, args []string) error) *cobra.Command {
	flags := addClientFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		c, err := flags.connect(cmd)
		if err != nil {
			return err
		}
		defer c.close()
		return run(cmd, c, args)
	}
	return cmd
}

// record has the nodes store a change that a command has made, so that it
// outlives etcd. Nodes that are stopped do so when they start.
func (c *client) record(ctx context.Context, change error) error {
	if change != nil {
		return change
	}
	err := c.Record(ctx)
	if errors.Is(err, peers.ErrUnwitnessed) {
		c.logger.Info("done in etcd; the nodes will store it when they run")
		return nil
	}
	return err
}

func defaultDevDir() string { return os.Getenv("FARSTORE_DIR") }
