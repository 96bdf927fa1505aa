package frontend

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	rdmalink "github.com/farwire/farwire/internal/link"
	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/verbs"
)

// A request fails after eight of these without progress. Giving up too soon
// costs only a spell on TCP.
const retryTimeout = 100 * time.Millisecond

var errHungUp = errors.New("the peer ended the link")

// slot is the place of one call on a link, at either end.
type slot struct {
	number   uint8
	out, in  codec
	arrived  chan verbs.Completion // the peer's message
	finished chan struct{}         // the slot's awaited request
	buffer   []byte                // for its own message
}

// link is a queue pair, and the TCP connection whose end ends it.
type link struct {
	rdmalink.Queues
	setup   rdmalink.Setup
	host    *host
	ctx     context.Context
	fail    context.CancelCauseFunc
	stopped chan struct{} // closed once the device touches no memory

	messages *verbs.MR // a receive for each slot, then a buffer for each
	loan     *verbs.MR // what a node lends its client, if anything
	slots    [call.Depth]slot

	registering sync.Mutex
	chunks      [maxChunks]*verbs.MR // of the host's arena
	chunkAccess verbs.Access

	queueing   sync.Mutex // one goroutine at a time waits for room
	posting    sync.Mutex // never held while waiting
	unsignaled int
	queued     atomic.Int32  // requests that are not known to have completed
	drained    chan struct{} // that has fallen

	// Whoever waits for a completion collects them for all, unless another does.
	// A lone call then wakes no second goroutine.
	collecting chan struct{} // a lock, for the rest
	done       [call.Depth]verbs.Completion
	handedOver bool // a message has gone to a slot's goroutine
	// intercept deals with a completion in that goroutine's place, if it can without waiting.
	intercept func(s *slot, got *verbs.Completion) (bool, error)
}

// newLink makes the queues and posts the receives. Call free when it has
// failed, or when run has returned and the slots are idle.
func newLink(ctx context.Context, h *host, name string, control net.Conn) (l *link, err error) {
	l = &link{
		host: h, chunkAccess: verbs.LocalWrite,
		stopped: make(chan struct{}), drained: make(chan struct{}, 1), collecting: make(chan struct{}, 1),
	}
	l.ctx, l.fail = context.WithCancelCause(ctx)
	l.setup = rdmalink.Setup{Queues: &l.Queues, TCP: control, Name: name, Config: verbs.ConnConfig{Timeout: retryTimeout, TrafficClass: h.TrafficClass}}
	device, err := h.devices.Open(name, control.LocalAddr())
	if err != nil {
		return l, err
	}
	if err := l.Open(device, maxSends, call.Depth); err != nil {
		return l, err
	}
	if l.messages, err = l.Keep(l.PD.Register(make([]byte, 2*call.Depth*maxMessage), verbs.LocalWrite)); err != nil {
		return l, err
	}
	for i := 0; i < call.Depth && err == nil; i++ {
		l.slots[i] = slot{
			number: uint8(i), arrived: make(chan verbs.Completion, 1), finished: make(chan struct{}, 1),
			buffer: l.messages.Bytes()[(call.Depth+i)*maxMessage:][:maxMessage:maxMessage],
		}
		err = l.receive(uint64(i))
	}
	return l, err
}

func (l *link) free() {
	l.fail(net.ErrClosed)
	l.Close()
}

const client, node = 0, 1

// seal gives each slot its codecs. The secret is nil without a key.
func (l *link) seal(secret []byte, side byte) {
	for i := range l.slots {
		s := &l.slots[i]
		s.out = codec{secret: secret, label: [2]byte{s.number, side}}
		s.in = codec{secret: secret, label: [2]byte{s.number, 1 - side}}
	}
}

