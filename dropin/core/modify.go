//go:build dropin

package main

// #include "calls.h"
import "C"

import (
	"errors"
	"time"

	"github.com/farwire/farwire/verbs"
)

const (
	remoteRights = C.IBV_ACCESS_REMOTE_WRITE | C.IBV_ACCESS_REMOTE_READ | C.IBV_ACCESS_REMOTE_ATOMIC
	qpRights     = remoteRights | flushRights
	max24        = 1<<24 - 1
	maxRetries   = 7
	maxTimerCode = 31
)

// rnrDelay decodes min_rnr_timer: 10 µs, then 20, 30, 40, 60, 80, 120 and so on, with 0 the longest.
func rnrDelay(code C.uint8_t) time.Duration {
	const unit = 10 * time.Microsecond
	switch code {
	case 0:
		return 65536 * unit
	case 1:
		return unit
	}
	return unit * time.Duration(2+code%2) << (code/2 - 1)
}

// setPatience converts timeout and retry_cnt. Package verbs resends as soon as
// the round trip allows, and uses only their product, to decide when to give up.
func setPatience(a *verbs.QPAttr, timeout, retries C.uint8_t) {
	a.Retries, a.Timeout = maxRetries, verbs.Forever
	a.WaitWhileStopped = retryFloor > 0 // a NIC answers for a process that is stopped
	if timeout != 0 {
		asked := time.Duration(retries+1) * (4096 * time.Nanosecond << timeout)
		a.Timeout = max(asked, retryFloor) / (maxRetries + 1)
	}
}

// merger copies the attributes that a mask names, and collects what is wrong with them.
type merger struct {
	mask attrMask
	errs []error
}

func mergeField[T ~uint8 | ~uint16 | ~uint32](m *merger, bit attrMask, name string, to *T, value, low, high T) {
	if m.mask&bit == 0 {
		return
	}
	if *to = value; value < low || value > high {
		m.errs = append(m.errs, invalid("%s is %d; allowed: %d to %d", name, value, low, high))
	}
}

func merge(to, from *C.struct_ibv_qp_attr, mask attrMask) error {
	m, depth := &merger{mask: mask}, C.uint8_t(readDepth())
	mergeField(m, C.IBV_QP_PKEY_INDEX, "pkey_index", &to.pkey_index, from.pkey_index, 0, 0)
	mergeField(m, C.IBV_QP_PORT, "port_num", &to.port_num, from.port_num, C.FW_PORT, C.FW_PORT)
	mergeField(m, C.IBV_QP_ACCESS_FLAGS, "qp_access_flags", &to.qp_access_flags, from.qp_access_flags, 0, ^C.uint(0))
	mergeField(m, C.IBV_QP_QKEY, "qkey", &to.qkey, from.qkey, 0, ^C.uint32_t(0))
	mergeField(m, C.IBV_QP_PATH_MTU, "path_mtu", &to.path_mtu, from.path_mtu, C.IBV_MTU_256, mtuCode(limits.MaxMTU))
	mergeField(m, C.IBV_QP_DEST_QPN, "dest_qp_num", &to.dest_qp_num, from.dest_qp_num, 0, max24)
	mergeField(m, C.IBV_QP_RQ_PSN, "rq_psn", &to.rq_psn, from.rq_psn&max24, 0, max24)
	mergeField(m, C.IBV_QP_SQ_PSN, "sq_psn", &to.sq_psn, from.sq_psn&max24, 0, max24)
	mergeField(m, C.IBV_QP_MAX_DEST_RD_ATOMIC, "max_dest_rd_atomic", &to.max_dest_rd_atomic, from.max_dest_rd_atomic, 0, depth)
	mergeField(m, C.IBV_QP_MAX_QP_RD_ATOMIC, "max_rd_atomic", &to.max_rd_atomic, from.max_rd_atomic, 0, depth)
	mergeField(m, C.IBV_QP_MIN_RNR_TIMER, "min_rnr_timer", &to.min_rnr_timer, from.min_rnr_timer, 0, maxTimerCode)
	mergeField(m, C.IBV_QP_TIMEOUT, "timeout", &to.timeout, from.timeout, 0, maxTimerCode)
	mergeField(m, C.IBV_QP_RETRY_CNT, "retry_cnt", &to.retry_cnt, from.retry_cnt, 0, maxRetries)
	mergeField(m, C.IBV_QP_RNR_RETRY, "rnr_retry", &to.rnr_retry, from.rnr_retry, 0, maxRetries)
	mergeField(m, C.IBV_QP_PATH_MIG_STATE, "path_mig_state", &to.path_mig_state, from.path_mig_state, 0, C.IBV_MIG_MIGRATED)
	mergeField(m, C.IBV_QP_EN_SQD_ASYNC_NOTIFY, "en_sqd_async_notify", &to.en_sqd_async_notify, from.en_sqd_async_notify, 0, 0xff)
	if mask&C.IBV_QP_AV != 0 {
		_, err := pathOf(&from.ah_attr)
		to.ah_attr, m.errs = from.ah_attr, append(m.errs, err)
	}
	return errors.Join(m.errs...)
}

