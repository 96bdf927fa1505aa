//go:build dropin

package main

/*
#include "calls.h"

// Go cannot name the members of a union, so these give them types of their own.
typedef __typeof__(((struct ibv_send_wr *)0)->wr.rdma) rdma_target;
typedef __typeof__(((struct ibv_send_wr *)0)->wr.atomic) atomic_target;
typedef __typeof__(((struct ibv_send_wr *)0)->wr.ud) ud_target;
typedef __typeof__(((struct ibv_send_wr *)0)->bind_mw) bind_target;
*/
import "C"

import (
	"cmp"
	"encoding/binary"
	"sync"
	"unsafe"

	"github.com/farwire/farwire/verbs"
)

// batch is a list of requests in the form that package verbs takes. It refers
// to none of the program's structures, which are the program's again after the post.
type batch struct {
	sends  []verbs.SendWR
	recvs  []verbs.RecvWR
	spans  []verbs.Span
	inline []byte
}

var batches = sync.Pool{New: func() any { return new(batch) }}

func newBatch() *batch {
	b := batches.Get().(*batch)
	b.sends, b.recvs, b.spans, b.inline = b.sends[:0], b.recvs[:0], b.spans[:0], b.inline[:0]
	return b
}

func gatherList(list *C.struct_ibv_sge, count C.int, limit int) ([]C.struct_ibv_sge, error) {
	if count < 0 || int(count) > limit || count > 0 && list == nil {
		return nil, invalid("num_sge is %d and sg_list is %p; allowed: 0 to %d entries", count, list, limit)
	}
	return unsafe.Slice(list, count), nil
}

func (b *batch) addSpans(list []C.struct_ibv_sge) []verbs.Span {
	start := len(b.spans)
	for _, sge := range list {
		if sge.length > 0 {
			b.spans = append(b.spans, verbs.Span{Addr: uint64(sge.addr), Length: int(sge.length), Key: uint32(sge.lkey)})
		}
	}
	return b.spans[start:]
}

func (b *batch) addInline(list []C.struct_ibv_sge, limit int) ([]byte, error) {
	start := len(b.inline)
	for _, sge := range list {
		switch length := len(b.inline) - start + int(sge.length); {
		case sge.length == 0:
		case length > limit || sge.addr < lowestAddress:
			return nil, invalid("the inline data is %d bytes, with some at %#x; allowed: max_inline_data, %d", length, sge.addr, limit)
		default:
			b.inline = append(b.inline, bytesAt(uint64(sge.addr), int(sge.length))...)
		}
	}
	return b.inline[start:], nil
}

var sendOpcodes = [...]verbs.Op{
	C.IBV_WR_RDMA_WRITE: verbs.OpWrite, C.IBV_WR_RDMA_WRITE_WITH_IMM: verbs.OpWriteImm, C.IBV_WR_RDMA_READ: verbs.OpRead,
	C.IBV_WR_SEND: verbs.OpSend, C.IBV_WR_SEND_WITH_IMM: verbs.OpSendImm, C.IBV_WR_SEND_WITH_INV: verbs.OpSendInvalidate,
	C.IBV_WR_ATOMIC_CMP_AND_SWP: verbs.OpCompareSwap, C.IBV_WR_ATOMIC_FETCH_AND_ADD: verbs.OpFetchAdd,
	C.IBV_WR_LOCAL_INV: verbs.OpLocalInvalidate, C.IBV_WR_BIND_MW: verbs.OpBind,
}

func (q *queuePair) sendFlags(flags C.uint) (converted verbs.SendFlags) {
	if flags&C.IBV_SEND_SIGNALED == 0 && !q.signalAll {
		converted |= verbs.Unsignaled
	}
	if flags&C.IBV_SEND_FENCE != 0 {
		converted |= verbs.Fence
	}
	if flags&C.IBV_SEND_SOLICITED != 0 {
		converted |= verbs.Solicited
	}
	return converted
}

func (b *batch) addSend(q *queuePair, wr *C.struct_ibv_send_wr) error {
	if int(wr.opcode) >= len(sendOpcodes) {
		return b.addNewerSend(q, wr)
	}
	to := verbs.SendWR{ID: uint64(wr.wr_id), Op: sendOpcodes[wr.opcode], Flags: q.sendFlags(wr.send_flags)}
	if err := convertTarget(q.kind, wr, &to); err != nil {
		return err
	}
	if to.Op != verbs.OpBind && to.Op != verbs.OpLocalInvalidate {
		list, err := gatherList(wr.sg_list, wr.num_sge, int(q.cap.max_send_sge))
		if err == nil && wr.send_flags&C.IBV_SEND_INLINE != 0 && to.Op <= verbs.OpWriteImm {
			to.Inline, err = b.addInline(list, int(q.cap.max_inline_data))
		} else {
			to.Gather = b.addSpans(list)
		}
		if err != nil {
			return err
		}
	}
	b.sends = append(b.sends, to)
	return nil
}

// addNewerSend takes a Flush or an Atomic Write, in the form that calls.h gives.
func (b *batch) addNewerSend(q *queuePair, wr *C.struct_ibv_send_wr) (err error) {
	t := (*C.atomic_target)(unsafe.Pointer(&wr.wr))
	to := verbs.SendWR{
		ID: uint64(wr.wr_id), Flags: q.sendFlags(wr.send_flags), Remote: verbs.Remote{Addr: uint64(t.remote_addr), Key: uint32(t.rkey)},
	}
	switch wr.opcode {
	case C.FW_WR_ATOMIC_WRITE:
		to.Op, to.Swap = verbs.OpAtomicWrite, uint64(t.swap)
	case C.FW_WR_FLUSH:
		to.Op, to.Remote.Length = verbs.OpFlush, uint64(t.compare_add)
		to.Flush, err = flushMode(uint8(t.swap), uint8(t.swap>>8))
	default:
		err = invalid("opcode is %d, which the device lacks or takes only through ibv_wr_*", wr.opcode)
	}
	if err == nil {
		b.sends = append(b.sends, to)
	}
	return err
}

