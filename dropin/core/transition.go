//go:build dropin

package main

// #include "calls.h"
import "C"

import (
	"math/bits"
	"strings"

	"github.com/farwire/farwire/verbs"
)

// attrMask is an enum ibv_qp_attr_mask.
type attrMask uint32

var attrNames = strings.Fields(`STATE CUR_STATE EN_SQD_ASYNC_NOTIFY ACCESS_FLAGS PKEY_INDEX PORT QKEY AV PATH_MTU TIMEOUT
	RETRY_CNT RNR_RETRY RQ_PSN MAX_QP_RD_ATOMIC ALT_PATH MIN_RNR_TIMER SQ_PSN MAX_DEST_RD_ATOMIC PATH_MIG_STATE CAP DEST_QPN`)

func (m attrMask) String() string {
	var names []string
	for ; m != 0; m &= m - 1 {
		if bit := bits.TrailingZeros32(uint32(m)); bit < len(attrNames) {
			names = append(names, "IBV_QP_"+attrNames[bit])
		} else {
			names = append(names, "an unknown bit")
		}
	}
	return strings.Join(names, ", ")
}

const (
	initAttrs = C.IBV_QP_PKEY_INDEX | C.IBV_QP_PORT | C.IBV_QP_ACCESS_FLAGS | C.IBV_QP_QKEY
	rtrAttrs  = C.IBV_QP_AV | C.IBV_QP_PATH_MTU | C.IBV_QP_DEST_QPN | C.IBV_QP_RQ_PSN | C.IBV_QP_MAX_DEST_RD_ATOMIC |
		C.IBV_QP_MIN_RNR_TIMER
	retryAttrs = C.IBV_QP_TIMEOUT | C.IBV_QP_RETRY_CNT | C.IBV_QP_RNR_RETRY | C.IBV_QP_MAX_QP_RD_ATOMIC
	rtsAttrs   = retryAttrs | C.IBV_QP_SQ_PSN
	liveAttrs  = C.IBV_QP_CUR_STATE | C.IBV_QP_ACCESS_FLAGS | C.IBV_QP_QKEY | C.IBV_QP_MIN_RNR_TIMER | C.IBV_QP_PATH_MIG_STATE

	reliableAttrs = retryAttrs | C.IBV_QP_MAX_DEST_RD_ATOMIC | C.IBV_QP_MIN_RNR_TIMER
)

// foreignAttrs are the attributes that a type of QP does not have.
var foreignAttrs = [...]attrMask{
	verbs.RC: C.IBV_QP_QKEY,
	verbs.UC: C.IBV_QP_QKEY | reliableAttrs,
	verbs.UD: reliableAttrs | rtrAttrs | C.IBV_QP_ACCESS_FLAGS | C.IBV_QP_PATH_MIG_STATE,
}

// transitions holds the standard's rules. Any state may also move to Reset or Error, with no attributes.
var transitions = map[[2]verbs.State]struct{ required, optional attrMask }{
	{verbs.StateReset, verbs.StateInit}: {required: initAttrs},
	{verbs.StateInit, verbs.StateInit}:  {optional: initAttrs},
	{verbs.StateInit, verbs.StateRTR}:   {required: rtrAttrs, optional: initAttrs &^ C.IBV_QP_PORT},
	{verbs.StateRTR, verbs.StateRTS}:    {required: rtsAttrs, optional: liveAttrs},
	{verbs.StateRTS, verbs.StateRTS}:    {optional: liveAttrs},
	{verbs.StateRTS, verbs.StateSQD}:    {optional: C.IBV_QP_EN_SQD_ASYNC_NOTIFY},
	{verbs.StateSQD, verbs.StateRTS}:    {optional: liveAttrs},
	{verbs.StateSQD, verbs.StateSQD}:    {optional: initAttrs | reliableAttrs | C.IBV_QP_AV | C.IBV_QP_PATH_MIG_STATE},
	{verbs.StateSQE, verbs.StateRTS}:    {optional: liveAttrs},
}

func checkTransition(kind verbs.QPType, from, to verbs.State, mask attrMask) error {
	rule, allowed := transitions[[2]verbs.State{from, to}]
	if !allowed && to != verbs.StateReset && to != verbs.StateError {
		return invalid("qp_state: a QP cannot move from %v to %v", from, to)
	}
	if mask&(C.IBV_QP_ALT_PATH|C.IBV_QP_RATE_LIMIT) != 0 {
		return unsupported("the device has neither IBV_QP_ALT_PATH nor IBV_QP_RATE_LIMIT")
	}
	required, optional := rule.required&^foreignAttrs[kind], rule.optional&^foreignAttrs[kind]
	if missing := required &^ mask; missing != 0 {
		return invalid("moving this %v QP from %v to %v needs %v too", kind, from, to, missing)
	}
	if extra := mask &^ (required | optional | C.IBV_QP_STATE); extra != 0 {
		return invalid("moving this %v QP from %v to %v does not take %v", kind, from, to, extra)
	}
	return nil
}
