package stream

import (
	"context"
	"errors"
	"sync"

	rdmalink "github.com/farwire/farwire/internal/link"
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/stream/internal/slab"
	"github.com/farwire/farwire/stream/internal/streamproto"
	"github.com/farwire/farwire/verbs"
)

// link is a queue pair as a session sees it. On a NIC it uses nothing that iWARP
// lacks. Its methods need conn.mu.
type link struct {
	conn      *Conn
	name      string
	traits    verbs.Traits // of the device's kind
	*queues                // nil until they are made
	connected bool
	setup     *rdmalink.Setup // made with the queues
	armed     bool
	failure   error // for the session to hear at the end of its call

	ctx     context.Context // of the goroutine that drives; nil once it is used up
	cancel  context.CancelFunc
	spinner spinner

	unposted *requests
	holds    rdma.Queue[*slab.Block] // for each request outstanding, by its ID
}

var _ streamproto.Link = (*link)(nil)

// Work requests and completions are large, so only busy links hold any.
type (
	completionBatch [32]verbs.Completion
	requests        struct{ list []verbs.SendWR }
)

var (
	completions  = sync.Pool{New: func() any { return new(completionBatch) }}
	requestLists = sync.Pool{New: func() any { return new(requests) }}
)

func (c *Conn) newLink(name string) *link {
	c.link = &link{conn: c, name: name, traits: verbs.Traits(rdmalink.Named(name).Traits)}
	return c.link
}

func (l *link) Name() string { return l.name }

func (l *link) Sizes() streamproto.Sizes {
	// A segment and its notice just fill four of the largest datagrams.
	sizes := streamproto.Sizes{Segment: 255 << 10, Credits: streamproto.MaxCredits}
	switch {
	case l.traits.MapsRegions: // a Write there waits for the Sends before it, but not for Writes with immediate
		sizes.Segment, sizes.Trailers = 128<<10, true
	case l.traits.Hardware: // its queues take their full size at once
		sizes.Credits = streamproto.MaxCredits / 4
	}
	return sizes
}

// Sent rests on completions where the device cannot tell.
func (l *link) Sent() bool {
	return l.failure == nil && (l.holds.Len() == 0 || !l.traits.Hardware && l.QP.Push())
}

func (l *link) AddReceives() { l.fail(l.addReceives(l.receives)) }

func (l *link) Ready() bool { return l.failure == nil && l.holds.Len()+3 <= l.maxSends }

func (l *link) Send(block *slab.Block, length int) {
	l.transfer(verbs.OpSend, block, length, streamproto.Remote{})
}

func (l *link) Write(block *slab.Block, length int, to streamproto.Remote) {
	l.transfer(verbs.OpWrite, block, length, to)
}

func (l *link) WriteFrame(block *slab.Block, length int, to streamproto.Remote, at uint32) {
	l.transfer(verbs.OpWriteImm, block, length, to).Imm = at
}

func (l *link) transfer(op verbs.Op, block *slab.Block, length int, remote streamproto.Remote) *verbs.SendWR {
	span, err := l.domain.span(block, length)
	l.fail(err)
	wr := l.request(op, block)
	wr.Local, wr.Remote = span, verbs.Remote{Addr: remote.Addr, Key: remote.Key}
	return wr
}

func (l *link) request(op verbs.Op, block *slab.Block) *verbs.SendWR {
	if l.unposted == nil {
		l.unposted = requestLists.Get().(*requests)
	}
	wr := verbs.SendWR{ID: l.holds.Tail(), Op: op, Flags: verbs.Unsignaled}
	*l.holds.Push() = block
	l.unposted.list = append(l.unposted.list, wr)
	return &l.unposted.list[len(l.unposted.list)-1]
}

func (l *link) fail(err error) {
	if l.failure == nil {
		l.failure = err
	}
}

func (l *link) Flush(settle bool) {
	if l.unposted == nil {
		return
	}
	list := l.unposted.list
	if settle {
		list[len(list)-1].Flags = 0
	}
	if l.failure == nil {
		_, l.failure = l.QP.PostSend(list...)
	}
	l.unposted.list = list[:0]
	requestLists.Put(l.unposted)
	l.unposted = nil
}

func (l *link) Expose(size int) (*streamproto.Region, error) {
	// Shared memory maps only what may be read. The ring holds nothing but the peer's own data.
	const access = verbs.RemoteRead | verbs.RemoteWrite
	if l.domain != l.device.shared {
		mr, err := l.domain.pd.Alloc(size, verbs.LocalWrite|access)
		if err != nil {
			return nil, err
		}
		return l.region(mr, mr.Remote(), nil), nil
	}
	mr, err := l.domain.pd.Alloc(size, verbs.LocalWrite|verbs.WindowBind)
	if err != nil {
		return nil, err
	}
	window, err := l.domain.pd.NewMW(verbs.MWType2)
	if err != nil {
		return nil, errors.Join(err, mr.Close())
	}
	binding := window.Binding(mr, 0, size, access)
	l.request(verbs.OpBind, nil).Bind = &binding
	return l.region(mr, binding.Remote(), window), nil
}

func (l *link) region(mr *verbs.MR, remote verbs.Remote, window *verbs.MW) *streamproto.Region {
	q := l.queues
	q.users++
	return &streamproto.Region{Bytes: mr.Bytes(), Remote: streamproto.Remote{Addr: remote.Addr, Key: remote.Key}, Close: func() {
		if window != nil {
			l.fail(window.Close())
		}
		l.fail(mr.Close())
		q.release()
	}}
}

func (l *link) Close() {
	l.conn.link = nil
	l.interrupt()
	if l.queues == nil {
		return
	}
	l.queues.close() //nolint:staticcheck // l.close would read as l.Close
	l.releaseBefore(l.holds.Tail())
}

func (l *link) releaseBefore(id uint64) {
	for ; l.holds.Head() < id; l.holds.Pop() {
		(*l.holds.Front()).Release()
		*l.holds.Front() = nil
	}
}

// complete hands the session what the CQ gave, and posts the receives again.
func (l *link) complete(done []verbs.Completion, err error) {
	session := l.conn.session
	var receives [len(completionBatch{})]verbs.RecvWR
	n := 0
	for i := 0; i < len(done) && l.conn.link == l; i++ {
		switch d := &done[i]; {
		case d.Err != nil:
			l.fail(d.Err)
		case d.Op == verbs.OpRecv:
			receives[n] = l.receive(d.ID)
			n++
			session.LinkFrame(l.slot(d.ID)[:d.Length])
		case d.Op == verbs.OpRecvWriteImm:
			receives[n] = l.receive(d.ID)
			n++
			session.LinkTrailer(d.Imm)
		default:
			l.releaseBefore(d.ID + 1)
		}
	}
	if l.fail(err); n > 0 && l.conn.link == l && l.failure == nil {
		_, l.failure = l.QP.PostRecv(receives[:n]...)
	}
}

func (l *link) arm() {
	l.armed = true
	l.fail(l.CQ.Notify(l.device.notices, false))
}

// waiting returns a context that the next interrupt ends.
func (l *link) waiting() context.Context {
	if l.ctx == nil {
		l.ctx, l.cancel = context.WithCancel(context.Background())
	}
	return l.ctx
}

func (l *link) interrupt() {
	if l.ctx != nil {
		l.cancel()
		l.ctx, l.cancel = nil, nil
	}
}
