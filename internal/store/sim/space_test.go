package sim

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/node"
	"github.com/farwire/farwire/internal/store/slot"
	"github.com/farwire/farwire/internal/store/status"
	"github.com/farwire/farwire/internal/store/volume"
)

func (c *cluster) settle() status.Cluster {
	time.Sleep(20 * time.Second)
	return c.awaitHealth()
}

func (c *cluster) wantStored(most int) {
	c.Helper()
	for _, m := range c.nodes {
		if held := m.drive.extentBytes(); held > most {
			c.Errorf("%s holds %d bytes, more than %d", m.name, held, most)
		}
	}
}

func (a *attached) snapshot(name string) map[int64]uint64 {
	a.c.Helper()
	a.c.must(volume.Snapshot(a.c.Context(), a.config, name))
	return maps.Clone(a.want)
}

func (c *cluster) verify(name string, want map[int64]uint64) *attached {
	c.Helper()
	a := c.attach("reader", name)
	a.want = want
	a.verify()
	return a
}

func TestSpaceSettlesAfterOverwritesAndRebuilds(t *testing.T) {
	bulky(t)
	simulate(t, 3, func(c *cluster) {
		const blocks = 600
		a := c.attach("a", volumeName)
		a.write(0, blocks)
		for round := range 10 {
			for range blocks / 6 {
				a.write(int64(c.n(blocks-5)), 6)
			}
			if round%2 == 1 {
				c.wipe(c.nodes[round%3])
				time.Sleep(time.Second)
				c.awaitHealth()
			}
		}
		s := c.settle()
		c.wantStored(blocks * block.Size * 3 / 2)
		if s.Volumes[0].Allocated != blocks*block.Size || s.Live < blocks*block.Size || s.Snapshot != 0 || s.Garbage > s.Live/2 {
			c.Errorf("settled at %+v", s)
		}

		a.snapshot("disk@old")
		a.write(0, blocks)
		if s := c.settle(); s.Snapshot < blocks*block.Size {
			c.Errorf("with a snapshot: %+v", s)
		}
		c.must(c.admin.DB.DeleteSnapshot(c.Context(), "disk@old"))
		c.settle()
		c.wantStored(blocks * block.Size * 3 / 2)
		a.verify()
	})
}

func TestRepairCollectionAndSnapshotDeletionTogether(t *testing.T) {
	simulate(t, 4, func(c *cluster) {
		a := c.attach("a", volumeName)
		var kept []map[int64]uint64
		for i := range 6 {
			for range 40 {
				a.write(int64(c.n(200)), 4)
			}
			kept = append(kept, a.snapshot(fmt.Sprint("disk@", i)))
		}
		c.must(c.admin.DB.Clone(c.Context(), "disk@1", "clone"))
		c.wipe(c.nodes[0])
		for i := 1; i < 6; i++ {
			c.must(c.admin.DB.DeleteSnapshot(c.Context(), fmt.Sprint("disk@", i)))
			for range 30 {
				a.write(int64(c.n(200)), 4)
			}
		}
		c.settle()
		snapshot, clone := c.verify("disk@0", kept[0]), c.verify("clone", kept[1])
		c.kill(c.nodes[1])
		c.kill(c.nodes[2])
		a.verify()
		snapshot.verify()
		clone.verify()
	})
}

func TestClonesDivergeAndOutliveTheirOrigin(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		db := c.admin.DB
		a := c.attach("a", volumeName)
		a.write(0, 100)
		a.kill() // so that taking the snapshot means a takeover
		frozen := (&attached{host: c.newHost("tool"), c: c, want: a.want}).snapshot("disk@s")
		c.must(db.Clone(c.Context(), "disk@s", "clone"))
		clone := c.verify("clone", maps.Clone(frozen))
		clone.write(50, 100)
		clone.trim(0, 10)
		a.takeOver("b").kill()

		snapshot := c.verify("disk@s", frozen)
		if err := snapshot.tryWrite(0, 1); !errors.Is(err, block.ErrReadOnly) || !snapshot.ReadOnly() {
			c.Errorf("writing to a snapshot gave %v", err)
		}
		c.wantError(db.DeleteVolume(c.Context(), volumeName), "has snapshots")
		c.wantError(db.DeleteSnapshot(c.Context(), "disk@s"), "is attached to reader")
		snapshot.verify()
		c.net.cut("reader", etcdName, 2*meta.LeaseTime) // a reader that has lost its lease is not waited for
		c.must(db.DeleteSnapshot(c.Context(), "disk@s"))
		c.must(db.DeleteVolume(c.Context(), volumeName))
		c.settle()
		_, err := snapshot.read(1)
		c.wantError(err, "snapshot has been deleted")
		clone.verify()

		clone.kill()
		c.must(db.DeleteVolume(c.Context(), "clone"))
		c.settle()
		c.wantStored(0)
	})
}

