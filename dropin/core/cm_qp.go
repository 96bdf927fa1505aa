//go:build dropin

package main

// #include "cm.h"
import "C"

import (
	"net/netip"
	"time"

	seam "github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/verbs"
)

// As on Linux, the connection manager only advises on a QP's attributes, and
// librdmacm or the program sets them. A QP is known to belong to a connection
// when it is given that connection's peer.

type peerQP struct {
	addr netip.Addr
	qpn  uint32
}

var idsByPeer = map[peerQP]*cmID{}

func (id *cmID) peerQP() peerQP { return peerQP{id.peerDevice.Addr().WithZone(""), id.peer.QPN} }

// meet takes in the peer's request or reply.
func (id *cmID) meet(e *seam.CallEvent) {
	id.peer, id.peerDevice = e.Remote, e.Path.Remote
	depth := uint8(readDepth())
	id.own.ResponderResources, id.own.InitiatorDepth = min(id.peer.InitiatorDepth, depth), min(id.peer.ResponderResources, depth)
	if id.kind != verbs.UD {
		idsByPeer[id.peerQP()] = id
	}
}

func (id *cmID) forgetPeer() {
	if idsByPeer[id.peerQP()] == id {
		delete(idsByPeer, id.peerQP())
	}
}

// joinConnection completes the attributes of a QP that is moving to RTR, if its peer is that of a connection.
func (q *queuePair) joinConnection(a *verbs.QPAttr) {
	if id := idsByPeer[peerQP{a.Path.Peer.Addr().WithZone(""), a.PeerQPN}]; id != nil {
		q.conn, id.qp = id, q
		a.Path.Peer, a.Path.Source = id.peerDevice, id.local.Addr() // a GID has no room for a UDP port
		id.call.Adopt(seam.Behind(q.QP).(seam.QP))
	}
}

func (q *queuePair) leaveConnection() {
	if q.conn != nil && q.conn.qp == q {
		q.conn.qp = nil
	}
	q.conn = nil
}

// rnrRetries converts rnr_retry. Programs such as fio leave rnr_retry_count at 0,
// and count on posting receives faster than a NIC can use them. A receiver that
// lacks a core cannot, so it gets as many of Linux's delays as fit in retryFloor.
func (q *queuePair) rnrRetries(asked C.uint8_t) int {
	if asked == 0 && q.conn != nil {
		return min(int(retryFloor/rnrDelay(0)), verbs.UnlimitedRNRRetries)
	}
	return int(asked)
}

// rnrDelay converts min_rnr_timer. The connection manager advises the longest, which
// is needed only if the peer's retries are limited, and is otherwise a stall.
func (q *queuePair) rnrDelay(asked C.uint8_t) time.Duration {
	if asked == 0 && q.conn != nil && q.conn.own.RNRRetries == verbs.UnlimitedRNRRetries {
		return 640 * time.Microsecond
	}
	return rnrDelay(asked)
}

// adviseRNRDelay follows rdma_accept, before which the QP is moved but the peer's retries are not known.
func (id *cmID) adviseRNRDelay() error {
	if q := id.qp; q != nil && q.state() == verbs.StateRTS {
		return q.step(&q.attr, verbs.StateRTS)
	}
	return nil
}

func (id *cmID) addressAttr() C.struct_ib_uverbs_ah_attr {
	return C.struct_ib_uverbs_ah_attr{is_global: 1, port_num: C.FW_PORT, grh: C.struct_ib_uverbs_global_route{
		dgid: kernelGID(id.remote.Addr()), sgid_index: gidIndex(id.local.Addr()), hop_limit: hopLimit, traffic_class: C.__u8(id.class),
	}}
}

// rights are what the peer may do through the connection's QP.
func (id *cmID) rights() C.__u32 {
	switch {
	case id.state < cmCalling:
		return 0
	case id.own.ResponderResources == 0:
		return C.IBV_ACCESS_REMOTE_WRITE
	}
	return qpRights
}

func (c *cmCall) initQPAttr() error {
	a := decode[C.struct_rdma_ucm_init_qp_attr](c)
	return c.withID(a.id, func(id *cmID) error {
		own, peer := &id.own, &id.peer
		r := &C.struct_ib_uverbs_qp_attr{qp_state: a.qp_state, port_num: C.FW_PORT}
		switch {
		case !id.hasDevice():
			return invalid("the ID has no device yet; bind it to an address of one, or resolve the peer's")
		case id.kind == verbs.UD:
			r.qp_attr_mask, r.qkey = initAttrs, C.CM_UDP_QKEY
		case id.state == cmEnded:
			return invalid("the ID's connection has ended")
		case a.qp_state == C.IBV_QPS_INIT || id.state < cmCalling:
			r.qp_attr_mask, r.qp_access_flags = initAttrs, id.rights()
		case id.state == cmCalling:
			return invalid("the peer has not answered yet")
		case a.qp_state == C.IBV_QPS_RTR:
			r.qp_attr_mask, r.ah_attr, r.path_mtu = rtrAttrs, id.addressAttr(), C.__u32(mtuCode(own.MTU))
			r.dest_qp_num, r.rq_psn, r.max_dest_rd_atomic = C.__u32(peer.QPN), C.__u32(own.PSN), C.__u8(own.ResponderResources)
		case a.qp_state == C.IBV_QPS_RTS:
			r.qp_attr_mask, r.sq_psn, r.max_rd_atomic = rtsAttrs, C.__u32(peer.PSN), C.__u8(own.InitiatorDepth)
			r.timeout, r.retry_cnt, r.rnr_retry = C.__u8(own.ACKTimeout), C.__u8(own.Retries), C.__u8(peer.RNRRetries)
		default:
			return invalid("qp_state is %d; allowed: Init, RTR, RTS", a.qp_state)
		}
		r.qp_attr_mask = r.qp_attr_mask&^C.__u32(foreignAttrs[id.kind]) | C.IBV_QP_STATE
		return respond(c, a.response, r)
	})
}
