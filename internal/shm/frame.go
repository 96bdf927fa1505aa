//go:build linux

package shm

import "github.com/farwire/farwire/internal/rdma"

// version covers the socket messages, the layout of a link's memory and the
// meaning of frames. Both ends must have the same.
const version = 1

type frameKind uint8

const (
	frameRC frameKind = iota + 1 // part of a request; these three follow the order of rdma.QPType
	frameUC
	frameUD
	frameResume // the reason for verdictNoReceive or verdictPending has passed
	frameEcho   // does nothing, but its receipt wakes the sender
	frameConnect
	frameAccept
	frameReject
	frameDisconnect
)

func requestKind(service rdma.QPType) frameKind { return frameRC + frameKind(service) }

// Flags of a frame.
const (
	flagSolicited  = 1 << iota
	flagWantPermit // the requester would like to map the region
	flagPlaced     // the requester has copied the Write's data itself
	flagQuiet      // success is not worth waking the requester for
)

// header describes a frame. It lies in shared memory, in the host's byte order.
type header struct {
	kind     frameKind
	op       rdma.Op
	flags    uint8
	verdict  verdict
	size     uint32 // of this frame's payload
	position uint32 // of the payload in the lane's data, unless it is inline
	to, from uint32 // QPNs
	psn      uint32 // counts messages, not frames
	length   uint32 // of the whole message
	offset   uint32 // of this frame in the message
	imm      uint32
	key      uint32 // the remote key, or the Q_Key
	addr     uint64 // the remote address, or the number of a connection request
}

// verdict is what the consumer made of a frame.
type verdict uint8

const (
	verdictDone       verdict = iota
	verdictAbsent             // no such QP or listener is ready; worth trying again
	verdictOutOfOrder         // an earlier frame was refused, or the PSNs disagree
	verdictNoReceive
	verdictBusy // a listener's queue is full
	verdictInvalid
	verdictAccess
	verdictFault
	verdictPending    // a Flush or Verify is under way
	verdictNotDurable // means verdictFault
	verdictMismatch
)

// answer is the consumer's reply to a frame. The zero answer, by far the
// commonest, is not written, so that the slot's cache line need not move.
type answer struct {
	verdict verdict
	rights  uint8 // of a permit for region, unless zero
	// value is the generation of a permit, the RNR delay in microseconds with
	// verdictNoReceive, or the number of receives left after a frame with flagPlaced.
	value  uint32
	region uint64
}

// put writes a over fields of the header that have served their purpose.
func (h *header) put(a answer) {
	h.verdict, h.imm, h.flags, h.addr = a.verdict, a.value, a.rights, a.region
	h.kind = 0
}

func (h *header) answer() answer {
	if h.kind != 0 {
		return answer{}
	}
	return answer{verdict: h.verdict, value: h.imm, rights: h.flags, region: h.addr}
}
