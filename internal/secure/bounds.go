package secure

import (
	"container/list"
	"net/netip"
	"time"

	"github.com/farwire/farwire/internal/rdma"
)

// roster bounds a set of sessions by idle time, by number, and by number for
// each peer. The least recently used one makes way for a new one.
type roster struct {
	lifetime       time.Duration
	perPeer, total int

	all   list.List // of *seat, oldest first
	peers map[netip.Addr]*list.List
}

// seat is a session's place in a roster.
type seat struct {
	peer           netip.Addr
	used           rdma.Time
	ofPeer         *list.List
	inAll, inPeers *list.Element
	end            func() // called when the roster removes it
}

// add seats a session, and reports whether that ended another.
func (r *roster) add(now rdma.Time, s *seat, peer netip.Addr, end func()) (evicted bool) {
	if own := r.peers[peer]; own != nil && own.Len() == r.perPeer {
		r.endOldest(own)
		evicted = true
	} else if r.all.Len() == r.total {
		r.endOldest(&r.all)
		evicted = true
	}
	if r.peers == nil {
		r.peers = map[netip.Addr]*list.List{}
	}
	if r.peers[peer] == nil {
		r.peers[peer] = list.New()
	}
	*s = seat{peer: peer, used: now, ofPeer: r.peers[peer], end: end}
	s.inAll, s.inPeers = r.all.PushBack(s), s.ofPeer.PushBack(s)
	return evicted
}

func (r *roster) touch(now rdma.Time, s *seat) {
	s.used = now
	r.all.MoveToBack(s.inAll)
	s.ofPeer.MoveToBack(s.inPeers)
}

func (r *roster) remove(s *seat) {
	r.all.Remove(s.inAll)
	if s.ofPeer.Remove(s.inPeers); s.ofPeer.Len() == 0 {
		delete(r.peers, s.peer)
	}
}

func (r *roster) endOldest(among *list.List) {
	s := among.Front().Value.(*seat)
	r.remove(s)
	s.end()
}

func (r *roster) deadline() rdma.Time {
	if r.all.Len() == 0 {
		return rdma.Never
	}
	return r.all.Front().Value.(*seat).used.Add(r.lifetime)
}

func (r *roster) expire(now rdma.Time) {
	for r.all.Len() > 0 && r.deadline() <= now {
		r.endOldest(&r.all)
	}
}

const (
	// rateInterval and rateBurst hold a kind of work to 2,000 times a second.
	rateInterval = 500 * time.Microsecond
	rateBurst    = 512
)

// rateLimit is a token bucket, kept as the time at which it will be full.
type rateLimit struct{ full rdma.Time }

func (l *rateLimit) allow(now rdma.Time) bool {
	full := max(l.full, now).Add(rateInterval)
	if full.Sub(now) > rateBurst*rateInterval {
		return false
	}
	l.full = full
	return true
}

const replayWindowSize = 1024

// replayWindow remembers which of the latest packet numbers have been seen.
type replayWindow struct {
	next uint64 // one past the highest
	seen [replayWindowSize / 64]uint64
}

func (w *replayWindow) bit(number uint64) (word *uint64, mask uint64) {
	return &w.seen[number%replayWindowSize/64], 1 << (number % 64)
}

func (w *replayWindow) fresh(number uint64) bool {
	word, mask := w.bit(number)
	return number >= w.next || (w.next-number <= replayWindowSize && *word&mask == 0)
}

// record notes a fresh number, once its packet has been authenticated.
func (w *replayWindow) record(number uint64) {
	for n := w.next; n < min(number, w.next+replayWindowSize); n++ {
		word, mask := w.bit(n)
		*word &^= mask
	}
	w.next = max(w.next, number+1)
	word, mask := w.bit(number)
	*word |= mask
}
