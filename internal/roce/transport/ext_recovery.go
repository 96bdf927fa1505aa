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

func (qp *QP) track(now rdma.Time, p *sentPacket) {
	r := &qp.ext.recovery
	*r.sent.Push() = *p
	switch p.kind {
	case packetData:
		if r.inFlight == 0 {
			r.probeAt = 0
			qp.noteAnswer(now)
		}
		r.inFlight += int(p.size)
	case packetSettled:
		r.forget(now)
	}
}

// noteAnswer records that the peer is doing its part.
func (qp *QP) noteAnswer(now rdma.Time) {
	if qp.ext.sending || !qp.InFlight() {
		qp.patience.renew(now)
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
func (qp *QP) handleAck(now rdma.Time, number uint64, a *wire.AckFrame) {
	x := qp.ext
	r := &x.recovery
	largest := wire.Expand(a.Largest, r.sent.Tail())
	requests := wire.Expand(a.Delivered[requestStream], x.out[requestStream].delivered)
	responses := wire.Expand(a.Delivered[responseStream], x.out[responseStream].delivered)
	if largest >= r.sent.Tail() || requests > x.out[requestStream].next || responses > x.out[responseStream].next {
		qp.engine.Counters[UnexpectedResponses]++
		return
	}
	isNewest := number >= r.reportAt
	report := cc.Ack{Now: now, InFlight: r.inFlight, Limited: r.limited}
	afterSilence := r.probes >= probesToTimeout
	packets := qp.settle(now, largest, a, &report)
	if isNewest {
		r.reportAt, r.window = number+1, int(min(a.Window, streamWindow))
		qp.probe.Note(estats.ECNEcho, uint64(a.Marks-r.marks))
		report.Marked, r.marks = report.Bytes*min(int(a.Marks-r.marks), packets)/max(packets, 1), a.Marks
	}
	if report.Bytes > 0 {
		r.congestion.OnAck(report)
	}
	qp.detectLoss(now, afterSilence)

	advanced := requests > x.out[requestStream].delivered
	x.out[requestStream].deliver(requests)
	x.out[responseStream].deliver(responses)
	for x.responses.Len() > 0 && x.responses.Front().end <= responses {
		x.responses.Pop()
	}
	if advanced || report.Bytes > 0 {
		r.polls = 0
	}
	qp.completeRequests()
	if isNewest && qp.attr.State != rdma.StateError {
		qp.noteStall(now, a.Stall, advanced)
	}
	if qp.attr.State == rdma.StateError {
		return
	}
	qp.armProbe(now)
	if qp.refusal != nil || qp.sends.begun < qp.sends.Tail() || qp.hasSendable(true) {
		qp.makeReady()
	}
}

// settle marks the packets that a acknowledges, and returns how many held data.
func (qp *QP) settle(now rdma.Time, largest uint64, a *wire.AckFrame, report *cc.Ack) (packets int) {
	x := qp.ext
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
			qp.count(FalseLosses)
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
			qp.probe.RoundTrip(age)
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
			qp.noteAnswer(now)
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

func (qp *QP) detectLoss(now rdma.Time, afterSilence bool) {
	x := qp.ext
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
		qp.lose(now, p)
		r.open += uint64(index(number == r.open))
	}
	if r.lossAt != 0 {
		qp.wakeAt(r.lossAt)
	}
	x.paths.strike(now, silentPaths, r.rtt.smoothed, &qp.engine.Counters)
	if loss.Bytes > 0 {
		r.lostAt = now
		r.congestion.OnLoss(loss)
		if largeLost {
			x.size.noteLargeLost()
		}
		qp.makeReady()
	}
	r.forget(now)
}

func (qp *QP) lose(now rdma.Time, p *sentPacket) {
	x := qp.ext
	switch p.kind {
	case packetSizeProbe:
		x.size.noteProbeLost(now)
	case packetData:
		qp.count(PacketsLost)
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
func (qp *QP) awaitsPeer() bool {
	x := qp.ext
	return !x.peerClosed && (x.recovery.inFlight > 0 || x.recovery.announced != 0 || x.responses.Len() > 0 || x.sending && qp.InFlight())
}

func (qp *QP) armProbe(now rdma.Time) {
	r := &qp.ext.recovery
	if !qp.awaitsPeer() {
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
		delay = max(delay, cmp.Or(qp.engine.config.Tuning.TimerFloor, floor))
		r.probeAt = now.Add(min(delay<<min(r.polls, maxBackoff), max(maxProbeDelay, delay)))
	}
	if qp.wakeAt(r.probeAt); qp.ext.sending { // until then, patience is standard mode's
		qp.wakeAt(qp.patience.deadline(qp))
	}
}

// announce makes sure that the peer hears from us, by the port we receive on.
func (qp *QP) announce(now rdma.Time) {
	x := qp.ext
	r := &x.recovery
	if !qp.awaitsPeer() {
		qp.noteAnswer(now)
	}
	r.announced, r.probeAt, r.probes, r.polls = r.sent.Tail()+1, 0, 0, 0
	x.paths.pingsOwed |= 1 | 1<<x.paths.current
	qp.armProbe(now)
	qp.makeReady()
}

func (qp *QP) checkExtended(now rdma.Time) {
	x := qp.ext
	r := &x.recovery
	if x.acks.due && now >= x.acks.dueBy {
		x.acks.urgent = true
	} else if x.acks.due {
		qp.wakeAt(x.acks.dueBy)
	}
	if r.lossAt != 0 {
		qp.detectLoss(now, false)
	}
	qp.checkKeepalive(now)
	if x.turn.state == turnWaiting {
		qp.engine.admission.refill(now, qp)
	}
	if !qp.awaitsPeer() {
		return
	}
	if x.sending && qp.patience.exhausted(now, qp) {
		if r.announced = 0; qp.awaitsPeer() {
			qp.failSilent(now, "")
		}
		return
	}
	if r.probeAt != 0 && now >= r.probeAt {
		qp.count(Probes)
		x.paths.pingsOwed |= 1 << x.paths.current
		if r.probes > 0 {
			x.paths.pingsOwed |= x.paths.scatter(len(qp.engine.config.SourcePorts))
		}
		r.probes, r.polls, r.probeAt = r.probes+1, r.polls+1, 0
		qp.patience.tries++
	}
	qp.armProbe(now)
}
