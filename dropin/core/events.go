//go:build dropin

package main

// #include "calls.h"
import "C"

import (
	"context"
	"encoding/binary"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/verbs"
)

// maxQueued bounds one object's unread events. Further ones say nothing new, and are dropped.
const maxQueued = 1024

var (
	errNoEvent = refuse(unix.EAGAIN, "no event is queued")
	countOfOne = binary.NativeEndian.AppendUint64(nil, 1)
)

// eventQueue holds events, and counts them in an eventfd that the shim owns.
// The shim takes one from the count before each pop.
type eventQueue[T any] struct {
	fd     int
	events []T
}

func (q *eventQueue[T]) push(event T) {
	if exiting.Load() {
		return
	}
	q.events = append(q.events, event)
	if _, err := unix.Write(q.fd, countOfOne); err != nil {
		logger.Warn("an event is lost because the program closed its descriptor", "fd", q.fd, "why", err)
	}
}

func (q *eventQueue[T]) pop() (event T, err error) {
	if len(q.events) == 0 {
		return event, errNoEvent
	}
	event, q.events[0] = q.events[0], event
	if len(q.events) == 1 {
		q.events = q.events[:0] // keeps the room
	} else {
		q.events = q.events[1:]
	}
	return event, nil
}

// discard removes and returns the events that match.
func (q *eventQueue[T]) discard(matches func(T) bool) (removed []T) {
	q.events = slices.DeleteFunc(q.events, func(event T) bool {
		if !matches(event) {
			return false
		}
		removed = append(removed, event)
		// This fails if a reader got there first; it will find no event and wait again.
		_, _ = unix.Preadv2(q.fd, [][]byte{make([]byte, len(countOfOne))}, -1, unix.RWF_NOWAIT)
		return true
	})
	return removed
}

type asyncEvent struct {
	about *object
	kind  uint32
}

var asyncKinds = map[verbs.EventKind]uint32{
	verbs.EventQPFatal:          C.IBV_EVENT_QP_FATAL,
	verbs.EventQPAccessError:    C.IBV_EVENT_QP_ACCESS_ERR,
	verbs.EventQPRequestError:   C.IBV_EVENT_QP_REQ_ERR,
	verbs.EventEstablished:      C.IBV_EVENT_COMM_EST,
	verbs.EventSendQueueDrained: C.IBV_EVENT_SQ_DRAINED,
	verbs.EventLastReceive:      C.IBV_EVENT_QP_LAST_WQE_REACHED,
	verbs.EventSRQLimit:         C.IBV_EVENT_SRQ_LIMIT_REACHED,
	verbs.EventCQOverflow:       C.IBV_EVENT_CQ_ERR,
}

// owners maps each *verbs.QP, *verbs.CQ and *verbs.SRQ of the program to its resource.
var owners = map[any]resource{}

func dispatchEvents() {
	for {
		event, err := device.NextEvent(context.Background())
		if err != nil {
			return
		}
		mu.Lock()
		dispatch(event)
		mu.Unlock()
	}
}

func dispatch(event verbs.Event) {
	var subject any
	switch {
	case event.QP != nil:
		subject = event.QP
		logger.Debug("event", "kind", event.Kind, "qpn", event.QP.Number(), "why", event.Err)
	case event.CQ != nil:
		subject = event.CQ
	default:
		subject = event.SRQ
	}
	owner := owners[subject]
	kind, isAsync := asyncKinds[event.Kind]
	if owner == nil || !isAsync {
		return
	}
	if qp, ok := owner.(*queuePair); ok && event.Kind == verbs.EventSendQueueDrained {
		if qp.attr.sq_draining = 0; qp.attr.en_sqd_async_notify == 0 {
			return
		}
	}
	if srq, ok := owner.(*sharedQueue); ok {
		srq.attr.srq_limit = 0
	}
	owner.header().announce(kind)
}

func (o *object) announce(kind uint32) {
	if o.queued < maxQueued {
		o.queued++
		o.context.events.push(asyncEvent{o, kind})
	}
}

func announcePort(kind uint32) {
	for c := range contexts {
		c.port.announce(kind)
	}
}

//export fw_get_async_event
func fw_get_async_event(c *C.struct_ibv_context, out *C.struct_ibv_async_event) C.int {
	return control("ibv_get_async_event", func() error {
		event, err := contextAt(c).events.pop()
		if err != nil {
			return err
		}
		event.about.queued--
		event.about.reported.async++
		out.event_type = event.kind
		*(*uintptr)(unsafe.Pointer(&out.element)) = uintptr(event.about.address)
		if event.about.address == nil {
			*(*C.int)(unsafe.Pointer(&out.element)) = C.FW_PORT
		}
		return nil
	})
}
