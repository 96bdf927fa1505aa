package frontend

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/verbs"
)

// caller is the client's end of a link.
type caller struct {
	*link
	credits    chan struct{} // holds one for each call in flight
	allWindows bool
	// Each slot's window, or nil if the device has none.
	windows  [call.Depth]*verbs.MW
	bindings [call.Depth]verbs.Binding
	lent     verbs.Remote   // of no length unless the node lends a region
	byRDMA   *atomic.Uint64 // counts started calls that are answered

	started    [call.Depth]atomic.Pointer[started]
	unanswered atomic.Int32  // how many of those there are
	wanted     chan struct{} // wakes collect

	mu   sync.Mutex
	idle []*slot // the last used is used next, as its memory is warm
}

func newCaller(l *link, lent verbs.Remote, byRDMA *atomic.Uint64) *caller {
	c := &caller{link: l, lent: lent, byRDMA: byRDMA, credits: make(chan struct{}, call.Depth), wanted: make(chan struct{}, 1)}
	l.intercept = c.advance
	for i := range call.Depth {
		c.idle = append(c.idle, &l.slots[i])
		if !l.Device.Traits().Type2Windows || lent.Length > 0 {
			continue
		}
		// A NIC may have run out of windows. The slot then does without.
		if window, err := l.PD.NewMW(verbs.MWType2); err == nil {
			c.windows[i], l.chunkAccess = window, verbs.LocalWrite|verbs.WindowBind
		}
	}
	c.allWindows = !slices.Contains(c.windows[:], nil)
	return c
}

// serve runs the link, and frees it once the last call has left.
func (c *caller) serve() {
	var collector sync.WaitGroup
	collector.Go(c.collect)
	c.run()
	collector.Wait()
	c.failStarted()
	for range cap(c.credits) {
		c.credits <- struct{}{}
	}
	for _, window := range c.windows {
		if window != nil {
			window.Close()
		}
	}
	c.free()
}

var (
	// Nothing less than the end of the link keeps the node from a caller's memory.
	errAbandoned  = errors.New("a call was abandoned")
	errNotRevoked = errors.New("the node answered without revoking the call's key")
)

