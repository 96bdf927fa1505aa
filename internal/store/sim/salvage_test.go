package sim

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/slot"
	"github.com/farwire/farwire/internal/store/status"
	"github.com/farwire/farwire/internal/store/volume"
)

// salvage attaches a volume that should hold what a does, as far as it is not lost.
func (a *attached) salvage(name string) *attached {
	a.c.Helper()
	h := a.c.newHost("salvager")
	h.config.Salvage = true
	v, err := h.attach(name)
	a.c.must(err)
	return &attached{v, h, a.c, maps.Clone(a.want)}
}

func (a *attached) lostBlocks() (blocks []int64) {
	a.c.Helper()
	loss, err := a.Lost(a.c.Context())
	a.c.must(err)
	for i, r := range loss.Ranges {
		if i > 0 && r.Offset <= loss.Ranges[i-1].Offset+loss.Ranges[i-1].Length {
			a.c.Errorf("the ranges are not merged and in order: %v", loss.Ranges)
		}
		for number := r.Offset / block.Size; number < (r.Offset+r.Length)/block.Size; number++ {
			blocks = append(blocks, number)
		}
	}
	return blocks
}

// wantLost checks that just these blocks are listed and fail, at once, and that the rest are right.
func (a *attached) wantLost(blocks ...int64) {
	a.c.Helper()
	if listed := a.lostBlocks(); !slices.Equal(listed, blocks) {
		a.c.Fatalf("the blocks listed as lost are %v; want %v", listed, blocks)
	}
	a.c.within(5*time.Second, "reading the lost blocks", func() {
		for _, number := range blocks {
			if data, err := a.read(number); !errors.Is(err, volume.ErrLost) || slices.Max(data) != 0 {
				a.c.Fatalf("lost block %d reads %x, %v", number, data[:8], err)
			}
			delete(a.want, number)
		}
	})
	a.verify()
}

// reattach detaches, and attaches again without salvage.
func (a *attached) reattach(name string) *attached {
	a.c.Helper()
	a.c.must(a.Close(a.c.Context()))
	a.kill()
	next := a.c.attach("next", name)
	next.want = a.want
	return next
}

func blocksFrom(first, count int64) (blocks []int64) {
	for i := range count {
		blocks = append(blocks, first+i)
	}
	return blocks
}

// everyCopy calls do for each file of an extent.
func (c *cluster) everyCopy(id slot.ExtentID, do func(m *machine, name string)) {
	for _, m := range c.nodes {
		for _, name := range m.drive.extents() {
			if extentOf(name) == id {
				do(m, name)
			}
		}
	}
}

func (c *cluster) rotEverywhere(at slot.Place, offset int) {
	c.everyCopy(at.Extent(), func(m *machine, name string) { m.drive.rot(name, at.Slot()*slot.Size+offset) })
}

func (c *cluster) deleteEverywhere(id slot.ExtentID) {
	c.everyCopy(id, func(m *machine, _ string) { c.kill(m) })
	c.everyCopy(id, func(m *machine, name string) {
		m.drive.set(func(d *drive) { delete(d.names, name) })
		c.start(m)
	})
	time.Sleep(time.Second)
}

// slots lists those of one kind that a volume has written, in order.
func (c *cluster) slots(name string, kind slot.Kind) (places []slot.Place) {
	var extents []meta.Extent
	c.admin.DB.View(func(s *meta.State) {
		for _, id := range slices.Sorted(maps.Keys(s.Extents)) {
			if s.Extents[id].Volume == s.Volumes[name].ID {
				extents = append(extents, s.Extents[id])
			}
		}
	})
	for _, e := range extents {
		tags, err := c.admin.Scan(c.Context(), e.Replicas[0], slot.Span{Place: slot.At(e.ID, 0), Count: extentSlots})
		c.must(err)
		for i := range extentSlots {
			if tags.Tag(i).Kind() == kind {
				places = append(places, slot.At(e.ID, i))
			}
		}
	}
	return places
}

