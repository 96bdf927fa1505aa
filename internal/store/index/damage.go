package index

import (
	"slices"

	"github.com/farwire/farwire/internal/store/slot"
)

// Damage works out what lost pages held, from the slots of the extents that the
// checkpoint uses. Tell it of every slot in the order of the log, then call Repair.
//
// A block is in its newest slot, unless it has changed since in a way that left
// no trace: the trim may have been collected, or the newer slot lost. So the
// newest slots are candidates, and include every true place. The root says how
// many true places each extent has. Where the candidates are just as many, all
// are true; where there should be none, none is. The rest are in doubt, and lost.
type Damage struct {
	Pages int // how many are lost

	index *Index
	root  Root
	// The blocks that lost pages may have had, and those of them for which slots
	// from before since matter too. The trees serve as sets.
	doubted, uncovered tree
	since              slot.Place
	orphans            bool // pages are unaccounted for, as their directory is lost

	others map[int64][]slot.Place // candidates that may belong to another history
	unread map[slot.ExtentID]*[slot.PerExtent]bool
	pages  map[slot.ExtentID]int // slots that hold one
}

func newDamage(x *Index, root Root) *Damage {
	return &Damage{
		index: x, root: root, since: slot.Lost,
		others: map[int64][]slot.Place{}, unread: map[slot.ExtentID]*[slot.PerExtent]bool{}, pages: map[slot.ExtentID]int{},
	}
}

func (d *Damage) lose(p *page) {
	d.Pages, d.orphans = d.Pages+1, d.orphans || p.depth > 0
	if d.doubted.set(p.blocks, slot.Lost); p.since == 0 {
		d.uncovered.set(p.blocks, slot.Lost)
	} else {
		d.since = min(d.since, p.since)
	}
}

// settle notes that a later page has these blocks.
func (d *Damage) settle(r slot.Range) {
	if d.Pages > 0 {
		d.doubted.set(r, 0)
		d.uncovered.set(r, 0)
	}
}

func (t *tree) has(block int64) bool {
	at, _ := t.find(slot.Range{First: block, Count: 1})
	return at != 0
}

// Data tells of a slot that holds a block. If it is not sure, it may have been
// written to another volume, or after the checkpoint.
func (d *Damage) Data(at slot.Place, block int64, sure bool) {
	r := slot.Range{First: block, Count: 1}
	if !d.doubted.has(block) || at < d.since && !d.uncovered.has(block) {
		return
	}
	switch old, _ := d.index.find(r); {
	case old != slot.Lost && old >= at:
	case sure:
		d.index.put(r, at)
	default:
		d.others[block] = append(d.others[block], at)
	}
}

// Trim tells of a range in a slot of trims that is surely in the checkpoint.
func (d *Damage) Trim(at slot.Place, r slot.Range) {
	for _, run := range d.candidates(r) {
		if run.Place < at {
			d.index.put(run.Range, 0)
		}
	}
}

// Page tells of a slot that holds a page.
func (d *Damage) Page(at slot.Place) { d.pages[at.Extent()]++ }

// Unread tells of a slot that might hold anything.
func (d *Damage) Unread(at slot.Place) {
	if d.unread[at.Extent()] == nil {
		d.unread[at.Extent()] = new([slot.PerExtent]bool)
	}
	d.unread[at.Extent()][at.Slot()] = true
}

// candidates returns what the index has for the blocks of r that are in doubt.
func (d *Damage) candidates(r slot.Range) (runs []Run) {
	for doubted := range d.doubted.within(r) {
		runs = slices.AppendSeq(runs, d.index.within(doubted.Range))
	}
	return runs
}

// account is what is known of the slots in one extent that no sound page names.
type account struct {
	missing    int // how many the checkpoint needs
	candidates int
	unread     int
	pages      int // that could be orphans
}

func (a *account) certain() bool { return a.candidates+a.unread+a.pages == a.missing }

func (d *Damage) accounts(candidates []Run) map[slot.ExtentID]*account {
	x, accounts := d.index, map[slot.ExtentID]*account{}
	explain := func(at slot.Place, count int64) {
		if unread := d.unread[at.Extent()]; unread != nil {
			clear(unread[at.Slot():][:count])
		}
	}
	for run := range x.within(everything) {
		explain(run.Place, run.Count)
	}
	for _, at := range slices.Concat(x.stored.radixPages, placesOf(slices.Collect(all(x.stored.pages)))) {
		if unread := d.unread[at.Extent()]; unread == nil || !unread[at.Slot()] {
			d.pages[at.Extent()]--
		}
		explain(at, 1)
	}
	for id, needed := range d.root.Usage {
		a := &account{missing: needed - x.Needs(id)}
		if accounts[id] = a; d.orphans {
			a.pages = max(d.pages[id], 0)
		}
		for i := 0; d.unread[id] != nil && i < slot.PerExtent; i++ {
			if d.unread[id][i] {
				a.unread++
			}
		}
	}
	for _, run := range candidates {
		if a := accounts[run.Place.Extent()]; a != nil {
			a.missing, a.candidates = a.missing+int(run.Count), a.candidates+int(run.Count)
		}
	}
	for _, places := range d.others {
		for _, at := range places {
			if a := accounts[at.Extent()]; a != nil {
				a.candidates++
			}
		}
	}
	return accounts
}

// Repair leaves each block of the index right or lost. The next checkpoint writes it all.
func (d *Damage) Repair() {
	x, candidates := d.index, d.candidates(everything)
	accounts := d.accounts(candidates)
	for _, run := range candidates {
		x.put(run.Range, 0)
	}
	// The whole may add up where, for orphans, the extents do not.
	missing, found, unread := d.root.Mapped-x.mapped, int64(0), false
	for id, a := range accounts {
		if a.missing <= 0 {
			delete(accounts, id)
		} else {
			found, unread = found+int64(a.candidates), unread || a.unread > 0 || a.candidates+a.pages < a.missing
		}
	}
	exact := !unread && found == missing
	if unread && missing > 0 || found < missing || x.lost < d.root.Lost {
		// Some block has no candidate and yet is no hole, and it could be any.
		for doubted := range d.doubted.within(everything) {
			x.put(doubted.Range, slot.Lost)
		}
	}
	for block, places := range d.others {
		for _, at := range places {
			candidates = append(candidates, runOf(block, block+1, at))
		}
	}
	candidates = slices.DeleteFunc(candidates, func(run Run) bool { return missing <= 0 || accounts[run.Place.Extent()] == nil })
	for _, run := range candidates {
		x.put(run.Range, slot.Lost)
	}
	for _, run := range candidates {
		if exact || accounts[run.Place.Extent()].certain() {
			x.put(run.Range, run.Place)
		}
	}
	x.changed = []change{changeOf(everything)}
}
