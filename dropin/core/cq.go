//go:build dropin

package main

// #include "calls.h"
import "C"

import (
	"encoding/binary"
	"slices"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/verbs"
)

// channel is a completion channel.
type channel struct {
	object
	events eventQueue[*completionQueue]
	users  int
}

func (c *channel) release() error {
	if c.users > 0 {
		return refuse(unix.EBUSY, "%d CQs still use the channel; destroy them first", c.users)
	}
	return nil
}

// channelAt makes the channel on first sight; until then it is only the shim's descriptor.
func channelAt(c *C.struct_ibv_comp_channel) *channel {
	found, err := find[channel]("channel", c)
	if err != nil {
		found = &channel{events: eventQueue[*completionQueue]{fd: int(c.fd)}}
		adopt(contextAt(c.context), c, found)
	}
	return found
}

//export fw_get_cq_event
func fw_get_cq_event(c *C.struct_ibv_comp_channel, out **C.struct_ibv_cq) C.int {
	return control("ibv_get_cq_event", func() error {
		cq, err := channelAt(c).events.pop()
		if err == nil {
			cq.unread--
			cq.reported.completion++
			*out = (*C.struct_ibv_cq)(cq.address)
		}
		return err
	})
}

//export fw_destroy_comp_channel
func fw_destroy_comp_channel(c *C.struct_ibv_comp_channel) C.int {
	return destroy("ibv_destroy_comp_channel", c, nil)
}

type completionQueue struct {
	object
	*verbs.CQ
	channel  *channel
	notified chan *verbs.CQ
	closed   chan struct{}
	unread   int // its events in the channel

	polling  sync.Mutex
	setAside []C.struct_ibv_wc // older than all that the verbs CQ holds
	buffer   [pollBatch]verbs.Completion
}

func (cq *completionQueue) release() error {
	if err := cq.Close(); err != nil {
		return err
	}
	delete(owners, cq.CQ)
	if c := cq.channel; c != nil {
		close(cq.closed)
		c.events.discard(func(other *completionQueue) bool { return other == cq })
		c.users--
		cq.channel = nil
	}
	return nil
}

// forward passes notifications on to the channel. Each CQ has a goroutine of
// its own for that, so completion vectors need not be told apart.
func (cq *completionQueue) forward() {
	for {
		select {
		case <-cq.closed:
			return
		case <-cq.notified:
		}
		mu.Lock()
		if cq.channel != nil && cq.unread < maxQueued {
			cq.unread++
			cq.channel.events.push(cq)
		}
		mu.Unlock()
	}
}

//export fw_create_cq
func fw_create_cq(c *C.struct_ibv_cq, vector C.int) C.int {
	return control("ibv_create_cq", func() error {
		if vector < 0 || vector >= C.FW_COMP_VECTORS {
			return invalid("comp_vector is %d; allowed: 0 to %d", vector, C.FW_COMP_VECTORS-1)
		}
		made, err := device.NewCQ(int(c.cqe))
		if err != nil {
			return err
		}
		cq := &completionQueue{CQ: made}
		if c.channel != nil {
			const rearms = 64 // that the program can make before forward gets to run
			cq.channel, cq.notified, cq.closed = channelAt(c.channel), make(chan *verbs.CQ, rearms), make(chan struct{})
			cq.channel.users++
			go cq.forward()
		}
		owners[made] = cq
		adopt(contextAt(c.context), c, cq)
		return nil
	})
}

//export fw_resize_cq
func fw_resize_cq(c *C.struct_ibv_cq, entries C.int) C.int {
	return control("ibv_resize_cq", func() error {
		cq, err := find[completionQueue]("cq", c)
		if err != nil {
			return err
		}
		if err := cq.Resize(int(entries)); err != nil {
			return invalid("%v", err)
		}
		c.cqe = entries
		return nil
	})
}

//export fw_destroy_cq
func fw_destroy_cq(c *C.struct_ibv_cq, reported *C.struct_fw_reported) C.int {
	return destroy("ibv_destroy_cq", c, reported)
}

//export fw_req_notify_cq
func fw_req_notify_cq(c *C.struct_ibv_cq, solicitedOnly C.int) C.int {
	cq, err := find[completionQueue]("cq", c)
	if err == nil && cq.notified != nil {
		err = cq.Notify(cq.notified, solicitedOnly != 0)
	}
	if exiting.Load() {
		return 0
	}
	return report("ibv_req_notify_cq", err)
}

const pollBatch = 16