func TestSalvageLosesJustTheBlocksOfADamagedLogSlot(t *testing.T) {
	for name, damage := range map[string]struct {
		slot, offset int
		lost         []int64
	}{
		"a block":           {1, 100, []int64{11}},
		"a block's number":  {1, 0, []int64{11}},
		"a slot's kind":     {1, 7, []int64{11}},
		"a range of a trim": {3, slot.TagSize, []int64{18, 19}},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, 3, func(c *cluster) {
				a := c.attach("a", volumeName)
				a.write(0, 20)
				a = a.reattach(volumeName)
				a.write(10, 3)
				a.trim(18, 5)
				a.write(30, 1)
				a.kill()
				c.rotEverywhere(slot.At(c.openExtent().ID, damage.slot), damage.offset)
				_, err := c.newHost("b").attach(volumeName)
				c.wantError(err, "--salvage")

				a = a.salvage(volumeName)
				a.wantLost(damage.lost...)
				if runs, err := a.Runs(damage.lost[0]*block.Size, block.Size, 1); err != nil || runs[0].Hole {
					c.Errorf("a lost block is described as %v, %v", runs, err)
				}
				if err := block.Do(a.Volume, block.Request{Op: block.Write, Offset: damage.lost[0] * block.Size, Data: []byte{1}}); err == nil {
					c.Error("part of a lost block was written")
				}
				time.Sleep(100 * time.Millisecond)
				a.kill()
				a = a.takeOver("c")
				a.wantLost(damage.lost...)
				a.snapshot("disk@s")
				c.verify("disk@s", a.want).wantLost(damage.lost...)

				a.write(11, 1)
				a.trim(18, 2)
				a.wantLost()
				a.reattach(volumeName).wantLost()
			})
		})
	}
}

func TestSalvageGivesUpWhatHasNoCopyLeftAndCollectionGoesOn(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		a := c.attach("a", volumeName)
		a.write(0, 300)
		c.must(a.Close(c.Context()))
		data := c.slots(volumeName, slot.Data)
		var lost []int64
		for number, at := range data {
			if at.Extent() == data[0].Extent() || number == 200 {
				lost = append(lost, int64(number))
			}
		}
		c.deleteEverywhere(data[0].Extent())
		c.rotEverywhere(data[200], 100)
		c.within(time.Second, "the salvage", func() { a = a.salvage(volumeName) })
		a.wantLost(lost...)
		a = a.reattach(volumeName)
		a.wantLost(lost...)

		a.trim(100, 100)
		a.trim(201, 99)
		time.Sleep(20 * time.Second)
		c.wantStored(2 * extentSlots * slot.Size)
		if v := c.status().Volumes[0]; v.Health != status.Degraded || !strings.HasPrefix(v.Reason, fmt.Sprint(len(lost), " blocks are lost")) {
			c.Errorf("the volume's status is %+v", v)
		}
		a.wantLost(lost...)
	})
}

func TestSalvageWaitsOnceForAbsentNodesAndKeepsWhatTheyMayBringBack(t *testing.T) {
	simulate(t, 4, func(c *cluster) {
		c.must(c.admin.DB.CreateVolume(c.Context(), "single", 1<<30, 1))
		a := c.attach("a", "single")
		for i := range int64(24) { // each in an extent of its own
			a.write(i*100, 40)
			a = a.reattach("single")
		}
		c.must(a.Close(c.Context()))
		pages, away := c.slots("single", slot.Page), map[*machine]bool{}
		holder := func(at slot.Place) *machine {
			e, _ := c.admin.DB.Extent(at.Extent())
			return c.machineOf(e.Replicas[0])
		}
		stays := holder(pages[len(pages)-1])
		var lost []int64
		for i, at := range c.slots("single", slot.Data) {
			if m := holder(at); m != stays && (away[m] || len(away) == 0) {
				away[m], lost = true, append(lost, int64(i/40*100+i%40))
			}
		}
		for m := range away {
			c.net.cut(m.name, "", time.Hour)
		}
		whole := maps.Clone(a.want)
		c.within(10*time.Second, "the salvage", func() { a = a.salvage("single") })
		a.wantLost(lost...)
		a = a.reattach("single")
		a.wantLost(lost...)

		for m := range away {
			c.net.cut(m.name, "", 0)
		}
		c.settle()
		a.want = whole
		a.wantLost()
	})
}

