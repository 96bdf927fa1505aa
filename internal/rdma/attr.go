package rdma

import (
	"cmp"
	"math"
	"net/netip"
	"time"
)

// QPType is a transport service.
type QPType uint8

// Transport services.
const (
	RC QPType = iota
	UC
	UD
)

func (t QPType) String() string { return name([]string{"RC", "UC", "UD"}, t, "QP type") }

// State is a QP's place in the standard state machine, numbered as libibverbs does.
type State uint8

// QP states.
const (
	StateReset State = iota
	StateInit
	StateRTR
	StateRTS
	StateSQD
	StateSQE
	StateError
)

func (s State) String() string {
	return name([]string{"Reset", "Init", "RTR", "RTS", "SQD", "SQE", "Error"}, s, "state")
}

// Mode is a wire protocol.
type Mode uint8

// Wire modes.
const (
	ModeAuto Mode = iota
	ModeStandard
	ModeExtended
)

func (m Mode) String() string { return name([]string{"auto", "standard", "extended"}, m, "mode") }

const (
	// Forever as a Timeout means that the QP never gives up.
	Forever time.Duration = math.MaxInt64
	// MaxRetries is the largest retry count. As RNRRetries it means no limit.
	MaxRetries = 7
	// MaxRNRDelay is the longest wait that an RNR NAK can ask for.
	MaxRNRDelay = 655360 * time.Microsecond
	// Max24 is the largest QPN or PSN.
	Max24 = 1<<24 - 1
)

// Path says how to reach a peer.
type Path struct {
	Peer         netip.AddrPort // port 0 means the device's default
	Source       netip.Addr     // the zero value means by route
	LID          uint16
	TrafficClass uint8
}

// Endpoint is what one QP tells another in order to connect out of band.
type Endpoint struct {
	Addr           netip.AddrPort
	LID            uint16
	QPN, PSN, QKey uint32
	MTU, MaxReads  int
}

// QPAttr is all of a QP that can be modified.
type QPAttr struct {
	State            State
	WaitWhileStopped bool
	Access           Access
	QKey             uint32
	Path             Path
	MTU              int // 0 means the largest that the path carries
	PeerQPN          uint32
	SendPSN, RecvPSN uint32
	Timeout          time.Duration // 0 means the device's default
	Retries          int
	RNRRetries       int
	RNRDelay         time.Duration
	MaxReads         int
	MaxPeerReads     int
}

// WaitsWhileStopped reports whether a request outlasts any stop of the peer's process.
func (a *QPAttr) WaitsWhileStopped() bool { return a.Timeout == 0 || a.WaitWhileStopped }

// Patience returns how long a request waits for progress, given the default Timeout.
func (a *QPAttr) Patience(timeout time.Duration) time.Duration {
	periods := time.Duration(a.Retries + 1)
	return min(cmp.Or(a.Timeout, timeout), Forever/periods) * periods
}

// DefaultAttr returns the attributes of a new QP, which is in StateReset.
func DefaultAttr(limits *Limits, firstPSN uint32) QPAttr {
	reads := min(limits.MaxReads, 16)
	return QPAttr{
		Access: limits.qpAccess(), SendPSN: firstPSN & Max24, Retries: MaxRetries, RNRRetries: MaxRetries,
		RNRDelay: 640 * time.Microsecond, MaxReads: reads, MaxPeerReads: limits.MaxReads,
	}
}

// QPCaps are the sizes of a QP's queues and requests.
type QPCaps struct {
	Type                       QPType
	MaxSends, MaxRecvs         int
	MaxSendSpans, MaxRecvSpans int
	MaxInline                  int
}

// Limits are a device's capacities. Zero means that it lacks the feature.
type Limits struct {
	MaxQPs, MaxCQs, MaxMRs, MaxPDs, MaxSRQs, MaxMWs, MaxAHs int

	MaxSends, MaxRecvs, MaxCQEntries      int
	MaxSendSpans, MaxRecvSpans, MaxInline int
	MaxReads, MaxMTU                      int
	MaxMessage, MaxRegion                 uint64
	UC, UD, Atomics, Flush, Verify        bool
}

// qpAccess returns every right that a QP of the device can serve.
func (l *Limits) qpAccess() Access {
	if l.Flush {
		return RemoteAccess | FlushAccess
	}
	return RemoteAccess
}

// QPStats is a snapshot of one QP.
type QPStats struct {
	Mode        Mode
	Encrypted   bool
	Retransmits uint64
	RoundTrip   time.Duration
	Window      int
	PacketSize  int
	Paths       int
}
