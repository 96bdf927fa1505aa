package estats

import (
	"fmt"
	"time"

	"github.com/farwire/farwire/internal/rdma"
)

// Event is something that goes wrong on a connection.
type Event uint8

// Events.
const (
	NoEvent Event = iota
	Retransmit
	Timeout
	TailProbe
	Lost // a packet; in standard mode, a run of them
	FalseLoss
	NakSent
	NakReceived
	RNRSent
	RNRReceived
	NoReceiveDrop
	ECNMark
	ECNEcho // the peer says that a packet of ours was marked
	CNPSent
	CNPReceived
	TurnWaited
	Migration
	eventCount
)

// The names are part of the public interface, and match the device's counters.
var eventNames = [eventCount]string{
	Retransmit: "retransmits", Timeout: "timeouts", TailProbe: "probes", Lost: "packets_lost", FalseLoss: "false_losses",
	NakSent: "naks_sent", NakReceived: "naks_received",
	RNRSent: "rnr_sent", RNRReceived: "rnr_received", NoReceiveDrop: "no_receive_drops",
	ECNMark: "ecn_marks", ECNEcho: "ecn_echoes", CNPSent: "cnps_sent", CNPReceived: "cnps_received",
	TurnWaited: "turns_waited", Migration: "migrations",
}

// Note counts n of an event.
func (p *Probe) Note(event Event, n uint64) {
	if n > 0 && p.On() {
		p.note(event, n)
	}
}

func (p *Probe) note(event Event, n uint64) {
	now := p.Now()
	r := p.touch(now)
	if r.trouble == nil {
		r.trouble = new(trouble)
	}
	t := r.trouble
	if event == RNRSent && (t.starvedAt == 0 || t.starvedReceives != p.Receives) {
		t.starvedAt, t.starvedReceives = now, p.Receives
	}
	t.events[event] += n
	r.current.events[event] += uint32(n)
	t.log.add(now, event, uint32(n))
}

// eventLog holds a QP's latest events. Repeats of one share an entry.
type eventLog struct {
	entries [16]logEntry
	last    uint8
}

type logEntry struct {
	at    rdma.Time // of the first
	count uint32
	event Event
}

// runLength is how long repeats go on sharing an entry.
const runLength = 100 * time.Millisecond

func (l *eventLog) newest() *logEntry { return &l.entries[l.last] }

func (l *eventLog) add(now rdma.Time, event Event, n uint32) {
	if e := l.newest(); e.event != event || now.Sub(e.at) > runLength {
		l.last = (l.last + 1) % uint8(len(l.entries))
		*l.newest() = logEntry{at: now, event: event}
	}
	l.newest().count += n
}

// lines describes the entries, oldest first.
func (l *eventLog) lines(now rdma.Time) (lines []string) {
	for i := range l.entries {
		if e := l.entries[(int(l.last)+1+i)%len(l.entries)]; e.event != NoEvent {
			lines = append(lines, fmt.Sprintf("%s before: %s +%d", Brief(now.Sub(e.at)), eventNames[e.event], e.count))
		}
	}
	return lines
}
