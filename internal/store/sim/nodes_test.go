package sim

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/disk"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/node"
	"github.com/farwire/farwire/internal/store/peers"
	"github.com/farwire/farwire/internal/store/slot"
	"github.com/farwire/farwire/internal/store/status"
	"github.com/farwire/farwire/internal/store/volume"
)

// churn writes and reads for a while, and requires every request to be quick.
func (a *attached) churn(d time.Duration) {
	a.c.Helper()
	for end := time.Now().Add(d); time.Now().Before(end); time.Sleep(100 * time.Millisecond) {
		a.c.within(3*time.Second, "a write", func() { a.write(int64(a.c.n(40)), 2) })
		a.c.within(3*time.Second, "a read", a.verify)
	}
}

func rebuilt(s status.Cluster) (total int64) {
	for _, n := range s.Nodes {
		total += n.RebuiltBytes
	}
	return total
}

func TestLosingAnyOneNodeHoldsUpNoIO(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		a := c.attach("a", volumeName)
		for _, silent := range []bool{false, true} {
			for role := range 3 {
				// The writer leaves out the last node that failed for a while longer.
				c.eventually("the open extent has three copies", func(status.Cluster) bool {
					a.write(0, 1)
					return len(c.openExtent().Replicas) == 3
				})
				m := c.machineOf(c.openExtent().Replicas[role])
				if silent {
					c.net.cut(m.name, "", 8*time.Second)
				} else {
					c.crash(m)
				}
				if a.churn(7 * time.Second); !silent {
					c.start(m)
				}
				c.awaitHealth()
			}
		}
	})
}

func TestRestartsInTurnAreInvisible(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		a := c.attach("a", volumeName)
		for _, m := range slices.Repeat(c.nodes, 2) {
			c.kill(m)
			a.churn(time.Second)
			c.start(m)
			a.churn(500 * time.Millisecond)
		}
	})
}

func TestAPrimaryCutOffFromItsReplicasIsPassedOver(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		a := c.attach("a", volumeName)
		a.write(0, 1)
		primary := c.machineOf(c.openExtent().Replicas[0])
		for _, m := range c.nodes {
			c.net.cut(primary.name, m.name, time.Hour)
		}
		for range 20 {
			a.write(0, 10)
			time.Sleep(time.Second)
		}
		a.verify()
	})
}

func TestWithTooFewNodesIOWaitsAndThenFailsWithTheCause(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		a := c.attach("a", volumeName)
		a.write(0, 10)
		c.kill(c.nodes[0])
		c.kill(c.nodes[1])
		start := time.Now()
		c.wantError(a.tryWrite(20, 1), "too few nodes")
		if waited := time.Since(start); waited < volume.DefaultTimeout || c.status().Health != status.Unavailable {
			c.Errorf("gave up after %v, with health %s", waited, c.status().Health)
		}
		a.verify()
		c.kill(c.nodes[2])
		_, err := a.read(0)
		c.wantError(err, "connection refused")

		time.AfterFunc(30*time.Second, func() { c.start(c.nodes[0]); c.start(c.nodes[1]) })
		a.write(5, 10)
		a.verify()
	})
}

func TestSlowDisksStartNoRebuild(t *testing.T) {
	simulate(t, 4, func(c *cluster) {
		a := c.attach("a", volumeName)
		for _, m := range c.nodes {
			m.drive.set(func(d *drive) { d.syncTime = 4 * time.Second })
		}
		for range 5 {
			a.write(0, 100)
			if s := c.status(); s.Health != status.Healthy || rebuilt(s) > 0 {
				c.Fatalf("under load: %+v", s)
			}
		}
	})
}

func TestStarvedNodesAreWaitedFor(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		a := c.attach("a", volumeName)
		a.write(0, 10)
		c.net.set(func(n *network) { n.lag = 2 * time.Second })
		for range 20 {
			a.write(0, 10)
		}
		a.verify()
		c.net.set(func(n *network) { n.lag = 0 })
		time.Sleep(time.Minute)
		c.awaitHealth()
		a.write(0, 1)
		c.net.cut(c.machineOf(c.openExtent().Replicas[0]).name, "", 8*time.Second)
		a.churn(7 * time.Second)
	})
}

func TestIOResumesAfterAMinuteWithoutEtcd(t *testing.T) {
	simulate(t, 4, func(c *cluster) {
		a := c.attach("a", volumeName)
		a.write(0, 10)
		c.net.cut(etcdName, "", time.Minute)
		for end := time.Now().Add(70 * time.Second); time.Now().Before(end); time.Sleep(time.Second) {
			a.write(0, 20)
			a.verify()
		}
		if s := c.awaitHealth(); s.Volumes[0].AttachedTo != "a" {
			c.Errorf("the volume is attached to %q", s.Volumes[0].AttachedTo)
		}
	})
}

