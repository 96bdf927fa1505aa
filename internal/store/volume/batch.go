package volume

import (
	"errors"
	"time"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/command"
	"github.com/farwire/farwire/internal/store/peers"
	"github.com/farwire/farwire/internal/store/slot"
)

var errStale = errors.New("the blocks changed meanwhile")

// change is part of a request that waits for the log.
type change struct {
	request *block.Request
	kind    slot.Kind
	slot.Range
	data     []byte
	fresh    bool         // a user's data, which may not take the disks' reserves
	placed   []slot.Place // for pages: where they went
	deadline time.Time

	// A conditional change is logged only if its blocks are still at expect, and
	// nothing ahead of it in the log changes them. If not it fails with errStale.
	conditional, stale bool
	expect             slot.Place
}

// cut returns the first n blocks as a change of their own, and keeps the rest.
func (c *change) cut(n int) change {
	head := *c
	head.Count, head.data = int64(n), c.data[:n*block.Size]
	c.First, c.Count, c.data, c.expect = c.First+int64(n), c.Count-int64(n), c.data[n*block.Size:], c.expect.Plus(n)
	if c.placed != nil {
		head.placed, c.placed = c.placed[:n], c.placed[n:]
	}
	c.request.Parts++
	return head
}

// batch is one append: its changes' blocks in order, then one slot with their trims.
type batch struct {
	peers.Exchange
	changes       []change
	at            slot.Place
	blocks, trims int
	acknowledged  int
	replicas      []slot.DiskID

	launched time.Time
	returned bool
	low      bool
	err      error
}

func (b *batch) slots() int { return b.blocks + min(b.trims, 1) }

func (b *batch) overlaps(r slot.Range) bool {
	for i := range b.changes {
		if c := &b.changes[i]; c.kind != slot.Page && !c.stale && c.Overlaps(r) {
			return true
		}
	}
	return false
}

// fillLocked moves changes into b, up to limit slots. It reports whether b may take more.
func (l *log) fillLocked(b *batch, q *queue[change], limit int) bool {
	for q.len() > 0 {
		c, room := q.front(), limit-b.slots()
		c.stale = c.conditional && !l.unchangedLocked(c, b)
		switch {
		case c.stale:
		case c.kind == slot.Trims && (b.trims == 0 && room == 0 || b.trims == slot.RangesPerSlot), c.kind != slot.Trims && room == 0:
			return false
		case c.kind == slot.Trims:
			b.trims++
		case c.Count > int64(room):
			b.changes, b.blocks, l.waiting = append(b.changes, c.cut(room)), b.blocks+room, l.waiting-room
			return false
		default:
			b.blocks += int(c.Count)
		}
		b.changes, l.waiting = append(b.changes, *c), l.waiting-len(c.data)/block.Size
		// Trims take effect last, and so would undo a later write of the batch.
		// And pages may have room that trims may not.
		last := c.conditional && c.kind == slot.Trims || c.kind == slot.Page && l.low
		if q.pop(); last {
			return false
		}
	}
	return true
}

func (l *log) unchangedLocked(c *change, b *batch) bool {
	for r, at := c.Range, c.expect; r.Count > 0; {
		found, n := l.v.index.Find(r)
		if found != at {
			return false
		}
		r.First, r.Count, at = r.First+n, r.Count-n, at.Plus(int(n))
	}
	for _, ahead := range l.flying.all() {
		if ahead.overlaps(c.Range) {
			return false
		}
	}
	return !b.overlaps(c.Range)
}

// send builds the slots and appends them. It only reads b.changes.
func (v *Volume) send(b *batch) {
	if b.slots() == 0 {
		return
	}
	slots := slot.Batch{Tags: b.Body[:b.slots()*slot.TagSize]}
	if only := &b.changes[0]; len(b.changes) == 1 && b.trims == 0 {
		slots.Data = only.data
	} else {
		slots.Data = v.Get(b.slots() * block.Size)
		defer v.Put(slots.Data)
	}
	if b.trims > 0 {
		clear(slots.Block(b.blocks))
	}
	next, trims := 0, 0
	for i := range b.changes {
		c := &b.changes[i]
		if c.stale {
			continue
		}
		if c.kind == slot.Trims {
			slot.PutRange(slots.Block(b.blocks), trims, c.Range)
			trims++
			continue
		}
		if len(b.changes) > 1 {
			copy(slots.Slice(next, int(c.Count)).Data, c.data)
		}
		for number := c.First; number < c.First+c.Count; number, next = number+1, next+1 {
			slots.Tag(next).Set(b.at.Plus(next), c.kind, number, b.acknowledged, slots.Block(next))
		}
	}
	if b.trims > 0 {
		slots.Tag(next).Set(b.at.Plus(next), slot.Trims, 0, b.acknowledged, slots.Block(next))
	}
	b.Out = slots.Data
	reply, err := v.Pool.Do(v.ctx, toAll(command.Append, b.replicas, b.at, slots.Tags), &b.Exchange)
	b.Out, b.low, b.err = nil, reply.Low, err
}

// toAll addresses a command to the primary, for it to pass on.
func toAll(op command.Op, replicas []slot.DiskID, at slot.Place, body []byte) command.Command {
	c := command.Command{Op: op, Disk: replicas[0], At: at, Body: body}
	copy(c.Forward[:], replicas[1:])
	return c
}

// applyLocked enters a durable batch in the index, in the order that replay would.
func (l *log) applyLocked(b *batch) {
	at := b.at
	for i := range b.changes {
		switch c := &b.changes[i]; {
		case c.stale:
			continue
		case c.kind == slot.Page:
			for j := range c.placed {
				c.placed[j] = at.Plus(j)
			}
			at = at.Plus(int(c.Count))
		case c.kind == slot.Data:
			l.v.index.Set(c.Range, at)
			at, l.unsaved = at.Plus(int(c.Count)), l.unsaved+int(c.Count)
		}
	}
	for i := range b.changes {
		c := &b.changes[i]
		if c.stale {
			l.done.note(c.request, errStale)
			continue
		}
		if c.kind == slot.Trims {
			l.v.index.Set(c.Range, 0)
			l.unsaved++
		}
		if c.fresh || c.kind == slot.Trims {
			l.userChanges++
		}
		l.done.note(c.request, nil)
	}
	l.next = b.at.Plus(b.slots())
}
