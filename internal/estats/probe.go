package estats

import (
	"math"
	"time"

	"github.com/farwire/farwire/internal/rdma"
)

// Traffic is what a QP has moved. Back ends add the packets themselves.
type Traffic struct {
	Work
	PacketsSent, BytesSent, PacketsReceived, BytesReceived uint64
}

// Work counts requests posted and receives completed, and their payloads.
type Work struct {
	Requests     uint64 `json:"requests"`
	RequestBytes uint64 `json:"request_bytes"`
	Receives     uint64 `json:"receives"`
	ReceiveBytes uint64 `json:"receive_bytes"`
}

// Plus returns the sum of two counts.
func (w Work) Plus(x Work) Work {
	return Work{w.Requests + x.Requests, w.RequestBytes + x.RequestBytes, w.Receives + x.Receives, w.ReceiveBytes + x.ReceiveBytes}
}

// Facts are what a back end knows about a QP. It leaves zero what it cannot tell.
type Facts struct {
	Number      uint32
	Type        rdma.QPType
	Attr        rdma.QPAttr
	Stats       rdma.QPStats
	Err         error
	Outstanding int       // send requests
	HeardAt     rdma.Time // when the peer's latest packet came
	// SilentSince is when the peer last did its part, if we are waiting for it.
	SilentSince rdma.Time
}

// Subject is the QP that a Probe is in. Its lock is held when it is called.
type Subject interface{ Facts(now rdma.Time) Facts }

// Probe watches one QP. Only this much exists until the QP is used.
type Probe struct {
	Traffic
	// A sample is taken when the count of requests, or of receives, gets here.
	sendDue, receiveDue uint64
	followed            uint64 // one more than the index of the request being timed
	limit               Limit

	leastRTT, periodRTT time.Duration // the shortest ever, and in this period

	monitor *Monitor
	subject Subject
	record  *record
}

// record is the rest of a Probe.
type record struct {
	send, receive     sampler
	series            []*series
	limited           [limitCount]time.Duration
	limitSince        rdma.Time
	previous, current period
	trouble           *trouble // nil until there is some, to keep idle QPs small
}

// trouble is what has gone wrong on a QP.
type trouble struct {
	events [eventCount]uint64
	log    eventLog
	// starvedAt is when a message first found no receive, unless one has since.
	starvedAt       rdma.Time
	starvedReceives uint64
}

// periodLength sets how far a diagnosis looks back: from one period to two.
const periodLength = 5 * time.Second

// period is the evidence of a few seconds.
type period struct {
	start                       rdma.Time
	requests, receives, packets uint64 // the QP's counts at the start
	events                      [eventCount]uint32
	limited                     [limitCount]time.Duration
	leastRTT                    time.Duration
	polls, latePolls, lostPolls uint32
	pollDelay                   time.Duration // in all
}

// Start switches the probe on, unless m is nil.
func (p *Probe) Start(m *Monitor, subject Subject) {
	if p.monitor, p.subject = m, subject; m == nil {
		p.sendDue, p.receiveDue = never, never
	} else if m.probes.Add(1) > eagerProbes {
		p.sendDue, p.receiveDue = lateStart, lateStart
	}
}

// A sample needs a record. Beyond a device's first eagerProbes, a QP gets none for
// its first lateStart messages, so that a crowd of idle QPs stays small.
const eagerProbes, lateStart = 128, 8

// never is a count that is not reached, with room to add to it.
const never = math.MaxInt64

// On reports whether the probe takes notice of anything.
func (p *Probe) On() bool { return p.monitor != nil }

// Now reads the clock, or returns zero if the probe is off.
func (p *Probe) Now() rdma.Time {
	if !p.On() {
		return 0
	}
	return p.monitor.now()
}

// Reset is for a QP whose requests have gone without completing.
func (p *Probe) Reset() {
	if p.followed != 0 {
		p.unfollow()
	}
	if p.limit != Unlimited {
		p.changeLimit(p.Now(), Unlimited)
	}
	p.leastRTT, p.periodRTT = 0, 0
}

