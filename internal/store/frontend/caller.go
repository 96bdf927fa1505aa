package frontend

import (
	"context"
	"errors"
	"sync"

	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/verbs"
)

// caller is the client's end of a link.
type caller struct {
	*link
	credits chan struct{} // holds one for each call in flight
	// Each slot's window, or nil if the device has none.
	windows  [call.Depth]*verbs.MW
	bindings [call.Depth]verbs.Binding

	mu   sync.Mutex
	idle []*slot // the last used is used next, as its memory is warm
}

func newCaller(l *link) *caller {
	c := &caller{link: l, credits: make(chan struct{}, call.Depth)}
	for i := range call.Depth {
		c.idle = append(c.idle, &l.slots[i])
		if l.host.noWindows {
			continue
		}
		if window, err := l.pd.NewMW(verbs.MWType2); err == nil {
			c.windows[i], l.chunkAccess = window, verbs.LocalWrite|verbs.WindowBind
		}
	}
	return c
}

// serve runs the link, and frees it once the last call has left.
func (c *caller) serve() {
	c.run()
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
	c.mu.Lock()
	s := c.idle[len(c.idle)-1]
	c.idle = c.idle[:len(c.idle)-1]
	c.mu.Unlock()
	defer func() {
		c.mu.Lock()
		c.idle = append(c.idle, s)
		c.mu.Unlock()
		<-c.credits
	}()
	s.out.next()
	s.in.next()
	m := message{flags: flags, command: x.Command, bulk: len(x.Out), room: len(x.In)}
	if m.bulk+m.room > maxInline {
		return c.stopOn(c.byKey(ctx, s, x, &m))
	}
	return c.stopOn(c.inline(ctx, s, x, &m))
}

func (c *caller) inline(ctx context.Context, s *slot, x *call.Call, m *message) error {
	m.flags, m.inline = m.flags|flagInline, x.Out
	if err := c.post(c.send(s, m)); err != nil {
		return err
	}
	reply, id, err := c.await(ctx, s, m)
	if err != nil {
		return err
	}
	copy(x.In, reply.inline)
	return c.finish(x, &reply, id)
}

// byKey lets the node at the call's buffer, or with a key at a sealed copy.
func (c *caller) byKey(ctx context.Context, s *slot, x *call.Call, m *message) error {
	buffer, access := x.Out, verbs.RemoteRead
	if m.room > 0 {
		buffer, access = x.In, verbs.RemoteWrite
	}
	sealed := s.out.overhead() > 0
	if sealed {
		buffer = c.host.Get(len(buffer) + sealSize)
		defer c.host.Put(buffer)
		if m.bulk > 0 {
			s.out.sealBulk(buffer, x.Out)
		}
	}
	exposed, err := c.offer(s, m, buffer, access)
	if err != nil {
		exposed.release()
		return err
	}
	reply, id, err := c.await(ctx, s, m)
	if exposed.release(); err == nil && sealed && reply.bulk > 0 {
		err = s.in.openBulk(x.In, buffer[:reply.bulk+sealSize])
	}
	if err != nil {
		return err
	}
	return c.finish(x, &reply, id)
}

// offer opens a key to buffer and sends the command. The key is a window's if
// it can be, and else that of a registration which lasts for this call.
func (c *caller) offer(s *slot, m *message, buffer []byte, access verbs.Access) (region, error) {
	window := c.windows[s.number]
	if chunk, _ := c.host.find(buffer); chunk < 0 || window == nil {
		if access == verbs.RemoteWrite {
			access |= verbs.LocalWrite
		}
		r, err := c.registerAlone(buffer, access)
		if err != nil {
			return r, err
		}
		m.remote = r.mr.Remote()
		return r, c.post(c.send(s, m))
	}
	r, err := c.register(buffer)
	if err != nil {
		return r, err
	}
	binding := &c.bindings[s.number]
	*binding = window.Binding(r.mr, r.offset, r.length, access)
	m.remote, m.flags = binding.Remote(), m.flags|flagRevoke
	return r, c.post(verbs.SendWR{Op: verbs.OpBind, Bind: binding}, c.send(s, m))
}

// await returns the reply to m, and the receive that holds it. If it fails, the link has stopped.
func (c *caller) await(ctx context.Context, s *slot, m *message) (reply message, id uint64, err error) {
	var got verbs.Completion
	select {
	case got = <-s.arrived:
		reply, err = s.in.decode(c.received(&got))
	case <-c.stopped:
		err = context.Cause(c.ctx)
	case <-ctx.Done():
		err = errAbandoned
	}
	switch {
	case err != nil:
	case reply.bulk > m.room || reply.flags != m.flags:
		err = errMalformed
	case m.flags&flagRevoke != 0 && (got.Flags&verbs.HasInvalidated == 0 || got.InvalidatedKey != m.remote.Key):
		err = errNotRevoked
	}
	return reply, got.ID, c.stopOn(err)
}

// finish succeeds even if the link fails now, as x may no longer be fit to repeat.
func (c *caller) finish(x *call.Call, reply *message, id uint64) error {
	x.Reply, x.In = append(x.Reply[:0], reply.command...), x.In[:reply.bulk]
	if err := c.receive(id); err != nil {
		c.fail(err)
	}
	return nil
}
