package sim

import (
	"errors"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/store/kv/kvtest"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/recovery"
)

func (c *cluster) recover(salvage bool) *recovery.Plan {
	c.Helper()
	plan, err := c.tryRecovery(c.net.spawn("operator"), salvage)
	c.must(errors.Join(err, c.reconnect()))
	time.Sleep(time.Second)
	return plan
}

func (c *cluster) each(do func(*machine), machines ...*machine) {
	for _, m := range machines {
		do(m)
	}
	time.Sleep(time.Second)
}

func (c *cluster) wantHalted() {
	c.Helper()
	if err := c.reconnect(); !errors.Is(err, meta.ErrBehind) {
		c.Fatalf("opening the metadata gave %v", err)
	}
}

func (c *cluster) files() (names []string) {
	for _, m := range c.nodes {
		names = append(names, m.drive.extents()...)
	}
	return names
}

// overwritten returns a backup of etcd from before the volume's last writes.
func overwritten(c *cluster) (*attached, kvtest.Backup) {
	a := c.attach("a", volumeName)
	a.write(0, 100)
	c.must(a.Close(c.Context()))
	a.kill()
	old := c.etcd.Backup()
	a = a.takeOver("b")
	a.write(0, 100)
	return a, old
}

func TestEveryRunningProcessNoticesAnOldEtcd(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		a, old := overwritten(c)
		c.etcd.Restore(old, 1000)
		c.within(time.Second, "the writer's end", func() { <-a.Done() })
		c.wantError(a.Err(), "farstore recover")
		time.Sleep(time.Second)
		for _, m := range c.nodes {
			c.wantError(m.current().DB.Err(), "farstore recover")
		}
		c.wantHalted()
		c.recover(false)
		a.takeOver("c").write(0, 100)
		c.awaitHealth()
	})
}

func TestNothingDoneToAnOldEtcdMakesItPass(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		a, old := overwritten(c)
		a.kill()
		c.each(c.kill, c.nodes...)
		files, current := c.files(), c.etcd.Backup()
		c.setEtcdBackUnseen(old)
		for range 200 {
			c.must(errors.Join(c.admin.DB.CreateVolume(c.Context(), "x", 512, 3), c.admin.DB.DeleteVolume(c.Context(), "x")))
		}
		c.must(errors.Join(c.admin.DB.CreateVolume(c.Context(), "new", 512, 3), c.admin.DB.DeleteVolume(c.Context(), volumeName)))
		c.each(c.start, c.nodes...)
		time.Sleep(time.Minute)
		if c.wantHalted(); !slices.Equal(files, c.files()) {
			c.Fatalf("the files went from %v to %v", files, c.files())
		}

		c.etcd.Restore(current, 0) // the nodes go on by themselves
		time.Sleep(time.Second)
		c.must(c.reconnect())
		a.takeOver("c")
	})
}

func TestAVolumeMadeOnAnOldEtcdIsKept(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		a, old := overwritten(c)
		c.each(c.kill, c.nodes...)
		a.kill()
		c.setEtcdBackUnseen(old)
		c.must(c.admin.DB.CreateVolume(c.Context(), "new", 1<<20, 3))
		c.each(c.start, c.nodes...)
		if plan := c.recover(false); len(plan.Volumes) != 2 || plan.Volumes[0].Change != recovery.Updated || plan.Volumes[1].Change != recovery.Kept {
			c.Errorf("the plan is %+v", plan)
		}
		a.takeOver("c")
		c.verify("new", map[int64]uint64{0: 0, 99: 0})
	})
}

// setEtcdBackUnseen leaves no process running that knew better.
func (c *cluster) setEtcdBackUnseen(to kvtest.Backup) {
	c.admin.DB.Close()
	c.etcd.Restore(to, 0)
	c.must(c.reconnect())
}

func TestANodeThatWasAwayCannotVouchForAnOldEtcd(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		a := c.attach("a", volumeName)
		a.write(0, 100)
		c.must(a.Close(c.Context()))
		a.kill()
		c.each(c.kill, c.nodes[0])
		old := c.etcd.Backup()
		a = a.takeOver("b")
		a.write(0, 10)
		a.kill()
		c.each(c.kill, c.nodes[1:]...)

		files := c.files()
		c.setEtcdBackUnseen(old)
		c.each(c.start, c.nodes[0])
		h := c.newHost("c")
		_, err := h.attach(volumeName)
		c.wantError(err, "too few nodes vouch")
		h.kill()
		c.must(c.admin.DB.DeleteVolume(c.Context(), volumeName))
		if time.Sleep(time.Minute); !slices.Equal(files, c.files()) {
			c.Fatalf("the files went from %v to %v", files, c.files())
		}
		c.each(c.start, c.nodes[1:]...)
		c.wantHalted()
		c.recover(false)
		a.takeOver("d")
		c.awaitHealth()
	})
}

