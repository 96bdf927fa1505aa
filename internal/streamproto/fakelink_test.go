package streamproto

import (
	"bytes"
	"errors"
	"slices"

	"github.com/farwire/farwire/internal/slab"
)

// fakeLink is a queue pair that moves one request at a step. It checks what a
// real one would punish only now and then.
type fakeLink struct {
	owner    *end
	peer     *fakeLink
	jobs     []func()
	posted   []*request // until they complete
	executed int        // how many of those have taken effect
	received [][]byte
	regions  []*Region
	writable []bool
	closed   bool
	broken   bool // something that it sent was dropped, so nothing follows
	failure  error
}

type request struct {
	op     byte
	block  *slab.Block
	data   []byte
	posted []byte // what data held at the post
	remote Remote

	signaled bool
}

func (e *end) Offer(int) Link {
	l := &fakeLink{owner: e}
	e.fake, l.jobs = l, []func(){func() { e.LinkDescribed([]byte{byte(e.path.epoch)}) }}
	return l
}

func (e *end) Answer(offer []byte) Link {
	l := &fakeLink{owner: e}
	if theirs := e.peer.fake; theirs != nil && bytes.Equal(offer, []byte{byte(e.peer.path.epoch)}) {
		l.peer, theirs.peer = theirs, l
	}
	e.fake, l.jobs = l, []func(){func() { e.LinkDescribed(nil); e.LinkConnected() }}
	return l
}

func (l *fakeLink) Connect([]byte) { l.jobs = append(l.jobs, l.owner.LinkConnected) }
func (l *fakeLink) Name() string   { return "fake" }
func (l *fakeLink) Sizes() Sizes   { return Sizes{Fetch: 8 << 10, Segment: maxSegment} }
func (l *fakeLink) Ready() bool    { return len(l.posted)+3 <= 20 }

func (l *fakeLink) Flush(settle bool) {
	if settle {
		l.posted[len(l.posted)-1].signaled = true
	}
}

func (l *fakeLink) Send(b *slab.Block, n int)            { l.post('s', b, n, Remote{}) }
func (l *fakeLink) Write(b *slab.Block, n int, r Remote) { l.post('w', b, n, r) }
func (l *fakeLink) Read(b *slab.Block, n int, r Remote)  { l.post('r', b, n, r) }

func (l *fakeLink) post(op byte, b *slab.Block, n int, r Remote) {
	if l.closed || len(l.posted) == 20 || op == 's' && n > FrameSize {
		l.owner.world.fatalf("posted %c of %d bytes behind %d, closed: %v", op, n, len(l.posted), l.closed)
	}
	l.posted = append(l.posted, &request{op, b, b.Bytes[:n], slices.Clone(b.Bytes[:n]), r, op == 'r'})
}

var spareRegions [][]byte

func (l *fakeLink) Expose(size int, writable bool) (*Region, error) {
	if l.owner.noMemory {
		return nil, errFake
	}
	if len(spareRegions) == 0 {
		spareRegions = append(spareRegions, make([]byte, 2*maxSegment))
	}
	memory := spareRegions[len(spareRegions)-1]
	spareRegions = spareRegions[:len(spareRegions)-1]
	r := &Region{Bytes: memory[:size], Remote: Remote{Key: uint32(len(l.regions))}}
	r.Close = func() {
		clear(r.Bytes[:MinWindow])
		spareRegions, r.Bytes = append(spareRegions, memory), nil
		l.owner.world.regions--
	}
	l.regions, l.writable = append(l.regions, r), append(l.writable, writable)
	l.owner.world.regions++
	return r, nil
}

func (l *fakeLink) Close() {
	for _, r := range l.posted {
		r.block.Release()
	}
	l.posted, l.closed, l.owner.fake = nil, true, nil
}

func (e *end) setUp() bool {
	l := e.fake
	if l == nil || len(l.jobs) == 0 {
		return false
	}
	job := l.jobs[0]
	l.jobs = l.jobs[1:]
	job()
	return true
}

// execute carries the next request across.
func (e *end) execute() bool {
	l, w := e.fake, e.world
	if l == nil || l.executed == len(l.posted) {
		return false
	}
	r := l.posted[l.executed]
	if l.broken = l.broken || e.mute || r.op == 'r' && e.peer.mute; l.broken || l.peer == nil || l.peer.closed {
		return false
	}
	l.executed++
	if r.op == 's' {
		if len(l.peer.received) >= Credits(e.config.Window) {
			w.fatalf("a Send found no receive")
		}
		l.peer.received = append(l.peer.received, slices.Clone(r.data))
		w.damage(l.peer.received[len(l.peer.received)-1], w.linkDamage)
		return true
	}
	region := l.peer.regions[r.remote.Key].Bytes
	if region == nil || l.peer.writable[r.remote.Key] != (r.op == 'w') {
		w.fatalf("a %c named a region that it may not use", r.op)
	}
	to, from := region[r.remote.Addr:][:len(r.data):len(r.data)], r.data
	if r.op == 'r' {
		to, from = from, to
	}
	copy(to, from)
	w.damage(to, w.linkDamage)
	return true
}

// complete reports one completion.
func (e *end) complete() bool {
	l := e.fake
	switch {
	case l == nil || e.link.state < linkProbing:
		return false
	case l.failure != nil:
		e.LinkFailed(l.failure)
	case slices.ContainsFunc(l.posted[:l.executed], func(r *request) bool { return r.signaled }) &&
		(len(l.received) == 0 || e.world.random.IntN(2) == 0):
		r := l.posted[0]
		l.posted, l.executed = l.posted[1:], l.executed-1
		if r.op != 'r' && !bytes.Equal(r.data, r.posted) {
			e.world.fatalf("a buffer changed while the device held it")
		}
		if r.block.Release(); r.op == 'r' {
			e.LinkRead()
		}
	case len(l.received) > 0:
		message := l.received[0]
		l.received = l.received[1:]
		e.LinkFrame(message)
	default:
		return false
	}
	return true
}

var errFake = errors.New("the queue pair failed")
