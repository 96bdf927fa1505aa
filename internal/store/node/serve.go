package node

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/internal/store/command"
	"github.com/farwire/farwire/internal/store/disk"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/peers"
	"github.com/farwire/farwire/internal/store/slot"
)

// Collecting an extent's garbage takes up to its size in free space, and on
// one machine several copies share a reserve.
const extentsPerReserve = 4

var errLengths = errors.New("the command and its data differ in length")

// Handle implements call.Handler.
func (n *Node) Handle(ctx context.Context, c *call.Call) {
	c.Reply = slices.Grow(c.Reply[:0], call.MaxCommand)
	cmd, err := command.Decode(c.Command)
	var reply command.Reply
	if err == nil {
		reply, err = n.serve(ctx, cmd, c)
	}
	if err != nil {
		reply = n.refusal(err)
	}
	if err != nil || cmd.Op != command.Read {
		c.In = c.In[:0]
	}
	c.Reply = reply.Encode(c.Reply)
}

// TryHandle implements call.QuickHandler, for reads of what is in memory.
func (n *Node) TryHandle(c *call.Call) bool {
	cmd, err := command.Decode(c.Command)
	if err != nil || cmd.Op != command.Read || cmd.Disk != n.ID() {
		return false
	}
	c.Reply = slices.Grow(c.Reply[:0], call.MaxCommand)
	tags, err := n.readSpans(cmd, c, false)
	if err == nil {
		c.Reply = command.Reply{Body: tags}.Encode(c.Reply)
	}
	return err == nil
}

func (n *Node) refusal(err error) command.Reply {
	if other, ok := errors.AsType[*peers.Error](err); ok {
		return command.Reply{Status: other.Status, Disk: other.Disk, Body: []byte(other.Cause)}
	}
	reply := command.Reply{Status: command.Failed, Body: []byte(err.Error())}
	switch {
	case errors.Is(err, disk.ErrMissing):
		reply.Status = command.Missing
	case errors.Is(err, disk.ErrFenced):
		reply.Status = command.Fenced
	case errors.Is(err, disk.ErrFull):
		reply.Status = command.Full
	}
	return reply
}

func (n *Node) serve(ctx context.Context, cmd command.Command, c *call.Call) (reply command.Reply, err error) {
	if cmd.Disk != n.ID() {
		return reply, fmt.Errorf("its address now has disk %v, not %v", n.ID(), cmd.Disk)
	}
	switch cmd.Op {
	case command.Ping:
		space := n.disk.Space()
		reply.Low, reply.Free = space.Low(), max(space.Free-space.Reserve, 0)
		reply.Slots = int(min(max(space.Reserve/extentsPerReserve/block.Size, 1), slot.PerExtent))
		return reply, n.disk.Err()
	case command.Report:
		reply.Body, err = json.Marshal(n.Health())
	case command.Open:
		return n.everywhere(ctx, cmd, nil, func() error { return n.create(ctx, cmd.At.Extent()) })
	case command.Append, command.Mend:
		return n.store(ctx, cmd, c.Out)
	case command.Read, command.Scan:
		reply.Body, err = n.readSpans(cmd, c, true)
	case command.Fence:
		reply.Slots, err = n.disk.Fence(ctx, cmd.At.Extent())
	case command.Witness:
		err = n.witness.now(ctx)
	default:
		err = fmt.Errorf("it does not know operation %d", cmd.Op)
	}
	return reply, err
}

// create brings the copy up to date first: a writer that has slept through a
// takeover must not bring back an extent that was fenced and then deleted.
func (n *Node) create(ctx context.Context, id slot.ExtentID) error {
	return n.disk.Create(ctx, id, false, func() error {
		if err := n.witness.now(ctx); err != nil {
			return err
		}
		if e, _ := n.DB.Extent(id); e.Sealed || e.Closing || !e.On(n.ID()) {
			return disk.ErrFenced
		}
		return nil
	})
}

