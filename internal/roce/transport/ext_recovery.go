package transport

import (
	"cmp"
	"time"

	"github.com/farwire/farwire/internal/estats"
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/cc"
	"github.com/farwire/farwire/internal/roce/wire"
)

type packetKind uint8

const (
	packetSettled packetKind = iota // acknowledged, or never needed to be
	packetLost                      // kept a while, to learn if it was only late
	packetPing
	packetSizeProbe
	packetData
)

type sentChunk struct {
	start  uint64
	length uint16
	stream uint8
}

type sentPacket struct {
	at         rdma.Time
	chunks     [wire.MaxChunks]sentChunk
	size       uint16
	kind       packetKind
	path       uint8
	chunkCount uint8
}

// recovery finds lost packets by time, as RACK does, for each path by itself.
// Silence never causes a retransmission: it causes a ping, whose acknowledgement
// shows what is missing.
type recovery struct {
	sent     rdma.Queue[sentPacket] // indexed by packet number
	open     uint64                 // all before this are settled or lost
	ackedEnd uint64                 // one more than the largest acknowledged
	reportAt uint64                 // one more than the packet that bore the newest report

	inFlight    int // bytes of data packets
	unrequested int
	window      int // the receiver's bound
	congestion  cc.Controller
	limited     bool
	marks       uint16

	rtt            roundTrip
	minRTT, latest time.Duration
	reordering     time.Duration // how late a packet may be; grows when a loss proves false
	lossAt         rdma.Time     // when an overdue packet will count as lost; 0 if none
	lostAt         rdma.Time

	probeAt   rdma.Time // 0 while nothing is awaited
	probes    int       // since the peer last acknowledged anything
	polls     int       // since our requests last advanced
	announced uint64    // one more than a ping that must get through; 0 if none
	stalled   bool
	stalledAt rdma.Time
}

func (x *extended) track(now rdma.Time, p *sentPacket) {
	r := &x.recovery
	*r.sent.Push() = *p
	switch p.kind {
	case packetData:
		if r.inFlight == 0 {
			r.probeAt = 0
			x.noteAnswer(now)
		}
		r.inFlight += int(p.size)
	case packetSettled:
		r.forget(now)
	}
}

// noteAnswer records that the peer is doing its part.
func (x *extended) noteAnswer(now rdma.Time) {
	if x.sending || !x.InFlight() {
		x.patience.renew(now)
	}
}

// maxTracked bounds the record of packets for a peer that acknowledges nothing.
const maxTracked = 1 << 17

func (r *recovery) forget(now rdma.Time) {
	keep := 4*r.rtt.smoothed + 10*time.Millisecond
	for r.sent.Len() > 0 {
		p := r.sent.Front()
		if p.kind > packetLost && (p.kind == packetData || r.sent.Len() < maxTracked) || p.kind == packetLost && now.Sub(p.at) < keep {
			break
		}
		r.sent.Pop()
	}
	r.open = max(r.open, r.sent.Head())
}

// handleAck takes an acknowledgement that came in the packet with this number.
func (x *extended) handleAck(now rdma.Time, number uint64, a *wire.AckFrame) {
	r := &x.recovery
	largest := wire.Expand(a.Largest, r.sent.Tail())
	requests := wire.Expand(a.Delivered[requestStream], x.out[requestStream].delivered)
	responses := wire.Expand(a.Delivered[responseStream], x.out[responseStream].delivered)
	if largest >= r.sent.Tail() || requests > x.out[requestStream].next || responses > x.out[responseStream].next {
		x.engine.Counters[UnexpectedResponses]++
		return
	}
	isNewest := number >= r.reportAt
	report := cc.Ack{Now: now, InFlight: r.inFlight, Limited: r.limited}
	afterSilence := r.probes >= probesToTimeout
	packets := x.settle(now, largest, a, &report)
	if isNewest {
		r.reportAt, r.window = number+1, int(min(a.Window, streamWindow))
		x.Probe.Note(estats.ECNEcho, uint64(a.Marks-r.marks))
		report.Marked, r.marks = report.Bytes*min(int(a.Marks-r.marks), packets)/max(packets, 1), a.Marks
	}
	if report.Bytes > 0 {
		r.congestion.OnAck(report)
	}
	x.detectLoss(now, afterSilence)

	advanced := requests > x.out[requestStream].delivered
	x.out[requestStream].deliver(requests)
	x.out[responseStream].deliver(responses)
	for x.responses.Len() > 0 && x.responses.Front().end <= responses {
		x.responses.Pop()
	}
	if advanced || report.Bytes > 0 {
		r.polls = 0
	}
	x.completeRequests()
	if isNewest && x.Attrs.State != rdma.StateError {
		x.noteStall(now, a.Stall, advanced)
	}
	if x.Attrs.State == rdma.StateError {
		return
	}
	x.armProbe(now)
	if x.refusal != nil || x.Sends.Begun < x.Sends.Tail() || x.hasSendable(true) {
		x.makeReady()
	}
}

