//go:build dropin

package main

// #include "cm.h"
import "C"

import (
	"errors"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/internal/rdma"
	seam "github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/internal/roce/cm"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/verbs"
)

// This file turns what a connection's peer does into the program's events.

type callEvent struct {
	seam.CallEvent
	port *cmPort // that the call came to
}

// callEvents carries events from under the device's lock to under ours.
var callEvents = struct {
	sync.Mutex
	waiting []callEvent
	posted  chan struct{}
}{posted: make(chan struct{}, 1)}

func postCallEvent(event seam.CallEvent, port *cmPort) {
	callEvents.Lock()
	callEvents.waiting = append(callEvents.waiting, callEvent{event, port})
	callEvents.Unlock()
	select {
	case callEvents.posted <- struct{}{}:
	default:
	}
}

func dispatchCallEvents() {
	for range callEvents.posted {
		mu.Lock()
		handleCallEvents()
		mu.Unlock()
	}
}

func handleCallEvents() {
	callEvents.Lock()
	events := callEvents.waiting
	callEvents.waiting = nil
	callEvents.Unlock()
	for i := range events {
		if e := &events[i]; e.Kind == cm.Requested {
			e.port.offer(&e.CallEvent)
		} else if id := calls[e.Call]; id != nil {
			id.react(&e.CallEvent)
		}
	}
}

func (id *cmID) react(e *seam.CallEvent) {
	switch {
	case e.Kind == cm.Replied:
		id.state, id.own.MTU = cmResponded, e.Local.MTU
		id.meet(e)
		id.describePeer(id.emit(C.CM_CONNECT_RESPONSE, 0))
	case e.Kind == cm.Established && id.state == cmAccepted:
		id.state = cmConnected
		id.emit(C.CM_ESTABLISHED, 0)
	case e.Kind != cm.Ended:
	case e.Err != nil:
		report("the connection", e.Err)
		id.fail(e.Err)
	case id.kind == verbs.UD:
		id.peer = e.Remote
		id.describePeer(id.emit(C.CM_ESTABLISHED, 0))
		id.end()
	default:
		id.disconnected()
	}
}

func (id *cmID) fail(err error) {
	rejection, rejected := errors.AsType[*rdma.RejectError](err)
	switch {
	case id.state == cmRequested: // as on Linux, the program finds out when it accepts
	case rejected && id.kind == verbs.UD:
		id.describe(id.emit(C.CM_UNREACHABLE, int(wire.CMReason(rejection.Reason).SIDRStatus())), rejection.PrivateData)
	case rejected && id.callAgain(wire.CMReason(rejection.Reason)):
		return
	case rejected:
		id.describe(id.emit(C.CM_REJECTED, int(rejection.Reason)), rejection.PrivateData)
	case id.state == cmConnected:
		id.disconnected()
	case errors.Is(err, verbs.ErrDisconnected): // a kernel would have rejected for a peer that died
		id.emit(C.CM_REJECTED, int(wire.CMReasonConsumer))
	case errors.Is(err, verbs.ErrUnreachable):
		id.emit(C.CM_UNREACHABLE, -int(unix.ETIMEDOUT))
	default:
		id.emit(C.CM_CONNECT_ERROR, -int(errnoOf(err)))
	}
	id.end()
}

const redialInterval = 20 * time.Millisecond

// callAgain repeats a request that found no listener at a server that we are
// still connected to. perftest closes its listener and opens another, and its
// client counts on being the slower of the two.
func (id *cmID) callAgain(reason wire.CMReason) bool {
	if reason != wire.CMReasonNoListener || time.Since(id.firstCalled) >= retryFloor/4 {
		return false
	}
	for _, other := range calls {
		if other.state == cmConnected && other.remote == id.remote {
			refused := id.call
			time.AfterFunc(redialInterval, func() {
				mu.Lock()
				defer mu.Unlock()
				if id.call != refused {
					return
				}
				id.end()
				if err := id.dial(id.own); err != nil {
					id.fail(err)
				}
			})
			return true
		}
	}
	return false
}

// describe puts private data in an event. It fills its message's room, as on Linux.
func (id *cmID) describe(event *C.struct_rdma_ucm_event_resp, data []byte) {
	if id.kind == verbs.UD {
		p := (*C.struct_rdma_ucm_ud_param)(unsafe.Pointer(&event.param))
		p.private_data_len = C.__u8(copy(bytesOf(&p.private_data), data))
		return
	}
	p := (*C.struct_rdma_ucm_conn_param)(unsafe.Pointer(&event.param))
	p.private_data_len = C.__u8(copy(bytesOf(&p.private_data), data))
}

func flag(on bool) C.__u8 {
	if on {
		return 1
	}
	return 0
}

// describePeer puts the peer's request or reply in an event. Depths of Reads are given as this side would set them.
func (id *cmID) describePeer(event *C.struct_rdma_ucm_event_resp) {
	if peer := &id.peer; id.kind == verbs.UD {
		*(*C.struct_rdma_ucm_ud_param)(unsafe.Pointer(&event.param)) = C.struct_rdma_ucm_ud_param{
			qp_num: C.__u32(peer.QPN), qkey: C.__u32(peer.QKey), ah_attr: id.addressAttr(),
		}
	} else {
		*(*C.struct_rdma_ucm_conn_param)(unsafe.Pointer(&event.param)) = C.struct_rdma_ucm_conn_param{
			qp_num: C.__u32(peer.QPN), srq: flag(peer.SRQ), flow_control: flag(peer.FlowControl),
			responder_resources: C.__u8(id.own.ResponderResources), initiator_depth: C.__u8(id.own.InitiatorDepth),
			retry_count: C.__u8(peer.Retries), rnr_retry_count: C.__u8(peer.RNRRetries),
		}
	}
	id.describe(event, id.peer.Private)
}