func (n *Node) store(ctx context.Context, cmd command.Command, data []byte) (command.Reply, error) {
	b := slot.Batch{Tags: cmd.Body, Data: data}
	if len(b.Tags)%slot.TagSize != 0 || len(data) != b.Len()*block.Size {
		return command.Reply{}, errLengths
	}
	if err := command.CheckSpan(slot.Span{Place: cmd.At, Count: b.Len()}); err != nil {
		return command.Reply{}, err
	}
	// Checked before it is passed on, so that no replica is blamed for it.
	for i := range b.Len() {
		if !b.Valid(i, cmd.At.Plus(i)) {
			return command.Reply{}, fmt.Errorf("%v was damaged on its way", cmd.At.Plus(i))
		}
	}
	if cmd.Op == command.Mend {
		n.mended.Add(int64(b.Len()))
		return command.Reply{}, n.disk.Mend(cmd.At, b)
	}
	n.written.Add(int64(len(data)))
	n.spareCache(cmd.At, b.Len())
	return n.everywhere(ctx, cmd, data, func() error { return n.disk.Append(cmd.At, b) })
}

// spareCache keeps a growing copy out of memory unless it is the first, which
// serves the reads. Its pages are then reused while they are warm.
func (n *Node) spareCache(at slot.Place, slots int) {
	if at.Slot()/slot.PerCall == (at.Slot()+slots)/slot.PerCall {
		return
	}
	if e, _ := n.DB.Extent(at.Extent()); len(e.Replicas) > 0 && e.Replicas[0] != n.ID() {
		n.disk.Uncache(at)
	}
}

// everywhere does a command here while the disks that it is forwarded to do
// the same, and succeeds only if all do.
func (n *Node) everywhere(ctx context.Context, cmd command.Command, data []byte, here func() error) (command.Reply, error) {
	var failures [command.MaxForward + 1]error
	var low [command.MaxForward + 1]bool
	var others sync.WaitGroup
	for i, other := range cmd.Forwarded() {
		others.Add(1)
		n.forwarders.Go(func() {
			defer others.Done()
			x := peers.NewExchange()
			defer x.Release()
			x.Out = data
			reply, err := n.pool.Do(ctx, command.Command{Op: cmd.Op, Disk: other, At: cmd.At, Body: cmd.Body}, x)
			low[i+1], failures[i+1] = reply.Low, err
		})
	}
	failures[0] = here()
	low[0] = n.disk.Space().Low()
	others.Wait()
	return command.Reply{Low: slices.Contains(low[:], true)}, cmp.Or(failures[:]...)
}

// readSpans returns the tags, which it has put in their place in the reply.
func (n *Node) readSpans(cmd command.Command, c *call.Call, mayWait bool) ([]byte, error) {
	spans := command.Spans(cmd.Body)
	slots, err := spans.Slots()
	if err != nil {
		return nil, err
	}
	b := slot.Batch{Tags: c.Reply[command.ReplyHeader : command.ReplyHeader+slots*slot.TagSize], Data: c.In}
	if cmd.Op == command.Scan {
		b.Data = call.Heap{}.Get(slots * block.Size)
		defer call.Heap{}.Put(b.Data)
	}
	if len(b.Data) != slots*block.Size {
		return nil, errLengths
	}
	if err := n.readAll(spans, b, mayWait); err != nil {
		return nil, err
	}
	n.read.Add(int64(len(b.Data)))
	var e meta.Extent
	for i, next := 0, 0; i < spans.Len(); i++ {
		span := spans.At(i)
		if span.Place.Extent() != e.ID {
			e, _ = n.DB.Extent(span.Place.Extent())
		}
		for j := range span.Count {
			// A copy that missed the seal may hold more than the extent does.
			at := span.Place.Plus(j)
			if e.Sealed && at.Slot() >= e.Length || cmd.Op == command.Scan && !b.Valid(next, at) {
				clear(b.Tag(next))
				clear(b.Block(next))
			}
			next++
		}
	}
	return b.Tags, nil
}

// readAll reads what is in memory at once, and gives the device all the rest together.
func (n *Node) readAll(spans command.Spans, b slot.Batch, mayWait bool) (err error) {
	var slow chan error
	started := 0
	for i, next := 0, 0; i < spans.Len() && err == nil; i++ {
		span := spans.At(i)
		part := b.Slice(next, span.Count)
		next += span.Count
		switch err = n.disk.Read(span.Place, part, false); {
		case !mayWait || !errors.Is(err, disk.ErrWouldWait):
		case spans.Len() == 1:
			err = n.disk.Read(span.Place, part, true)
		default:
			if slow == nil {
				slow = make(chan error, spans.Len())
			}
			go func(done chan<- error) { done <- n.disk.Read(span.Place, part, true) }(slow)
			started, err = started+1, nil
		}
	}
	for range started {
		err = cmp.Or(<-slow, err)
	}
	return err
}
