package device

import (
	"net/netip"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/cm"
	"github.com/farwire/farwire/internal/roce/wire"
)

// Behind returns the back end's object behind a Device, QP or MR of package verbs,
// which sets it. It lets the drop-in libibverbs use what only a C program needs.
var Behind func(public any) any

// Switchboard is a Device that lends out its connection manager alone, as a
// kernel does to librdmacm: the program chooses all that the messages say, and
// moves its QPs itself, if it has any.
//
// The notify functions are called under the device's lock, so they must neither
// block nor call back.
type Switchboard interface {
	// Reserve takes a CM port among all the processes that share the device's
	// address. Port 0 picks a free one.
	Reserve(space wire.CMPortSpace, port uint16) (Port, error)
	// Call sends a request. It leads to cm.Replied, or to cm.Ended.
	Call(target cm.Target, local cm.Params, notify func(CallEvent)) (Call, error)
}

// Port is a reserved CM port. Its requests are refused while nothing listens.
type Port interface {
	Number() uint16
	// Listen passes on the events of every request, starting with cm.Requested.
	// A nil notify stops listening; calls that have begun go on.
	Listen(notify func(CallEvent)) error
	Close()
}

// CallEvent is a change in a call. Its last is cm.Ended, with Err as in cm.Conn.
type CallEvent struct {
	Kind cm.EventKind
	Call Call
	Err  error

	// What the two sides have said so far.
	Path          cm.Path
	Type          rdma.QPType
	Source        netip.AddrPort
	Local, Remote cm.Params
}

// Call is a connection, or an attempt at one, that moves no QP. Its methods are those of cm.Conn.
type Call interface {
	Accept(local cm.Params) error
	Confirm() error
	Establish() bool
	Reject(reason wire.CMReason, private []byte) error
	// Adopt tells a QP that is about to leave StateInit what is known of the peer.
	// The call then follows the QP to a new address, and ends if its peer is lost.
	Adopt(qp QP)
	// Close tells the peer, from any state. No event follows.
	Close()
}
