package estats

import (
	"fmt"
	"time"

	"github.com/farwire/farwire/internal/rdma"
)

// Cause names a reason for being slow. The names are part of the public interface.
type Cause string

// Causes.
const (
	SlowPoll      Cause = "slow_poll"
	ReceiverShort Cause = "receiver_short"
	NetworkLosing Cause = "network_losing"
	Congested     Cause = "network_congested"
	SmallWindow   Cause = "small_window"
	Fenced        Cause = "fenced"
	ShortOfCPU    Cause = "short_of_cpu"
)

// Finding is a cause that holds, why we think so, and what to do.
type Finding struct {
	Cause    Cause  `json:"cause"`
	Evidence string `json:"evidence"`
	Fix      string `json:"fix"`
}

// A rule returns no evidence unless its cause holds.
var rules = []struct {
	cause Cause
	title string
	check func(*evidence) (evidence, fix string)
}{
	{NetworkLosing, "network losing", (*evidence).losing},
	{Congested, "network congested", (*evidence).congested},
	{ReceiverShort, "receiver short of buffers", (*evidence).receiverShort},
	{SmallWindow, "window too small", (*evidence).smallWindow},
	{Fenced, "serialised by fences", (*evidence).fenced},
	{SlowPoll, "slow to poll", (*evidence).slowPoll},
	{ShortOfCPU, "host short of CPU", (*evidence).shortOfCPU},
}

// Causes lists every cause.
func Causes() (all []Cause) {
	for _, rule := range rules {
		all = append(all, rule.cause)
	}
	return all
}

// Title returns the cause in words.
func (c Cause) Title() string {
	for _, rule := range rules {
		if rule.cause == c {
			return rule.title
		}
	}
	return string(c)
}

// evidence is a reading with its two periods added up. Here the period's counts of
// traffic are what has moved since its start.
type evidence struct {
	*Reading
	period
	over time.Duration
	cpu  CPU
}

func (r *Reading) evidence(cpu CPU) *evidence {
	e := &evidence{Reading: r, cpu: cpu}
	if !r.used {
		return e
	}
	a, b, p := &r.record.previous, &r.record.current, &r.probe
	e.over, e.leastRTT = r.now.Sub(a.start), least(a.leastRTT, p.periodRTT)
	e.requests, e.receives, e.packets = p.Requests-a.requests, p.Receives-a.receives, p.PacketsSent-a.packets
	for i := range e.events {
		e.events[i] = a.events[i] + b.events[i]
	}
	for i := range e.limited {
		e.limited[i] = a.limited[i] + b.limited[i]
	}
	e.polls, e.latePolls, e.lostPolls = a.polls+b.polls, a.latePolls+b.latePolls, a.lostPolls+b.lostPolls
	e.pollDelay = a.pollDelay + b.pollDelay
	return e
}

func (e *evidence) diagnose() []Finding {
	findings := []Finding{}
	for _, rule := range rules {
		if evidence, fix := rule.check(e); evidence != "" {
			findings = append(findings, Finding{rule.cause, evidence, fix})
		}
	}
	return findings
}

func (e *evidence) active() bool {
	return e.requests+e.receives > 0 || e.facts.Outstanding > 0 ||
		e.probe.PacketsReceived >= enoughPackets && e.now.Sub(e.facts.HeardAt) < time.Second
}

// Less than this is chance.
const (
	enoughEvents  = 3
	enoughPackets = 100
	enoughTime    = 10 * time.Millisecond
)

// often reports whether n is at least one in so many of all.
func often(n uint32, oneIn, all uint64) bool { return n >= enoughEvents && uint64(n)*oneIn >= all }

// heldFor reports whether a limit held for at least that share of the time.
func (e *evidence) heldFor(limit Limit, share float64) bool {
	return e.limited[limit] >= max(enoughTime, time.Duration(share*float64(e.over)))
}

func (e *evidence) share(limit Limit) string {
	return fmt.Sprintf("%.0f%% of the last %s", min(100*e.limited[limit].Seconds()/e.over.Seconds(), 100), Brief(e.over))
}

func (e *evidence) losing() (evidence, fix string) {
	fix = "look for drops on the path and in the peer's socket_overflows; 'farwire doctor PEER' tests the path"
	if e.facts.Stats.Mode == rdma.ModeStandard {
		fix += "; extended mode resends only what is lost"
	}
	lost := e.events[Lost] - min(e.events[FalseLoss], e.events[Lost])
	switch silent := e.now.Sub(max(e.facts.SilentSince, e.facts.HeardAt)); {
	case e.facts.SilentSince != 0 && silent >= time.Second:
		return fmt.Sprintf("nothing has come from the peer for %s, with requests outstanding", Brief(silent)),
			"check that the peer is running, and test the path with 'farwire doctor PEER'"
	// Either end causes timeouts if it is kept from running, so it takes more of those.
	case often(lost, 1000, e.packets), often(e.events[Timeout], 200, e.packets) && !e.cpu.short():
		return fmt.Sprintf("%d losses and %d timeouts in %d packets over %s; %d packets were resent",
			lost, e.events[Timeout], e.packets, Brief(e.over), e.events[Retransmit]), fix
	}
	return "", ""
}

// standingQueue is a delay that no packet escapes, and no host's scheduler explains.
const standingQueue = 2 * time.Millisecond

