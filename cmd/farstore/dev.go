package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/store/disk"
	"github.com/farwire/farwire/internal/store/kv/etcd"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/tool/cli"
)

const (
	devFormat   = 1
	devNote     = "dev.json"
	devURLFile  = "etcd.url"
	devNodes    = 3
	maxDevNodes = 16
	devQuota    = 2 << 30
)

// devLayout is kept in devNote.
type devLayout struct {
	Format  int    `json:"format"`
	Cluster string `json:"cluster"`
	Nodes   int    `json:"nodes"`
}

type devVolume struct {
	name string
	size cli.Size
}

type devOptions struct {
	network *networkFlags
	care    *careFlags
	nbd     *nbdFlags
	dir     string
	nodes   int
	specs   []string
	volumes []devVolume
}

func newDevCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "dev --dir DIR [--volume NAME:SIZE]...",
		Short: "Run a whole cluster on this machine",
		Long: `Run etcd, three storage nodes and an NBD server, with all their data in DIR, which
is made or opened. The URI of each --volume is printed when it is ready. Every
other volume and snapshot is served too.

Each node is a process, whose ID is in DIR/nodeN/pid. Kill one, and I/O goes on;
it is started again after a few seconds. Other commands reach the cluster with
--dir DIR.`,
		Example: `  farstore dev --dir cluster --nbd 127.0.0.1:10809 --volume disk:10GiB`,
		Args:    cobra.NoArgs,
	}
	o := &devOptions{network: addNetworkFlags(cmd), care: addCareFlags(cmd), nbd: addNBDFlags(cmd)}
	cmd.Flags().StringVar(&o.dir, "dir", defaultDevDir(), "`directory` for the whole cluster [$FARSTORE_DIR]")
	cmd.Flags().StringArrayVar(&o.specs, "volume", nil, "`NAME:SIZE` of a volume to make if it is absent; may be repeated")
	cmd.Flags().IntVar(&o.nodes, "nodes", 0, "how many nodes to run (default 3, or as many as last time)")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		err := o.run(cmd)
		if errors.Is(err, meta.ErrBehind) || errors.Is(err, meta.ErrNoCluster) {
			return fmt.Errorf("%w\nFor this cluster, that is `farstore recover --dir %s`", err, o.dir)
		}
		return err
	}
	return cmd
}

func (o *devOptions) check(cmd *cobra.Command) (err error) {
	if o.dir == "" {
		return cli.Usagef("say where to keep the cluster with --dir DIR")
	}
	if cmd.Flags().Changed("nodes") && (o.nodes < 1 || o.nodes > maxDevNodes) {
		return cli.Usagef("--nodes must be from 1 to %d", maxDevNodes)
	}
	for _, spec := range o.specs {
		name, text, _ := strings.Cut(spec, ":")
		size, err := cli.ParseSize(text)
		if err != nil {
			return cli.Usagef("--volume %q: want NAME:SIZE, such as disk:10GiB", spec)
		}
		if err := errors.Join(meta.CheckName(name), meta.CheckSize(int64(size))); err != nil {
			return fmt.Errorf("--volume: %w", err)
		}
		o.volumes = append(o.volumes, devVolume{name, size})
	}
	if _, err := o.network.streamConfig(backClass, nil); err != nil {
		return err
	}
	o.dir, err = filepath.Abs(o.dir)
	return cmp.Or(err, o.care.check(), o.nbd.check(cmd.Context()), o.network.checkDevice(cmd.Context(), *o.nbd.insecure))
}

func (o *devOptions) run(cmd *cobra.Command) (err error) {
	if err := o.check(cmd); err != nil {
		return err
	}
	dir, err := disk.Lock(o.dir)
	if err != nil {
		return err
	}
	defer dir.Close()
	layout, err := o.inspect(dir)
	if err != nil {
		return err
	}
	l, err := o.nbd.listen()
	if err != nil {
		return err
	}
	defer l.Close()

	ctx, cancel := context.WithCancelCause(cmd.Context())
	defer cancel(nil)
	where, stopEtcd, err := o.startEtcd(ctx, cancel, layout.Cluster == "")
	if err != nil {
		return err
	}
	defer stopEtcd()
	defer func() {
		if cmd.Context().Err() == nil && ctx.Err() != nil {
			err = context.Cause(ctx) // it explains any other
		}
	}()
	c, err := connect(ctx, where, o.network, newLogger(cmd))
	if err != nil {
		return err
	}
	defer c.close()
	c.DB.View(func(s *meta.State) { layout.Cluster = s.Cluster.ID })
	go func() { cancel(c.DB.Failure(ctx)) }()
	if err := o.publish(dir, layout, where); err != nil {
		return err
	}
	defer os.Remove(filepath.Join(o.dir, devURLFile))

	// Every node is started here, so the key of this run is the cluster's.
	key, err := o.network.key()
	if err == nil {
		err = c.DB.SetKey(ctx, key)
	}
	if err != nil {
		return err
	}
	nodes := o.supervise(cmd, c, where, layout.Nodes)
	defer nodes.stop()
	named, err := o.prepare(ctx, c, nodes, layout.Nodes)
	if err != nil {
		return err
	}
	return l.serve(ctx, cmd, c, named, true)
}