//export fw_modify_qp
func fw_modify_qp(c *C.struct_ibv_qp, a *C.struct_ibv_qp_attr, mask C.int) C.int {
	return control("ibv_modify_qp", func() error {
		q, err := find[queuePair]("qp", c)
		if err != nil {
			return err
		}
		if err := q.modify(a, attrMask(mask)); err != nil {
			return err
		}
		c.state = q.attr.qp_state
		return nil
	})
}

func (q *queuePair) modify(a *C.struct_ibv_qp_attr, mask attrMask) error {
	from := q.state()
	to := from
	if mask&C.IBV_QP_STATE != 0 {
		to = verbs.State(min(a.qp_state, 0xff))
	}
	if mask&C.IBV_QP_CUR_STATE != 0 && a.cur_qp_state != uint32(from) {
		return invalid("cur_qp_state is %d, but the QP is in %v", a.cur_qp_state, from)
	}
	if err := checkTransition(q.kind, from, to, mask); err != nil {
		return err
	}
	next := q.attr
	if to == verbs.StateReset {
		next = C.struct_ibv_qp_attr{}
	}
	if to != from {
		next.en_sqd_async_notify, next.sq_draining = 0, 0
		if to == verbs.StateSQD {
			next.sq_draining = 1
		}
	}
	next.qp_state = uint32(to)
	if err := merge(&next, a, mask); err != nil {
		return err
	}
	if from == verbs.StateSQD && to == from && next.ah_attr.grh.dgid != q.attr.ah_attr.grh.dgid {
		return unsupported("the peer's address cannot change once the QP is connected")
	}
	if err := q.apply(&next); err != nil {
		return err
	}
	q.attr = next
	return nil
}

// apply makes the verbs QP follow the program's attributes.
func (q *queuePair) apply(next *C.struct_ibv_qp_attr) error {
	to := verbs.State(next.qp_state)
	if to != verbs.StateReset && to != verbs.StateError {
		return q.step(next, to)
	}
	err := q.Modify(verbs.QPAttr{State: to})
	if to == verbs.StateReset {
		q.leaveConnection()
		q.purgeCompletions()
	}
	return err
}

// step moves the verbs QP once, with those attributes that it still takes. The
// rest can change only in SQD, and make no difference to a software device.
func (q *queuePair) step(next *C.struct_ibv_qp_attr, to verbs.State) (err error) {
	a := q.Attr()
	from := a.State
	a.State, a.Access, a.QKey = to, verbs.Access(next.qp_access_flags&qpRights), uint32(next.qkey)
	switch {
	case from == verbs.StateInit && to == verbs.StateRTR && q.kind != verbs.UD:
		if a.Path, err = pathOf(&next.ah_attr); err != nil {
			return err
		}
		a.MTU, a.PeerQPN, a.RecvPSN = mtuBytes(next.path_mtu), uint32(next.dest_qp_num), uint32(next.rq_psn)
		a.MaxPeerReads = int(next.max_dest_rd_atomic)
		q.joinConnection(&a)
	case from == verbs.StateRTR && to == verbs.StateRTS:
		a.SendPSN = uint32(next.sq_psn)
		if q.kind == verbs.RC {
			a.MaxReads, a.RNRRetries = int(next.max_rd_atomic), q.rnrRetries(next.rnr_retry)
			setPatience(&a, next.timeout, next.retry_cnt)
		}
	}
	if q.kind == verbs.RC && to >= verbs.StateRTR {
		a.RNRDelay = q.rnrDelay(next.min_rnr_timer)
	}
	return q.Modify(a)
}
