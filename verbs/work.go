package verbs

import (
	"net/netip"

	"github.com/farwire/farwire/internal/rdma"
)

// Op is the operation of a work request or a completion.
type Op uint8

const (
	OpSend            Op = 0  // into the peer's next receive buffer
	OpSendImm         Op = 1  // a Send that also delivers Imm
	OpSendInvalidate  Op = 2  // a Send that also revokes the peer's key InvalidateKey
	OpWrite           Op = 3  // into Remote, unseen by the peer's program
	OpWriteImm        Op = 4  // a Write that also completes a receive, with Imm
	OpRead            Op = 5  // from Remote
	OpCompareSwap     Op = 6  // on the aligned word at Remote; the old value lands in Local
	OpFetchAdd        Op = 7  // likewise
	OpFlush           Op = 8  // waits until earlier Writes to Remote are as Flush says
	OpAtomicWrite     Op = 9  // stores Swap in the aligned word at Remote, untorn
	OpVerify          Op = 10 // hashes Remote into Local; needs RemoteRead and extended mode
	OpLocalInvalidate Op = 11 // revokes the local key InvalidateKey
	OpBind            Op = 12 // binds a memory window
	OpRecv            Op = 13 // in completions: a Send arrived
	OpRecvWriteImm    Op = 14 // in completions: a Write with immediate arrived
)

func (o Op) String() string { return rdma.Op(o).String() }

// SendFlags modify a send request.
type SendFlags uint8

const (
	// Unsignaled leaves out the completion, unless the request fails. It is
	// known to be done when a later request on the QP completes, and keeps its
	// place in the send queue until that completion is polled.
	Unsignaled SendFlags = 1 << 0
	// Fence holds the request until earlier Reads and atomics have completed.
	// Without it, a Read may see the effect of a request posted after it.
	Fence SendFlags = 1 << 1
	// Solicited wakes a receiver that asked only for solicited completions.
	Solicited SendFlags = 1 << 2
)

// SendWR is a work request for a QP's send queue. Its data is in Local, Gather
// or Inline; with none of them a Send or Write is empty.
type SendWR struct {
	ID    uint64 // returned in the completion
	Op    Op
	Flags SendFlags

	Local  Span
	Gather []Span // several buffers in place of Local; a Read scatters into them
	Inline []byte // unregistered data for a Send or Write, copied during the post

	Remote        Remote // the peer's memory; a Send must leave it zero
	Imm           uint32
	InvalidateKey uint32
	Compare, Swap uint64 // for OpCompareSwap; words are in each host's byte order
	Add           uint64 // for OpFetchAdd

	// Nothing posted after a Flush or Verify takes effect until that has
	// succeeded, if the peer is Farwire. Other peers promise this only for an
	// Atomic Write.
	Flush  FlushMode
	Expect *[HashSize]byte // if set, a Verify that finds another hash fails

	To   Destination // for a UD QP
	Bind *Binding    // for OpBind
}

// Destination is where a UD Send goes.
type Destination struct {
	AH        *AH
	QPN, QKey uint32
}

// RecvWR is a buffer for one incoming Send.
type RecvWR struct {
	ID      uint64 // returned in the completion
	Local   Span
	Scatter []Span // several buffers in place of Local
}

// GRHSize is the length of the network header that starts each UD receive buffer.
const GRHSize = 40

// Status is the outcome of a work request. The numbers are those of libibverbs
// where it has one, so a real NIC may give others.
type Status uint8

const (
	StatusSuccess          Status = 0
	StatusLocalLength      Status = 1   // the message does not fit the buffer or the MTU
	StatusLocalOperation   Status = 2   // the QP cannot carry out the request
	StatusLocalProtection  Status = 4   // a Span has a bad key, range or rights
	StatusFlushed          Status = 5   // the QP had already failed
	StatusBind             Status = 6   // the window could not be bound
	StatusBadResponse      Status = 7   // the peer's answer did not fit the request
	StatusLocalAccess      Status = 8   // the peer's request named memory it may not use
	StatusRemoteInvalid    Status = 9   // the peer found the request invalid or too long
	StatusRemoteAccess     Status = 10  // Remote has a bad key, range or rights
	StatusRemoteOperation  Status = 11  // the peer had a fault of its own
	StatusRetryExceeded    Status = 12  // the peer did not answer
	StatusRNRRetryExceeded Status = 13  // the peer posted no receive in time
	StatusGeneral          Status = 21  // any other fault
	StatusMismatch         Status = 128 // a Verify did not find the hash it expected
)

func (s Status) String() string { return rdma.Status(s).String() }

// CompletionFlags say which optional fields of a [Completion] hold.
type CompletionFlags uint8

const (
	HasImm         CompletionFlags = 1 << 0 // Imm
	HasInvalidated CompletionFlags = 1 << 1 // InvalidatedKey
	HasGRH         CompletionFlags = 1 << 2 // the buffer starts with a valid network header
)

// Completion reports the end of a work request. ID, Op and QPN hold even when
// the request failed.
type Completion struct {
	ID     uint64
	Op     Op
	Status Status
	Flags  CompletionFlags
	QPN    uint32 // the local QP
	// Err is nil on success, and otherwise gives the cause in words. For a
	// flushed request it wraps the QP's first error.
	Err error
	// Length is the size of the message, plus [GRHSize] for a UD receive.
	Length         int
	Imm            uint32
	InvalidatedKey uint32
	// From and FromQPN say where to answer a UD receive.
	From    netip.AddrPort
	FromQPN uint32
}
