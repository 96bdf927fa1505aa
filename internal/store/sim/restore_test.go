package sim

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/farwire/farwire/internal/store/kv/kvtest"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/node"
	"github.com/farwire/farwire/internal/store/peers"
	"github.com/farwire/farwire/internal/store/recovery"
)

// These faults take etcd's data away, and an operator then mends that.

// tryRecovery is one run of `farstore recover`. Its plan is nil if none was needed.
func (c *cluster) tryRecovery(p *process, salvage bool) (*recovery.Plan, error) {
	plan, err := recovery.Prepare(p.ctx, recovery.Config{
		Store: remoteStore{p, c.etcd}, Source: recovery.Nodes(p), Patience: recovery.DefaultPatience, Salvage: salvage,
		Report: func(progress string) { c.log.Info(progress, "on", p.machine) },
	})
	if plan != nil {
		err = plan.Apply(p.ctx)
	}
	return plan, err
}

// reconnect gives the admin a new copy of the metadata, if etcd is fit for that.
func (c *cluster) reconnect() error {
	db, err := meta.Open(c.Context(), c.etcd)
	if err != nil {
		return err
	}
	c.admins.Lock()
	defer c.admins.Unlock()
	c.admin = peers.Front(db, c.net.spawn("admin"))
	c.admins.all = append(c.admins.all, c.admin)
	return nil
}

// adminDB is for goroutines that run beside the faults.
func (c *cluster) adminDB() *meta.DB {
	c.admins.Lock()
	defer c.admins.Unlock()
	return c.admin.DB
}

// everyNodeAgrees reports whether all the nodes have found etcd level with their disks.
func (c *cluster) everyNodeAgrees() bool {
	for _, m := range c.nodes {
		var failed bool
		if m.drive.set(func(d *drive) { failed = d.syncFailed }); failed {
			continue
		}
		if n := m.current(); n == nil || m.process.dead() || n.DB.Err() != nil || !c.admin.Up(n.ID()) {
			return false
		}
	}
	return c.admin.Vouch(c.Context()) == nil
}

// operate runs recoveries, of which some are killed, until the cluster works.
func (r *run) operate() {
	var last error
	for range 100 {
		for _, m := range r.nodes {
			r.revive(m)
		}
		p := r.net.spawn("operator")
		killer := time.AfterFunc([]time.Duration{time.Hour, time.Hour, meta.LeaseTime + r.duration(3*time.Millisecond)}[r.n(3)], p.kill)
		plan, err := r.tryRecovery(p, false)
		killer.Stop()
		if p.kill(); plan != nil && err == nil {
			r.count("recoveries", 1)
		}
		time.Sleep(time.Second)
		if last = errors.Join(err, r.reconnect()); last == nil && r.everyNodeAgrees() {
			return
		}
	}
	r.Errorf("the cluster cannot be recovered: %v", last)
}

// attendToHalt is for a step back so short that only a process which was cut off notices it, later.
func (r *run) attendToHalt() {
	if r.admin.DB.Err() != nil {
		r.operate()
	}
}

// meddle does to the old etcd what someone might who has yet to notice.
func (a aim) meddle() {
	db, err := meta.Open(a.Context(), a.etcd)
	if err != nil {
		return
	}
	defer db.Close()
	for range a.n(4) {
		_ = db.CreateVolume(a.Context(), fmt.Sprint("other", a.n(1000)), 1<<20, 3)
	}
	// On an etcd that is behind, this must free nothing. It is not tried on one that may not be.
	var snapshots int
	var behind bool
	db.View(func(s *meta.State) {
		snapshots = len(s.Snapshots) + len(s.Owners)
		behind = !slices.ContainsFunc(a.nodes, func(m *machine) bool { return !m.isAheadOf(s) })
	})
	if behind && snapshots == 0 && db.DeleteVolume(a.Context(), volumeName) == nil {
		a.count("volumes deleted from an old etcd", 1)
	}
}

// isAheadOf reports whether the machine's disk has seen what a state lacks.
func (m *machine) isAheadOf(s *meta.State) bool {
	reader := &process{ctx: context.Background()}
	t, err := node.Testify(mount{m.drive, reader})
	if err != nil {
		return false
	}
	_, position, err := t.Decode()
	return err == nil && !s.Includes(t.Label.ID, position)
}

// setEtcdBack lets some processes sleep through it, so that they have only their disks to go by.
func (a aim) setEtcdBack(to kvtest.Backup) {
	if a.n(2) == 0 {
		a.killHosts()
	}
	for _, m := range a.nodes {
		if a.n(2) == 0 {
			a.crash(m)
		}
	}
	a.etcd.Restore(to, []int64{0, 0, 1 << 20}[a.n(3)])
	if a.n(2) == 0 {
		a.meddle()
	}
	for range 2 {
		for _, m := range a.nodes {
			if m.process.dead() && a.n(2) == 0 {
				a.kill(m)
				a.start(m)
			}
		}
		time.Sleep(a.span / 2)
	}
	a.operate()
	a.wantSnapshots()
}

func (a aim) restoreEtcd() { a.setEtcdBack(a.etcdBackups[a.n(len(a.etcdBackups))]) }
func (a aim) loseEtcd()    { a.setEtcdBack(kvtest.Backup{}) }

// wantSnapshots requires those that have been taken, and that nobody has begun to delete.
func (r *run) wantSnapshots() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.admin.DB.View(func(s *meta.State) {
		if r.snapshot != "" && r.snapshotAt.Before(time.Now().Add(-time.Second)) && s.Snapshots[r.snapshot].Root == nil {
			r.Errorf("snapshot %s is gone", r.snapshot)
		}
	})
}
