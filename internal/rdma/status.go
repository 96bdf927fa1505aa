package rdma

import (
	"errors"
	"fmt"
)

// Status is the outcome of a work request. The numbers below 128 are those of libibverbs.
type Status uint8

// Statuses.
const (
	StatusSuccess          Status = 0
	StatusLocalLength      Status = 1
	StatusLocalOperation   Status = 2
	StatusLocalProtection  Status = 4
	StatusFlushed          Status = 5
	StatusBind             Status = 6
	StatusBadResponse      Status = 7
	StatusLocalAccess      Status = 8
	StatusRemoteInvalid    Status = 9
	StatusRemoteAccess     Status = 10
	StatusRemoteOperation  Status = 11
	StatusRetryExceeded    Status = 12
	StatusRNRRetryExceeded Status = 13
	StatusGeneral          Status = 21
	StatusMismatch         Status = 128
)

var statusNames = [...]string{
	StatusSuccess:          "success",
	StatusLocalLength:      "local length error",
	StatusLocalOperation:   "local operation error",
	StatusLocalProtection:  "local protection error",
	StatusFlushed:          "flushed",
	StatusBind:             "window bind error",
	StatusBadResponse:      "bad response",
	StatusLocalAccess:      "local access error",
	StatusRemoteInvalid:    "the peer found the request invalid",
	StatusRemoteAccess:     "the peer refused access",
	StatusRemoteOperation:  "the peer could not carry out the request",
	StatusRetryExceeded:    "retries exceeded",
	StatusRNRRetryExceeded: "receiver not ready",
	StatusGeneral:          "device error",
	StatusMismatch:         "the peer's data has another hash",
}

func (s Status) String() string { return name(statusNames[:], s, "unknown completion status") }

// Kinds of error. Package verbs exports them.
var (
	ErrClosed       = errors.New("closed")
	ErrInvalid      = errors.New("invalid argument")
	ErrLimit        = errors.New("over a limit")
	ErrQueueFull    = errors.New("queue is full")
	ErrBusy         = errors.New("still in use")
	ErrAddrInUse    = errors.New("address in use")
	ErrOverflow     = errors.New("completion queue overflowed")
	ErrUnreachable  = errors.New("peer is unreachable")
	ErrRejected     = errors.New("connection rejected")
	ErrDisconnected = errors.New("disconnected")
	ErrAuth         = errors.New("authentication failed")
)

// Errorf returns an error that matches kind, and whatever its arguments wrap,
// but reads as the message alone.
func Errorf(kind error, format string, args ...any) error {
	return &kindError{kind, fmt.Errorf(format, args...)}
}

type kindError struct{ kind, message error }

func (e *kindError) Error() string   { return e.message.Error() }
func (e *kindError) Unwrap() []error { return []error{e.kind, e.message} }

// RejectReason is the standard CM's code for a refusal.
type RejectReason uint16

// The reasons that other transports can map theirs to.
const (
	RejectNoListener RejectReason = 8
	RejectByProgram  RejectReason = 28
)

// RejectError is a peer's refusal of a connection.
type RejectError struct {
	Reason      RejectReason
	PrivateData []byte
	Message     string
}

func (e *RejectError) Error() string { return e.Message }
func (e *RejectError) Unwrap() error { return ErrRejected }

// EventKind names an asynchronous event.
type EventKind uint8

// Events. A back end reports exactly one of EventQPFailed to
// EventDisconnected each time a QP enters StateError other than by Modify.
const (
	EventQPFailed EventKind = iota + 1
	EventQPFatal
	EventQPAccessError
	EventQPRequestError
	EventDisconnected
	EventEstablished
	EventSendQueueDrained
	EventLastReceive
	EventSRQLimit
	EventCQOverflow
)

var eventNames = [...]string{
	"", "QP failed", "QP fatal error", "QP access error", "QP request error", "disconnected", "established",
	"send queue drained", "last receive reached", "SRQ limit reached", "CQ overflow",
}

func (k EventKind) String() string { return name(eventNames[:], k, "event") }

// EndsQP reports whether the event means that its QP entered StateError.
func (k EventKind) EndsQP() bool { return k >= EventQPFailed && k <= EventDisconnected }

// Event is something that happened to a QP, CQ or SRQ outside any request.
type Event struct {
	Kind  EventKind
	Owner any // what the object was created with
	Err   error
}
