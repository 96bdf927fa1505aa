package transport

import (
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
)

// MaxPaths is the most source ports that a connection spreads over.
const MaxPaths = 8

// path is one source port, which the network hashes to one route.
type path struct {
	ackedEnd    uint64 // one more than the largest packet acknowledged on it
	rtt, latest time.Duration
	// A path carries bulk data only from when a ping has crossed it, until it
	// goes silent or slow. It is then pinged again, less and less often.
	retryAt   rdma.Time
	changedAt rdma.Time // when it last became usable, or ceased to be
	sampledAt rdma.Time // when the packet that gave latest was sent
	slowSince rdma.Time // likewise the first of a run of slow samples; 0 if none
	usable    bool
	slow      bool
	strikes   uint8
	failures  uint8
}

type pathSet struct {
	all []path // see at
	// current is the path that the peer heard last, and so the one for
	// acknowledgements and lone packets. heard is the same the other way.
	current, heard uint8
	turn, spare    uint8
	// These are sets of paths.
	pingsOwed, acksOwed uint8
}

const (
	maxStrikes = 3
	// A path is slow if its round trip is twice the best one's and this much more.
	slowMargin = 2 * time.Millisecond
	// A path that has served this long is forgiven its earlier failures.
	pathPardon                   = time.Second
	minPathRetry, maxPathRetries = 10 * time.Millisecond, 9
)

// at returns a path, which is valid until the next call. There is room only for
// those up to the highest that has been used, to keep idle QPs small.
func (s *pathSet) at(number uint8) *path {
	if size := int(number) + 1; size > len(s.all) {
		s.all = append(make([]path, 0, size), s.all...)[:size]
	}
	return &s.all[number]
}

func (s *pathSet) usableCount() (n int) {
	for i := range s.all {
		n += index(s.all[i].usable)
	}
	return n
}

func (s *pathSet) noteHeard(header *wire.ExtHeader, count int) {
	s.heard = header.Path
	if int(header.Heard) < count && !s.at(header.Heard).slow {
		s.current = header.Heard
	}
}

// scatter returns the paths to try when the current one seems to fail: the port
// we receive on, which NAT lets through, and each of the others in turn.
func (s *pathSet) scatter(count int) uint8 {
	s.spare = (s.spare + 1) % uint8(count)
	return 1 | 1<<s.spare
}

// noteAcked takes the age of an acknowledged packet. That is a fair sample of its
// path only if no later packet held up the acknowledgement, or the path has none.
func (s *pathSet) noteAcked(now rdma.Time, number uint8, packet uint64, age time.Duration, prompt bool) {
	p := s.at(number)
	if packet < p.ackedEnd {
		return
	}
	p.ackedEnd, p.latest, p.strikes, p.sampledAt = packet+1, age, 0, now.Add(-age)
	switch {
	case !p.usable:
		if p.sampledAt >= p.changedAt && !s.isSlow(p) {
			p.rtt, p.usable, p.slow, p.slowSince, p.changedAt = age, true, false, 0, now
		}
		return
	case prompt || age < p.rtt:
		p.rtt += (age - p.rtt) / 4
	default:
		p.rtt += (age - p.rtt) / 32
	}
	switch {
	case !s.isSlow(p):
		p.slowSince = 0
	case p.slowSince == 0:
		p.slowSince = p.sampledAt
	case p.sampledAt.Sub(p.slowSince) >= age: // a stall of either host delays only one flight
		p.retire(now, age)
		p.slow = true
	}
}

// isSlow reports whether a packet sent after p's latest, by another path, has
// beaten it by far.
func (s *pathSet) isSlow(p *path) bool {
	if p.latest <= slowMargin {
		return false
	}
	for i := range s.all {
		if other := &s.all[i]; other.usable && other.sampledAt > p.sampledAt && p.latest > 2*other.latest+slowMargin {
			return true
		}
	}
	return false
}

