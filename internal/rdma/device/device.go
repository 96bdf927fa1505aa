// Package device is the seam between package verbs and its back ends.
//
// Package verbs checks arguments against the limits, counts objects, refuses to
// close what is in use, and closes each object once, children first. A back end
// may rely on that, but must stay safe when a call races with Close, or follows
// it. Every method may be called from any goroutine.
package device

import (
	"context"
	"log/slog"
	"net/netip"
	"net/url"
	"time"

	"github.com/farwire/farwire/internal/estats"
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/soft/memory"
)

// Config is what a back end is opened with.
type Config struct {
	Name     string     // what follows "scheme:" or "scheme://", up to any "?"
	Options  url.Values // a back end refuses options that it does not know
	Mode     rdma.Mode
	KeyFile  string        // a back end that cannot protect its traffic refuses one
	Spin     time.Duration // how long a waiter polls before it parks
	HoldAcks bool
	Logger   *slog.Logger    // never nil
	Monitor  *estats.Monitor // nil if statistics are off
	// OnEvent never blocks or calls back, so it may be called under any lock.
	OnEvent func(rdma.Event)
}

// Info describes a device.
type Info struct {
	Name        string // opens this device
	Description string
	Addrs       []netip.Addr // best first
	Port, LID   uint16       // what an Endpoint carries beside the address
	Limits      rdma.Limits
	Traits      Traits
	Down        bool // its port has no link
}

// Device is an open back end.
type Device interface {
	Info() Info
	// Counters returns event counts by lower_snake_case name.
	Counters() map[string]uint64
	// Route fills in the source address and default port of a path, and
	// returns the largest MTU that it carries.
	Route(path rdma.Path) (rdma.Path, int, error)
	NewPD() (PD, error)
	NewCQ(entries int, owner any) (CQ, error)
	// Listen serves connections, or look-ups of a UD service if datagram is set.
	Listen(addr Addr, datagram bool) (Listener, error)
	// Resolve finds the UD QP behind a datagram listener.
	Resolve(ctx context.Context, addr Addr, private []byte) (rdma.Endpoint, []byte, error)
	Close() error
}

// PD is a protection domain.
type PD interface {
	// Register makes buf addressable from base onward.
	Register(buf []byte, base uint64, access rdma.Access) (MR, error)
	// Alloc registers new zeroed memory at base 0, aligned to at least 64 bytes.
	Alloc(size int, access rdma.Access) (MR, []byte, error)
	NewMW(windowType int) (MW, error)
	NewAH(path rdma.Path) (AH, error)
	NewSRQ(maxRecvs, maxSpans int, owner any) (SRQ, error)
	// NewQP returns a QP in StateReset with rdma.DefaultAttr.
	NewQP(config QPConfig) (QP, error)
	Close() error
}

// DurablePD is a PD that can serve persistent Flushes by calling the program. Its
// Register and Alloc apply rdma.CheckVolatile. See package durable.
type DurablePD interface {
	RegisterDurable(buf []byte, base uint64, access rdma.Access, durability Durability) (MR, error)
}

// Durability is verbs.Durability.
type Durability struct {
	Sync  func(offset, length int) error
	Quick bool
	Check func(offset, length int) error
}

// MR is a memory region. Close fails with rdma.ErrBusy while a window is bound
// to it; once it has succeeded, nothing touches the memory.
type MR interface {
	Keys() (local, remote uint32)
	Close() error
}

// Reregisterer is an MR that can change in all but its keys.
type Reregisterer interface {
	Reregister(pd PD, buf []byte, base uint64, access rdma.Access) error
}

// Pierceable is an MR whose memory may be unmapped, in part or whole, while it is in use.
type Pierceable interface {
	// SetHoles applies memory.Table.SetHoles. Once it returns, nothing touches what the holes cover.
	SetHoles(holes []memory.Hole)
}

// Rebased is an MR whose first address is not the one asked for. A NIC needs that
// address to have the same offset in its page as the memory has.
type Rebased interface{ Base() uint64 }

// MW is a memory window.
type MW interface {
	// Key returns the window's first key. Binding changes only its low 8 bits.
	Key() uint32
	Close() error
}

// AH is an address handle.
type AH interface{ Close() error }

// CQ is a completion queue. After an overflow it yields what it held, then
// fails with rdma.ErrOverflow. Close wakes waiters with rdma.ErrClosed.
type CQ interface {
	Poll(out []rdma.Completion) (int, error)
	// Wait returns at least one completion, or an error: ctx.Err() if ctx ends.
	Wait(ctx context.Context, out []rdma.Completion) (int, error)
	// Arm has notify called once, for the next completion added, or the next
	// that is solicited or failed. It replaces any earlier notify, and a wider
	// request stays wide. Notify never blocks or calls back.
	Arm(solicitedOnly bool, notify func()) error
	Resize(entries int) error
	Close() error
}

// SRQ is a shared receive queue.
type SRQ interface {
	PostRecv(wrs []rdma.RecvWR) (int, error)
	SetLimit(limit int) error
	Resize(maxRecvs int) error
	Close() error
}

// QPConfig is what a QP is created with.
type QPConfig struct {
	rdma.QPCaps
	SendCQ, RecvCQ CQ
	SRQ            SRQ // may be nil
	Owner          any
}

// QP is a queue pair. Posts return how many requests were taken before the
// error, which is rdma.ErrQueueFull for a full queue.
type QP interface {
	Number() uint32
	Attr() rdma.QPAttr
	// Modify applies rdma.CheckModify, and changes nothing on an error.
	Modify(attr rdma.QPAttr) error
	PostSend(wrs []rdma.SendWR) (int, error)
	PostRecv(wrs []rdma.RecvWR) (int, error)
	// Dial takes a QP from StateInit to StateRTS with its present attributes
	// as its offer, and returns the peer's private data. After a failure the
	// QP is still in StateInit, or else in StateError.
	Dial(ctx context.Context, addr Addr, private []byte) ([]byte, error)
	// Disconnect tells a peer connected through Dial or Accept, without
	// waiting for its answer, and fails the QP with EventDisconnected.
	Disconnect() error
	// Err returns why the QP entered StateError, or nil.
	Err() error
	Stats() rdma.QPStats
	// Inspect reads the QP's probe.
	Inspect() estats.Reading
	// Close disconnects too. Outstanding requests make no completions.
	Close() error
}

// WholePoster is a QP that can take all of a list of sends, or else none.
type WholePoster interface {
	PostSendAll(wrs []rdma.SendWR) error
}

// Pusher is a QP that can tell when its requests have left the process.
type Pusher interface {
	Push() (sent bool)
}

// Listener queues connection requests, up to a bound.
type Listener interface {
	Addr() Addr
	Next(ctx context.Context) (Request, error)
	// Close rejects the requests that Next has not returned.
	Close() error
}

// RequestInfo is what a dialler sent.
type RequestInfo struct {
	Local, Remote Addr
	Type          rdma.QPType
	Peer          rdma.Endpoint
	PeerReads     int // how many Reads and atomics the dialler would have outstanding
	PrivateData   []byte
}

// Request is a connection request. Only one of its answers succeeds.
type Request interface {
	Info() RequestInfo
	// Accept takes a connected QP from StateInit to StateRTS and waits for the
	// dialler's confirmation. For a datagram listener it names a UD QP.
	Accept(ctx context.Context, qp QP, private []byte) error
	Reject(private []byte) error
}