// settle marks the packets that a acknowledges, and returns how many held data.
func (x *extended) settle(now rdma.Time, largest uint64, a *wire.AckFrame, report *cc.Ack) (packets int) {
	r := &x.recovery
	first := (largest/64 + 1 - min(uint64(len(a.Bitmap)/8), largest/64+1)) * 64
	answered := false
	for number := max(first, r.sent.Head()); number <= largest; number++ {
		p := r.sent.At(number)
		if p.kind == packetSettled || a.Word(int(largest/64-number/64))&(1<<(number%64)) == 0 {
			continue
		}
		switch p.kind {
		case packetLost:
			x.count(FalseLosses)
			late := now.Sub(p.at) - x.paths.at(p.path).latest
			r.reordering = min(max(r.reordering, late+late/4), 2*r.rtt.smoothed+time.Millisecond)
		case packetSizeProbe:
			x.size.confirm(int(p.size))
		case packetData:
			packets++
			r.inFlight -= int(p.size)
			report.Bytes, report.SentAt = report.Bytes+int(p.size), p.at
			x.size.noteAcked(int(p.size))
		}
		age := now.Sub(p.at)
		if number == largest && p.kind != packetLost {
			if delay := time.Duration(a.DelayMicros) * time.Microsecond; age-delay >= r.minRTT && age > delay {
				age -= delay
			}
			report.RTT = age
			r.addSample(age)
			x.Probe.RoundTrip(age)
		}
		x.paths.noteAcked(now, p.path, number, age, number == largest)
		p.kind, answered = packetSettled, true
	}
	r.ackedEnd = max(r.ackedEnd, largest+1)
	if r.ackedEnd >= r.announced {
		r.announced = 0
	}
	if answered {
		r.probes, r.probeAt = 0, 0
		// Pings that get through while data does not are no progress.
		if packets > 0 || r.inFlight == 0 && len(x.out[0].lost)+len(x.out[1].lost) == 0 {
			x.noteAnswer(now)
		}
	}
	return packets
}

func (r *recovery) addSample(sample time.Duration) {
	r.latest = sample
	r.rtt.add(sample)
	if r.minRTT == 0 || sample < r.minRTT {
		r.minRTT = sample
	}
}

// lossDeadline returns when a packet that has been overtaken counts as lost. Paths
// differ in delay, so being overtaken on another path needs more patience.
func (x *extended) lossDeadline(number uint64, p *sentPacket) (deadline rdma.Time, silentPath bool) {
	r, path := &x.recovery, x.paths.at(p.path)
	if path.ackedEnd > number {
		return p.at.Add(path.latest + r.minRTT/4 + r.reordering), false
	}
	longest := max(path.rtt, path.latest, r.rtt.smoothed, r.latest)
	return p.at.Add(longest + longest/4 + r.reordering), true
}

func (x *extended) detectLoss(now rdma.Time, afterSilence bool) {
	r := &x.recovery
	loss, run := cc.Loss{Now: now, Timeout: afterSilence}, 0
	var silentPaths uint8
	largeLost := false
	r.lossAt = 0
	for number := r.open; number < r.ackedEnd; number++ {
		p := r.sent.At(number)
		if p.kind <= packetLost {
			run, r.open = 0, r.open+uint64(index(number == r.open))
			continue
		}
		deadline, silent := x.lossDeadline(number, p)
		if now < deadline {
			if r.lossAt == 0 || deadline < r.lossAt {
				r.lossAt = deadline
			}
			continue
		}
		if silent && p.kind != packetSizeProbe {
			silentPaths |= 1 << p.path
		}
		if p.kind == packetData {
			run++
			loss.Bytes, loss.SentAt, loss.Run = loss.Bytes+int(p.size), p.at, max(loss.Run, run)
			largeLost = largeLost || p.size > safeDatagram
		}
		x.lose(now, p)
		r.open += uint64(index(number == r.open))
	}
	if r.lossAt != 0 {
		x.wakeAt(r.lossAt)
	}
	x.paths.strike(now, silentPaths, r.rtt.smoothed, &x.engine.Counters)
	if loss.Bytes > 0 {
		r.lostAt = now
		r.congestion.OnLoss(loss)
		if largeLost {
			x.size.noteLargeLost()
		}
		x.makeReady()
	}
	r.forget(now)
}