func (p *path) retire(now rdma.Time, rtt time.Duration) {
	if p.usable && now.Sub(p.changedAt) > pathPardon {
		p.failures = 0
	}
	if p.usable {
		p.changedAt = now
	}
	p.usable, p.retryAt = false, now.Add(max(4*rtt, minPathRetry)<<p.failures)
	p.failures = min(p.failures+1, maxPathRetries)
}

// strike counts against each of a set of paths that it lost packets while others
// delivered later ones.
func (s *pathSet) strike(now rdma.Time, set uint8, rtt time.Duration, counters *Counters) {
	for set != 0 {
		p := s.at(takePath(&set))
		if p.strikes = min(p.strikes+1, maxStrikes); p.usable && p.strikes == maxStrikes {
			counters[PathsLeft]++
			p.retire(now, rtt)
		}
	}
}

// bulkPath returns the next usable path in turn, and probes what is due.
func (x *extended) bulkPath(now rdma.Time, b *batch) uint8 {
	s, count := &x.paths, uint8(len(x.engine.config.SourcePorts))
	if x.size.startProbe(now) {
		b.full = true
	}
	for range count {
		s.turn = (s.turn + 1) % count
		p := s.at(s.turn)
		if p.usable {
			return s.turn
		}
		if now >= p.retryAt {
			p.retire(now, x.recovery.rtt.smoothed)
			s.pingsOwed |= 1 << s.turn
			b.full = true
		}
	}
	return s.current
}

// sizeSearch finds the largest datagram that the path carries, by sending padded
// pings. The route gives only an upper bound: what lies beyond it may drop larger
// packets in silence.
type sizeSearch struct {
	current   int // known to get through
	limit     int // nothing larger does, as far as is known
	routeMax  int
	probing   int // 0 unless a probe is out
	probeOwed bool
	misses    uint8
	largeLost uint8 // times in a row that large packets were lost and none arrived
	restartAt rdma.Time
}

const (
	maxDatagram = 65504
	// ethernetDatagram is the likeliest limit, for IPv6; IPv4 has 20 bytes more.
	ethernetDatagram = 1452
	sizePrecision    = 16
	maxProbeMisses   = 3
	maxLargeLost     = 5
	sizeSearchPeriod = time.Minute
)

func (s *sizeSearch) reset(route *Route) {
	most := min(route.maxDatagram(), maxDatagram) &^ 3
	*s = sizeSearch{current: min(most, safeDatagram), limit: most, routeMax: most}
	if route.isLoopback() {
		s.current = most
	}
}

// within returns the size to use under a window, which should hold several packets.
func (s *sizeSearch) within(window int) int {
	return min(s.current, max(window/2, ethernetDatagram+20)&^3)
}

func (s *sizeSearch) startProbe(now rdma.Time) bool {
	if s.restartAt != 0 && now >= s.restartAt {
		s.limit, s.restartAt = s.routeMax, 0
	}
	switch {
	case s.probing != 0 || s.limit-s.current < sizePrecision:
		return false
	case s.limit == s.routeMax:
		s.probing = s.limit
	case s.current < ethernetDatagram && s.limit >= ethernetDatagram:
		s.probing = ethernetDatagram
	default:
		s.probing = (s.current + s.limit + 4) / 2 &^ 3
	}
	s.probeOwed = true
	return true
}

func (s *sizeSearch) confirm(size int) {
	s.current, s.probing, s.probeOwed, s.misses = max(s.current, min(size, s.routeMax)), 0, false, 0
}

func (s *sizeSearch) noteProbeLost(now rdma.Time) {
	if s.misses++; s.misses >= maxProbeMisses && s.probing != 0 {
		s.limit, s.misses, s.restartAt = s.probing-4, 0, now.Add(sizeSearchPeriod)
	}
	s.probing, s.probeOwed = 0, false
}

func (s *sizeSearch) noteAcked(size int) {
	if size > safeDatagram {
		s.largeLost = 0
	}
}

func (s *sizeSearch) noteLargeLost() {
	if s.largeLost++; s.largeLost >= maxLargeLost {
		s.current, s.largeLost = min(s.current, safeDatagram), 0
	}
}
