package streamproto

import (
	"bytes"
	"errors"
	"slices"

	"github.com/farwire/farwire/stream/internal/slab"
)

// fakeLink is a queue pair that moves one request at a step. It checks what a
// real one would punish only now and then.
type fakeLink struct {
	owner    *end
	peer     *fakeLink
	jobs     []func()
	posted   []*request // until they complete
	executed int        // how many of those have taken effect
	received []message
	receives int
	regions  []*Region
	closed   bool
	broken   bool // something that it sent was dropped, so nothing follows
	failure  error
}

// message is what a receive holds: a frame, or else where one lies in the ring.
type message struct {
	frame []byte
	at    uint32
}

type request struct {
	op     byte
	block  *slab.Block
	data   []byte
	posted []byte // what data held at the post
	remote Remote
	at     uint32

	signaled bool
}

func (e *end) Offer(int) Link {
	l := &fakeLink{owner: e, receives: FirstCredits}
	e.fake, l.jobs = l, []func(){func() { e.LinkDescribed([]byte{byte(e.path.epoch)}) }}
	return l
}

func (e *end) Answer(offer []byte) Link {
	l := &fakeLink{owner: e, receives: FirstCredits}
	if theirs := e.peer.fake; theirs != nil && bytes.Equal(offer, []byte{byte(e.peer.path.epoch)}) {
		l.peer, theirs.peer = theirs, l
	}
	e.fake, l.jobs = l, []func(){func() { e.LinkDescribed(nil); e.LinkConnected() }}
	return l
}

func (l *fakeLink) Connect([]byte) { l.jobs = append(l.jobs, l.owner.LinkConnected) }
func (l *fakeLink) Name() string   { return "fake" }
func (l *fakeLink) Ready() bool    { return len(l.posted)+3 <= fakeSends }
func (l *fakeLink) AddReceives()   { l.receives *= 2 }
func (l *fakeLink) Sent() bool     { return l.executed == len(l.posted) }

const fakeSends = 40

// Sizes has the two directions announce their Writes in different ways.
func (l *fakeLink) Sizes() Sizes {
	return Sizes{Segment: maxSegment, Credits: 64, Trailers: l.owner.config.Dialer}
}

func (l *fakeLink) Flush(settle bool) {
	if settle {
		l.posted[len(l.posted)-1].signaled = true
	}
}

func (l *fakeLink) Send(b *slab.Block, n int)            { l.post('s', b, n, Remote{}) }
func (l *fakeLink) Write(b *slab.Block, n int, r Remote) { l.post('w', b, n, r) }

func (l *fakeLink) WriteFrame(b *slab.Block, n int, r Remote, at uint32) {
	l.post('f', b, n, r)
	l.posted[len(l.posted)-1].at = at
}

func (l *fakeLink) post(op byte, b *slab.Block, n int, r Remote) {
	if l.closed || len(l.posted) == fakeSends || op == 's' && n > FrameSize {
		l.owner.world.fatalf("posted %c of %d bytes behind %d, closed: %v", op, n, len(l.posted), l.closed)
	}
	l.posted = append(l.posted, &request{op, b, b.Bytes[:n], slices.Clone(b.Bytes[:n]), r, 0, false})
}

var spareRegions [][]byte

func (l *fakeLink) Expose(size int) (*Region, error) {
	if l.owner.noMemory {
		return nil, errFake
	}
	if len(spareRegions) == 0 {
		spareRegions = append(spareRegions, make([]byte, ringBytes(testWindow)))
	}
	memory := spareRegions[len(spareRegions)-1]
	spareRegions = spareRegions[:len(spareRegions)-1]
	r := &Region{Bytes: memory[:size], Remote: Remote{Key: uint32(len(l.regions))}}
	r.Close = func() {
		clear(r.Bytes[:min(len(r.Bytes), testWindow)])
		spareRegions, r.Bytes = append(spareRegions, memory), nil
		l.owner.world.regions--
	}
	l.regions = append(l.regions, r)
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
	if l.broken = l.broken || e.mute; l.broken || l.peer == nil || l.peer.closed {
		return false
	}
	l.executed++
	if r.op != 'w' && len(l.peer.received) >= l.peer.receives {
		w.fatalf("a frame found no receive")
	}
	if r.op == 's' {
		l.peer.received = append(l.peer.received, message{frame: slices.Clone(r.data)})
		w.damage(l.peer.received[len(l.peer.received)-1].frame, w.linkDamage)
		return true
	}
	region := l.peer.regions[r.remote.Key].Bytes
	if region == nil || int(r.remote.Addr)+len(r.data) > len(region) {
		w.fatalf("a Write named memory that it may not use")
	}
	w.damage(region[r.remote.Addr:][:copy(region[r.remote.Addr:], r.data)], w.linkDamage)
	if r.op == 'f' {
		l.peer.received = append(l.peer.received, message{at: r.at})
	}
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
		if !bytes.Equal(r.data, r.posted) {
			e.world.fatalf("a buffer changed while the device held it")
		}
		r.block.Release()
	case len(l.received) > 0:
		m := l.received[0]
		if l.received = l.received[1:]; m.frame != nil {
			e.LinkFrame(m.frame)
		} else {
			e.LinkTrailer(m.at)
		}
	default:
		return false
	}
	return true
}

var errFake = errors.New("the queue pair failed")
