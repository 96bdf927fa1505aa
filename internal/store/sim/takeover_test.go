package sim

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/store/command"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/slot"
	"github.com/farwire/farwire/internal/store/status"
)

func TestAttachFollowsADetachAtOnceAndAKillWithinALease(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		a := c.attach("a", volumeName)
		a.write(0, 100)
		_, err := c.newHost("b").attach(volumeName)
		c.wantError(err, "is attached to a")
		c.wantError(c.admin.DB.DeleteVolume(c.Context(), volumeName), "is attached to a")

		c.must(a.Close(c.Context()))
		c.within(100*time.Millisecond, "an attach after a detach", func() { a = a.takeOver("b") })
		a.write(50, 100)
		a.trim(10, 5)
		a.kill()
		c.within(meta.LeaseTime+100*time.Millisecond, "an attach after a kill", func() { a.takeOver("c") })
	})
}

func TestAnOldWriterGetsNothingDone(t *testing.T) {
	for _, wait := range []time.Duration{0, time.Minute} { // by when its extent has been deleted
		t.Run(wait.String(), func(t *testing.T) {
			simulate(t, 3, func(c *cluster) {
				old := c.attach("old", volumeName)
				old.write(0, 10)
				time.Sleep(10 * time.Second) // so that it is idle, and waits for etcd in nothing
				// It reaches the nodes, and never hears from etcd that it is out.
				c.net.cut("old", etcdName, time.Hour)
				next := old.takeOver("next")
				old.want = map[int64]uint64{}
				for range 10 * wait / time.Minute {
					next.write(0, 10)
				}
				next.write(0, 1)
				time.Sleep(wait)
				// Both at once, as each takes long to fail.
				var both sync.WaitGroup
				both.Go(func() {
					if _, err := old.read(0); err == nil {
						c.Error("the old writer served a stale read")
					}
				})
				if old.tryWrite(0, 1) == nil {
					c.Error("the old writer had a write acknowledged")
				}
				both.Wait()
				c.net.cut("old", etcdName, 0)
				if <-old.Done(); !errors.Is(old.Err(), meta.ErrFenced) {
					c.Errorf("the old writer ended with %v", old.Err())
				}
				next.kill()
				next.takeOver("last")
			})
		})
	}
}

func TestAWriterThatSleptBeforeOpeningAnExtentCannotOpenIt(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		old, woken := c.attach("old", volumeName), make(chan struct{})
		c.net.set(func(n *network) {
			n.screen = func(from, _ string, cmd command.Command) bool {
				if from == "old" && cmd.Op == command.Open {
					n.cut("old", etcdName, time.Hour)
					<-woken
				}
				return false
			}
		})
		result := make(chan error)
		go func() { result <- old.tryWrite(0, 1) }()
		time.Sleep(time.Second)
		c.attach("next", volumeName)
		close(woken)
		if <-result == nil {
			c.Fatal("the old writer had a write acknowledged")
		}
	})
}

// A takeover makes fewer calls than this.
const takeoverSteps = 14

func TestTakeoverSurvivesAMishapAtEachStep(t *testing.T) {
	for _, mishap := range []string{"drop", "wipe", "power cut", "second takeover"} {
		for step := range int64(takeoverSteps) {
			t.Run(fmt.Sprint(mishap, "/", step), func(t *testing.T) {
				if step%4 != 1 {
					bulky(t)
				}
				simulate(t, 3, func(c *cluster) { takeoverWith(c, mishap, step) })
			})
		}
	}
}

