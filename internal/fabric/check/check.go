// Package check finds mistakes in a fabric's settings without simulating it.
package check

import (
	"fmt"
	"slices"

	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/units"
)

// Severities. An error loses packets or stops traffic; a warning may.
const (
	Error   = "error"
	Warning = "warning"
)

// Rules.
const (
	ruleHeadroom  = "headroom"
	ruleECN       = "pfc-before-ecn"
	ruleWatchdog  = "watchdog"
	ruleReference = "reference"
	ruleDeadlock  = "deadlock"
	ruleValue     = "value"
)

// Finding is one mistake, and all the places that have it.
type Finding struct {
	Severity string   `json:"severity"`
	Rule     string   `json:"rule"`
	Message  string   `json:"message"`
	Where    []string `json:"where"`
}

type findings []Finding

func (f *findings) add(severity, rule, where, format string, args ...any) {
	message := fmt.Sprintf(format, args...)
	i := slices.IndexFunc(*f, func(known Finding) bool { return known.Message == message })
	if i < 0 {
		i, *f = len(*f), append(*f, Finding{Severity: severity, Rule: rule, Message: message})
	}
	if places := &(*f)[i].Where; len(*places) == 0 || (*places)[len(*places)-1] != where {
		*places = append(*places, where)
	}
}

// checkMarking compares ECN with the queue at which two senders to one port are
// paused. More senders share the pool and are paused at a longer queue.
func (f *findings) checkMarking(where string, ecn model.ECN, pausedAt units.Size) {
	switch {
	case ecn.Kmax == 0:
		f.add(Warning, ruleECN, where, "lossless queues do not mark ECN, so PFC alone handles congestion")
	case ecn.Kmin >= pausedAt:
		f.add(Error, ruleECN, where, "PFC pauses two senders at a queue of %v, before ECN begins at %v; lower Kmin, or raise the buffer or its alpha", pausedAt, ecn.Kmin)
	case ecn.Kmax > pausedAt:
		f.add(Warning, ruleECN, where, "PFC pauses two senders at a queue of %v, before ECN marks all at %v; lower Kmax, or raise the buffer or its alpha", pausedAt, ecn.Kmax)
	}
}

// TwoSendersPausedAt returns the queue at which a dynamic threshold pauses two ports that feed it.
func TwoSendersPausedAt(pool units.Size, alpha float64) units.Size {
	return units.Size(float64(pool) * 2 * alpha / (1 + 2*alpha))
}