func TestAFullDiskRefusesWritesAndAllowsTheRest(t *testing.T) {
	for _, how := range []string{"by the volume", "by something else"} {
		t.Run(how, func(t *testing.T) {
			simulate(t, 3, func(c *cluster) {
				full := c.nodes[1].drive
				full.set(func(d *drive) { d.size = 8 << 20 })
				a := c.attach("a", volumeName)
				a.write(0, 900)
				if time.Sleep(5 * time.Second); how == "by something else" {
					full.set(func(d *drive) { d.taken = d.freeLocked() })
				}
				var err error
				for next := int64(900); err == nil; next += 10 {
					c.within(10*time.Second, "a write", func() { err = a.tryWrite(next, 10) })
				}
				if s := c.status(); !errors.Is(err, block.ErrNoSpace) || !s.Nodes[1].Full || s.DegradedExtents > 0 {
					c.Fatalf("got %v, with %+v", err, s)
				}
				a.verify()
				for first := int64(0); first < 2000; first += 10 {
					a.trim(first, 9)
				}
				for range 5 { // overwriting waits for the collector, and does not fail
					a.write(0, 100)
				}
				a.verify()
				a.kill()
				a.takeOver("b").kill()
				c.must(c.admin.DB.DeleteVolume(c.Context(), volumeName))
				c.settle()
				c.wantStored(0)
			})
		})
	}
}

func TestTheLargestVolumeIsThinAndZeroesTakeNoSpace(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		const last = meta.MaxSize/block.Size - 1
		a := c.attach("a", volumeName)
		a.write(last, 1)
		a.write(0, 512)
		c.must(block.Do(a.Volume, block.Request{Op: block.Write, Offset: 1 << 30, Data: make([]byte, 8<<20)}))
		c.must(block.Do(a.Volume, block.Request{Op: block.Zero, Offset: 1<<40 + 7, Length: 1 << 40}))
		runs, err := a.Runs(100, meta.MaxSize-100, 10)
		want := []block.Run{{Length: 512*block.Size - 100}, {Length: (last - 512) * block.Size, Hole: true}, {Length: block.Size}}
		if err != nil || !slices.Equal(runs, want) {
			c.Errorf("the runs are %v, %v; want %v", runs, err, want)
		}
		if err := a.tryWrite(last, 2); !errors.Is(err, block.ErrRange) {
			c.Errorf("writing past the end gave %v", err)
		}
		c.wantStored(560 * block.Size)
		a.trim(0, last+1)
		if s := c.settle(); s.Live != 0 {
			c.Errorf("%d bytes are live in an empty volume", s.Live)
		}
		c.wantStored(extentSlots * block.Size)
		a.kill()
		a.takeOver("b")
	})
}

func TestAnyOffsetAndLengthBehaveAsInAFile(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		c.must(c.admin.DB.CreateVolume(c.Context(), "small", 10*block.Size+512, 3))
		a := c.attach("a", "small")
		c.must(c.admin.DB.Grow(c.Context(), "small", 3<<19+512))
		time.Sleep(time.Second)
		file := make([]byte, 3<<19+512)
		for i := range 300 {
			offset := c.n(len(file))
			part := file[offset:][:c.n(min(len(file)-offset, []int{600, 20000, 2 << 20}[i%30/14])+1)]
			r := block.Request{Op: block.Op(c.n(3)), Offset: int64(offset), Length: int64(len(part)), Data: bytes.Repeat([]byte{byte(i)}, len(part))}
			if c.must(block.Do(a.Volume, r)); r.Op == block.Write {
				copy(part, r.Data)
			} else if r.Op == block.Zero {
				clear(part)
			} else if !bytes.Equal(part, r.Data) {
				c.Fatalf("%d bytes at %d differ", len(part), offset)
			}
		}
		a.kill()
		got := make([]byte, len(file))
		if c.must(block.Do(c.attach("b", "small").Volume, block.Request{Data: got})); !bytes.Equal(got, file) {
			c.Error("the volume differs after a takeover")
		}
	})
}

