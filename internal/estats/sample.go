package estats

import (
	"sync"
	"time"

	"github.com/farwire/farwire/internal/rdma"
)

// Stamp names a moment in the life of a request.
type Stamp uint8

// The six timestamps.
const (
	posted Stamp = iota
	Taken        // up by the engine
	Sent         // its last packet, for the first time
	Acked
	Completed
	polled
	stampCount
)

// sample is a request that is being timed. A time that is not known is zero.
type sample struct {
	at     [stampCount]rdma.Time
	length uint32
	op     rdma.Op
	status rdma.Status
}

// ends returns the first time and the last.
func (s *sample) ends() (first, last rdma.Time) {
	for _, at := range s.at {
		if first == 0 {
			first = at
		}
		last = max(last, at)
	}
	return first, last
}

// sampler times one request at a time, about once in its monitor's interval.
type sampler struct {
	sample
	busy    bool
	suspect bool   // it was chosen for being held up, so it would skew a histogram
	stride  uint32 // requests between samples
	taken   uint32
	began   rdma.Time
	typical time.Duration // a moving average of the whole time
}

const (
	maxStride = 1 << 15
	// Only a signalled request has all six times, so one is worth waiting for.
	signalPatience = 128
)

func (s *sampler) begin(now rdma.Time, interval time.Duration, op rdma.Op, length uint32) {
	if gap := now.Sub(s.began); gap < interval/2 {
		s.stride = min(2*s.stride+1, maxStride)
	} else if gap > 2*interval {
		s.stride = uint32(time.Duration(s.stride) * interval / gap)
	}
	s.sample, s.busy, s.suspect, s.began = sample{op: op, length: length}, true, false, now
}

// skip varies the stride, so as not to fall in step with the program's own pattern.
func (s *sampler) skip() uint64 {
	const golden = 2654435769
	return uint64(s.stride/2) + uint64(s.taken*golden)*uint64(s.stride+1)>>32
}

func (p *Probe) sampleSoon() {
	if !p.record.send.busy {
		p.sendDue = min(p.sendDue, p.Requests)
	}
	if !p.record.receive.busy {
		p.receiveDue = 0
	}
}

// Post counts a send request, which has this index in its queue.
func (p *Probe) Post(index uint64, wr *rdma.SendWR) {
	p.RequestBytes += uint64(wr.Length)
	if p.Requests++; p.Requests > p.sendDue {
		p.follow(index, wr)
	}
}

func (p *Probe) follow(index uint64, wr *rdma.SendWR) {
	if wr.Flags&rdma.Unsignaled != 0 && p.Requests < p.sendDue+signalPatience {
		return
	}
	now := p.Now()
	s := &p.touch(now).send
	s.begin(now, p.monitor.interval(), wr.Op, wr.Length)
	s.at[posted], p.followed, p.sendDue = now, index+1, never
}

// Suspect follows a request that has been held up on the network since some time, so
// that the flight recorder sees stalls that fall between samples.
func (p *Probe) Suspect(index uint64, op rdma.Op, length uint32, since rdma.Time) {
	if r := p.record; r != nil && !r.send.busy {
		s := &r.send
		s.sample, s.busy, s.suspect = sample{op: op, length: length}, true, true
		s.at[Sent], p.followed, p.sendDue = since, index+1, never
	}
}

// Followed returns the index of the request that is being timed, if there is one.
func (p *Probe) Followed() (index uint64, ok bool) { return p.followed - 1, p.followed != 0 }

// Following reports whether a request is being timed.
func (p *Probe) Following() bool { return p.followed != 0 }

// Occupied reports whether a request is being timed, or a limit holds.
func (p *Probe) Occupied() bool { return p.followed|uint64(p.limit) != 0 }

// Follows reports whether the request with this index is being timed.
func (p *Probe) Follows(index uint64) bool { return p.followed == index+1 }

// Has reports whether the followed request has got that far.
func (p *Probe) Has(stamp Stamp) bool { return p.record.send.at[stamp] != 0 }

// Stamp gives the followed request a time, unless it has that one already.
func (p *Probe) Stamp(stamp Stamp, at rdma.Time) {
	if s := &p.record.send; s.at[stamp] == 0 {
		_, last := s.ends()
		s.at[stamp] = max(at, last)
	}
}

