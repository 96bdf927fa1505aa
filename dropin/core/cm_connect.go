//go:build dropin

package main

// #include "cm.h"
import "C"

import (
	"cmp"
	"time"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/internal/rdma"
	seam "github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/internal/roce/cm"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/verbs"
)

// This file is what the program does to a connection. cm_events.go is what the peer does.

var (
	switchboard seam.Switchboard
	calls       = map[seam.Call]*cmID{}
)

// timeWait is the delay of RDMA_CM_EVENT_TIMEWAIT_EXIT, which some programs await before they free a QP.
const timeWait = 2 * time.Second

// confirmTimeout is about as long as Linux waits. The client may be stopped, and if it ends we hear of that sooner.
const confirmTimeout = time.Minute

func (id *cmID) begin(call seam.Call, state cmState) {
	id.call, id.state, calls[call] = call, state, id
}

// end closes the connection, or the attempt at one.
func (id *cmID) end() {
	if id.call != nil {
		id.call.Close()
		delete(calls, id.call)
	}
	id.forgetPeer()
	id.call, id.state = nil, cmEnded
}

// disconnected ends a connection that was made, and tells the program.
func (id *cmID) disconnected() {
	id.end()
	id.emit(C.CM_DISCONNECTED, 0)
	time.AfterFunc(timeWait, func() {
		mu.Lock()
		defer mu.Unlock()
		id.emit(C.CM_TIMEWAIT_EXIT, 0)
	})
}

// terms returns what the ID would tell its peer, given the program's parameters.
func (id *cmID) terms(p *C.struct_rdma_ucm_conn_param) cm.Params {
	own := id.own
	own.QPN, own.Private, own.TrafficClass = uint32(p.qp_num)&max24, bytesOf(&p.private_data)[:p.private_data_len], id.class
	if id.kind == verbs.UD {
		own.QKey = C.CM_UDP_QKEY
		if q := qpsByNumber[own.QPN]; q != nil {
			own.QKey = uint32(q.attr.qkey)
		}
		return own
	}
	own.ResponderResources, own.InitiatorDepth = uint8(p.responder_resources), uint8(p.initiator_depth)
	own.RNRRetries, own.SRQ, own.FlowControl = min(uint8(p.rnr_retry_count), maxRetries), p.srq != 0, p.flow_control != 0
	return own
}

func (c *cmCall) connect() error {
	a := decode[C.struct_rdma_ucm_connect](c)
	return c.withID(a.id, func(id *cmID) error {
		if err := id.needs(cmRouteResolved); err != nil {
			return err
		}
		own := id.terms(&a.conn_param)
		own.Retries = min(uint8(a.conn_param.retry_count), maxRetries)
		if q := qpsByNumber[own.QPN]; q != nil && q.kind == verbs.UC && id.kind == verbs.RC {
			id.kind = verbs.UC
		}
		id.firstCalled = time.Now()
		return id.dial(own)
	})
}

func (id *cmID) dial(own cm.Params) error {
	call, err := switchboard.Call(cm.Target{
		Path: cm.Path{Local: id.local.Addr(), Remote: id.peerDevice}, Type: rdma.QPType(id.kind),
		Service: id.space.Service(id.remote.Port()), SourcePort: id.local.Port(),
	}, own, func(event seam.CallEvent) { postCallEvent(event, nil) })
	if err == nil {
		id.own = own
		id.begin(call, cmCalling)
	}
	return err
}

// accept answers a request. On the calling side, librdmacm sends it to confirm the response.
func (c *cmCall) accept() error {
	a := decode[C.struct_rdma_ucm_accept](c)
	return c.withID(a.id, func(id *cmID) error {
		if err := id.needs(cmRequested, cmResponded); err != nil {
			return err
		}
		if id.state == cmResponded {
			if err := id.call.Confirm(); err != nil {
				return tooLate(err)
			}
			id.state = cmConnected
			return nil
		}
		own := id.terms(&a.conn_param)
		own.Timeout = max(own.Timeout, confirmTimeout)
		if err := id.call.Accept(own); err != nil {
			return tooLate(err)
		}
		if id.uid, id.own, id.state = a.uid, own, cmAccepted; id.kind == verbs.UD {
			id.end()
		}
		return id.adviseRNRDelay()
	})
}

// tooLate gives Linux's errno for a step that the peer has overtaken.
func tooLate(err error) error { return invalid("%v", err) }

func (c *cmCall) reject() error {
	a := decode[C.struct_rdma_ucm_reject](c)
	return c.withID(a.id, func(id *cmID) error {
		if err := id.needs(cmCalling, cmRequested, cmResponded, cmAccepted); err != nil {
			return err
		}
		reason := cmp.Or(wire.CMReason(a.reason), wire.CMReasonConsumer)
		if reason != wire.CMReasonConsumer && reason != wire.CMReasonVendor {
			return invalid("the reason is %d; allowed: %d or %d", reason, wire.CMReasonConsumer, wire.CMReasonVendor)
		}
		if err := id.call.Reject(reason, bytesOf(&a.private_data)[:a.private_data_len]); err != nil {
			return tooLate(err)
		}
		id.end()
		return nil
	})
}

// notify takes the program's word that a packet has come, in place of the peer's confirmation.
func (c *cmCall) notify() error {
	a := decode[C.struct_rdma_ucm_notify](c)
	return c.withID(a.id, func(id *cmID) error {
		if err := id.needs(cmAccepted, cmConnected); err != nil {
			return err
		}
		switch {
		case a.event != C.IBV_EVENT_COMM_EST:
			return invalid("the event is %d; allowed: IBV_EVENT_COMM_EST", a.event)
		case !id.call.Establish():
			return refuse(unix.EISCONN, "the connection is established already")
		}
		return nil
	})
}

// disconnect does nothing, as on Linux, before this side has agreed to the connection or after its end.
func (c *cmCall) disconnect() error {
	return c.withID(decode[C.struct_rdma_ucm_disconnect](c).id, func(id *cmID) error {
		switch {
		case id.state < cmCalling || id.kind == verbs.UD:
			return invalid("the ID has no connection")
		case id.state == cmAccepted, id.state == cmConnected:
			id.disconnected()
		}
		return nil
	})
}