func TestARebuildLeavesTheReserveAlone(t *testing.T) {
	bulky(t)
	for name, filledLater := range map[string]bool{"a small disk": false, "a disk that fills meanwhile": true} {
		t.Run(name, func(t *testing.T) {
			simulate(t, 3, func(c *cluster) {
				const size, reserve = 4 << 20, 1 << 20
				a := c.attach("a", volumeName)
				a.write(0, 1500)
				c.settle()
				c.tune = func(config *node.Config) { config.RebuildRate = 1 << 20 }
				m := c.nodes[0]
				c.kill(m)
				time.Sleep(meta.LeaseTime + time.Second)
				m.drive = newDrive(m.drive.dice)
				shrink := func() { m.drive.set(func(d *drive) { d.size = size }) }
				if filledLater {
					time.AfterFunc(time.Second, shrink)
				} else {
					shrink()
				}
				c.start(m)
				time.Sleep(5 * time.Minute)
				if s := c.status(); len(m.drive.extents()) == 0 || m.current().Health().FreeBytes < reserve-extentSlots*slot.Size || s.RebuildingExtents > 0 {
					c.Fatalf("with no room for all the copies: %+v", s)
				}
				a.trim(0, 10)
				c.addNode("")
				c.eventually("the copies are made elsewhere", func(s status.Cluster) bool { return s.DegradedExtents == 0 })
				a.verify()
			})
		})
	}
}

func TestTrimsMakeRoomOnDisksWithNoneAtAll(t *testing.T) {
	bulky(t)
	for full := 1; full <= 3; full++ {
		t.Run(fmt.Sprint(full, " of 3"), func(t *testing.T) {
			simulate(t, 3, func(c *cluster) {
				for _, m := range c.nodes {
					m.drive.set(func(d *drive) { d.size = 32 << 20 })
				}
				a := c.attachWhole("a") // in extents that are longer than the ballast
				a.write(0, 4096)
				c.settle()
				for _, m := range c.nodes[:full] {
					m.drive.set(func(d *drive) { d.taken = d.freeLocked() })
				}
				if err := a.tryWrite(5000, 200); !errors.Is(err, block.ErrNoSpace) {
					c.Fatalf("a write gave %v", err)
				}
				// These leave garbage that takes more room to collect than there is.
				for first := int64(0); first < 4096; first += 128 {
					c.within(5*time.Second, "a trim", func() { a.trim(first, 32) })
					time.Sleep(time.Second)
				}
				a.verify()
				a.trim(300, 4096)
				c.settle()
				a.write(5000, 200)
				a.verify()
			})
		})
	}
}

// fillThinly writes scattered blocks until there is no room, and returns their numbers.
func (a *attached) fillThinly() (written []int64) {
	a.c.Helper()
	for i := int64(1); ; i++ {
		number := i * 2654435761 % (meta.MaxSize / block.Size)
		if err := a.tryWrite(number, 1); errors.Is(err, block.ErrNoSpace) {
			return written
		} else {
			a.c.must(err)
		}
		written = append(written, number)
	}
}

// attachWholeTo is attachWhole for any volume, which it makes if need be.
func (c *cluster) attachWholeTo(name string) *attached {
	c.Helper()
	if err := c.admin.DB.CreateVolume(c.Context(), name, meta.MaxSize, 3); !errors.Is(err, meta.ErrExists) {
		c.must(err)
	}
	h := c.newHost(name)
	h.config.ExtentSlots = 0
	v, err := h.attach(name)
	c.must(err)
	return &attached{v, h, c, map[int64]uint64{}}
}

func (c *cluster) resize(size int64) {
	for _, m := range c.nodes {
		m.drive.set(func(d *drive) { d.size = size })
	}
}

