// Package model describes one simulation in full: every node, link and flow, with
// no default left open. Each input format is read into it, and the simulator and
// the checks work from it alone.
package model

import "github.com/farwire/farwire/internal/fabric/units"

// Priorities is the number of Ethernet priorities.
const Priorities = 8

// Model is a fabric and its traffic.
type Model struct {
	Name   string
	Seed   uint64
	Limit  units.Time // the run ends here at the latest
	Nodes  []Node
	Links  []Link
	Switch Switch
	Wire   Wire
	Flows  []Flow
	Faults []Fault
	// Notes tell the user where the input is simulated only approximately.
	Notes []string
}

// Node is a host or a switch.
type Node struct {
	Name string
	NIC  *NIC // nil for a switch
}

// IsSwitch reports whether the node forwards packets.
func (n *Node) IsSwitch() bool { return n.NIC == nil }

// Link is a full-duplex cable between the nodes A and B.
type Link struct {
	A, B  int
	Rate  units.Rate
	Delay units.Time // one way

	PacketLoss, BitErrors float64
	FEC                   bool // RS544
	Retry                 bool // damaged frames are sent again by the link itself
	LosesPauses           bool

	// These apply to the switch port at each end.
	Headroom units.Size // for each lossless priority
	Alpha    float64    // the share of the free pool at which it pauses
	ECN      ECN
}

// ECN marks with a probability that rises from 0 at Kmin to Pmax at Kmax, and is
// 1 above. The zero value never marks.
type ECN struct {
	Kmin, Kmax units.Size
	Pmax       float64
}

// Switch holds what all switches have in common.
type Switch struct {
	Buffer  units.Size
	Latency units.Time

	Lossless, Strict PrioritySet
	Reserve          units.Size // private to each port and lossless priority
	HeadroomPool     units.Size // if set, all headroom comes out of this much
	Threshold        units.Size // if set, a fixed pause threshold in place of Link.Alpha
	XonOffset        units.Size // how far below the threshold a port resumes
	Quanta           int        // of 512 bit times in a pause; 0 lasts until the resume

	// A queue paused for WatchdogDetect drops for WatchdogRestore. 0 is no watchdog.
	WatchdogDetect, WatchdogRestore units.Time

	LossyAlpha float64 // the share of the free pool that a lossy queue may hold; 0 takes no account of them
	Trim       bool    // a full lossy queue forwards the header
	Spray      bool    // each packet picks a next hop afresh
	LearnECN   bool    // each queue adapts its thresholds
	Reroute    units.Time

	// Telemetry is rounded down to multiples of these.
	TelemetryBytes, TelemetryQueue int
}

// PrioritySet has a bit for each priority.
type PrioritySet uint8

// Has reports whether priority is in the set.
func (s PrioritySet) Has(priority int) bool { return s&(1<<priority) != 0 }

// Dialect says whose packet sizes and habits a run has.
type Dialect uint8

// Dialects.
const (
	// Ethernet is RoCEv2 as it is on the wire.
	Ethernet Dialect = iota
	// NS3 is HPCC's fork of ns-3. Times are truncated to nanoseconds, marks come
	// back in ACKs, there is no retransmission timer, and a port has one headroom.
	NS3
	// Htsim has fixed headers and nothing else of its own.
	Htsim
)

// Wire says how large packets are.
type Wire struct {
	Dialect Dialect
	MTU     int // bytes of payload
	// Header is what a data packet adds to its payload, and Ack the size of an
	// ACK. On Ethernet these are only typical, as the transport decides.
	Header, Ack int
	Pause       int
	Gap         int // preamble and idle time, which take no buffer
}

// Sizes on Ethernet.
const (
	FrameOverhead = 14 + 20 + 8 + 4 // Ethernet, IPv4, UDP and the frame check
	RoCEHeaders   = 12 + 4          // BTH and ICRC
	MinFrame      = 64
	FrameGap      = 20
	// TelemetryLen is the room for five hops, which HPCC's packets always have.
	TelemetryLen = 42
)

// EthernetWire returns the real sizes for a payload of mtu bytes.
func EthernetWire(mtu int) Wire {
	header := FrameOverhead + RoCEHeaders
	return Wire{MTU: mtu, Header: header, Ack: header + 4, Pause: MinFrame, Gap: FrameGap}
}

// Frame returns a bound on the size of any frame.
func (w Wire) Frame() units.Size {
	if w.Dialect == Ethernet {
		const largestExtension = 16 // a Write's first packet
		return units.Size(w.MTU + w.Header + largestExtension + TelemetryLen)
	}
	return units.Size(w.MTU + w.Header)
}

// Control names a congestion control algorithm.
type Control string

// Algorithms.
const (
	NoControl Control = "none"
	DCQCN     Control = "dcqcn"
	Timely    Control = "timely"
	HPCC      Control = "hpcc"
	DCTCP     Control = "dctcp"
	// Farwire is the library's own default for the wire mode.
	Farwire Control = "farwire"
)

// NIC is how a host behaves.
type NIC struct {
	Extended bool
	Control  Control

	MinRate, Step, HyperStep units.Rate
	Gain                     float64
	// Windowed caps flight at one bandwidth-delay product: the pair's own, or with
	// GlobalRTT the fabric's largest. It shrinks with the rate unless FixedWindow.
	Windowed, FixedWindow, GlobalRTT bool
	Unpaced                          bool // the rate acts only through the window

	AlphaPeriod, DecreasePeriod, IncreasePeriod units.Time // DCQCN
	FastStages                                  int
	ClampTarget                                 bool

	Target                              float64 // HPCC
	AdditiveStages                      int
	OncePerRound, RatePerHop, SkipEmpty bool

	CNPInterval units.Time // the receiver sends one CNP for each connection in this time
	Burst       units.Size // pacing lets this much out at once
	AckEvery    int        // packets
	AckPriority int        // of ACKs and CNPs; -1 for that of the data
	// AcksIgnorePause lets a paused host go on acknowledging.
	AcksIgnorePause bool
	ResendDelay     units.Time // 0 for the transport's own
	// Grant is what extended mode's receiver lets all senders have in flight, as
	// behind a socket; 0 for no limit.
	Grant units.Size
	PCIe  units.Rate // 0 for no limit

	HiddenFence bool // each message waits for the one before to complete
	HeadOfLine  bool // a paced connection holds up all others
}

// Flow is a transfer from one host to another, made of RDMA Writes.
type Flow struct {
	From, To int
	Size     units.Size
	Priority int
	Group    string // flows are summed up by group
	// A flow starts at Start, or if it has any, that long after the last of After
	// has finished. With AfterCount set, that many of them are enough.
	Start      units.Time
	After      []int
	AfterCount int
	// Job, if not 0, joins flows into one operation that is timed as a whole.
	Job int
	// Connection, if not 0, is shared by the flows that have it. They have the
	// same ends and priority. Otherwise a flow has a new connection to itself.
	Connection int
	Message    units.Size // the size of each Write; 0 leaves it to the simulator
	Depth      int        // Writes outstanding; likewise

	SourcePort, DestPort uint16 // what ECMP hashes; 0 leaves them to the simulator
}

// Fault is a link that is down, or a host that stops receiving and sends pauses.
type Fault struct {
	Link, StormHost int        // one of them is -1
	At, For         units.Time // For is 0 if it lasts
}
