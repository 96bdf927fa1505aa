package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
)

// QPType is a transport service.
type QPType uint8

const (
	RC QPType = 0 // reliable connection: every operation, delivered once and in order
	UC QPType = 1 // unreliable connection: Sends and Writes, which may be lost
	UD QPType = 2 // unreliable datagram: Sends of up to one MTU, to any peer
)

func (t QPType) String() string { return rdma.QPType(t).String() }

// QPConfig is what is fixed when a QP is made. Only the CQs are required.
type QPConfig struct {
	Type           QPType
	SendCQ, RecvCQ *CQ  // may be the same
	SRQ            *SRQ // takes the place of the QP's own receive queue

	MaxSends, MaxRecvs         int // places for requests (see QP.PostSend); default 128
	MaxSendSpans, MaxRecvSpans int // spans in a request; default 1
	MaxInline                  int // bytes of SendWR.Inline; default 64, if the device has that many

	QKey uint32 // for UD: what senders must present
}

const (
	defaultDepth  = 128
	defaultInline = 64
)

// QP is a queue pair: a send queue and a receive queue.
type QP struct {
	object
	backend device.QP
	caps    rdma.QPCaps
	shared  bool
	end     latch
}

// NewQP makes a queue pair. An RC or UC QP starts in [StateInit]: post its first
// receives, then connect it. A UD QP starts in [StateRTS], ready for use.
func (pd *PD) NewQP(config QPConfig) (*QP, error) {
	if config.SendCQ == nil || config.RecvCQ == nil {
		return nil, rdma.Errorf(ErrInvalid, "SendCQ or RecvCQ is nil; a QP needs both, and they may be the same")
	}
	caps, err := config.caps(&pd.device.limits)
	if err != nil {
		return nil, err
	}
	qp := &QP{caps: caps, shared: config.SRQ != nil}
	inner := device.QPConfig{QPCaps: caps, SendCQ: config.SendCQ.backend, RecvCQ: config.RecvCQ.backend, Owner: qp}
	uses := []*object{&pd.object, &config.SendCQ.object, &config.RecvCQ.object}
	if qp.shared {
		inner.SRQ, uses = config.SRQ.backend, append(uses, &config.SRQ.object)
	}
	_, err = create(pd.device, &qp.object, kindQP, func() (closer qpCloser, err error) {
		qp.backend, err = pd.backend.NewQP(inner)
		return qpCloser{qp}, err
	}, uses...)
	if err != nil {
		return nil, err
	}
	attr := qp.backend.Attr()
	attr.QKey = config.QKey
	first := rdma.StateInit
	if config.Type == UD {
		first = rdma.StateRTS
	}
	if err := qp.advance(attr, first); err != nil {
		return nil, errors.Join(err, qp.Close())
	}
	return qp, nil
}

func (c *QPConfig) caps(limits *rdma.Limits) (rdma.QPCaps, error) {
	caps := rdma.QPCaps{
		Type:         rdma.QPType(c.Type),
		MaxSends:     cmp.Or(c.MaxSends, min(defaultDepth, limits.MaxSends)),
		MaxRecvs:     cmp.Or(c.MaxRecvs, min(defaultDepth, limits.MaxRecvs)),
		MaxSendSpans: cmp.Or(c.MaxSendSpans, 1),
		MaxRecvSpans: cmp.Or(c.MaxRecvSpans, 1),
		MaxInline:    cmp.Or(c.MaxInline, min(defaultInline, limits.MaxInline)),
	}
	switch {
	case c.Type > UD:
		return caps, rdma.Errorf(ErrInvalid, "Type is %d; allowed: RC, UC, UD", c.Type)
	case c.Type == UC && !limits.UC, c.Type == UD && !limits.UD:
		return caps, rdma.Errorf(errors.ErrUnsupported, "this device has no %v QPs", c.Type)
	}
	return caps, errors.Join(
		rdma.CheckRange("MaxSends", caps.MaxSends, 1, limits.MaxSends),
		rdma.CheckRange("MaxRecvs", caps.MaxRecvs, 1, limits.MaxRecvs),
		rdma.CheckRange("MaxSendSpans", caps.MaxSendSpans, 1, limits.MaxSendSpans),
		rdma.CheckRange("MaxRecvSpans", caps.MaxRecvSpans, 1, limits.MaxRecvSpans),
		rdma.CheckRange("MaxInline", caps.MaxInline, 0, limits.MaxInline))
}

// advance steps through each state up to last, with the other attributes of attr.
func (qp *QP) advance(attr rdma.QPAttr, last rdma.State) error {
	for attr.State < last {
		attr.State++
		if err := qp.backend.Modify(attr); err != nil {
			return err
		}
		attr = qp.backend.Attr()
	}
	return nil
}

// Number returns the QPN.
func (qp *QP) Number() uint32 { return qp.backend.Number() }

// Err returns the first cause of the QP's failure or disconnection, or nil.
func (qp *QP) Err() error { return qp.backend.Err() }

// Done returns a channel that is closed when the QP fails, is disconnected or is
// closed, or its peer's process ends. A QP that is reset gets a new one.
func (qp *QP) Done() <-chan struct{} { return qp.end.channel() }

// Close disconnects and frees the QP. Outstanding requests make no completions,
// and the device no longer touches their memory.
func (qp *QP) Close() error { return qp.close() }