func (p *Probe) unfollow() { p.followed, p.sendDue, p.record.send.busy = 0, p.Requests, false }

// Close switches the probe off, and gives back its histograms.
func (p *Probe) Close() {
	if p.record != nil {
		p.monitor.release(p.record.series, p.Work)
	} else if p.On() {
		p.monitor.release(nil, p.Work)
	}
	*p = Probe{Traffic: p.Traffic}
	p.Start(nil, nil)
}

// touch returns the record, with its periods brought up to now.
func (p *Probe) touch(now rdma.Time) *record {
	r := p.record
	if r == nil {
		r = &record{current: p.newPeriod(now)}
		r.previous, p.record = r.current, r
	}
	age := now.Sub(r.current.start)
	if age < periodLength {
		return r
	}
	p.accrue(now)
	r.current.leastRTT, p.periodRTT = p.periodRTT, 0
	if age >= 2*periodLength { // all that is still news is what has gone on since
		r.current = p.newPeriod(now.Add(-periodLength))
		r.current.limited[p.limit] = periodLength
	}
	r.previous, r.current = r.current, p.newPeriod(now)
	p.monitor.notePeriod(now)
	return r
}

func (p *Probe) newPeriod(start rdma.Time) period {
	return period{start: start, requests: p.Requests, receives: p.Receives, packets: p.PacketsSent}
}

// RoundTrip takes a measurement of the path.
func (p *Probe) RoundTrip(rtt time.Duration) {
	p.leastRTT, p.periodRTT = least(p.leastRTT, rtt), least(p.periodRTT, rtt)
}

// least is min for durations of which zero means none.
func least(a, b time.Duration) time.Duration {
	if a == 0 || b != 0 && b < a {
		return b
	}
	return a
}

// Limit is what keeps a QP from sending the requests that it has.
type Limit uint8

// Limits.
const (
	Unlimited    Limit = iota
	ByReceiver         // it has no receive posted
	ByFence            // the next request must wait for earlier ones
	ByCongestion       // the congestion window or the pace
	ByBuffer           // the room in the peer's socket buffer
	ByReads            // MaxReads
	BySendQueue        // all has been sent, and the program can post no more
	limitCount
)

var limitNames = [limitCount]string{"", "receiver", "fence", "congestion", "peer_buffer", "max_reads", "send_queue"}

// Limit returns what holds the QP back now.
func (p *Probe) Limit() Limit { return p.limit }

// SetLimit says what holds back the QP from now on.
func (p *Probe) SetLimit(now rdma.Time, limit Limit) {
	if limit != p.limit && p.On() {
		p.changeLimit(now, limit)
	}
}

func (p *Probe) changeLimit(now rdma.Time, limit Limit) {
	p.touch(now)
	p.accrue(now)
	p.limit = limit
}

func (p *Probe) accrue(now rdma.Time) {
	r := p.record
	elapsed := max(now.Sub(r.limitSince), 0)
	r.limited[p.limit] += elapsed
	r.current.limited[p.limit] += elapsed
	r.limitSince = max(r.limitSince, now)
}

// Read copies out all that the probe knows. Whoever looks will look again, so the
// next request is timed however seldom they come now.
func (p *Probe) Read(now rdma.Time, subject Subject) Reading {
	if !p.On() {
		return Reading{facts: subject.Facts(now), probe: *p}
	}
	reading := p.read(now)
	if r := p.record; r != nil {
		reading.series = copySeries(r.series)
		p.sampleSoon()
	}
	return reading
}

func (p *Probe) read(now rdma.Time) Reading {
	reading := Reading{now: now, facts: p.subject.Facts(now)}
	if p.record != nil {
		p.touch(now)
		p.accrue(now)
		reading.record, reading.used = *p.record, true
		if t := p.record.trouble; t != nil {
			reading.trouble = *t
		}
	}
	reading.probe = *p
	reading.probe.subject, reading.probe.record, reading.record.series, reading.record.trouble = nil, nil, nil, nil
	return reading
}