func TestAThinVolumeThatFillsTheDisksCanBeTrimmedWithoutEnd(t *testing.T) {
	bulky(t)
	for _, reserve := range []string{"whole", "taken by something else"} {
		t.Run("the reserve is "+reserve, func(t *testing.T) {
			simulate(t, 3, func(c *cluster) {
				const size = 16 << 20
				c.resize(size)
				neighbour, a := c.attachWholeTo("neighbour"), c.attachWholeTo(volumeName)
				neighbour.write(0, 200)
				written := a.fillThinly()
				time.Sleep(10 * time.Second)
				s, data := c.status(), int64(len(written)+200)*block.Size
				if data < size*5/8 || s.Live < data || s.Live > data+data/100 || s.Nodes[0].FreeBytes < size/5 {
					c.Fatalf("with %d bytes written: %+v", data, s)
				}
				for _, m := range c.nodes {
					if reserve != "whole" {
						m.drive.set(func(d *drive) { d.taken = d.freeLocked() })
					}
				}
				// Each takes a slot, and together they would take the reserve twice. Few free anything.
				for i := range 2000 {
					c.within(5*time.Second, "a trim", func() {
						if a.trim(written[i]+int64(min(i%50, 1)), 1); i%10 == 0 {
							neighbour.trim(int64(1000+i), 1)
						}
					})
					if i%100 == 99 {
						c.must(a.Close(c.Context()))
						next := c.attachWholeTo(volumeName)
						next.want, a = a.want, next
					}
				}
				a.verify()
				neighbour.trim(0, 100)
				neighbour.verify()

				for _, number := range written[:len(written)/2] {
					a.trim(number, 1)
				}
				time.Sleep(20 * time.Second)
				if again := len(neighbour.fillThinly()); reserve == "whole" && again < len(written)*2/5 || again == 0 {
					c.Errorf("trimming half of %d blocks made room for %d", len(written), again)
				}
				a.verify()
			})
		})
	}
}

func TestVolumesThatCollectTogetherDoNotExhaustTheReserve(t *testing.T) {
	bulky(t)
	simulate(t, 3, func(c *cluster) {
		const size, each = 64 << 20, 1000 // an extent's worth, and a quarter of the reserve
		c.resize(size)
		var volumes []*attached
		for i := range 11 {
			volumes = append(volumes, c.attachWholeTo(fmt.Sprint("v", i)))
			volumes[i].write(0, each)
		}
		a := c.attachWholeTo(volumeName)
		for next := int64(0); a.tryWrite(next, 100) == nil; next += 100 {
		}
		for _, v := range volumes {
			v.trim(0, each/5)
		}
		time.Sleep(time.Minute)
		if s := c.status(); s.Garbage > each/5*block.Size {
			c.Errorf("the trimmed space has not come back: %+v", s)
		}
		a.write(1<<20, each)
		for _, v := range volumes {
			v.verify()
		}
	})
}

func TestScatteredWritesCostLittleToStoreAndToAttach(t *testing.T) {
	bulky(t)
	simulate(t, 3, func(c *cluster) {
		const blocks = 2000
		a := c.attachWhole("a")
		for i := range int64(blocks) {
			if a.write(i<<21, 1); i%100 == 0 {
				time.Sleep(4 * time.Second) // for a checkpoint
			}
		}
		c.must(a.Close(c.Context()))
		c.wantStored(blocks * (slot.Size + 64))
		a.takeOver("b")
	})
}

func TestATakeoverNeedsNoRoom(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		a := c.attach("a", volumeName)
		a.write(0, 10)
		full := c.machineOf(c.openExtent().Replicas[2]).drive
		full.set(func(d *drive) { d.taken = d.freeLocked() })
		// The other copies take a write, and the writer dies before it can seal that off.
		c.net.cut("a", etcdName, time.Hour)
		go (&attached{a.Volume, a.host, c, map[int64]uint64{}}).tryWrite(100, 10) //nolint:errcheck // it cannot end well
		time.Sleep(time.Second)
		a.kill()
		b := a.takeOver("b")
		b.trim(0, 5)
		b.verify()
	})
}
