package pmem

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/farwire/farwire/verbs"
)

// Waits between tries at an absent mirror double from the first to the last.
const firstRetry, lastRetry = 20 * time.Millisecond, 2 * time.Second

// mirror is one server of a pool. Pool.mu guards it.
type mirror struct {
	address string
	conn    *conn // nil while it is away
	err     error // why it is away
	// behind is set if a reader has found the mirror stale. It is then only a witness.
	behind bool
	// written holds the chunks that have changed since a catch-up last looked. It
	// is nil unless one is under way.
	written map[int64]struct{}
}

// share returns the mirror's part of a batch.
func (m *mirror) share(calls []*call) []*call {
	if m.behind {
		return witnessOnly
	}
	return calls
}

// Mirror describes one server of a pool.
type Mirror struct {
	Addr string
	// Err says why the server is away or out of date. If it is nil, the server is
	// present and the other fields are set.
	Err    error
	Device string // "shm:", "roce:" or "ibv:"
	Method Method // the one in force
	Medium Medium
}

// Mirrors describes the pool's servers, in the order given to Dial.
func (p *Pool) Mirrors() []Mirror {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.dropLostLocked(); p.config.Access == ReadOnly {
		p.readLocked(nil) // to learn which are behind
	}
	all := make([]Mirror, len(p.mirrors))
	for i, m := range p.mirrors {
		if all[i] = (Mirror{Addr: m.address, Err: m.err}); m.conn != nil && m.behind {
			all[i].Err = about(m.address, errBehind)
		} else if m.conn != nil {
			all[i].Device, all[i].Method, all[i].Medium = m.conn.scheme+":", m.conn.method, m.conn.Medium
		}
	}
	return all
}

// assemble reaches the mirrors, and makes them alike. Nothing else runs yet.
func (p *Pool) assemble(ctx context.Context) error {
	var dials sync.WaitGroup
	for _, m := range p.mirrors {
		dials.Go(func() { m.conn, m.err = p.dial(ctx, m.address, false) })
	}
	dials.Wait()
	for _, m := range p.mirrors {
		if m.err == nil {
			p.present = append(p.present, m)
		} else if len(p.mirrors) == 1 || errors.Is(m.err, verbs.ErrInvalid) {
			return m.err
		}
	}
	p.floor = p.config.MinMirrors
	if err := p.shortfallLocked(); err != nil {
		return err
	}
	first := p.present[0].conn
	p.size, p.mirrored = first.Size, len(p.mirrors) > 1 || !first.Label.isBlank() || len(first.Label.Unused) > 0
	for _, m := range p.present {
		if err := p.checkSize(m.conn); err != nil {
			return err
		}
	}
	if len(p.mirrors) > 1 && p.size >= logFields {
		p.exchangeLocked([]*call{{bounds: true}}) // for the choice of a source
	}
	if p.config.Access != ReadOnly {
		return p.level()
	}
	if err := p.readCurrentLocked(nil); err != nil {
		return err
	}
	return p.checkWitnessesLocked(max(p.floor, p.dialQuorumLocked()))
}

// level catches up every mirror with the newest, and begins the writer's first epoch.
func (p *Pool) level() error {
	err := context.Cause(p.ctx)
	if err == nil {
		err = p.chooseSourceLocked()
	}
	if err != nil || len(p.mirrors) == 1 {
		return err
	}
	p.floor = max(p.floor, p.dialQuorumLocked())
	if err := p.checkWitnessesLocked(p.floor); err != nil {
		return err
	}
	if err := p.checkSourceLocked(); err != nil {
		return err
	}
	for _, m := range p.mirrors {
		m.behind = false
	}
	for _, m := range p.present[1:] {
		job := catchUp{target: m.conn, source: p.present[0].conn.run, label: p.label}
		if err := job.copyAll(); err != nil {
			return err
		}
	}
	// What the mirrors now agree on may have been only in their caches.
	p.exchangeLocked([]*call{{persist: extent{0, p.size}}})
	p.beginEpochLocked()
	err = p.shortfallLocked()
	p.floor = p.config.MinMirrors
	return err
}

// dropLostLocked lets go of the mirrors whose sessions have ended.
func (p *Pool) dropLostLocked() {
	p.present = slices.DeleteFunc(p.present, func(m *mirror) bool {
		cause := context.Cause(m.conn.ctx)
		if cause == nil {
			return false
		}
		m.conn.close()
		m.conn, m.err, p.surveyed = nil, about(m.address, cause), false
		if errors.Is(cause, ErrRecalled) {
			p.fail(m.err)
		} else if len(p.mirrors) > 1 && p.ctx.Err() == nil {
			p.logger.Warn("a mirror is away", "error", m.err)
		}
		return true
	})
	if len(p.present) == 0 {
		p.fail(p.absencesLocked())
	}
}

func (p *Pool) absencesLocked() error {
	var errs []error
	for _, m := range p.mirrors {
		if errs = append(errs, m.err); m.conn != nil && m.behind {
			errs = append(errs, about(m.address, errBehind))
		}
	}
	return errors.Join(errs...)
}

// shortfallLocked says why the pool cannot take writes, if it cannot.
func (p *Pool) shortfallLocked() error {
	if err := context.Cause(p.ctx); err != nil || len(p.present) >= p.floor {
		return err
	}
	return p.tooFewLocked(len(p.present), p.floor, "")
}

// tend brings a mirror back whenever it is lost, until the pool ends.
func (p *Pool) tend(m *mirror, c *conn) {
	for wait := firstRetry; ; wait = min(2*wait, lastRetry) {
		if c != nil {
			<-c.ctx.Done()
			p.mu.Lock()
			p.dropLostLocked()
			p.mu.Unlock()
			wait = firstRetry
		}
		select {
		case <-p.ctx.Done():
			return
		case <-time.After(wait):
		}
		c = p.bringBack(m)
	}
}

// bringBack returns nil if the mirror is still away.
func (p *Pool) bringBack(m *mirror) *conn {
	admit := p.rejoin
	if p.config.Access == ReadOnly {
		admit = p.welcome
	}
	c, err := p.dial(p.ctx, m.address, true)
	if err == nil {
		if err = admit(m, c); err == nil {
			p.logger.Info("a mirror is back", "address", m.address)
			return c
		}
		c.close()
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	m.err, m.written = err, nil
	return nil
}