func (e *evidence) congested() (evidence, fix string) {
	fix = "spread or slow the traffic that shares the bottleneck, or give this its own traffic class"
	base := e.probe.leastRTT
	switch marks := e.events[ECNEcho] + e.events[CNPReceived]; {
	case often(marks, 1000, e.packets):
		return fmt.Sprintf("the peer reported ECN marks %d times in %d packets; congestion control held the sender back for %s",
			marks, e.packets, e.share(ByCongestion)), fix
	case e.packets >= enoughPackets && e.leastRTT-base >= max(standingQueue, base) && !e.facts.Attr.Path.Peer.Addr().IsLoopback():
		return fmt.Sprintf("no round trip in the last %s took under %s, on a path that has done it in %s: packets wait in a queue",
			Brief(e.over), Brief(e.leastRTT), Brief(base)), fix
	}
	return "", ""
}

// stuck is how long something may wait before that alone is evidence.
const stuck = 250 * time.Millisecond

func (e *evidence) receiverShort() (evidence, fix string) {
	const here = "keep more receives posted, and post each again as soon as it completes"
	r := &e.trouble
	switch refused := e.events[RNRSent] + e.events[NoReceiveDrop]; {
	case e.heldFor(ByReceiver, 0.1):
		return "sends waited for the peer to post a receive for " + e.share(ByReceiver), "at the peer, " + here
	case often(refused, 100, e.receives):
		return fmt.Sprintf("messages found no receive posted here %d times in %s, and %d found one", refused, Brief(e.over), e.receives), here
	case r.starvedAt != 0 && r.starvedReceives == e.probe.Receives && e.now.Sub(r.starvedAt) >= stuck && e.facts.Err == nil:
		return fmt.Sprintf("a message found no receive posted here %s ago, and none has been received since", Brief(e.now.Sub(r.starvedAt))), here
	}
	return "", ""
}

// longPath is a round trip that is more than the two hosts' own work.
const longPath = 250 * time.Microsecond

// smallWindow wants a path with no queue. A sender that is faster than its path or
// its peer fills any window, and a larger one would only lengthen the queue.
func (e *evidence) smallWindow() (evidence, fix string) {
	stats, base := &e.facts.Stats, e.probe.leastRTT
	if base < longPath || stats.RoundTrip > base+base/2 || e.facts.SilentSince != 0 && e.now.Sub(e.facts.HeardAt) > max(stuck, 4*base) {
		return "", ""
	}
	path := fmt.Sprintf("on a round trip of %s with no queue", Brief(stats.RoundTrip))
	switch {
	case e.heldFor(ByBuffer, 0.5):
		fix = "raise net.core.rmem_max and the device's buffer option at both ends, as in roce:?buffer=33554432"
		if stats.Mode == rdma.ModeExtended {
			fix += "; for more than 16 MiB in flight, use several QPs"
		}
		return fmt.Sprintf("the window of %d KiB was full for %s, %s; that allows %.1f MB/s",
			stats.Window>>10, e.share(ByBuffer), path, float64(stats.Window)/stats.RoundTrip.Seconds()/1e6), fix
	case e.heldFor(ByReads, 0.5):
		return fmt.Sprintf("requests waited behind the %d Reads and atomics allowed for %s, %s", e.facts.Attr.MaxReads, e.share(ByReads), path),
			"raise MaxReads here and MaxPeerReads at the peer, or read more with each request"
	case e.heldFor(BySendQueue, 0.5):
		return fmt.Sprintf("the send queue was full, with all of it sent, for %s, %s", e.share(BySendQueue), path),
			"raise MaxSends, or send more with each request"
	}
	return "", ""
}

func (e *evidence) fenced() (evidence, fix string) {
	if !e.heldFor(ByFence, 0.5) || e.requests < enoughEvents {
		return "", ""
	}
	evidence = "requests waited at a fence for earlier ones for " + e.share(ByFence)
	if rtt := e.facts.Stats.RoundTrip; rtt > 0 {
		evidence += fmt.Sprintf("; %.1f were posted in each round trip of %s", float64(e.requests)*rtt.Seconds()/e.over.Seconds(), Brief(rtt))
	}
	return evidence, "fence only a request that needs an earlier Read's data, or spread independent work over several QPs"
}

// A poll is late if it takes longer than this and than the request itself did. A busy
// host explains that, but not one that is lost.
const latePoll, lostPoll = 2 * time.Millisecond, 50 * time.Millisecond

func (p *period) notePoll(delay, work time.Duration) {
	p.polls++
	p.pollDelay += delay
	if delay > max(latePoll, work) {
		p.latePolls++
	}
	if delay > max(lostPoll, work) {
		p.lostPolls++
	}
}

func (e *evidence) slowPoll() (evidence, fix string) {
	fix = "poll or wait on the CQ more often, and move slow work off the thread that does"
	for _, s := range []*sampler{&e.record.send, &e.record.receive} {
		if made := s.at[Completed]; s.busy && made != 0 && e.now.Sub(made) >= stuck {
			return fmt.Sprintf("a completion has been in its CQ for %s", Brief(e.now.Sub(made))), fix
		}
	}
	late, bound := e.latePolls, latePoll
	if e.cpu.short() {
		late, bound = e.lostPolls, lostPoll
	}
	if !often(late, 2, uint64(e.polls)) {
		return "", ""
	}
	return fmt.Sprintf("%d of %d sampled completions waited over %s to be polled; the mean wait was %s",
		late, e.polls, Brief(bound), Brief(e.pollDelay/time.Duration(e.polls))), fix
}

func (c CPU) short() bool { return c.Over > 0 && c.Waiting >= max(c.Over/4, c.Running/2) }

func (e *evidence) shortOfCPU() (evidence, fix string) {
	if !e.cpu.short() || !e.active() {
		return "", ""
	}
	return fmt.Sprintf("in the last %s the process's busy threads ran for %s, and waited for a core for %s",
			Brief(e.cpu.Over), Brief(e.cpu.Running), Brief(e.cpu.Waiting)),
		"give the process more cores or a larger CPU quota, or move other work away; wait for completions rather than spin"
}
