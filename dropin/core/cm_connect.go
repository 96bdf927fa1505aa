//go:build dropin

package main

// #include "cm.h"
import "C"

import (
	"context"
	"errors"
	"net/netip"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/verbs"
)

// The room for private data in each message. Events carry that much, as the kernel's do.
const (
	maxConnectData = 56
	maxAcceptData  = 196
	maxRejectData  = 148
	maxResolveData = 180
	maxAnswerData  = 136
)

// timeWait is the delay of RDMA_CM_EVENT_TIMEWAIT_EXIT, which some programs await before they free a QP.
const timeWait = 2 * time.Second

const redialInterval = 20 * time.Millisecond

func (id *cmID) describeConnection(event *C.struct_rdma_ucm_event_resp, data []byte, room C.__u8) {
	p := (*C.struct_rdma_ucm_conn_param)(unsafe.Pointer(&event.param))
	*p = C.struct_rdma_ucm_conn_param{
		qp_num: C.__u32(id.peer.QPN), private_data_len: room, retry_count: maxRetries, rnr_retry_count: maxRetries, flow_control: 1,
		responder_resources: C.__u8(min(id.peerReads, readDepth())), initiator_depth: C.__u8(min(id.peer.MaxReads, readDepth())),
	}
	copy(bytesOf(&p.private_data), data)
}

func (id *cmID) describeDatagram(event *C.struct_rdma_ucm_event_resp, data []byte, room C.__u8) {
	p := (*C.struct_rdma_ucm_ud_param)(unsafe.Pointer(&event.param))
	*p = C.struct_rdma_ucm_ud_param{
		qp_num: C.__u32(id.peer.QPN), qkey: C.__u32(id.peer.QKey), ah_attr: id.addressAttr(), private_data_len: room,
	}
	copy(bytesOf(&p.private_data), data)
}

func privateData(p *C.struct_rdma_ucm_conn_param, room C.__u8) ([]byte, error) {
	if p.private_data_len > room {
		return nil, invalid("private_data_len is %d; allowed: 0 to %d", p.private_data_len, room)
	}
	return bytesOf(&p.private_data)[:p.private_data_len], nil
}

// begin runs a step that waits for the peer, then calls finish under the lock,
// unless the program has given up meanwhile.
func (id *cmID) begin(call string, step func(context.Context) error, finish func()) {
	ctx, cancel := context.WithCancel(context.Background())
	id.state, id.cancel = cmConnecting, cancel
	go func() {
		defer cancel()
		err := step(ctx)
		mu.Lock()
		defer mu.Unlock()
		switch {
		case id.state != cmConnecting:
		case err != nil:
			report(call, err)
			id.fail(err)
		default:
			finish()
		}
	}()
}

func (id *cmID) fail(err error) {
	rejection, rejected := errors.AsType[*verbs.RejectError](err)
	switch {
	case rejected && id.datagram:
		id.describeDatagram(id.emit(C.CM_UNREACHABLE, rejection.Reason), rejection.PrivateData, maxAnswerData)
	case rejected:
		id.describeConnection(id.emit(C.CM_REJECTED, rejection.Reason), rejection.PrivateData, maxRejectData)
	case errors.Is(err, verbs.ErrDisconnected):
		id.emit(C.CM_DISCONNECTED, 0)
	case errors.Is(err, verbs.ErrUnreachable):
		id.emit(C.CM_UNREACHABLE, -int(unix.ETIMEDOUT))
	default:
		id.emit(C.CM_CONNECT_ERROR, -int(errnoOf(err)))
	}
	id.dropQP()
	id.state = cmEnded
}

func (c *cmCall) connect() error {
	a := decode[C.struct_rdma_ucm_connect](c)
	return c.withID(a.id, func(id *cmID) error {
		if err := id.needs(cmRouteResolved); err != nil {
			return err
		}
		if id.datagram {
			return id.resolveService(&a.conn_param)
		}
		return id.dial(&a.conn_param)
	})
}

func (id *cmID) resolveService(p *C.struct_rdma_ucm_conn_param) error {
	data, err := privateData(p, maxResolveData)
	if err != nil {
		return err
	}
	var peer verbs.Endpoint
	address := id.dialAddress()
	id.begin("rdma_connect", func(ctx context.Context) (err error) {
		peer, data, err = device.Resolve(ctx, address, data)
		return err
	}, func() {
		id.state, id.peer.QPN, id.peer.QKey = cmEnded, peer.QPN, peer.QKey
		id.describeDatagram(id.emit(C.CM_ESTABLISHED, 0), data, maxAnswerData)
	})
	return nil
}