// convertTarget reads the unions of a request.
func convertTarget(kind verbs.QPType, wr *C.struct_ibv_send_wr, to *verbs.SendWR) (err error) {
	switch to.Op {
	case verbs.OpSendImm, verbs.OpWriteImm:
		to.Imm = binary.BigEndian.Uint32(wr.anon0[:])
	case verbs.OpSendInvalidate, verbs.OpLocalInvalidate:
		to.InvalidateKey = binary.NativeEndian.Uint32(wr.anon0[:])
	}
	switch target := unsafe.Pointer(&wr.wr); {
	case kind == verbs.UD && to.Op <= verbs.OpSendImm:
		t := (*C.ud_target)(target)
		ah, err := find[addressHandle]("wr.ud.ah", t.ah)
		if err != nil {
			return err
		}
		to.To = verbs.Destination{AH: ah.AH, QPN: uint32(t.remote_qpn), QKey: uint32(t.remote_qkey)}
	case to.Op == verbs.OpCompareSwap, to.Op == verbs.OpFetchAdd:
		t := (*C.atomic_target)(target)
		to.Remote = verbs.Remote{Addr: uint64(t.remote_addr), Key: uint32(t.rkey)}
		to.Compare, to.Add, to.Swap = uint64(t.compare_add), uint64(t.compare_add), uint64(t.swap)
	case to.Op == verbs.OpBind:
		to.Bind, err = convertBinding((*C.bind_target)(unsafe.Pointer(&wr.anon1)))
	case to.Op >= verbs.OpWrite && to.Op <= verbs.OpRead:
		t := (*C.rdma_target)(target)
		to.Remote = verbs.Remote{Addr: uint64(t.remote_addr), Key: uint32(t.rkey)}
	}
	return err
}

func convertBinding(t *C.bind_target) (*verbs.Binding, error) {
	w, err := find[window]("bind_mw.mw", t.mw)
	if err != nil {
		return nil, err
	}
	info := &t.bind_info
	binding := &verbs.Binding{
		Window: w.MW, Length: int(info.length), Key: w.Key()&^0xff | uint32(t.rkey)&0xff,
		Access: verbs.Access(info.mw_access_flags & remoteRights), ZeroBased: info.mw_access_flags&C.IBV_ACCESS_ZERO_BASED != 0,
	}
	if info.length == 0 {
		return binding, nil
	}
	r, err := find[region]("bind_info.mr", info.mr)
	if err != nil {
		return nil, err
	}
	binding.Region, binding.Offset = r.MR, int(uint64(info.addr)-r.Remote().Addr)
	return binding, nil
}

//export fw_post_send
func fw_post_send(c *C.struct_ibv_qp, list *C.struct_ibv_send_wr, bad **C.struct_ibv_send_wr) C.int {
	q, err := find[queuePair]("qp", c)
	if err != nil {
		return report("ibv_post_send", err)
	}
	b := newBatch()
	defer batches.Put(b)
	for wr := list; wr != nil && err == nil; wr = wr.next {
		err = b.addSend(q, wr)
	}
	posted, postErr := 0, error(nil)
	if bad != nil {
		posted, postErr = q.PostSend(b.sends...)
	} else if err == nil {
		postErr = q.PostSendAll(b.sends...)
	}
	if err = cmp.Or(postErr, err); err == nil || exiting.Load() {
		return 0
	}
	if bad != nil {
		for *bad = list; posted > 0; posted-- {
			*bad = (*bad).next
		}
	}
	return report("ibv_post_send", err)
}

func postRecv(post func([]verbs.RecvWR) (int, error), list *C.struct_ibv_recv_wr, bad **C.struct_ibv_recv_wr) (err error) {
	b := newBatch()
	defer batches.Put(b)
	for wr := list; wr != nil && err == nil; wr = wr.next {
		var sges []C.struct_ibv_sge
		if sges, err = gatherList(wr.sg_list, wr.num_sge, limits.MaxRecvSpans); err == nil {
			b.recvs = append(b.recvs, verbs.RecvWR{ID: uint64(wr.wr_id), Scatter: b.addSpans(sges)})
		}
	}
	posted, postErr := post(b.recvs)
	if err = cmp.Or(postErr, err); err == nil || exiting.Load() {
		return nil
	}
	for *bad = list; posted > 0; posted-- {
		*bad = (*bad).next
	}
	return err
}

//export fw_post_recv
func fw_post_recv(c *C.struct_ibv_qp, list *C.struct_ibv_recv_wr, bad **C.struct_ibv_recv_wr) C.int {
	q, err := find[queuePair]("qp", c)
	if err == nil {
		err = postRecv(func(wrs []verbs.RecvWR) (int, error) { return q.PostRecv(wrs...) }, list, bad)
	}
	return report("ibv_post_recv", err)
}

//export fw_post_srq_recv
func fw_post_srq_recv(c *C.struct_ibv_srq, list *C.struct_ibv_recv_wr, bad **C.struct_ibv_recv_wr) C.int {
	s, err := find[sharedQueue]("srq", c)
	if err == nil {
		err = postRecv(func(wrs []verbs.RecvWR) (int, error) { return s.PostRecv(wrs...) }, list, bad)
	}
	return report("ibv_post_srq_recv", err)
}
