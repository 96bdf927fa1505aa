package core

import (
	"fmt"

	"github.com/farwire/farwire/internal/rdma"
)

// Reason is what a requester is told of a refusal. Each carrier has its own way to say it.
type Reason uint8

// Reasons.
const (
	Fault    Reason = iota // of the responder's own
	Invalid                // the request breaks a rule
	Denied                 // the key, the range or the rights are wrong
	Mismatch               // a Verify found another hash
)

// Refusal is why a peer's request was not carried out. On RC, the carrier tells the
// peer and then calls Fail with Event and Err. Otherwise it calls Drop.
type Refusal struct {
	Reason Reason
	Event  rdma.EventKind
	Err    error
}

// These stop a request that has had no effect. They are no fault, and the peer never hears of them.
var (
	// AwaitingPages says to start the request again when QP.Slow has finished.
	AwaitingPages = &Refusal{}
	// WrongQKey and NoReceive are why a datagram is dropped.
	WrongQKey, NoReceive = &Refusal{}, &Refusal{}
)

// InvalidRequest refuses a request that breaks a rule.
func InvalidRequest(format string, args ...any) *Refusal {
	return &Refusal{Invalid, rdma.EventQPRequestError, fmt.Errorf("the peer sent an invalid request: "+format, args...)}
}

// Deny refuses a request its memory.
func Deny(op rdma.Op, addr uint64, length int, cause error) *Refusal {
	return &Refusal{Denied, rdma.EventQPAccessError, fmt.Errorf("refused the peer's %v of %d bytes at %#x: %w", op, length, addr, cause)}
}

// Drop follows a refusal on UC or UD, which outlive all but the overflow of their CQ.
func (qp *QP) Drop(r *Refusal) {
	if r.Event == rdma.EventQPFatal {
		qp.Fail(r.Event, r.Err)
	}
}
