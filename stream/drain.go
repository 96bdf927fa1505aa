package stream

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/farwire/farwire/stream/internal/streamproto"
)

// streams holds every stream of the process that has not ended.
var streams = registry{conns: map[*Conn]struct{}{}, accepted: map[streamproto.ID]*Conn{}}

type registry struct {
	mu       sync.Mutex
	conns    map[*Conn]struct{}
	accepted map[streamproto.ID]*Conn
	drained  atomic.Bool
}

func (r *registry) add(c *Conn) (drained bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.conns[c] = struct{}{}; !c.terms.Dialer {
		r.accepted[c.terms.ID] = c
	}
	return r.drained.Load()
}

func (r *registry) remove(c *Conn) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if delete(r.conns, c); !c.terms.Dialer {
		delete(r.accepted, c.terms.ID)
	}
}

func (r *registry) find(id streamproto.ID) *Conn {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.accepted[id]
}

func (r *registry) findTerms(id streamproto.ID) *streamproto.Terms {
	if c := r.find(id); c != nil {
		return &c.terms
	}
	return nil
}

func (r *registry) setDrained(drained bool) {
	r.mu.Lock()
	r.drained.Store(drained)
	conns := slices.Collect(maps.Keys(r.conns))
	r.mu.Unlock()
	for _, c := range conns {
		c.do(func() { c.session.SetDrained(r.drained.Load()) })
	}
}

// Drain moves every stream of this process to TCP, and keeps new ones there, so
// that a NIC or its driver can be serviced. It returns when this package has
// closed all its devices, or ctx ends; either way the process stays drained until
// [Resume]. Streams with [Config.NoFallback] wait, as for any lost path.
func Drain(ctx context.Context) error {
	streams.setDrained(true)
	return devices.closeAll(ctx)
}

// Resume undoes [Drain]. Streams return to RDMA at random moments within a second.
func Resume() { streams.setDrained(false) }
