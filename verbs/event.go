package verbs

import (
	"context"
	"sync"

	"github.com/farwire/farwire/internal/rdma"
)

// EventKind names something that happened outside any work request.
type EventKind uint8

// The first five mean that the QP entered [StateError].
const (
	EventQPFailed         EventKind = 1  // a request failed; its completion says why
	EventQPFatal          EventKind = 2  // a fault that belongs to no request
	EventQPAccessError    EventKind = 3  // the peer tried an access it was not granted
	EventQPRequestError   EventKind = 4  // the peer sent an invalid request
	EventDisconnected     EventKind = 5  // either side ended the connection
	EventEstablished      EventKind = 6  // the first request reached a QP in StateRTR
	EventSendQueueDrained EventKind = 7  // a QP in StateSQD finished what it had begun
	EventLastReceive      EventKind = 8  // a failed QP will take no more from its SRQ
	EventSRQLimit         EventKind = 9  // an SRQ fell below its limit
	EventCQOverflow       EventKind = 10 // a CQ overflowed
)

func (k EventKind) String() string { return rdma.EventKind(k).String() }

// Event is an asynchronous event. One of QP, CQ and SRQ is set. Events need no
// acknowledgement.
type Event struct {
	Kind EventKind
	QP   *QP
	CQ   *CQ
	SRQ  *SRQ
	Err  error // the cause, if the event is a failure
}

// maxEvents bounds the events kept for a program that never reads them.
const maxEvents = 1 << 14

// NextEvent waits for the device's next event. The newest 16,384 are kept.
func (d *Device) NextEvent(ctx context.Context) (Event, error) {
	q := d.events
	for {
		if event, ok := q.take(); ok {
			return event, nil
		}
		select {
		case <-q.ready:
		case <-q.closed:
			return Event{}, rdma.Errorf(ErrClosed, "the device is closed")
		case <-ctx.Done():
			return Event{}, ctx.Err()
		}
	}
}

type eventQueue struct {
	mu     sync.Mutex
	events rdma.Queue[Event]
	ready  chan struct{}
	closed chan struct{}
}

func newEventQueue() *eventQueue {
	return &eventQueue{ready: make(chan struct{}, 1), closed: make(chan struct{})}
}

func (q *eventQueue) add(e rdma.Event) {
	event := Event{Kind: EventKind(e.Kind), Err: e.Err}
	switch owner := e.Owner.(type) {
	case *QP:
		event.QP = owner
		if e.Kind.EndsQP() {
			owner.end.fire()
		}
	case *CQ:
		event.CQ = owner
	case *SRQ:
		event.SRQ = owner
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.events.Len() == maxEvents {
		q.events.Pop()
	}
	*q.events.Push() = event
	q.signal()
}

func (q *eventQueue) take() (Event, bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.events.Len() == 0 {
		return Event{}, false
	}
	event := *q.events.Front()
	*q.events.Front() = Event{}
	q.events.Pop()
	if q.events.Len() > 0 {
		q.signal()
	}
	return event, true
}

func (q *eventQueue) signal() {
	select {
	case q.ready <- struct{}{}:
	default:
	}
}

func (q *eventQueue) close() { close(q.closed) }

// latch is a channel that closes on demand and can be renewed.
type latch struct {
	mu    sync.Mutex
	ch    chan struct{}
	fired bool
}

func (l *latch) channel() <-chan struct{} {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ch == nil {
		l.ch = make(chan struct{})
		if l.fired {
			close(l.ch)
		}
	}
	return l.ch
}

func (l *latch) fire() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.fired && l.ch != nil {
		close(l.ch)
	}
	l.fired = true
}

func (l *latch) renew() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.fired {
		l.ch, l.fired = nil, false
	}
}