func TestAnIdleClusterWritesNoKeysAndMakesNoCalls(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		a := c.attach("a", volumeName)
		for range 20 {
			a.write(0, 100)
		}
		activity := func() (now [2]int64) {
			now[0], _ = c.etcd.Revisions()
			c.net.set(func(n *network) { now[1] = int64(n.calls) })
			return now
		}
		time.Sleep(20 * time.Second)
		before := activity()
		if time.Sleep(10 * time.Minute); activity() != before {
			c.Errorf("revision and calls went from %v to %v", before, activity())
		}
	})
}

func TestAFailedSyncTakesTheDiskOut(t *testing.T) {
	simulate(t, 4, func(c *cluster) {
		a := c.attach("a", volumeName)
		a.write(0, 100)
		m := c.machineOf(c.openExtent().Replicas[1])
		m.drive.set(func(d *drive) { d.failSync = true })
		a.write(50, 100)
		c.eventually("its copies are replaced", func(s status.Cluster) bool {
			n := s.Nodes[slices.Index(c.nodes, m)]
			return n.State == status.Failed && strings.Contains(n.Cause, "input/output error") && n.Extents == 0 && s.DegradedExtents == 0
		})
		c.crash(m)
		c.start(m)
		if <-m.ended; !errors.Is(m.err, disk.ErrFailed) {
			c.Errorf("starting on the failed disk gave %v", m.err)
		}
		c.wipe(m)
		c.awaitHealth()
		a.verify()
	})
}

// sealed returns a volume whose 50 blocks lie in order in its first extent.
func sealed(c *cluster) (*attached, meta.Extent, string) {
	a := c.attach("a", volumeName)
	a.write(0, 50)
	e := c.openExtent()
	c.must(a.Close(c.Context()))
	return a.takeOver("b"), e, c.machineOf(e.Replicas[0]).drive.extents()[0]
}

func TestAReadMendsDamageAndNeverReturnsIt(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		a, e, name := sealed(c)
		for _, id := range e.Replicas[:2] {
			c.machineOf(id).drive.rot(name, 7*slot.Size+2000) // in a block
			c.machineOf(id).drive.rot(name, 8*slot.Size+1)    // in a tag
		}
		a.verify()
		c.kill(c.machineOf(e.Replicas[2]))
		a.verify()

		c.start(c.machineOf(e.Replicas[2]))
		c.awaitHealth()
		for _, m := range c.nodes {
			m.drive.rot(name, 9*slot.Size+2000)
		}
		if data, err := a.read(9); !errors.Is(err, peers.ErrDamaged) || slices.Max(data) != 0 {
			c.Errorf("a block damaged in every copy gave %x, %v", data[:8], err)
		}
		delete(a.want, 9)
		a.verify()
		a.write(9, 1)
		a.verify()
	})
}

func TestScrubsMendWhatNobodyReads(t *testing.T) {
	simulate(t, 0, func(c *cluster) {
		c.tune = func(config *node.Config) { config.ScrubEvery = time.Minute }
		for range 3 {
			c.addNode("")
		}
		a, _, name := sealed(c)
		for i, m := range c.nodes {
			m.drive.rot(name, i*slot.Size+100)
			m.drive.rot(name, 40*slot.Size+100)
		}
		s := c.eventually("all have scrubbed", func(s status.Cluster) bool {
			return !slices.ContainsFunc(s.Nodes, func(n status.Node) bool { return n.LostBlocks == 0 })
		})
		if n := s.Nodes[0]; n.MendedBlocks == 0 || n.LostBlocks != 1 || s.Health != status.Degraded {
			c.Errorf("after a scrub: %+v", s)
		}
		c.kill(c.nodes[1])
		c.kill(c.nodes[2])
		delete(a.want, 40)
		a.verify()
	})
}

func TestADeletedFileIsCopiedAgain(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		a, _, name := sealed(c)
		m := c.nodes[0]
		c.kill(m)
		m.drive.set(func(d *drive) { delete(d.names, name) })
		c.start(m)
		time.Sleep(5 * time.Second)
		c.kill(c.nodes[1])
		c.kill(c.nodes[2])
		a.verify()
	})
}

