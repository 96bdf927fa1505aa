package sim

import (
	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/units"
)

// Result is all that a run found.
type Result struct {
	Model      *model.Model
	Begin, End units.Time   // the first start, and the end of the run
	Flows      []FlowResult // as Model.Flows

	PacketHops         int64 // data packets times the links that they crossed
	Pauses, PausesLost int64 // refreshes of a pause are not counted in Pauses
	Marks, CNPs        int64
	Retransmits        int64
	Trims, LinkRetries int64

	Drops     []Drops // the most first
	Trees     []Tree  // likewise by pauses
	Queues    []Queue // the longest first, and only a few
	Deadlocks []Deadlock
	Watchdogs []Watchdog

	Series   Series
	PauseLog []PauseEvent
}

// FlowResult is what became of a flow.
type FlowResult struct {
	Started, Finished bool
	Start, Time       units.Time
	Ideal             units.Time // alone on its path, at line rate
	Retransmits       int64
	Cause             string // why it did not finish
}

// Slowdown returns how many times longer than its ideal a finished flow took.
func (f *FlowResult) Slowdown() float64 { return max(float64(f.Time)/float64(max(f.Ideal, 1)), 1) }

// DropCause says why packets were dropped.
type DropCause string

// Causes.
const (
	DropQueueFull    DropCause = "lossy queue full"
	DropHeadroom     DropCause = "too little headroom"
	DropHeadroomPool DropCause = "shared headroom pool exhausted"
	DropPausesLost   DropCause = "pauses lost on the link"
	DropWatchdog     DropCause = "PFC watchdog"
	DropCorrupt      DropCause = "bit errors"
	DropLinkDown     DropCause = "link down"
	DropNoRoute      DropCause = "no route"
	DropStorm        DropCause = "broken NIC"
)

// Drops counts the packets lost for one cause, on or at the ends of one link.
type Drops struct {
	Cause   DropCause
	Link    string
	Packets int64
	First   units.Time
}

// Tree is a congestion tree: a root, and the pauses that spread from it.
type Tree struct {
	Root, Cause string
	Pauses      int64
	Paused      units.Time // summed over its queues
	First       units.Time
	Queues      []string // in the order in which they were first paused
	// Victims are the flows that it held up though they do not cross the root.
	Victims []int
}

// Queue is one priority of a switch port.
type Queue struct {
	Name   string
	Peak   units.Size
	Marks  int64
	Paused units.Time
}

// Deadlock is a cycle of queues, each paused until the next one drains.
type Deadlock struct {
	Cycle []string
	At    units.Time
}

// Watchdog records that a queue was paused for too long, and emptied.
type Watchdog struct {
	Queue string
	At    units.Time
}

// PauseEvent is the arrival of a pause or a resume.
type PauseEvent struct {
	At         units.Time
	Node, Port int // ports count from 1
	Paused     bool
}

// Series holds samples taken every Interval after Result.Begin.
type Series struct {
	Interval units.Time
	Queues   []Line // bytes, of the longest queues
	Rates    []Line // bits a second, of the largest connections
	Paused   []float64
}

// Line is one quantity's samples.
type Line struct {
	Name   string
	Values []float64
}
