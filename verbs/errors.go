package verbs

import (
	"errors"

	"github.com/farwire/farwire/internal/rdma"
)

// Kinds of error, for [errors.Is]. What a device lacks is [errors.ErrUnsupported].
var (
	ErrClosed       = rdma.ErrClosed       // the object was closed
	ErrInvalid      = rdma.ErrInvalid      // a bad argument, or a call in the wrong state
	ErrLimit        = rdma.ErrLimit        // more than the device's Limits or the host allow
	ErrQueueFull    = rdma.ErrQueueFull    // collect completions, then post again
	ErrBusy         = rdma.ErrBusy         // other objects still use the one being closed
	ErrAddrInUse    = rdma.ErrAddrInUse    // a port is taken
	ErrOverflow     = rdma.ErrOverflow     // a CQ was too small, and completions were lost
	ErrUnreachable  = rdma.ErrUnreachable  // no route, or the peer does not answer
	ErrRejected     = rdma.ErrRejected     // the peer refused to connect; see RejectError
	ErrDisconnected = rdma.ErrDisconnected // either side ended the connection
	ErrAuth         = rdma.ErrAuth         // the two devices do not hold the same key
)

// RejectError is a peer's refusal to connect. It matches [ErrRejected].
type RejectError struct {
	// Reason is the standard connection manager's code: 8 if nothing listens,
	// 28 if the program called [Request.Reject].
	Reason int
	// PrivateData is what the peer passed to Reject. Zero bytes may follow it.
	PrivateData []byte

	cause error
}

func (e *RejectError) Error() string {
	if e.cause == nil {
		return ErrRejected.Error()
	}
	return e.cause.Error()
}

// Is matches [ErrRejected] and whatever else caused the refusal.
func (e *RejectError) Is(target error) bool {
	return target == ErrRejected || errors.Is(e.cause, target)
}

func exportReject(err error) error {
	if r, ok := errors.AsType[*rdma.RejectError](err); ok {
		return &RejectError{Reason: int(r.Reason), PrivateData: r.PrivateData, cause: err}
	}
	return err
}