// Complete ends the followed request. c is nil if it made no completion, and
// otherwise the newest in w's queue.
func (p *Probe) Complete(c *rdma.Completion, w *Watch) {
	s, now := &p.record.send, p.Now()
	if c != nil {
		s.status = c.Status
	}
	if s.status == rdma.StatusSuccess { // any step that is missing was taken just now
		if !s.suspect {
			p.Stamp(Taken, now)
		}
		p.Stamp(Sent, now)
		p.Stamp(Acked, now)
	}
	p.Stamp(Completed, now)
	if p.followed = 0; c == nil {
		p.finish(s)
	} else {
		w.add(p, s)
	}
}

// Refuse undoes Post for requests that were not taken, the first with this index.
func (p *Probe) Refuse(index uint64, wrs []rdma.SendWR) {
	for i := range wrs {
		p.Requests, p.RequestBytes = p.Requests-1, p.RequestBytes-uint64(wrs[i].Length)
	}
	if p.followed > index {
		p.unfollow()
	}
}

// CompleteOnNIC is Complete for hardware, which tells at most how long ago it made
// the completion. All that it did before counts as the network's time.
func (p *Probe) CompleteOnNIC(status rdma.Status, age time.Duration, ageKnown bool, w *Watch) {
	s := &p.record.send
	if ageKnown {
		p.Stamp(Sent, 0)
		p.Stamp(Acked, p.Now().Add(-age))
		p.Stamp(Completed, 0)
	}
	s.status, p.followed = status, 0
	w.add(p, s)
}

// Receive counts a receive, and reports whether to call TimeReceive.
func (p *Probe) Receive(length uint32) bool {
	p.ReceiveBytes += uint64(length)
	p.Receives++
	return p.Receives > p.receiveDue
}

// TimeReceive times the wait of the newest completion in w's queue.
func (p *Probe) TimeReceive(c *rdma.Completion, w *Watch) { p.TimeEarlierReceive(c, 0, w) }

// TimeEarlierReceive is TimeReceive for a completion that was made some time ago.
func (p *Probe) TimeEarlierReceive(c *rdma.Completion, age time.Duration, w *Watch) {
	now := p.Now()
	s := &p.touch(now).receive
	s.begin(now, p.monitor.interval(), c.Op, c.Length)
	s.at[Completed], p.receiveDue = now.Add(-age), never
	w.add(p, s)
}

const (
	// A spike is this many times what is typical, and long enough for a person to care.
	spikeFactor, spikeFloor = 8, 10 * time.Millisecond
	samplesBeforeSpikes     = 8
)

func (p *Probe) finish(s *sampler) {
	first, last := s.ends()
	r, whole := p.touch(last), last.Sub(first)
	s.busy = false
	if s.taken >= samplesBeforeSpikes && whole > max(spikeFactor*s.typical, spikeFloor) && s.status == rdma.StatusSuccess {
		p.recordSpike(last, s)
	}
	if s.suspect {
		p.sendDue = p.Requests // or a path that keeps losing would leave no turn for samples
		return
	}
	p.monitor.add(&r.series, &s.sample)
	if s.at[polled] != 0 && s.at[Completed] != 0 {
		r.current.notePoll(s.at[polled].Sub(s.at[Completed]), s.at[Completed].Sub(first))
	}
	s.taken++
	s.typical += (whole - s.typical) / time.Duration(min(s.taken, 8))
	if s == &r.send {
		p.sendDue = p.Requests + s.skip()
	} else {
		p.receiveDue = p.Receives + s.skip()
	}
}

// Watch follows samples through a CQ, under the CQ's lock.
type Watch struct {
	// Added counts the completions that the queue has been given.
	Added uint64
	// Guard is the lock of the newest completion's QP, unless the CQ's covers that.
	Guard   sync.Locker
	waiting rdma.Queue[watched]
}

type watched struct {
	position uint64 // counting from one
	probe    *Probe
	sampler  *sampler
	guard    sync.Locker
}

func (w *Watch) add(p *Probe, s *sampler) { *w.waiting.Push() = watched{w.Added, p, s, w.Guard} }

// Polled says how many completions the program has taken in all.
func (w *Watch) Polled(taken uint64) {
	if w.waiting.Len() > 0 {
		w.collect(taken)
	}
}

func (w *Watch) collect(taken uint64) {
	for w.waiting.Len() > 0 && w.waiting.Front().position <= taken {
		entry := *w.waiting.Front()
		*w.waiting.Front() = watched{}
		w.waiting.Pop()
		entry.finish()
	}
}

func (e watched) finish() {
	if e.guard != nil {
		e.guard.Lock()
		defer e.guard.Unlock()
	}
	if e.probe.On() {
		e.sampler.at[polled] = e.probe.Now()
		e.probe.finish(e.sampler)
	}
}