// do makes a call, or with flagProbe an empty exchange. Any failure, except to
// get a credit before ctx ends, is the end of the link.
func (c *caller) do(ctx context.Context, x *call.Call, flags uint8) error {
	select {
	case c.credits <- struct{}{}:
	case <-c.stopped:
		return context.Cause(c.ctx)
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	s := c.takeSlot()
	defer c.putSlot(s)
	if ctx.Done() != nil {
		defer context.AfterFunc(ctx, c.abandon)()
	}
	m := message{flags: flags, command: x.Command, bulk: len(x.Out), room: len(x.In)}
	if m.bulk+m.room > maxInline {
		return c.stopOn(c.large(s, x, &m))
	}
	return c.stopOn(c.inline(s, x, &m))
}

// takeSlot is for the holder of a credit, which putSlot returns.
func (c *caller) takeSlot() *slot {
	c.mu.Lock()
	defer c.mu.Unlock()
	s := c.idle[len(c.idle)-1]
	c.idle = c.idle[:len(c.idle)-1]
	s.out.next()
	s.in.next()
	return s
}

func (c *caller) putSlot(s *slot) {
	c.mu.Lock()
	c.idle = append(c.idle, s)
	c.mu.Unlock()
	<-c.credits
}

func (c *caller) abandon() { c.fail(errAbandoned) }

func (c *caller) inline(s *slot, x *call.Call, m *message) error {
	m.flags, m.inline = m.flags|flagInline, x.Out
	reply, err := c.exchange(s, m, c.send(s, m))
	if err == nil {
		c.finish(x, &reply)
	}
	return err
}

// large moves the data of the call's own buffer, or with a key of a sealed copy.
func (c *caller) large(s *slot, x *call.Call, m *message) (err error) {
	buffer, sealed := x.Out, s.out.overhead() > 0
	if m.room > 0 {
		buffer = x.In
	}
	if sealed {
		buffer = c.host.Get(len(buffer) + sealSize)
		defer c.host.Put(buffer)
		if m.bulk > 0 {
			s.out.sealBulk(buffer, x.Out)
		}
	}
	var reply answer
	if c.lent.Length > 0 {
		reply, err = c.byLoan(s, m, buffer)
	} else {
		reply, err = c.byKey(s, m, buffer)
	}
	if err == nil && sealed && reply.bulk > 0 {
		err = s.in.openBulk(x.In, buffer[:reply.bulk+sealSize])
	}
	if err == nil {
		c.finish(x, &reply)
	}
	return err
}

// byKey opens a key to buffer for the node. The key is a window's if it can be,
// and else that of a registration which lasts for this call.
func (c *caller) byKey(s *slot, m *message, buffer []byte) (answer, error) {
	window, access, local := c.windows[s.number], verbs.RemoteRead, verbs.Access(0)
	if m.room > 0 {
		access, local = verbs.RemoteWrite, verbs.LocalWrite
	}
	if chunk, _ := c.host.find(buffer); chunk < 0 || window == nil {
		r, err := c.registerAlone(buffer, local|access)
		if err != nil {
			return answer{}, err
		}
		defer r.release()
		m.remote = r.mr.Remote()
		return c.exchange(s, m, c.send(s, m))
	}
	r, err := c.register(buffer)
	if err != nil {
		return answer{}, err
	}
	bind := c.bind(s, m, r, access)
	return c.exchange(s, m, bind, c.send(s, m))
}

// bind returns the request that opens the slot's window on r, and puts its key in m.
func (c *caller) bind(s *slot, m *message, r region, access verbs.Access) verbs.SendWR {
	binding := &c.bindings[s.number]
	*binding = c.windows[s.number].Binding(r.mr, r.offset, r.length, access)
	m.remote, m.flags = binding.Remote(), m.flags|flagRevoke
	return verbs.SendWR{Op: verbs.OpBind, Bind: binding}
}

// byLoan Writes to or Reads from the node's region. Shared memory copies once
// only into or out of a region that it has mapped, and a mapping cannot be
// revoked in the middle of a copy. So the memory that is mapped is the link's
// own, and a node that wakes from a pause can never reach ours.
func (c *caller) byLoan(s *slot, m *message, buffer []byte) (answer, error) {
	r, err := c.register(buffer)
	if err != nil {
		return answer{}, err
	}
	defer r.release()
	m.flags |= flagLent
	if m.bulk > 0 {
		return c.exchange(s, m, verbs.SendWR{Op: verbs.OpWrite, Local: r.span(), Remote: c.loanOf(s)}, c.send(s, m))
	}
	reply, err := c.exchange(s, m, c.send(s, m))
	if err == nil && reply.bulk > 0 {
		err = c.complete(s, c.fetch(s, r, &reply))
	}
	return reply, err
}

func (c *caller) loanOf(s *slot) verbs.Remote { return c.lent.At(uint64(s.number) * lentStride) }

// fetch returns the request that Reads a reply's data from the lent region.
func (c *caller) fetch(s *slot, to region, reply *answer) verbs.SendWR {
	to.length = reply.bulk + s.in.overhead()
	return verbs.SendWR{Op: verbs.OpRead, Local: to.span(), Remote: c.loanOf(s)}
}

// answer is a reply, and the receive that holds it.
type answer struct {
	message
	receive uint64
}

// exchange posts requests, the last of which sends m. If it fails, the link has stopped.
func (c *caller) exchange(s *slot, m *message, wrs ...verbs.SendWR) (answer, error) {
	if err := c.post(wrs...); err != nil {
		return answer{}, err
	}
	got, err := await(c.link, s.arrived)
	if err != nil {
		return answer{}, err
	}
	reply, err := c.decodeReply(s, m, &got)
	return reply, c.stopOn(err)
}

func (c *caller) decodeReply(s *slot, m *message, got *verbs.Completion) (answer, error) {
	reply, err := s.in.decode(c.received(got))
	switch {
	case err != nil:
	case reply.bulk > m.room || reply.flags != m.flags:
		err = errMalformed
	case m.flags&flagRevoke != 0 && (got.Flags&verbs.HasInvalidated == 0 || got.InvalidatedKey != m.remote.Key):
		err = errNotRevoked
	}
	return answer{reply, got.ID}, err
}

// finish cannot fail the call, which it leaves unfit to repeat.
func (c *caller) finish(x *call.Call, reply *answer) {
	copy(x.In, reply.inline)
	x.Reply, x.In = append(x.Reply[:0], reply.command...), x.In[:reply.bulk]
	if err := c.receive(reply.receive); err != nil {
		c.fail(err)
	}
}