// qpCloser lets Device.Close, too, close the Done channel.
type qpCloser struct{ qp *QP }

func (c qpCloser) Close() error {
	defer c.qp.end.fire()
	return c.qp.backend.Close()
}

// State is a QP's place in the standard state machine.
type State uint8

const (
	StateReset State = 0 // empty, and takes no requests
	StateInit  State = 1 // takes receives
	StateRTR   State = 2 // ready to receive
	StateRTS   State = 3 // ready to send
	StateSQD   State = 4 // finishes the sends it has begun, and begins no more
	StateSQE   State = 5 // UC and UD: a send failed; sends are flushed, receives go on
	StateError State = 6 // every request is flushed
)

func (s State) String() string { return rdma.State(s).String() }

const (
	// Forever as a Timeout makes a QP wait for a silent peer without limit. It
	// still fails when the peer's process is known to have ended.
	Forever time.Duration = math.MaxInt64
	// UnlimitedRNRRetries as RNRRetries makes a sender wait for a receive without limit.
	UnlimitedRNRRetries = 7
)

// QPAttr holds the attributes of a QP. Most programs set them through
// [ConnConfig] and never call [QP.Modify].
type QPAttr struct {
	// These can always change.
	State    State
	Access   Access        // the remote operations that the QP serves
	QKey     uint32        // for UD
	RNRDelay time.Duration // how long the peer waits when no receive is posted
	// WaitWhileStopped has a QP that has a Timeout wait for a stopped peer, as
	// one without does.
	WaitWhileStopped bool

	// These are fixed on leaving StateInit.
	Path         Path
	MTU          int // 256 to 4096; zero asks for the largest that the path carries
	PeerQPN      uint32
	RecvPSN      uint32 // the peer's first sequence number
	MaxPeerReads int    // Reads and atomics that the peer may have outstanding

	// These are fixed on leaving StateRTR.
	SendPSN  uint32 // the first sequence number; random unless changed
	MaxReads int    // Reads and atomics outstanding; more wait their turn, and with 0 they are refused
	// A request fails when the peer has made no progress for Retries+1 times
	// Timeout. Lost packets are resent sooner, as the round trip allows. Zero
	// asks for the default: 500 ms, or 4 s in extended mode, and no limit while
	// the peer is a Farwire process that is alive but stopped, as in a debugger.
	// Any other value is a limit for a stopped peer too.
	Timeout    time.Duration
	Retries    int // 0 to 7
	RNRRetries int // 0 to 6, or UnlimitedRNRRetries
}

// Attr returns the attributes in force.
func (qp *QP) Attr() QPAttr {
	a := qp.backend.Attr()
	return QPAttr{
		State: State(a.State), Access: Access(a.Access), QKey: a.QKey, RNRDelay: a.RNRDelay,
		Path: Path(a.Path), MTU: a.MTU, PeerQPN: a.PeerQPN, RecvPSN: a.RecvPSN, MaxPeerReads: a.MaxPeerReads,
		SendPSN: a.SendPSN, MaxReads: a.MaxReads, Timeout: a.Timeout, Retries: a.Retries, RNRRetries: a.RNRRetries,
		WaitWhileStopped: a.WaitWhileStopped,
	}
}

// Modify makes one step of the state machine. Take a from [QP.Attr], and change
// what should change. An error names the field at fault and leaves the QP as it
// was. A move to StateError flushes the queues; one to StateReset empties them
// and restores the default attributes.
func (qp *QP) Modify(a QPAttr) error {
	err := qp.backend.Modify(rdma.QPAttr{
		State: rdma.State(a.State), Access: rdma.Access(a.Access), QKey: a.QKey, RNRDelay: a.RNRDelay,
		Path: rdma.Path(a.Path), MTU: a.MTU, PeerQPN: a.PeerQPN, RecvPSN: a.RecvPSN, MaxPeerReads: a.MaxPeerReads,
		SendPSN: a.SendPSN, MaxReads: a.MaxReads, Timeout: a.Timeout, Retries: a.Retries, RNRRetries: a.RNRRetries,
		WaitWhileStopped: a.WaitWhileStopped,
	})
	switch {
	case err != nil:
		return fmt.Errorf("moving QP %#x to %v: %w", qp.Number(), a.State, err)
	case a.State == StateError:
		qp.end.fire()
	case a.State == StateReset:
		qp.end.fire()
		qp.end.renew()
	}
	return nil
}

// QPStats is a snapshot of a connection. A device leaves zero what it cannot tell.
type QPStats struct {
	Mode        Mode // the wire protocol in force; ModeAuto until it is settled
	Encrypted   bool
	Retransmits uint64        // packets sent again
	RoundTrip   time.Duration // smoothed
	Window      int           // bytes that may be in flight
	PacketSize  int           // the largest datagram in use, in bytes
	Paths       int           // source ports in use
}

// Stats returns a snapshot of the connection.
func (qp *QP) Stats() QPStats { return exportStats(qp.backend.Stats()) }

func exportStats(s rdma.QPStats) QPStats {
	return QPStats{
		Mode: Mode(s.Mode), Encrypted: s.Encrypted, Retransmits: s.Retransmits,
		RoundTrip: s.RoundTrip, Window: s.Window, PacketSize: s.PacketSize, Paths: s.Paths,
	}
}