func takeoverWith(c *cluster, mishap string, step int64) {
	old := c.attach("old", volumeName)
	old.write(0, 20)
	old.trim(3, 2)
	replicas := c.openExtent().Replicas
	// The last write reaches only two copies, and the old writer lives on.
	c.net.cut("old", etcdName, time.Hour)
	c.net.cut(c.machineOf(replicas[0]).name, c.machineOf(replicas[2]).name, time.Second)
	c.net.set(func(n *network) {
		n.screen = func(_, to string, cmd command.Command) bool {
			return cmd.Op == command.Append && cmd.Disk == replicas[2]
		}
	})
	unacknowledged := &attached{old.Volume, old.host, c, map[int64]uint64{}}
	go unacknowledged.tryWrite(100, 4) //nolint:errcheck // it cannot end well
	time.Sleep(meta.LeaseTime + time.Second)

	next, victim := c.newHost("next"), c.machineOf(replicas[step%3])
	var calls atomic.Int64
	c.net.set(func(n *network) {
		n.screen = func(from, _ string, cmd command.Command) bool {
			if from != "next" || cmd.Op == command.Ping || calls.Add(1)-1 != step {
				return false
			}
			switch mishap {
			case "wipe":
				c.wipe(victim)
			case "power cut":
				c.crash(victim)
				c.start(victim)
			case "second takeover":
				next.kill()
			}
			return mishap == "drop"
		}
	})
	v, err := next.attach(volumeName)
	if made := calls.Swap(takeoverSteps); step == takeoverSteps-1 && (made > step || made < step/2) {
		c.Errorf("the takeover made %d calls, and the steps do not match", made)
	}
	if !next.dead() {
		c.must(err)
		(&attached{v, next, c, old.want}).verify()
	}
	if (&attached{old.Volume, old.host, c, map[int64]uint64{}}).tryWrite(0, 1) == nil && !next.dead() {
		c.Error("the old writer had a write acknowledged")
	}
	next.kill()
	old.takeOver("last")
	c.awaitHealth()
}

func TestTakeoverJoinsDamagedCopies(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		a := c.attach("a", volumeName)
		a.write(0, 20)
		a.kill()
		c.kill(c.nodes[2])
		for i, m := range c.nodes[:2] {
			m.drive.rot(m.drive.extents()[0], (5+10*i)*slot.Size+100)
		}
		a.takeOver("b")
	})
}

// cutShort makes a drive's first extent what it was some slots ago, as an old backup would.
func (d *drive) cutShort(slots int) {
	name := d.extents()[0]
	d.set(func(d *drive) { d.names[name].truncate(slots * slot.Size) })
}

// outdateTheOnlyRunningNode leaves node 0 with 10 of the 20 blocks that were acknowledged.
func outdateTheOnlyRunningNode(c *cluster) *attached {
	a := c.attach("a", volumeName)
	a.write(0, 10)
	a.write(10, 10)
	a.kill()
	for _, m := range c.nodes {
		c.kill(m)
	}
	c.nodes[0].drive.cutShort(10)
	c.start(c.nodes[0])
	return a
}

func TestALoneCopyIsNoProof(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		a := outdateTheOnlyRunningNode(c)
		_, err := c.newHost("b").attach(volumeName)
		c.wantError(err, "--salvage")

		c.start(c.nodes[1])
		a.takeOver("c")
	})
}

func TestALongerCopyIsNotCutToASalvagedLength(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		outdateTheOnlyRunningNode(c)
		h := c.newHost("b")
		h.config.Salvage = true
		_, err := h.attach(volumeName)
		c.must(err)
		c.start(c.nodes[1])
		c.start(c.nodes[2])
		c.settle()
		longer := c.nodes[1].drive
		name := longer.extents()[0]
		longer.set(func(d *drive) {
			if held := d.names[name].data.size / slot.Size; held != 20 {
				c.Errorf("the longer copy has %d slots left of 20", held)
			}
		})
	})
}

func TestSalvageIsNeededToPassOverALostWrite(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		a := c.attach("a", volumeName)
		a.write(0, 5)
		a.write(5, 5)
		a.kill()
		for _, m := range c.nodes {
			m.drive.rot(m.drive.extents()[0], 2*slot.Size+100)
		}
		h := c.newHost("b")
		_, err := h.attach(volumeName)
		c.wantError(err, "--salvage")

		h.config.Salvage = true
		v, err := h.attach(volumeName)
		c.must(err)
		(&attached{v, h, c, a.want}).wantLost(2)
	})
}