func TestARebuildIsThrottledAndResumes(t *testing.T) {
	bulky(t)
	simulate(t, 3, func(c *cluster) {
		const blocks, rate = 2048, 1 << 20
		a := c.attachWhole("a")
		a.write(0, blocks)
		c.must(a.Close(c.Context()))

		c.tune = func(config *node.Config) { config.RebuildRate = rate }
		m := c.nodes[0]
		c.kill(m)
		time.Sleep(meta.LeaseTime)
		c.wipe(m)
		time.Sleep(4 * time.Second)
		if s := c.status(); rebuilt(s) < 2*rate || rebuilt(s) > 5*rate || s.RebuildBytesLeft == 0 || s.Health != status.Degraded {
			c.Fatalf("after four seconds: %+v", s)
		}
		c.crash(m)
		c.start(m)
		time.Sleep(time.Second)
		if s := c.awaitHealth(); rebuilt(s) > blocks*block.Size-2*rate || len(s.Nodes) != 3 {
			c.Errorf("after the restart: %+v", s)
		}
		b := a.takeOver("b")
		c.kill(c.nodes[1])
		c.kill(c.nodes[2])
		b.verify()
	})
}

func TestCopiesKeepToDifferentDomainsThroughLossAndDrain(t *testing.T) {
	simulate(t, 0, func(c *cluster) {
		for _, rack := range []string{"x", "x", "y", "y", "z", "z"} {
			c.addNode(rack)
		}
		a := c.attach("a", volumeName)
		a.write(0, 1000)
		c.kill(c.nodes[0])
		drained := c.nodes[2]
		c.must(c.admin.DB.ChangeDisk(c.Context(), drained.current().ID(), func(d *meta.Disk) { d.Draining = true }))
		c.eventually("both are empty", func(s status.Cluster) bool {
			return s.Nodes[0].Extents == 0 && s.Nodes[2].State == status.Drained && len(drained.drive.extents()) == 0
		})
		c.admin.DB.View(func(s *meta.State) {
			for _, e := range s.Extents {
				if domains := s.Domains(func(d meta.Disk) bool { return e.On(d.ID) }); domains != 3 || len(e.Replicas) != 3 {
					c.Errorf("extent %+v is in %d domains", e, domains)
				}
			}
		})
		a.verify()
	})
}

func TestScrubsCoverTheOpenExtentOfAnIdleVolume(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		a := c.attach("a", volumeName)
		a.write(0, 20)
		time.Sleep(10 * time.Second)
		m := c.nodes[0]
		m.drive.rot(m.drive.extents()[0], 19*slot.Size+100)
		c.must(c.admin.DB.ChangeDisk(c.Context(), m.current().ID(), func(d *meta.Disk) { d.Scrubs++ }))
		s := c.eventually("it has scrubbed", func(s status.Cluster) bool { return s.Nodes[0].Scrubs == 1 })
		if s.Nodes[0].MendedBlocks != 1 || c.openExtent().ID == 0 {
			c.Errorf("after a scrub: %+v", s)
		}
		a.write(20, 5)
		a.verify()
	})
}

func TestOneBadBlockInTheLastCopyDoesNotStopTheRestBeingRebuilt(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		a := c.attachWhole("a")
		a.write(0, 3*slot.PerCall)
		c.must(a.Close(c.Context()))
		last := c.nodes[0].drive
		last.rot(last.extents()[0], 100)
		c.kill(c.nodes[1])
		c.wipe(c.nodes[2])
		c.eventually("all the rest is copied", func(s status.Cluster) bool { return rebuilt(s) >= (3*slot.PerCall-1)*block.Size })
		c.start(c.nodes[1])
		c.awaitHealth()
		a.takeOver("b")
	})
}

func TestDamageThatOnlyALostDiskCouldMendIsReportedAndThenPassedOver(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		a, _, name := sealed(c)
		c.kill(c.nodes[2])
		for _, m := range c.nodes[:2] {
			m.drive.rot(name, 7*slot.Size+100)
		}
		c.must(c.admin.DB.ChangeDisk(c.Context(), c.nodes[0].current().ID(), func(d *meta.Disk) { d.Scrubs++ }))
		s := c.eventually("the scrub is answered", func(s status.Cluster) bool { return s.Nodes[0].Scrubs == 1 })
		if n := s.Nodes[0]; !strings.Contains(n.ScrubFailure, "node2: connection refused") || n.LostBlocks != 0 {
			c.Errorf("while the disk may come back: %+v", n)
		}
		c.wipe(c.nodes[2])
		c.eventually("the rest has three copies", func(s status.Cluster) bool {
			return len(s.Nodes) == 3 && s.DegradedExtents == 0 && s.Nodes[0].LostBlocks == 1 && s.Nodes[0].ScrubFailure == ""
		})
		if _, err := a.read(7); !errors.Is(err, peers.ErrDamaged) {
			c.Errorf("the lost block gave %v", err)
		}
		delete(a.want, 7)
		a.verify()
	})
}
