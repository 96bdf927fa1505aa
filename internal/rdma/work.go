// Package rdma is the vocabulary that the transport and every back end share:
// work requests, completions, attributes and their rules. It does no I/O.
// Package verbs documents what each value means to a program.
package rdma

import (
	"fmt"
	"net/netip"
)

// Op is the operation of a work request or completion.
type Op uint8

// Operations. The last two appear only in completions.
const (
	OpSend Op = iota
	OpSendImm
	OpSendInvalidate
	OpWrite
	OpWriteImm
	OpRead
	OpCompareSwap
	OpFetchAdd
	OpFlush
	OpAtomicWrite
	OpVerify
	OpLocalInvalidate
	OpBind
	OpRecv
	OpRecvWriteImm
)

var opNames = [...]string{
	"Send", "Send with immediate", "Send with invalidate", "Write", "Write with immediate", "Read",
	"compare-and-swap", "fetch-and-add", "Flush", "Atomic Write", "Verify",
	"local invalidate", "bind", "receive", "receive of Write with immediate",
}

func (o Op) String() string { return name(opNames[:], o, "operation") }

// IsSend reports whether o delivers its data into a receive buffer.
func (o Op) IsSend() bool { return o <= OpSendInvalidate }

// IsWrite reports whether o is one of the Writes.
func (o Op) IsWrite() bool { return o == OpWrite || o == OpWriteImm }

// IsAtomic reports whether o changes a remote word and returns its old value.
func (o Op) IsAtomic() bool { return o == OpCompareSwap || o == OpFetchAdd }

// AwaitsResponse reports whether o needs more than an acknowledgement, and so
// counts against MaxReads.
func (o Op) AwaitsResponse() bool { return o >= OpRead && o <= OpVerify }

// IsLocal reports whether o sends nothing.
func (o Op) IsLocal() bool { return o == OpLocalInvalidate || o == OpBind }

// Access is a set of rights. The bits are those of libibverbs.
type Access uint32

// Rights.
const (
	LocalWrite Access = 1 << iota
	RemoteWrite
	RemoteRead
	RemoteAtomic
	WindowBind
	_
	OnDemand
	_
	RemoteFlushVisible
	RemoteFlushPersistent

	RemoteAccess = RemoteWrite | RemoteRead | RemoteAtomic
	FlushAccess  = RemoteFlushVisible | RemoteFlushPersistent
)

// The modes of a Flush, which are the bits of its header on the wire.
const (
	FlushVisible     = 1 << 0
	FlushPersistent  = 1 << 1
	FlushWholeRegion = 1 << 4
)

// HashSize is the length of a Verify's SHA-256 hash.
const HashSize = 32

// SendFlags modify a send request.
type SendFlags uint8

// Send flags.
const (
	Unsignaled SendFlags = 1 << iota
	Fence
	Solicited
)

// Span is a range of registered local memory.
type Span struct {
	Addr   uint64
	Length int
	Key    uint32
}

// SendWR is a send request that has passed CheckSend. Its slices belong to the
// caller and are valid only during the post.
type SendWR struct {
	ID     uint64
	Op     Op
	Flags  SendFlags
	Imm    uint32 // the immediate value, the key to invalidate, or a Flush's mode
	Length uint32 // of Spans or Inline, whichever is in use
	RKey   uint32
	RAddr  uint64
	Spans  []Span
	Inline []byte

	SwapAdd, Compare uint64 // SwapAdd is also an Atomic Write's value

	RLength uint32 // the range of a Flush or Verify
	Expect  []byte // nil, or the hash that a Verify must find

	AH            any // what the back end's NewAH returned
	DestQPN, QKey uint32

	Bind *Binding
}

// Binding is the target of a bind request.
type Binding struct {
	Window, Region any // what the back end's NewMW and Register returned
	Key            uint32
	Addr, Length   uint64 // in the region's addresses
	Base           uint64 // the address peers use for the first byte: Addr, or 0
	Access         Access
}

// RecvWR is a receive request. Spans is valid only during the post.
type RecvWR struct {
	ID    uint64
	Spans []Span
}

// CompletionFlags say which optional fields of a Completion hold.
type CompletionFlags uint8

// Completion flags.
const (
	HasImm CompletionFlags = 1 << iota
	HasInvalidated
	HasGRH
)

// GRHSize is the room for the network header that starts each UD receive.
const GRHSize = 40

// Completion reports the end of a work request.
type Completion struct {
	ID      uint64
	Err     error // nil exactly when Status is StatusSuccess
	Length  uint32
	Imm     uint32 // the immediate value, or the invalidated key
	QPN     uint32
	FromQPN uint32
	Status  Status
	Op      Op
	Flags   CompletionFlags
	From    netip.AddrPort // UD only: where replies go
}

func name[T ~uint8](names []string, value T, kind string) string {
	if int(value) < len(names) && names[value] != "" {
		return names[value]
	}
	return fmt.Sprintf("%s %d", kind, uint8(value))
}
