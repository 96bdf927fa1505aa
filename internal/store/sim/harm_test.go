package sim

import (
	"slices"
	"time"

	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/slot"
	"github.com/farwire/farwire/internal/store/wait"
)

// These faults destroy data on any node. They strike only what the other
// copies can bear, which is judged by what is really on the drives.

// zombieTime outlasts any writer that has been taken over.
const zombieTime = 30 * time.Second

func (d *drive) diskID() (id slot.DiskID) {
	d.set(func(d *drive) { id = d.id })
	return id
}

// intact reports whether the drive can be counted on for all of an extent.
func (d *drive) intact(e meta.Extent) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.syncFailed || d.misreads > 0 {
		return false
	}
	if !e.Sealed {
		return !d.harmed[e.ID]
	}
	var held image
	for name, f := range d.names {
		if extentOf(name) == e.ID {
			held = f.synced
		}
	}
	if held.size < e.Length*slot.Size {
		return false
	}
	for i, p := range held.pages[:e.Length] {
		if p.unreadable || !(slot.Batch{Tags: p.bytes[:slot.TagSize], Data: p.bytes[slot.TagSize:]}).Valid(0, slot.At(e.ID, i)) {
			return false
		}
	}
	return true
}

// extents returns the records of the node's extents, and a channel that is closed when they may have changed.
func (a aim) extents() (held map[slot.ExtentID]meta.Extent, changed <-chan struct{}) {
	time.Sleep(time.Microsecond) // so that the copy of the metadata is current
	held, id := map[slot.ExtentID]meta.Extent{}, a.node.drive.diskID()
	changed = a.admin.DB.View(func(s *meta.State) {
		for _, e := range s.Extents {
			if e.On(id) {
				held[e.ID] = e
			}
		}
	})
	return held, changed
}

// spare reports whether an extent can do without the node's copy.
func (a aim) spare(e meta.Extent) bool {
	intact, present := 0, 0
	for _, m := range a.nodes {
		id := m.drive.diskID()
		if e.On(id) {
			present++
		}
		if m != a.node && slices.Contains(e.Replicas, id) && m.drive.intact(e) {
			intact++
		}
	}
	if !e.Sealed {
		return !e.Closing && intact >= 2 // as many as a takeover needs
	}
	return intact > max(present-e.Copies, 0) // any copy that is one too many may be given up
}

func (a aim) expendable() bool {
	held, _ := a.extents()
	for _, e := range held {
		if !a.spare(e) {
			return false
		}
	}
	return true
}

func (a aim) holdsSpareCopies() bool {
	held, _ := a.extents()
	for _, e := range held {
		if a.spare(e) {
			return true
		}
	}
	return false
}

// spoil damages each file somewhere, if its extent can bear that.
func (a aim) spoil(damage func(d *drive, name string, offset int)) {
	held, _ := a.extents()
	for _, name := range a.node.drive.extents() {
		if e, ok := held[extentOf(name)]; ok && a.spare(e) {
			damage(a.node.drive, name, -1)
			a.node.drive.set(func(d *drive) { d.harmed[e.ID] = true })
		}
	}
}

func (a aim) failReads() {
	weak := a.node.drive
	weak.set(func(d *drive) { d.misreads = []int{5, 50, 100}[a.n(3)] })
	a.after(a.span, func() { weak.set(func(d *drive) { d.misreads = 0 }) })
}

// failSync fails one that comes soon, and before the extents change. The disk
// is then taken out, and run.revive replaces it.
func (a aim) failSync() {
	_, changed := a.extents()
	if !a.expendable() {
		return
	}
	a.node.drive.set(func(d *drive) { d.failSync = true })
	select {
	case <-changed:
	case <-time.After(time.Second):
	}
	a.node.drive.set(func(d *drive) { d.failSync = false })
}

// stopped kills the node, and reports whether its data is still expendable then.
func (a aim) stopped() bool {
	a.kill(a.node)
	return a.expendable()
}

func (a aim) wipeDisk() {
	if a.stopped() {
		a.wipe(a.node)
	}
}

// mayRollBack spaces rollbacks out, as two could undo both fences of one takeover.
func (a aim) mayRollBack() bool {
	return a.node.drive.backup != nil && time.Since(a.rolledBack) > zombieTime && a.expendable()
}

func (a aim) mayRollBackOpen() bool {
	return a.openExtent().On(a.node.drive.diskID()) && a.mayRollBack()
}

func (a aim) rollBack() {
	if a.stopped() {
		a.startFromBackup()
	}
}

// rollBackForTakeover has a takeover meet a copy of the open extent that has no
// flaw, but lacks the last writes. For a while no other copy answers.
func (a aim) rollBackForTakeover() {
	a.node.drive.backUp()
	for range 6 {
		a.midRequest()
	}
	if !a.stopped() {
		return
	}
	a.killHosts()
	a.startFromBackup()
	open := a.openExtent()
	for _, m := range a.nodes {
		if m != a.node && open.On(m.drive.diskID()) {
			a.net.cut(m.name, "host0", 2*meta.LeaseTime)
			a.net.cut(m.name, "host1", 2*meta.LeaseTime)
		}
	}
	wait.For(a.ctx, meta.LeaseTime)
}

func (a aim) startFromBackup() {
	a.node.drive.restore()
	a.rolledBack = time.Now()
	held, _ := a.extents()
	for id := range held {
		a.node.drive.set(func(d *drive) { d.harmed[id] = true })
	}
	a.start(a.node)
}
