package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/cli"
	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/internal/store/disk"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/node"
	"github.com/farwire/farwire/internal/store/wait"
)

// careFlags say how a node looks after its disk.
type careFlags struct {
	capacity, rebuildRate, scrubRate cli.Size
	rebuildAfter, scrubEvery         time.Duration
}

func addCareFlags(cmd *cobra.Command) *careFlags {
	f := &careFlags{rebuildRate: node.DefaultRebuildRate, scrubRate: node.DefaultScrubRate}
	flags := cmd.Flags()
	flags.Var(&f.capacity, "capacity", "the most that a node may store (default: its whole file system)")
	flags.DurationVar(&f.rebuildAfter, "rebuild-after", node.DefaultRebuildAfter, "how long a node may be away before its copies are replaced")
	flags.Var(&f.rebuildRate, "rebuild-rate", "how much a node may copy in a second")
	flags.DurationVar(&f.scrubEvery, "scrub-every", node.DefaultScrubEvery, "how often a node checks all its data")
	flags.Var(&f.scrubRate, "scrub-rate", "how much a node may check in a second")
	return f
}

const leastCapacity = 16 << 20

func (f *careFlags) check() error {
	if f.capacity != 0 && f.capacity < leastCapacity {
		return cli.Usagef("--capacity must be at least %v", cli.Size(leastCapacity))
	}
	if f.rebuildAfter <= 0 || f.rebuildRate <= 0 || f.scrubEvery <= 0 || f.scrubRate <= 0 {
		return cli.Usagef("--rebuild-after, --rebuild-rate, --scrub-every and --scrub-rate must be above zero")
	}
	return nil
}

// args returns the flags for a child process.
func (f *careFlags) args() []string {
	return []string{
		"--capacity", f.capacity.String(), "--rebuild-after", f.rebuildAfter.String(), "--rebuild-rate", f.rebuildRate.String(),
		"--scrub-every", f.scrubEvery.String(), "--scrub-rate", f.scrubRate.String(),
	}
}

const checkDirEvery = time.Second

type nodeOptions struct {
	etcd    *etcdFlags
	network *networkFlags
	care    *careFlags
	metrics *string

	dir, listen, backListen, advertise, name, domain string
	supervised                                       bool
}

func newNodeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "node --dir DIR --listen HOST:PORT --etcd URLS",
		Short: "Run a storage node",
		Long: `Keep copies of extents in DIR, which must be empty the first time, and serve them.

The node registers itself in etcd, and the first one founds the cluster. Run one
node for each disk. Copies go to different failure domains, which are hosts
unless --domain says otherwise.`,
		Example: `  farstore node --dir /srv/farstore --listen 10.0.0.1:7480 --etcd http://10.0.0.1:2379`,
	}
	o := &nodeOptions{etcd: addEtcdFlags(cmd), network: addNetworkFlags(cmd), care: addCareFlags(cmd), metrics: addMetricsFlag(cmd)}
	flags := cmd.Flags()
	flags.StringVar(&o.dir, "dir", "", "`directory` for the node's data")
	flags.StringVar(&o.listen, "listen", "", "`HOST:PORT` for attached volumes to call")
	flags.StringVar(&o.backListen, "back-listen", "", "`HOST:PORT` for other nodes to call (default: the port after --listen's)")
	flags.StringVar(&o.advertise, "advertise", "", "`HOST` by which others reach the node, if it listens on every address")
	flags.StringVar(&o.name, "name", "", "`name` of the node, which a new disk in its place keeps (default: its address)")
	flags.StringVar(&o.domain, "domain", "", "`name` of its failure domain, such as a rack (default: its host)")
	flags.BoolVar(&o.supervised, "supervised", false, "ignore interrupts, and stop when standard input ends")
	flags.Lookup("supervised").Hidden = true
	cmd.RunE = func(cmd *cobra.Command, _ []string) error { return o.run(cmd) }
	cmd.AddCommand(newDrainCommand(), newUndrainCommand(), newForgetCommand())
	return cmd
}

