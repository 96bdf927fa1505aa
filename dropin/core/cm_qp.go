//go:build dropin

package main

// #include "cm.h"
import "C"

import (
	"errors"
	"time"

	"github.com/farwire/farwire/verbs"
)

// The kernel's connection manager leaves the QP to librdmacm, but in package
// verbs Dial and Accept move it themselves. This file joins the two.
//
// A listener's QP is moved to RTR and RTS before rdma_accept. joinRequest spots
// that and leaves the verbs QP in Init, and its sends are held until Accept
// returns. A dialler's QP is moved after the response, when Dial has done so
// already. If the program names no QP that can be used, a stand-in carries the
// connection: UCX, for one, connects its own QPs through the private data.

var (
	connections = map[*verbs.QP]*cmID{}
	requests    = map[*cmID]struct{}{} // those that no QP has joined

	standIns struct {
		pd *verbs.PD
		cq *verbs.CQ
	}
)

// joinRequest ties the QP to the request, if any, that came from the peer that it is being given.
func (q *queuePair) joinRequest(next *C.struct_ibv_qp_attr) {
	for id := range requests {
		samePeer := id.peer.QPN == uint32(next.dest_qp_num) && id.remote.Addr().WithZone("") == gidAddr(&next.ah_attr.grh.dgid)
		if samePeer && id.request.Type == q.kind {
			delete(requests, id)
			id.qp, q.conn = q, id
			q.held.holding.Store(true)
			return
		}
	}
}

// takeQP chooses and prepares the QP that will carry the connection.
func (id *cmID) takeQP(p *C.struct_rdma_ucm_conn_param, kind verbs.QPType) error {
	q := qpsByNumber[uint32(p.qp_num)]
	if q == nil || q != id.qp {
		id.dropQP()
	}
	usable := q != nil && (q.conn == nil || q.conn == id) && q.Attr().State <= verbs.StateInit &&
		(q.kind == kind || id.request == nil && q.kind == verbs.UC)
	if usable {
		id.qp, id.carrier, q.conn = q, q.QP, id
	} else {
		standIn, err := newStandIn(kind)
		if err != nil {
			return err
		}
		id.dropQP()
		id.carrier = standIn
	}
	connections[id.carrier] = id
	err := id.carrier.Modify(id.offer(p))
	if err != nil {
		id.dropQP()
	}
	return err
}

func (id *cmID) offer(p *C.struct_rdma_ucm_conn_param) verbs.QPAttr {
	a := id.carrier.Attr()
	a.State, a.Path.Source, a.Path.TrafficClass = verbs.StateInit, id.local.Addr(), id.class
	if q := id.qp; q != nil && q.attr.qp_state != C.IBV_QPS_RESET {
		a.Access = verbs.Access(q.attr.qp_access_flags & qpRights)
	}
	a.MaxReads, a.MaxPeerReads = atLeastOne(p.initiator_depth), atLeastOne(p.responder_resources)
	setPatience(&a, C.uint8_t(id.ackTimeout), maxRetries)
	// Programs such as fio leave rnr_retry_count at 0, and count on posting receives
	// faster than a NIC can use them. A receiver that lacks a core cannot.
	if a.RNRRetries = min(int(p.rnr_retry_count), maxRetries); a.RNRRetries == 0 && retryFloor > 0 {
		a.RNRRetries = verbs.UnlimitedRNRRetries
	}
	// The kernel asks a peer for the longest wait between RNR retries. That is
	// needed only when their number is limited, and is otherwise a stall.
	if a.RNRDelay = rnrDelay(0); a.RNRRetries == verbs.UnlimitedRNRRetries {
		a.RNRDelay = 640 * time.Microsecond
	}
	return a
}

func newStandIn(kind verbs.QPType) (qp *verbs.QP, err error) {
	if standIns.pd == nil {
		if standIns.pd, err = device.NewPD(); err != nil {
			return nil, err
		}
	}
	if standIns.cq == nil {
		if standIns.cq, err = device.NewCQ(1); err != nil {
			return nil, err
		}
	}
	return standIns.pd.NewQP(verbs.QPConfig{Type: kind, SendCQ: standIns.cq, RecvCQ: standIns.cq, MaxSends: 1, MaxRecvs: 1})
}

// dropQP parts the ID from its QP.
func (id *cmID) dropQP() {
	q, carrier := id.qp, id.carrier
	id.qp, id.carrier = nil, nil
	delete(requests, id)
	delete(connections, carrier)
	switch {
	case q != nil:
		q.conn = nil
		report("ibv_modify_qp", q.catchUp(carrier != nil))
		q.releaseSends()
	case carrier != nil:
		report("closing a stand-in QP", carrier.Close())
	}
}

// catchUp makes the moves that were left to the connection manager. If that was
// tried and failed, the QP fails instead.
func (q *queuePair) catchUp(tried bool) error {
	shown := verbs.State(q.attr.qp_state)
	if q.Attr().State != verbs.StateInit || shown < verbs.StateRTR || shown > verbs.StateRTS {
		return nil
	}
	if tried {
		return q.Modify(verbs.QPAttr{State: verbs.StateError})
	}
	err := q.step(&q.attr, verbs.StateRTR)
	if shown == verbs.StateRTS {
		err = errors.Join(err, q.step(&q.attr, shown))
	}
	return err
}

// leaveConnection follows the reset or closing of a QP, which has ended its connection.
func (q *queuePair) leaveConnection() {
	id := q.conn
	if id == nil {
		return
	}
	delete(connections, id.carrier)
	id.qp, id.carrier, q.conn = nil, nil, nil
	if id.state != cmRequested {
		id.disconnected()
	}
}