// run returns when the link has failed and stopped.
func (l *link) run() {
	var watcher sync.WaitGroup
	watcher.Go(func() {
		_, _ = l.setup.TCP.Read(make([]byte, 1)) // a peer says nothing more, so any outcome is the end
		l.fail(errHungUp)
	})
	select {
	case <-l.ctx.Done():
	case <-l.QP.Done():
		l.fail(l.QP.Err())
	}
	l.collecting <- struct{}{}
	l.QP.Close()
	close(l.stopped)
	hangUp(l.setup.TCP)
	watcher.Wait()
}

// await returns what dispatch sends on c, which has room for one. If it fails,
// the link has stopped.
func await[T any](l *link, c chan T) (got T, err error) {
	for l.ctx.Err() == nil {
		select {
		case got = <-c:
			return got, nil
		case <-l.ctx.Done():
		case l.collecting <- struct{}{}:
			for len(c) == 0 && l.ctx.Err() == nil {
				l.dispatchAll(l.CQ.Wait(l.ctx, l.done[:]))
			}
			<-l.collecting
		}
		if len(c) > 0 {
			return <-c, nil
		}
	}
	return got, l.stopOn(l.ctx.Err())
}

func (l *link) dispatchAll(n int, err error) {
	for i := 0; i < n && err == nil; i++ {
		err = l.dispatch(&l.done[i])
	}
	if err != nil {
		l.fail(err)
	}
}

func (l *link) dispatch(c *verbs.Completion) error {
	switch {
	case c.Err != nil:
		return c.Err
	case c.Op == verbs.OpRecvWriteImm:
		return errMalformed
	case c.Op != verbs.OpRecv:
		return l.retire(c)
	}
	number, err := slotOf(l.received(c))
	if err != nil {
		return err
	}
	if taken, err := l.intercept(&l.slots[number], c); taken || err != nil {
		return err
	}
	select {
	case l.slots[number].arrived <- *c:
		l.handedOver = true
		return nil
	default:
		return errors.New("the peer sent more than its credits allow")
	}
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func (l *link) received(c *verbs.Completion) []byte {
	return l.messages.Bytes()[c.ID*maxMessage:][:c.Length]
}

func (l *link) receive(id uint64) error {
	_, err := l.QP.PostRecv(verbs.RecvWR{ID: id, Local: l.messages.Span(int(id)*maxMessage, maxMessage)})
	return err
}

// send returns the request that sends m. The slot's buffer is free, since the
// peer has answered its last message.
func (l *link) send(s *slot, m *message) verbs.SendWR {
	m.slot = s.number
	length := len(s.out.encode(s.buffer, m))
	return verbs.SendWR{Op: verbs.OpSend, Local: l.messages.Span((call.Depth+int(s.number))*maxMessage, length)}
}

// stopOn ends the link if err is not nil, and then waits until the device has
// let go of all memory. It returns the link's first failure.
func (l *link) stopOn(err error) error {
	if err == nil {
		return nil
	}
	l.fail(err)
	<-l.stopped
	return context.Cause(l.ctx)
}

// region is registered memory.
type region struct {
	mr             *verbs.MR
	offset, length int
	own            bool // registered for this use alone
}

func (r region) span() verbs.Span { return r.mr.Span(r.offset, r.length) }

func (r region) release() {
	if r.own {
		r.mr.Close()
	}
}

// register finds b in the arena, or else registers it alone.
func (l *link) register(b []byte) (r region, err error) {
	chunk, offset := l.host.find(b)
	if chunk < 0 {
		return l.registerAlone(b, verbs.LocalWrite)
	}
	l.registering.Lock()
	defer l.registering.Unlock()
	if l.chunks[chunk] == nil {
		if l.chunks[chunk], err = l.Keep(l.PD.Register(l.host.chunks[chunk], l.chunkAccess)); err != nil {
			return r, fmt.Errorf("registering buffers: %w", err)
		}
	}
	return region{mr: l.chunks[chunk], offset: offset, length: len(b)}, nil
}

func (l *link) registerAlone(b []byte, access verbs.Access) (region, error) {
	mr, err := l.PD.Register(b, access)
	return region{mr: mr, length: len(b), own: err == nil}, err
}