func (o *nodeOptions) check() error {
	if o.dir == "" || o.listen == "" {
		return cli.Usagef("a node needs --dir DIR and --listen HOST:PORT")
	}
	host, text, err := net.SplitHostPort(o.listen)
	port, portErr := strconv.ParseUint(text, 10, 16)
	if err != nil || portErr != nil {
		return cli.Usagef("--listen %q: want HOST:PORT", o.listen)
	}
	if port != 0 {
		port++
	}
	o.backListen = cmp.Or(o.backListen, net.JoinHostPort(host, strconv.FormatUint(port, 10)))
	for _, address := range []string{o.listen, o.backListen} {
		if o.advertise == "" && listensEverywhere(address) {
			return cli.Usagef("%s does not say how to reach this node; give one address, or add --advertise HOST", address)
		}
	}
	return o.care.check()
}

func listensEverywhere(address string) bool {
	host, _, _ := net.SplitHostPort(address)
	return host == "" || net.ParseIP(host).IsUnspecified()
}

// record describes a node that listens at these addresses.
func (o *nodeOptions) record(front, back string) meta.Disk {
	advertised := func(address string) string {
		if _, port, _ := net.SplitHostPort(address); listensEverywhere(address) {
			return net.JoinHostPort(o.advertise, port)
		}
		return address
	}
	d := meta.Disk{Front: advertised(front), Back: advertised(back)}
	d.Name = cmp.Or(o.name, d.Front)
	host, _, _ := net.SplitHostPort(d.Front)
	if net.ParseIP(host).IsLoopback() {
		host = d.Name // a trial on one machine
	}
	d.Domain = cmp.Or(o.domain, host)
	return d
}

func (o *nodeOptions) run(cmd *cobra.Command) error {
	ctx, cancel := context.WithCancel(cmd.Context())
	defer cancel()
	config := node.Config{
		Capacity: int64(o.care.capacity), Logger: newLogger(cmd),
		RebuildAfter: o.care.rebuildAfter, RebuildRate: int64(o.care.rebuildRate),
		ScrubEvery: o.care.scrubEvery, ScrubRate: int64(o.care.scrubRate),
	}
	if o.supervised {
		config.Logger = config.Logger.With("node", o.name)
		signal.Ignore(os.Interrupt)
		go func() {
			_, _ = io.Copy(io.Discard, cmd.InOrStdin())
			cancel()
		}()
	}
	err := o.check()
	if err == nil {
		config.Back, err = o.network.dialler(backClass, config.Logger)
	}
	if err != nil {
		return err
	}
	store, err := o.etcd.connect()
	if err != nil {
		return err
	}
	defer store.Close()
	dir, err := disk.Lock(o.dir)
	if err != nil {
		return err
	}
	defer dir.Close()
	host, _ := os.Hostname() // without one, paths alone are compared
	config.Dir, config.Home = dir, meta.Home{Host: host, Path: dir.Path(), Mount: dir.Mount()}
	attended, leave := context.WithCancelCause(ctx)
	defer leave(nil)
	go func() {
		for wait.For(attended, checkDirEvery) {
			if err := dir.Gone(); err != nil {
				leave(err)
			}
		}
	}()
	err = node.Live(attended, config, store, func(h call.Handler) (meta.Disk, func(), error) { return o.serve(h, config.Logger) })
	switch {
	case errors.Is(err, disk.ErrRefused), errors.Is(err, disk.ErrFailed):
		return fmt.Errorf("directory %s: %w", o.dir, err)
	case err == nil && ctx.Err() == nil:
		return context.Cause(attended)
	}
	return err
}

// serve is a node.Listen.
func (o *nodeOptions) serve(h call.Handler, logger *slog.Logger) (self meta.Disk, stop func(), err error) {
	back, err := o.network.serve(backClass, o.backListen, h, logger)
	if err != nil {
		return self, nil, err
	}
	front, err := o.network.serveFront(o.listen, h, logger)
	if err != nil {
		back.stop()
		return self, nil, err
	}
	sources := []prometheus.Collector{collector(func(out samples) { out.gauge("healthy", "Zero, as the node waits for a recovery.", 0) })}
	if n, running := h.(*node.Node); running {
		sources = []prometheus.Collector{clusterMetrics(n.DB), nodeMetrics(n)}
	}
	stopMetrics, err := serveMetrics(*o.metrics, logger, sources...)
	if err != nil {
		front.stop()
		back.stop()
		return self, nil, err
	}
	return o.record(front.address, back.address), func() { stopMetrics(); front.stop(); back.stop() }, nil
}
