package stream

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/farwire/farwire/internal/estats"
	"github.com/farwire/farwire/internal/estats/local"
	"github.com/farwire/farwire/internal/host/env"
)

// published shows the process's streams to "farwire stat". Its lock comes after a Conn's.
var published = publisher{open: map[*Conn]struct{}{}}

type publisher struct {
	mu       sync.Mutex
	open     map[*Conn]struct{}
	ended    streamCounts
	withdraw func()      // nil while nothing is published
	linger   *time.Timer // runs while no stream is open
}

// publishLinger spares a program that makes one short stream after another a socket for each.
const publishLinger = time.Second

// The names are part of the public interface.
var countNames = [...]string{
	"bytes_sent", "bytes_received", "bytes_resent", "bytes_by_tcp", "credit_stalls", "damaged", "failovers", "returns",
}

type streamCounts [len(countNames)]uint64

// addLocked needs c's lock.
func (s *streamCounts) addLocked(c *Conn) {
	n := &c.session.Counters
	for i, count := range (streamCounts{
		n.BytesSent, n.BytesReceived, n.BytesResent, n.BytesByTCP, n.CreditStalls, n.Damaged, n.Failovers, n.Returns,
	}) {
		s[i] += count
	}
}

func (s *streamCounts) byName() map[string]uint64 {
	counters := make(map[string]uint64, len(s))
	for i, n := range s {
		counters[countNames[i]] = n
	}
	return counters
}

func (p *publisher) begin(c *Conn) {
	if !env.Stats() {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.open[c] = struct{}{}; p.withdraw == nil {
		p.withdraw, _ = local.Publish(local.Source{Report: p.report}) // streams work unseen too
	}
}

// end needs c's lock.
func (p *publisher) end(c *Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if _, ok := p.open[c]; !ok {
		return
	}
	p.ended.addLocked(c)
	delete(p.open, c)
	switch {
	case len(p.open) > 0:
	case p.linger == nil:
		p.linger = time.AfterFunc(publishLinger, p.withdrawIfIdle)
	default:
		p.linger.Reset(publishLinger)
	}
}

func (p *publisher) withdrawIfIdle() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.open) == 0 && p.withdraw != nil {
		p.withdraw()
		p.withdraw = nil
	}
}

func (p *publisher) report(process *estats.Process, _ int) {
	p.mu.Lock()
	total, conns := p.ended, slices.Collect(maps.Keys(p.open))
	p.mu.Unlock()
	for _, c := range conns {
		var own streamCounts
		c.mu.Lock()
		own.addLocked(c)
		total.addLocked(c)
		c.mu.Unlock()
		if len(process.Streams) == estats.MaxListed {
			continue
		}
		stats := c.Stats()
		s := estats.Stream{Local: c.LocalAddr().String(), Remote: c.RemoteAddr().String(), Path: stats.Path, Counters: own.byName()}
		if stats.PathErr != nil {
			s.PathError = stats.PathErr.Error()
		}
		process.Streams = append(process.Streams, s)
	}
	slices.SortFunc(process.Streams, func(a, b estats.Stream) int {
		return cmp.Or(strings.Compare(a.Local, b.Local), strings.Compare(a.Remote, b.Remote))
	})
	process.StreamCounters = total.byName()
}