func (id *cmID) dial(p *C.struct_rdma_ucm_conn_param) error {
	data, err := privateData(p, maxConnectData)
	if err != nil {
		return err
	}
	if err := id.takeQP(p, verbs.RC); err != nil {
		return err
	}
	qp, address, remote := id.carrier, id.dialAddress(), id.remote
	config, deadline := &verbs.ConnConfig{PrivateData: data}, time.Now().Add(retryFloor)
	id.begin("rdma_connect", func(ctx context.Context) (err error) {
		for {
			data, err = qp.Dial(ctx, address, config)
			if !mayListenAgain(remote, err) || time.Now().After(deadline) {
				return err
			}
			time.Sleep(redialInterval)
		}
	}, func() {
		a := qp.Attr()
		id.state, id.peerReads = cmResponded, a.MaxPeerReads
		id.peer = verbs.Endpoint{QPN: a.PeerQPN, PSN: a.RecvPSN, MTU: a.MTU, MaxReads: a.MaxReads}
		id.describeConnection(id.emit(C.CM_CONNECT_RESPONSE, 0), data, maxAcceptData)
	})
	return nil
}

// mayListenAgain says whether a dial found no listener at a server that we are
// still connected to. perftest closes its listener and opens another, and its
// client counts on being the slower of the two.
func mayListenAgain(server netip.AddrPort, err error) bool {
	const noListener = 8
	if rejection, ok := errors.AsType[*verbs.RejectError](err); !ok || rejection.Reason != noListener {
		return false
	}
	mu.Lock()
	defer mu.Unlock()
	for _, id := range connections {
		if id.state == cmConnected && id.remote == server {
			return true
		}
	}
	return false
}

// accept answers a request. On the dialling side, librdmacm sends it to confirm the response.
func (c *cmCall) accept() error {
	a := decode[C.struct_rdma_ucm_accept](c)
	return c.withID(a.id, func(id *cmID) error {
		if err := id.needs(cmRequested, cmResponded); err != nil {
			return err
		}
		if id.state == cmResponded {
			id.established()
			return nil
		}
		id.uid = a.uid
		if id.datagram {
			return id.answerService(&a.conn_param)
		}
		data, err := privateData(&a.conn_param, maxAcceptData)
		if err != nil {
			return err
		}
		if err := id.takeQP(&a.conn_param, id.request.Type); err != nil {
			return err
		}
		request, qp := id.request, id.carrier
		id.begin("rdma_accept", func(ctx context.Context) error {
			return request.Accept(ctx, qp, &verbs.ConnConfig{PrivateData: data})
		}, func() {
			id.emit(C.CM_ESTABLISHED, 0)
			id.established()
		})
		return nil
	})
}

func (id *cmID) answerService(p *C.struct_rdma_ucm_conn_param) error {
	q := qpsByNumber[uint32(p.qp_num)]
	if q == nil {
		return invalid("qp_num is %#x; want that of a UD QP of this process", p.qp_num)
	}
	data, err := privateData(p, maxAnswerData)
	if err != nil {
		return err
	}
	if err = id.request.Accept(context.Background(), q.QP, &verbs.ConnConfig{PrivateData: data}); err == nil {
		id.state = cmEnded
	}
	return err
}

func (id *cmID) established() {
	id.state = cmConnected
	if id.qp != nil {
		id.qp.releaseSends()
	}
	if id.peerLeft {
		id.disconnected()
	}
}

// disconnected tells the program, once it knows of the connection, that it has ended.
func (id *cmID) disconnected() {
	if id.state != cmConnected {
		id.peerLeft = true
		return
	}
	id.state = cmEnded
	id.emit(C.CM_DISCONNECTED, 0)
	time.AfterFunc(timeWait, func() {
		mu.Lock()
		defer mu.Unlock()
		id.emit(C.CM_TIMEWAIT_EXIT, 0)
	})
}

// hangUp ends the connection, or the attempt at one.
func (id *cmID) hangUp() {
	if id.cancel != nil {
		id.cancel()
	}
	if id.carrier != nil && id.state != cmEnded {
		report("rdma_disconnect", id.carrier.Disconnect())
	}
}

func (c *cmCall) disconnect() error {
	return c.withID(decode[C.struct_rdma_ucm_disconnect](c).id, func(id *cmID) error {
		if err := id.needs(cmRequested, cmConnecting, cmResponded, cmConnected, cmEnded); err != nil || id.datagram {
			return invalid("the ID has no connection")
		}
		if id.state != cmRequested && id.state != cmEnded {
			id.hangUp()
			id.established()
			id.disconnected()
		}
		return nil
	})
}
