package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/internal/store/disk"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/node"
	"github.com/farwire/farwire/internal/store/peers"
	"github.com/farwire/farwire/internal/store/recovery"
	"github.com/farwire/farwire/internal/store/wait"
	"github.com/farwire/farwire/internal/tool/cli"
)

type recoverOptions struct {
	*clientFlags
	config recovery.Config
	dryRun bool
	asJSON *bool
}

func newRecoverCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "recover",
		Short: "Rebuild etcd's records from the disks",
		Long: `Fill an etcd that is empty, or was restored from a backup, from the copy of its
records that every node keeps. Every volume, snapshot and clone comes back under
its name, with every write that was answered.

Leave the nodes running, or start them: they wait for this command, and go on by
themselves afterwards. Then attach the volumes again. With --dir, stop
'farstore dev' first.

The command changes nothing on the disks, and may be interrupted and repeated.`,
		Example: `  farstore recover --etcd http://10.0.0.1:2379
  farstore recover --dir cluster`,
		Args: cobra.NoArgs,
	}
	o := &recoverOptions{clientFlags: addClientFlags(cmd), asJSON: cli.JSONFlag(cmd.Flags())}
	flags := cmd.Flags()
	flags.Lookup("dir").Usage = "`directory` of a stopped 'farstore dev', in place of --etcd [$FARSTORE_DIR]"
	flags.BoolVar(&o.dryRun, "dry-run", false, "show the plan, and change nothing")
	flags.DurationVar(&o.config.Patience, "wait", recovery.DefaultPatience, "how long to wait for every node, before going on with most of them")
	flags.BoolVar(&o.config.Salvage, "salvage", false, "go on even if the nodes that are absent may know of later writes")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		o.config.Report = func(progress string) { cmd.PrintErrln(cli.Printable(progress)) }
		if o.devDir != "" && !cmd.Flags().Changed("etcd") {
			return o.runStopped(cmd)
		}
		return o.runAcrossMachines(cmd)
	}
	return cmd
}

func (o *recoverOptions) runAcrossMachines(cmd *cobra.Command) error {
	network, closeNetwork, err := o.network.frontNetwork(newLogger(cmd))
	if err != nil {
		return err
	}
	defer closeNetwork()
	store, err := o.etcd.connect()
	if err != nil {
		return err
	}
	defer store.Close()
	ctx := cmd.Context()
	o.config.Store, o.config.Source = store, recovery.Nodes(network)
	for deadline, told := time.Now().Add(o.config.Patience), false; ; told = true {
		plan, err := recovery.Prepare(ctx, o.config)
		if err != nil {
			return err
		} else if plan != nil {
			return o.carryOut(cmd, plan)
		}
		// An old etcd looks sound until a node has seen it.
		switch err := o.vouch(ctx, network); {
		case err == nil:
			return o.carryOut(cmd, nil)
		case errors.Is(err, meta.ErrBehind):
		case time.Now().After(deadline):
			return err
		case !told:
			o.config.Report("Waiting for the nodes to say whether etcd is current; start them if they are stopped.")
		}
		if !wait.For(ctx, time.Second/2) {
			return context.Cause(ctx)
		}
	}
}

func (o *recoverOptions) vouch(ctx context.Context, network call.Network) error {
	db, err := meta.Open(ctx, o.config.Store)
	if err != nil {
		return err
	}
	defer db.Close()
	pool := peers.Front(db, network)
	defer pool.Close()
	return pool.Vouch(ctx)
}

// testifyAll reads the directories of a development cluster's nodes.
func testifyAll(devDir string) (all []node.Testimony, err error) {
	for number := 1; number <= maxDevNodes; number++ {
		path := filepath.Join(devDir, nodeName(number), nodeData)
		dir, err := disk.Peek(path)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return nil, err
		}
		t, err := node.Testify(dir)
		if dir.Close(); err != nil {
			return nil, fmt.Errorf("directory %s: %w", path, err)
		}
		if t.Label.ID != 0 {
			all = append(all, t)
		}
	}
	return all, nil
}

func (o *recoverOptions) runStopped(cmd *cobra.Command) error {
	testimonies, err := testifyAll(o.devDir)
	if err != nil {
		return err
	} else if len(testimonies) == 0 {
		return cli.Usagef("%s holds no nodes of `farstore dev`; check --dir", o.devDir)
	}
	dir, err := disk.Lock(o.devDir)
	if err != nil {
		return fmt.Errorf("%w; stop `farstore dev` first", err)
	}
	defer dir.Close()
	if testimonies, err = testifyAll(o.devDir); err != nil { // now that they cannot change
		return err
	}
	ctx, cancel := context.WithCancelCause(cmd.Context())
	defer cancel(nil)
	where, stopEtcd, err := (&devOptions{dir: dir.Path()}).startEtcd(ctx, cancel, false)
	if err != nil {
		return fmt.Errorf("%w; if its data is damaged, move %s away and run this again", err, filepath.Join(o.devDir, "etcd"))
	}
	defer stopEtcd()
	store, err := where.connect()
	if err != nil {
		return err
	}
	defer store.Close()
	o.config.Store, o.config.Source, o.config.Patience = store, recovery.Directories(testimonies), 0
	plan, err := recovery.Prepare(ctx, o.config)
	if err != nil {
		return err
	}
	return o.carryOut(cmd, plan)
}

// recoverResult is printed last, so that a script never takes a plan for a result.
type recoverResult struct {
	Needed    bool `json:"needed"`
	Recovered bool `json:"recovered"`
	*recovery.Plan
}

func (o *recoverOptions) carryOut(cmd *cobra.Command, plan *recovery.Plan) error {
	result, t := recoverResult{Needed: plan != nil, Plan: plan}, newTable(cmd.OutOrStdout())
	if *o.asJSON {
		t = newTable(cmd.ErrOrStderr())
	}
	outcome := "Nothing needs recovering: etcd is level with the disks."
	if plan != nil {
		printPlan(t, plan)
		if err := t.Flush(); err != nil {
			return err
		}
		outcome = "Nothing was changed, as this is a dry run."
	}
	if plan != nil && !o.dryRun {
		if err := plan.Apply(cmd.Context()); err != nil {
			return fmt.Errorf("%w; nothing is lost, so run this again", err)
		}
		result.Recovered, outcome = true, "Recovered. The volumes can be attached again."
	}
	if *o.asJSON {
		return cli.PrintJSON(cmd.OutOrStdout(), result)
	}
	t.row(outcome)
	return t.Flush()
}

func printPlan(t *table, p *recovery.Plan) {
	t.row("Heard:", strings.Join(p.Heard, ", "))
	if len(p.Absent) > 0 {
		t.row("Absent:", strings.Join(p.Absent, ", "))
	}
	t.row("Newest records:", p.Source)
	t.row()
	t.row("VOLUME OR SNAPSHOT", "SIZE", "CHANGE", "NOTE")
	for _, list := range [][]recovery.Export{p.Volumes, p.Snapshots} {
		for _, e := range list {
			note := "-"
			if e.Missing > 0 {
				note = fmt.Sprintf("%d extents are on no disk that was heard", e.Missing)
			}
			t.row(e.Name, size(e.Size), e.Change, note)
		}
	}
	t.row()
}
