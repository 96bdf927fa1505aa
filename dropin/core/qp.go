//go:build dropin

package main

// #include "calls.h"
import "C"

import (
	"errors"

	"github.com/farwire/farwire/verbs"
)

// queuePair is an ibv_qp. Its attr is what the program has set and what
// ibv_query_qp returns, and the verbs QP follows it.
type queuePair struct {
	object
	*verbs.QP
	kind      verbs.QPType
	cap       C.struct_ibv_qp_cap
	signalAll bool
	attr      C.struct_ibv_qp_attr
	conn      *cmID // whose peer it is connected to; nil if it was connected by hand

	sendCQ, recvCQ *completionQueue
}

var qpsByNumber = map[uint32]*queuePair{}

func (q *queuePair) release() error {
	if err := q.Close(); err != nil {
		return err
	}
	delete(owners, q.QP)
	delete(qpsByNumber, q.Number())
	q.leaveConnection()
	q.purgeCompletions()
	return nil
}

// purgeCompletions does as the providers of common NICs do when a QP is reset or destroyed.
func (q *queuePair) purgeCompletions() {
	q.sendCQ.purge(q.Number())
	if q.recvCQ != q.sendCQ {
		q.recvCQ.purge(q.Number())
	}
}

var qpTypes = map[uint32]verbs.QPType{C.IBV_QPT_RC: verbs.RC, C.IBV_QPT_UC: verbs.UC, C.IBV_QPT_UD: verbs.UD}

const (
	datagramOps   = C.IBV_QP_EX_WITH_SEND | C.IBV_QP_EX_WITH_SEND_WITH_IMM
	unreliableOps = datagramOps | C.IBV_QP_EX_WITH_RDMA_WRITE | C.IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM |
		C.IBV_QP_EX_WITH_LOCAL_INV | C.IBV_QP_EX_WITH_BIND_MW
	reliableOps = unreliableOps | C.IBV_QP_EX_WITH_SEND_WITH_INV | C.IBV_QP_EX_WITH_RDMA_READ |
		C.IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | C.IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD |
		C.FW_QP_EX_WITH_FLUSH | C.FW_QP_EX_WITH_ATOMIC_WRITE
)

var sendOps = [...]C.uint64_t{verbs.RC: reliableOps, verbs.UC: unreliableOps, verbs.UD: datagramOps}

func checkFeatures(a *C.struct_ibv_qp_init_attr_ex) error {
	const known = C.IBV_QP_INIT_ATTR_PD | C.IBV_QP_INIT_ATTR_CREATE_FLAGS | C.IBV_QP_INIT_ATTR_SEND_OPS_FLAGS |
		C.IBV_QP_INIT_ATTR_MAX_TSO_HEADER
	switch kind, ok := qpTypes[a.qp_type]; {
	case !ok:
		return unsupported("qp_type is %d; the device has RC, UC and UD", a.qp_type)
	case a.comp_mask&^known != 0:
		return unsupported("comp_mask is %#x; the device has the bits of %#x", a.comp_mask, known)
	case a.comp_mask&C.IBV_QP_INIT_ATTR_CREATE_FLAGS != 0 && a.create_flags != 0:
		return unsupported("create_flags is %#x; the device has none of them", a.create_flags)
	case a.comp_mask&C.IBV_QP_INIT_ATTR_MAX_TSO_HEADER != 0 && a.max_tso_header != 0:
		return unsupported("max_tso_header is %d; the device has no TSO", a.max_tso_header)
	case a.comp_mask&C.IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0 && a.send_ops_flags&^sendOps[kind] != 0:
		return unsupported("send_ops_flags is %#x; a %v QP has the bits of %#x", a.send_ops_flags, kind, sendOps[kind])
	}
	return nil
}

// grant returns the sizes that a QP gets for those asked.
func grant(asked C.struct_ibv_qp_cap, shared bool) C.struct_ibv_qp_cap {
	const freeInline = 64
	granted := C.struct_ibv_qp_cap{
		max_send_wr: max(asked.max_send_wr, 1), max_send_sge: max(asked.max_send_sge, 1),
		max_inline_data: max(asked.max_inline_data, C.uint32_t(min(freeInline, limits.MaxInline))),
	}
	if !shared {
		granted.max_recv_wr, granted.max_recv_sge = max(asked.max_recv_wr, 1), max(asked.max_recv_sge, 1)
	}
	return granted
}

func (q *queuePair) configure(a *C.struct_ibv_qp_init_attr_ex) (config verbs.QPConfig, err error) {
	if q.sendCQ, err = find[completionQueue]("send_cq", a.send_cq); err != nil {
		return config, err
	}
	if q.recvCQ, err = find[completionQueue]("recv_cq", a.recv_cq); err != nil {
		return config, err
	}
	config = verbs.QPConfig{
		Type: q.kind, SendCQ: q.sendCQ.CQ, RecvCQ: q.recvCQ.CQ,
		MaxSends: int(q.cap.max_send_wr), MaxSendSpans: int(q.cap.max_send_sge), MaxInline: int(q.cap.max_inline_data),
		MaxRecvs: int(q.cap.max_recv_wr), MaxRecvSpans: int(q.cap.max_recv_sge),
	}
	if a.srq != nil {
		srq, err := find[sharedQueue]("srq", a.srq)
		if err != nil {
			return config, err
		}
		config.SRQ = srq.SRQ
	}
	return config, nil
}

//export fw_create_qp
func fw_create_qp(c *C.struct_ibv_qp, a *C.struct_ibv_qp_init_attr_ex) C.int {
	return control("ibv_create_qp", func() error {
		if err := checkFeatures(a); err != nil {
			return err
		}
		pd, err := domainAt(c.pd)
		if err != nil {
			return err
		}
		q := &queuePair{kind: qpTypes[a.qp_type], cap: grant(a.cap, a.srq != nil), signalAll: a.sq_sig_all != 0}
		config, err := q.configure(a)
		if err != nil {
			return err
		}
		if q.QP, err = pd.NewQP(config); err != nil {
			return err
		}
		if err := q.Modify(verbs.QPAttr{State: verbs.StateReset}); err != nil {
			return errors.Join(err, q.Close())
		}
		a.cap, c.qp_num = q.cap, C.uint32_t(q.Number())
		owners[q.QP], qpsByNumber[q.Number()] = q, q
		adopt(pd.context, c, q)
		return nil
	})
}

// state returns the state that the program should see.
func (q *queuePair) state() verbs.State {
	if actual := q.Attr().State; actual >= verbs.StateSQE {
		return actual
	}
	return verbs.State(q.attr.qp_state)
}

//export fw_query_qp
func fw_query_qp(c *C.struct_ibv_qp, out *C.struct_ibv_qp_attr, signalAll *C.int) C.int {
	return control("ibv_query_qp", func() error {
		q, err := find[queuePair]("qp", c)
		if err != nil {
			return err
		}
		c.state = uint32(q.state())
		*out, *signalAll = q.attr, 0
		out.qp_state, out.cur_qp_state, out.cap = c.state, c.state, q.cap
		if q.signalAll {
			*signalAll = 1
		}
		return nil
	})
}

//export fw_destroy_qp
func fw_destroy_qp(c *C.struct_ibv_qp, reported *C.struct_fw_reported) C.int {
	return destroy("ibv_destroy_qp", c, reported)
}