// inspect refuses a directory that is not one cluster's, before anything in it changes.
func (o *devOptions) inspect(dir disk.Dir) (layout devLayout, err error) {
	if err := disk.ReadNote(dir, devNote, &layout); errors.Is(err, fs.ErrNotExist) {
		layout.Format = devFormat
	} else if err != nil {
		return layout, cli.Usagef("%s: %w", filepath.Join(o.dir, devNote), err)
	}
	if layout.Format != devFormat {
		return layout, cli.Usagef("%s has format %d, and this program knows only format %d; upgrade farstore", o.dir, layout.Format, devFormat)
	}
	if o.nodes != 0 && o.nodes < layout.Nodes {
		return layout, cli.Usagef("%s has %d nodes, and cannot run with fewer", o.dir, layout.Nodes)
	}
	layout.Nodes = min(cmp.Or(o.nodes, layout.Nodes, devNodes), maxDevNodes)
	testimonies, err := testifyAll(o.dir)
	for _, t := range testimonies {
		if t.Label.Cluster != cmp.Or(layout.Cluster, t.Label.Cluster) {
			return layout, fmt.Errorf("%w: a node's directory in %s belongs to another cluster, %s; move it away", disk.ErrRefused, o.dir, t.Label.Cluster)
		}
		layout.Cluster = t.Label.Cluster
	}
	if _, absent := os.Stat(filepath.Join(o.dir, "etcd")); err == nil && layout.Cluster != "" && absent != nil {
		return layout, cli.Usagef("the cluster's metadata is gone (%w); run `farstore recover --dir %s`", absent, o.dir)
	}
	return layout, err
}

// fitsURL matches the paths that are short enough for a socket, and need no escaping.
var fitsURL = regexp.MustCompile(`^[A-Za-z0-9/._-]{1,100}$`)

func (o *devOptions) startEtcd(ctx context.Context, fail func(error), found bool) (_ *etcdFlags, stop func(), err error) {
	socket, tidy := filepath.Join(o.dir, "etcd.sock"), func() {}
	if !fitsURL.MatchString(socket) {
		elsewhere, err := os.MkdirTemp("/tmp", "farstore")
		if err != nil {
			return nil, nil, err
		}
		socket, tidy = filepath.Join(elsewhere, "etcd.sock"), func() { os.RemoveAll(elsewhere) }
	}
	server, err := etcd.Embed(ctx, filepath.Join(o.dir, "etcd"), socket, devQuota)
	if err != nil {
		tidy()
		return nil, nil, err
	}
	go func() { <-server.Stopped(); fail(server.Err()) }()
	where, stop := &etcdFlags{urls: "unix://" + socket, name: defaultCluster}, func() { server.Close(); tidy() }
	if found {
		var store *etcd.Store
		if store, err = where.connect(); err == nil {
			defer store.Close()
			err = meta.Create(ctx, store)
		}
	}
	if err != nil {
		stop()
	}
	return where, stop, err
}

// publish notes the layout, and tells other commands where etcd is.
func (o *devOptions) publish(dir disk.Dir, layout devLayout, where *etcdFlags) error {
	if old := (devLayout{}); disk.ReadNote(dir, devNote, &old) != nil || old != layout {
		if err := disk.WriteNote(dir, devNote, layout); err != nil {
			return err
		}
	}
	return writeWhole(filepath.Join(o.dir, devURLFile), where.urls)
}

// writeWhole writes a line to a file that a reader never finds empty.
func writeWhole(path string, line any) error {
	if err := os.WriteFile(path+".new", fmt.Appendln(nil, line), 0o644); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}

// prepare waits for the nodes, makes the volumes and returns their names.
func (o *devOptions) prepare(ctx context.Context, c *client, nodes *supervisor, count int) (named []string, err error) {
	if err := nodes.await(ctx); err != nil {
		return nil, err
	}
	for _, v := range o.volumes {
		var size int64
		c.DB.View(func(s *meta.State) { size = s.Volumes[v.name].Size })
		if size == 0 {
			err = c.record(ctx, c.DB.CreateVolume(ctx, v.name, int64(v.size), min(count, defaultCopies)))
		} else if size != int64(v.size) {
			c.logger.Warn("the volume exists, and keeps its size; see `farstore volume grow`", "volume", v.name, "size", cli.Size(size))
		}
		if err != nil {
			return nil, err
		}
		named = append(named, v.name)
	}
	return named, nil
}
