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

	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/internal/store/disk"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/node"
	"github.com/farwire/farwire/internal/store/wait"
	"github.com/farwire/farwire/internal/tool/cli"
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
	etcd     *etcdFlags
	network  *networkFlags
	care     *careFlags
	metrics  *string
	insecure *cli.Insecure

	dir, listen, backListen, advertise, name, domain, machine string
	supervised                                                bool
}

func newNodeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "node --dir DIR --listen HOST:PORT --etcd URLS",
		Short: "Run a storage node",
		Long: `Keep copies of extents in DIR, which must be empty the first time, and serve them.

The node registers itself in etcd, and the first one founds the cluster. Run one
node for each disk. Copies go to different failure domains, which are machines
unless --domain says otherwise.

To listen beyond loopback it needs --key-file, or --insecure. Every node of a
cluster must have the same key; 'farstore rekey' changes it.`,
		Example: `  farstore node --dir /srv/farstore --listen 10.0.0.1:7480 --etcd http://10.0.0.1:2379 --key-file cluster.key`,
	}
	o := &nodeOptions{etcd: addEtcdFlags(cmd), network: addNetworkFlags(cmd), care: addCareFlags(cmd), metrics: addMetricsFlag(cmd)}
	flags := cmd.Flags()
	o.insecure = cli.InsecureFlag(flags)
	flags.StringVar(&o.dir, "dir", "", "`directory` for the node's data")
	flags.StringVar(&o.listen, "listen", "", "`HOST:PORT` for attached volumes to call")
	flags.StringVar(&o.backListen, "back-listen", "", "`HOST:PORT` for other nodes to call (default: the port after --listen's)")
	flags.StringVar(&o.advertise, "advertise", "", "`HOST` by which others reach the node, if it listens on every address")
	flags.StringVar(&o.name, "name", "", "`name` of the node, which a new disk in its place keeps (default: its address)")
	flags.StringVar(&o.domain, "domain", "", "`name` of its failure domain, such as a rack (default: its machine)")
	flags.BoolVar(&o.supervised, "supervised", false, "ignore interrupts, and stop when standard input ends")
	flags.Lookup("supervised").Hidden = true
	cmd.RunE = func(cmd *cobra.Command, _ []string) error { return o.run(cmd) }
	cmd.AddCommand(newDrainCommand(), newUndrainCommand(), newForgetCommand())
	return cmd
}

func (o *nodeOptions) check(ctx context.Context) error {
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
	if o.machine, err = thisMachine(); err != nil && o.domain == "" {
		return cli.Usagef("cannot tell which machine this is (%w); name it with --domain", err)
	}
	return cmp.Or(o.care.check(),
		o.network.checkListen(ctx, *o.insecure, "--listen", o.listen),
		o.network.checkListen(ctx, *o.insecure, "--back-listen", o.backListen),
		o.network.checkDevice(ctx, *o.insecure))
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
	d.Domain = cmp.Or(o.domain, o.machine)
	if host, _, _ := net.SplitHostPort(d.Front); net.ParseIP(host).IsLoopback() {
		d.Domain = cmp.Or(o.domain, d.Name) // a trial on one machine
	}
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
	err := o.check(ctx)
	if err == nil {
		config.Key, err = o.network.key()
	}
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
	stopMetrics, err := serveNodeMetrics(*o.metrics, logger, h)
	if err != nil {
		front.stop()
		back.stop()
		return self, nil, err
	}
	return o.record(front.address, back.address), func() { stopMetrics(); front.stop(); back.stop() }, nil
}