//export fw_poll_cq
func fw_poll_cq(c *C.struct_ibv_cq, count C.int, wc *C.struct_ibv_wc) C.int {
	cq, err := find[completionQueue]("cq", c)
	if err == nil && (count < 0 || count > 0 && wc == nil) {
		err = invalid("num_entries is %d and wc is %p", count, wc)
	}
	found := 0
	if err == nil {
		found, err = cq.poll(unsafe.Slice(wc, count))
	}
	switch {
	case exiting.Load():
		return 0
	case found > 0: // an error will come again
		return C.int(found)
	}
	return -report("ibv_poll_cq", err)
}

// poll fills out as far as it can, since programs take a short count to mean that the CQ is empty.
func (cq *completionQueue) poll(out []C.struct_ibv_wc) (found int, err error) {
	cq.polling.Lock()
	defer cq.polling.Unlock()
	if len(cq.setAside) > 0 {
		found = copy(out, cq.setAside)
		cq.setAside = cq.setAside[found:]
	}
	n, err := cq.take(out[found:])
	return found + n, err
}

// take needs the polling lock.
func (cq *completionQueue) take(out []C.struct_ibv_wc) (found int, err error) {
	buffer := &cq.buffer
	for n := len(buffer); n == len(buffer) && found < len(out) && err == nil; found += n {
		n, err = cq.Poll(buffer[:min(len(out)-found, len(buffer))])
		for i := range n {
			convertCompletion(&buffer[i], &out[found+i])
		}
	}
	return found, err
}

// purge removes a QP's completions, by setting all the others aside.
func (cq *completionQueue) purge(qpn uint32) {
	cq.polling.Lock()
	defer cq.polling.Unlock()
	var some [pollBatch]C.struct_ibv_wc
	// Other QPs may keep adding, so this stops at what the CQ can have held.
	for n, left := len(some), int((*C.struct_ibv_cq)(cq.address).cqe); n == len(some) && left > 0; left -= n {
		n, _ = cq.take(some[:]) // the program's next poll meets the same error
		cq.setAside = append(cq.setAside, some[:n]...)
	}
	cq.setAside = slices.DeleteFunc(cq.setAside, func(wc C.struct_ibv_wc) bool { return uint32(wc.qp_num) == qpn })
}

var completionOpcodes = [...]uint32{
	verbs.OpSend: C.IBV_WC_SEND, verbs.OpSendImm: C.IBV_WC_SEND, verbs.OpSendInvalidate: C.IBV_WC_SEND,
	verbs.OpWrite: C.IBV_WC_RDMA_WRITE, verbs.OpWriteImm: C.IBV_WC_RDMA_WRITE, verbs.OpRead: C.IBV_WC_RDMA_READ,
	verbs.OpCompareSwap: C.IBV_WC_COMP_SWAP, verbs.OpFetchAdd: C.IBV_WC_FETCH_ADD,
	verbs.OpLocalInvalidate: C.IBV_WC_LOCAL_INV, verbs.OpBind: C.IBV_WC_BIND_MW,
	verbs.OpFlush: C.FW_WC_FLUSH, verbs.OpAtomicWrite: C.FW_WC_ATOMIC_WRITE,
	verbs.OpRecv: C.IBV_WC_RECV, verbs.OpRecvWriteImm: C.IBV_WC_RECV_RDMA_WITH_IMM,
}

func convertCompletion(from *verbs.Completion, to *C.struct_ibv_wc) {
	*to = C.struct_ibv_wc{
		wr_id: C.uint64_t(from.ID), status: uint32(from.Status), opcode: completionOpcodes[from.Op],
		byte_len: C.uint32_t(from.Length), qp_num: C.uint32_t(from.QPN), src_qp: C.uint32_t(from.FromQPN),
	}
	if from.Flags&verbs.HasGRH != 0 {
		// RoCE has no service level. mlx5 NICs put the header's type there, and UCX 1.13 needs it.
		const ipv6Header, ipv4Header = 1, 2
		if to.wc_flags, to.sl = C.IBV_WC_GRH, ipv6Header; from.From.Addr().Is4() {
			to.sl = ipv4Header
		}
	}
	switch {
	case from.Flags&verbs.HasImm != 0:
		to.wc_flags |= C.IBV_WC_WITH_IMM
		binary.BigEndian.PutUint32(to.anon0[:], from.Imm)
	case from.Flags&verbs.HasInvalidated != 0:
		to.wc_flags |= C.IBV_WC_WITH_INV
		binary.NativeEndian.PutUint32(to.anon0[:], from.InvalidatedKey)
	}
	if from.Status != verbs.StatusSuccess && from.Status != verbs.StatusFlushed {
		logger.Debug("work request failed", "wr_id", from.ID, "qpn", from.QPN, "op", from.Op, "status", from.Status, "why", from.Err)
	}
}