func TestRecoveryMakesDoWithMostNodesAndNeedsSalvageForFewer(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		a, _ := overwritten(c)
		frozen := a.snapshot("disk@s")
		a.write(50, 100)
		a.kill()
		c.each(c.kill, c.nodes[1:]...)
		c.etcd.Restore(kvtest.Backup{}, 0)
		_, err := c.tryRecovery(c.net.spawn("operator"), false)
		c.wantError(err, "start node1, node2, or if they are lost give --salvage")

		c.each(c.start, c.nodes[1])
		if plan := c.recover(false); !slices.Equal(plan.Absent, []string{"node2"}) {
			c.Errorf("the plan is %+v", plan)
		}
		a = a.takeOver("c")
		a.write(0, 200)
		c.each(c.start, c.nodes[2])
		c.awaitHealth()
		a.verify()
		c.verify("disk@s", frozen)
	})
}

func TestTheDisksThatANodeHasHadCountAsOne(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		a := c.attach("a", volumeName)
		a.write(0, 100)
		a.kill() // so that its extent stays open, and keeps the old disk on record
		c.each(c.wipe, c.nodes[2])
		c.each(c.kill, c.nodes[2])
		c.etcd.Restore(kvtest.Backup{}, 0)
		c.recover(false)
		a.takeOver("b")
	})
}

func TestAClusterFoundedByAccidentGivesWay(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		a, _ := overwritten(c)
		a.kill()
		c.each(c.kill, c.nodes...)
		c.etcd.Restore(kvtest.Backup{}, 0)
		c.addNode("")
		c.each(c.start, c.nodes[:3]...)
		c.recover(false)
		a.takeOver("c")
		if s := c.awaitHealth(); len(s.Nodes) != 4 {
			c.Errorf("the nodes are %+v", s.Nodes)
		}
	})
}

func TestAWriterThatWasReplacedIsNotRevivedByAnOldEtcd(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		old := c.attach("old", volumeName)
		old.write(0, 1)
		time.Sleep(10 * time.Second)
		backup := c.etcd.Backup()
		c.net.cut("old", etcdName, time.Hour)
		next := old.takeOver("next")
		next.write(0, 1)
		next.kill()
		for _, m := range c.nodes {
			c.net.cut(m.name, etcdName, time.Hour) // so that none halts the cluster
		}
		c.admin.DB.Close()
		c.etcd.Restore(backup, 1000)
		c.net.cut("old", etcdName, 0)
		if _, err := old.read(0); err == nil {
			c.Error("the old writer served a stale read")
		}
	})
}

func TestTwoHistoriesWithWritesAreNeverMerged(t *testing.T) {
	simulate(t, 4, func(c *cluster) {
		one, other := c.nodes[:2], c.nodes[2:]
		a := c.attach("a", volumeName)
		c.each(c.kill, other...)
		old := c.etcd.Backup()
		a.write(0, 10)
		a.kill()
		c.each(c.kill, one...)

		c.setEtcdBackUnseen(old)
		c.each(c.start, other...)
		h := c.newHost("b")
		h.config.Salvage = true
		v, err := h.attach(volumeName)
		c.must(err)
		(&attached{v, h, c, maps.Clone(a.want)}).write(0, 10)
		h.kill()
		c.each(c.start, one...)
		_, err = c.tryRecovery(c.net.spawn("operator"), false)
		c.wantError(err, "each know nothing of")

		c.each(c.kill, other...)
		time.Sleep(meta.LeaseTime)
		c.recover(true)
		h = c.newHost("c")
		h.config.Salvage = true
		v, err = h.attach(volumeName)
		c.must(err)
		(&attached{v, h, c, a.want}).verify()
	})
}

func TestADirectoryFromAnotherHistoryIsNotTakenForAnOldCopy(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		a := c.attach("a", volumeName)
		a.write(0, 10)
		a.kill()
		c.each(c.kill, c.nodes...)
		c.each(func(m *machine) { m.drive.backUp() }, c.nodes...)
		monday := c.etcd.Backup()
		c.each(c.start, c.nodes...)
		a = a.takeOver("b")
		a.write(0, 10)
		a.kill()
		c.each(c.kill, c.nodes...)

		// Everything goes back to Monday and runs for a while. Then only the directories come forward again.
		swap := func(m *machine) {
			earlier := m.drive.backup
			m.drive.backUp()
			later := m.drive.backup
			m.drive.backup = earlier
			m.drive.restore()
			m.drive.backup = later
		}
		c.each(swap, c.nodes...)
		c.setEtcdBackUnseen(monday)
		c.each(c.start, c.nodes...)
		interloper := c.attach("c", volumeName)
		interloper.write(0, 1000)
		interloper.kill()
		c.each(c.kill, c.nodes...)
		c.each(swap, c.nodes...)
		files := c.files()
		c.each(c.start, c.nodes...)
		if c.wantHalted(); !slices.Equal(files, c.files()) {
			c.Fatalf("the files went from %v to %v", files, c.files())
		}
		c.recover(false)
		a.takeOver("d")
	})
}