func (x *extended) lose(now rdma.Time, p *sentPacket) {
	switch p.kind {
	case packetSizeProbe:
		x.size.noteProbeLost(now)
	case packetData:
		x.count(PacketsLost)
		x.recovery.inFlight -= int(p.size)
		for _, c := range p.chunks[:p.chunkCount] {
			s := &x.out[c.stream]
			if end := c.start + uint64(c.length); end > max(s.delivered, c.start) {
				s.lost.add(max(c.start, s.delivered), end)
			}
		}
	}
	p.kind = packetLost
}

const (
	// probesToTimeout is how many unanswered pings make a loss a timeout.
	probesToTimeout = 6
	firstProbeDelay = 20 * time.Millisecond
	maxProbeDelay   = 250 * time.Millisecond
	// Timers cost a busy connection more than they gain it, so the floor is low
	// only while packets are being lost.
	minProbeDelay, minProbeDelayLossy = 2 * time.Millisecond, 100 * time.Microsecond
	lossMemory                        = time.Second
	// minPollDelay is the floor while the peer has all our data and will tell us
	// when it moves on. A ping then only covers the loss of that news.
	minPollDelay = 10 * time.Millisecond
)

func (r *recovery) isLossy(now rdma.Time) bool {
	return r.lostAt != 0 && now.Sub(r.lostAt) < lossMemory
}

// awaitsPeer reports whether we need something more from the peer.
func (x *extended) awaitsPeer() bool {
	return !x.peerClosed && (x.recovery.inFlight > 0 || x.recovery.announced != 0 || x.responses.Len() > 0 || x.sending && x.InFlight())
}

func (x *extended) armProbe(now rdma.Time) {
	r := &x.recovery
	if !x.awaitsPeer() {
		r.probeAt = 0
		return
	}
	if r.probeAt == 0 {
		delay, floor := r.rtt.timeout(), minProbeDelay
		switch lossy := r.isLossy(now); {
		case r.rtt.smoothed == 0:
			floor = firstProbeDelay
		case r.inFlight == 0 && r.announced == 0 && (r.window == 0 || !lossy):
			floor = minPollDelay
		case lossy:
			floor = minProbeDelayLossy
		}
		delay = max(delay, cmp.Or(x.engine.config.Tuning.TimerFloor, floor))
		r.probeAt = now.Add(min(delay<<min(r.polls, maxBackoff), max(maxProbeDelay, delay)))
	}
	if x.wakeAt(r.probeAt); x.sending { // until then, patience is standard mode's
		x.wakeAt(x.patience.deadline(x.QP))
	}
}

// announce makes sure that the peer hears from us, by the port we receive on.
func (x *extended) announce(now rdma.Time) {
	r := &x.recovery
	if !x.awaitsPeer() {
		x.noteAnswer(now)
	}
	r.announced, r.probeAt, r.probes, r.polls = r.sent.Tail()+1, 0, 0, 0
	x.paths.pingsOwed |= 1 | 1<<x.paths.current
	x.armProbe(now)
	x.makeReady()
}

func (x *extended) checkTimers(now rdma.Time) {
	r := &x.recovery
	if x.acks.due && now >= x.acks.dueBy {
		x.acks.urgent = true
	} else if x.acks.due {
		x.wakeAt(x.acks.dueBy)
	}
	if r.lossAt != 0 {
		x.detectLoss(now, false)
	}
	x.checkKeepalive(now)
	if x.turn.state == turnWaiting {
		x.engine.admission.refill(now, x)
	}
	if !x.awaitsPeer() {
		return
	}
	if x.sending && x.patience.exhausted(now, x.QP) {
		if r.announced = 0; x.awaitsPeer() {
			x.failSilent(now, "")
		}
		return
	}
	if r.probeAt != 0 && now >= r.probeAt {
		x.count(Probes)
		x.paths.pingsOwed |= 1 << x.paths.current
		if r.probes > 0 {
			x.paths.pingsOwed |= x.paths.scatter(len(x.engine.config.SourcePorts))
		}
		r.probes, r.polls, r.probeAt = r.probes+1, r.polls+1, 0
		x.patience.tries++
	}
	x.armProbe(now)
}
