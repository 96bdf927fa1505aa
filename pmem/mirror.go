package pmem

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/verbs"
)

// Waits between tries at an absent mirror double from the first to the last.
const firstRetry, lastRetry = 20 * time.Millisecond, 2 * time.Second

// mirror is one server of a pool. Pool.mu guards it.
type mirror struct {
	address string
	conn    *conn // nil while it is away
	err     error // why it is away
	// written holds the chunks that have changed since a catch-up last looked. It
	// is nil unless one is under way.
	written map[int64]struct{}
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
	p.dropLostLocked()
	all := make([]Mirror, len(p.mirrors))
	for i, m := range p.mirrors {
		if all[i] = (Mirror{Addr: m.address, Err: m.err}); m.conn != nil {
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
	if err := p.shortfallLocked(); err != nil {
		return err
	}
	if err := p.chooseSource(); err != nil {
		return err
	}
	if p.config.Access != ReadOnly {
		return p.level()
	}
	for _, m := range p.present {
		if !m.conn.Label.equal(p.label) {
			m.conn.end(errors.New("it has missed writes; the next client that writes will catch it up"))
		}
	}
	p.dropLostLocked()
	return context.Cause(p.ctx)
}

// chooseSource puts first a mirror that has all that the others have.
func (p *Pool) chooseSource() error {
	at := slices.IndexFunc(p.present, func(m *mirror) bool {
		l := m.conn.Label
		return !l.Partial && !slices.ContainsFunc(p.present, func(other *mirror) bool { return !l.covers(other.conn.Label) })
	})
	if at < 0 {
		return rdma.Errorf(ErrDiverged, "no mirror that is present has all that the others have: they were written apart, or a catch-up was cut short; "+
			"bring back the newest, or remove the files of those to be overwritten")
	}
	p.present[0], p.present[at] = p.present[at], p.present[0]
	p.size, p.label = p.present[0].conn.Size, p.present[0].conn.Label
	// A blank mirror may stand in for a lost disk, and cannot vouch for what that held.
	members := 0
	for _, m := range p.present {
		members += min(len(m.conn.Label.Epochs), 1)
	}
	if members < p.config.MinMirrors && len(p.present) < len(p.mirrors) {
		return fmt.Errorf("%w (%d, and %d are needed; a blank one does not count): %w", ErrMirrorAway, members, p.config.MinMirrors, p.absencesLocked())
	}
	for _, m := range p.present[1:] {
		if err := p.checkKin(m.conn, p.label); err != nil {
			return err
		}
	}
	return nil
}

func (p *Pool) checkKin(c *conn, current label) error {
	switch {
	case c.Size != p.size:
		return about(c.address, invalid("its file has %d bytes, and the pool has %d; mirrors need the same size", c.Size, p.size))
	case !current.covers(c.Label):
		return about(c.address, rdma.Errorf(ErrDiverged, "it was written apart from this pool; remove its file to have it rebuilt"))
	}
	return nil
}

// level catches up every mirror with the first.
func (p *Pool) level() error {
	if len(p.mirrors) == 1 {
		return nil
	}
	source, settled := p.present[0].conn, len(p.label.Epochs) > 0
	for _, m := range p.present[1:] {
		job := catchUp{target: m.conn, source: source.run, label: p.label}
		if err := job.copyAll(); err != nil {
			return err
		}
		settled = settled && m.conn.Label.equal(p.label)
	}
	// What the mirrors now agree on may have been only in their caches.
	if p.exchangeLocked([]*call{{persist: extent{0, p.size}}}); !settled {
		p.beginEpochLocked()
	}
	return p.shortfallLocked()
}

// dropLostLocked lets go of the mirrors whose sessions have ended.
func (p *Pool) dropLostLocked() {
	p.present = slices.DeleteFunc(p.present, func(m *mirror) bool {
		cause := context.Cause(m.conn.ctx)
		if cause == nil {
			return false
		}
		m.conn.close()
		m.conn, m.err = nil, about(m.address, cause)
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
		errs = append(errs, m.err)
	}
	return errors.Join(errs...)
}

// shortfallLocked says why the pool cannot take writes, if it cannot.
func (p *Pool) shortfallLocked() error {
	if err := context.Cause(p.ctx); err != nil || len(p.present) >= p.config.MinMirrors {
		return err
	}
	return fmt.Errorf("%w (%d, and %d are needed): %w", ErrMirrorAway, len(p.present), p.config.MinMirrors, p.absencesLocked())
}

// beginEpochLocked marks the absent mirrors as stale, by relabelling those present.
// With too few to acknowledge a write, there is no need.
func (p *Pool) beginEpochLocked() {
	for p.shortfallLocked() == nil {
		p.label = p.label.next(len(p.present))
		for _, m := range p.present {
			_ = m.conn.setLabel(p.label) // a failure ends the session
		}
		if p.dropLostLocked(); len(p.present) == p.label.Mirrors {
			return
		}
	}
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
		if p.config.Access == ReadOnly {
			return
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
	c, err := p.dial(p.ctx, m.address, true)
	if err == nil {
		if err = p.rejoin(m, c); err == nil {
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