func TestSalvageYieldsTheVolumeWithoutItsLog(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		a := c.attach("a", volumeName)
		a.write(0, 20)
		a = a.reattach(volumeName)
		saved := maps.Clone(a.want)
		a.write(100, 5)
		a.kill()
		c.deleteEverywhere(c.openExtent().ID)
		a.want = saved
		a = a.salvage(volumeName)
		if loss, err := a.Lost(c.Context()); err != nil || !loss.Untraced {
			c.Errorf("the loss is %+v, %v", loss, err)
		}
		a.write(100, 5)
		a.reattach(volumeName).wantLost()
	})
}

func TestSalvageWithNoNodeAtAllWaitsOnce(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		a := c.attach("a", volumeName)
		for i := range int64(1500) {
			a.write(i*3, 1)
		}
		a.kill()
		for _, m := range c.nodes {
			c.net.cut(m.name, "", time.Hour)
		}
		c.within(volume.DefaultTimeout+30*time.Second, "the salvage", func() { a = a.salvage(volumeName) })
		c.within(5*time.Second, "a read", func() {
			if _, err := a.read(0); !errors.Is(err, volume.ErrLost) {
				c.Errorf("a read gave %v", err)
			}
		})
		// Nothing could be committed, so nothing has been given up.
		a.kill()
		for _, m := range c.nodes {
			c.net.cut(m.name, "", 0)
		}
		c.awaitHealth()
		b := c.attach("b", volumeName)
		for number := range int64(1000) {
			b.want[number*3] = a.want[number*3]
		}
		b.wantLost()
	})
}

func TestSalvageMakesUpForLostPagesFromTheTags(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		a := c.attach("a", volumeName)
		scatter := func() {
			for i := range int64(400) {
				a.write(i*7919%1000*1001, 1)
				if a.want[i*1001+1] = 0; i%10 == 9 {
					a.write((i-3)*7919%1000*1001, 1)
					a.trim((i-5)*7919%1000*1001, 1)
				}
			}
		}
		scatter()
		frozen := &attached{c: c, want: a.snapshot("disk@s")}
		a.write(1001, 30) // into the snapshot's last extent
		c.must(c.admin.DB.Clone(c.Context(), "disk@s", "clone"))
		clone := c.verify("clone", maps.Clone(frozen.want))
		clone.write(2002, 3)
		c.must(clone.Close(c.Context()))
		c.must(a.Close(c.Context()))
		for _, at := range slices.Concat(c.slots(volumeName, slot.Page), c.slots("clone", slot.Page)) {
			c.rotEverywhere(at, 100)
		}
		_, err := c.newHost("b").attach("disk@s")
		c.wantError(err, "--salvage")

		frozen.want[1002+1] = 0
		frozen.salvage("disk@s").wantLost()
		for name, was := range map[string]*attached{volumeName: a, "clone": clone} {
			salvaged := was.salvage(name)
			salvaged.wantLost()
			salvaged.reattach(name).wantLost()
		}
	})
}

func TestSalvageBringsBackNoBlockWhoseTrimHasBeenCollected(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		a := c.attach("a", volumeName)
		a.write(0, 40)
		a = a.reattach(volumeName)
		a.trim(5, 1)
		a = a.reattach(volumeName)
		a.write(100, 40)
		a.want[50] = 0
		c.must(a.Close(c.Context()))
		c.settle()
		for _, at := range c.slots(volumeName, slot.Page) {
			c.rotEverywhere(at, 100)
		}
		// One of the first extent's blocks was trimmed, and nothing says which.
		a.salvage(volumeName).wantLost(blocksFrom(0, 40)...)
	})
}
