// Package cc holds the congestion control algorithms. It does no I/O and has no
// timers: an algorithm catches up with the clock when it is called.
package cc

import (
	"time"

	"github.com/farwire/farwire/internal/rdma"
)

// Controller decides how much one connection may send. Sizes are bytes on the
// wire. No method allocates.
type Controller interface {
	OnAck(ack Ack)
	OnLoss(loss Loss)
	// OnNotification reports a CNP, standard mode's echo of an ECN mark.
	OnNotification(now rdma.Time)
	// Limits returns how many bytes may be in flight, and the pace in bytes a
	// second, or 0 for no pacing. A connection with nothing in flight may
	// always send one packet, so a window below that acts through the pace.
	Limits(now rdma.Time) (window int, rate float64)
}

// Ack reports packets that were newly acknowledged.
type Ack struct {
	Now      rdma.Time
	SentAt   rdma.Time     // of the newest of them; 0 if unknown
	RTT      time.Duration // less the peer's own delay; 0 if there is no sample
	Bytes    int
	Marked   int  // how many of Bytes met ECN marking; extended mode only
	InFlight int  // before this acknowledgement
	Limited  bool // the window or pace, and not the program or the receiver, held the sender back
}

// Loss reports packets that were newly found lost.
type Loss struct {
	Now     rdma.Time
	SentAt  rdma.Time // of the newest of them; 0 if unknown
	Bytes   int
	Run     int  // the most of them that were sent one after another
	Timeout bool // nothing was heard for a whole retransmission timeout
}

// Params are what an algorithm knows at the start.
type Params struct {
	PacketSize int           // at the start; extended mode may go on to larger packets
	MaxWindow  int           // more is never useful
	LineRate   float64       // bytes a second; 0 if unknown, as it is behind a socket
	BaseRTT    time.Duration // of the empty path, which a NIC in a known fabric is told; 0 if unknown
}

// Algorithm makes the Controller of one connection.
type Algorithm func(Params) Controller