func TestAReturningCopyServesNothingBeyondTheSeal(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		a := c.attach("a", volumeName)
		a.write(0, 10)
		e := c.openExtent()
		ahead := c.machineOf(e.Replicas[0])
		// The primary stores a write that no other copy gets, and dies.
		c.net.cut(ahead.name, c.machineOf(e.Replicas[1]).name, time.Second)
		c.net.cut(ahead.name, c.machineOf(e.Replicas[2]).name, time.Second)
		go func() { time.Sleep(100 * time.Millisecond); ahead.process.kill() }()
		a.write(0, 5)
		<-ahead.ended
		if held := ahead.drive.extentBytes(); held != 15*slot.Size {
			c.Fatalf("the primary holds %d bytes, not the extra slots", held)
		}

		c.start(ahead)
		time.Sleep(50 * time.Millisecond) // it serves, and has yet to cut the file
		tags, err := c.admin.Scan(c.Context(), e.Replicas[0], slot.Span{Place: slot.At(e.ID, 9), Count: 3})
		if c.must(err); tags.Tag(0).Kind() != slot.Data || slices.Max(tags.Tags[slot.TagSize:]) != 0 {
			c.Errorf("around the seal it serves %x", tags.Tags)
		}
		c.awaitHealth()
		a.verify()
	})
}

func TestNodesSealWhatADeadWriterLeftOnADrainingNode(t *testing.T) {
	simulate(t, 4, func(c *cluster) {
		a := c.attach("a", volumeName)
		a.write(0, 10)
		a.kill()
		leaving := c.openExtent().Replicas[1]
		c.must(c.admin.DB.ChangeDisk(c.Context(), leaving, func(d *meta.Disk) { d.Draining = true }))
		c.eventually("the node is drained", func(s status.Cluster) bool {
			return slices.ContainsFunc(s.Nodes, func(n status.Node) bool { return n.State == status.Drained })
		})
		a.takeOver("b")
	})
}

func TestAttachingReadsTheIndexAndNotTheData(t *testing.T) {
	bulky(t)
	simulate(t, 3, func(c *cluster) {
		a := c.attach("a", volumeName)
		for i := range int64(20) {
			a.write(i*200, 200)
		}
		a.kill()
		read := func() (total int64) {
			for _, m := range c.nodes {
				m.drive.set(func(d *drive) { total += d.read })
			}
			return total / slot.Size
		}
		before := read()
		b := c.attach("b", volumeName)
		// It scans the open extent's copies, and the log since a checkpoint.
		if slots := read() - before; slots > 1500 {
			c.Errorf("attaching 4000 blocks read %d slots", slots)
		}
		b.want = a.want
		b.verify()
	})
}

func TestCopiesShorterThanACheckpointAreNotTrusted(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		a := c.attach("a", volumeName)
		a.write(0, 20)
		time.Sleep(10 * time.Second) // for a checkpoint
		a.kill()
		c.kill(c.nodes[2])
		for _, m := range c.nodes[:2] {
			c.kill(m)
			m.drive.cutShort(10)
			c.start(m)
		}
		_, err := c.newHost("b").attach(volumeName)
		c.wantError(err, "was acknowledged")

		c.start(c.nodes[2])
		time.Sleep(time.Second) // until it serves
		a.takeOver("c")
	})
}

func TestACopyThatMissedATakeoverIsKept(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		a := c.attach("a", volumeName)
		a.write(0, 20)
		a.kill()
		c.kill(c.nodes[2])
		b := a.takeOver("b")
		c.kill(c.nodes[0])
		c.kill(c.nodes[1]) // the copies that counted
		c.start(c.nodes[2])
		b.verify()
	})
}
