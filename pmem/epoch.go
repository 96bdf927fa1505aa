package pmem

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/farwire/farwire/internal/rdma"
)

// This file decides which mirrors are current, and how many it takes to be sure.
// Any two sets that matter share a mirror, so no safety rests on clocks.

func (p *Pool) majority() int { return len(p.mirrors)/2 + 1 }

// witnessesLocked is how many mirrors include one of any later epoch. A writer's first
// epoch goes to a majority, and its later ones to its quorum.
func (p *Pool) witnessesLocked() int {
	fewest := p.majority()
	if p.label.Named == len(p.mirrors) && p.label.Quorum > 0 {
		fewest = min(fewest, p.label.Quorum)
	}
	return len(p.mirrors) - fewest + 1
}

// dialQuorumLocked is how many mirrors any Dial must reach.
func (p *Pool) dialQuorumLocked() int { return max(p.majority(), p.witnessesLocked()) }

// overlapLocked is how many mirrors include one that the next Dial will reach.
func (p *Pool) overlapLocked() int { return len(p.mirrors) - p.dialQuorumLocked() + 1 }

func (p *Pool) tooFewLocked(have, need int, why string) error {
	return fmt.Errorf("%w (%d, and %d are needed%s): %w", ErrMirrorAway, have, need, why, p.absencesLocked())
}

// checkWitnessesLocked fails if the absent mirrors could have writes that those present lack.
func (p *Pool) checkWitnessesLocked(need int) error {
	have := 0
	for _, m := range p.present {
		if m.conn.Label.vouches() {
			have++
		}
	}
	if have >= need || len(p.present) == len(p.mirrors) {
		return nil
	}
	return p.tooFewLocked(have, need, " to be sure of the newest data; a blank or restored one does not count; if the others are lost for good, name only those that are left")
}

// chooseSourceLocked puts first a mirror that has all that the others have, and
// takes the newest label.
func (p *Pool) chooseSourceLocked() error {
	var candidates []*mirror
	for _, m := range p.present {
		l := m.conn.Label
		if !l.Partial && !slices.ContainsFunc(p.present, func(other *mirror) bool { return !l.covers(other.conn.Label) }) {
			candidates = append(candidates, m)
		}
	}
	switch partial := slices.ContainsFunc(p.present, func(m *mirror) bool { return m.conn.Label.Partial }); {
	case len(candidates) > 0:
	case partial && len(p.present) < len(p.mirrors):
		return p.tooFewLocked(len(p.present), len(p.present)+1, ", as a catch-up was cut short and its source is away")
	default:
		return rdma.Errorf(ErrDiverged, "no mirror that is present has all that the others have: they were written apart, or a catch-up was cut short; "+
			"bring back the newest, or remove the files of those to be overwritten")
	}
	p.label = slices.MaxFunc(candidates, func(a, b *mirror) int { return cmp.Compare(a.conn.Label.epoch().Number, b.conn.Label.epoch().Number) }).conn.Label
	p.label.Ended, p.label.Late = false, 0
	for _, m := range candidates {
		p.label.Progress = max(p.label.Progress, m.conn.Label.Progress)
	}
	source := candidates[0]
	if !p.label.isBlank() {
		source = slices.MinFunc(candidates, func(a, b *mirror) int { return compareSources(a.conn, b.conn) })
	}
	p.putFirstLocked(source)
	for _, m := range p.present {
		m.behind = !slices.Contains(candidates, m) || m.conn.Label.Doubt == doubtChanged && source.conn.Label.Doubt != doubtChanged
	}
	return nil
}

func (p *Pool) putFirstLocked(m *mirror) {
	at := slices.Index(p.present, m)
	p.present[0], p.present[at] = m, p.present[0]
}

func (p *Pool) checkSize(c *conn) error {
	if c.Size != p.size {
		return about(c.address, invalid("its file has %d bytes, and the pool has %d; mirrors need the same size", c.Size, p.size))
	}
	return nil
}

// checkKin refuses a mirror that returns with writes of another client.
func (p *Pool) checkKin(c *conn, current label) error {
	switch {
	case current.covers(c.Label):
		return p.checkSize(c)
	case c.Label.covers(current):
		err := about(c.address, rdma.Errorf(ErrRecalled, "%v: another client has written this mirror meanwhile", ErrRecalled))
		p.fail(err)
		return err
	}
	return about(c.address, rdma.Errorf(ErrDiverged, "it was written apart from this pool; remove its file to have it rebuilt"))
}

// beginEpochLocked marks the absent mirrors as stale, by relabelling those present.
// With too few to acknowledge a write, there is no need.
//
// The epoch is first proposed to all. Should this client die having begun it on only
// some, the others then know that they have missed nothing, and that its number is taken.
func (p *Pool) beginEpochLocked() {
	for p.members = 0; p.members == 0 && p.shortfallLocked() == nil; {
		fork := p.label.Named != len(p.mirrors)
		for _, m := range p.present {
			p.label = p.label.withUnused(m.conn.Label.Unused...)
			fork = fork || m.conn.branch != p.label.epoch().Branch
		}
		next := p.label.next(fork, len(p.mirrors), p.config.MinMirrors)
		if len(p.mirrors) > 1 && !p.relabelLocked(func(c *conn) label { return p.caughtUpLocked(c).withUnused(next.epoch()) }) {
			p.label = p.label.withUnused(next.epoch())
			continue
		}
		if p.label = next; p.relabelLocked(func(*conn) label { return next }) {
			p.members = len(p.present)
		}
		for _, m := range p.present {
			m.conn.branch = next.branch()
		}
	}
}

// caughtUpLocked returns the label of a mirror that has all that the pool has, and is
// yet to begin an epoch. Only that can make it a member of the branch.
func (p *Pool) caughtUpLocked(c *conn) label {
	l := p.label.withUnused(c.Label.Unused...)
	if l.Doubt = doubtNone; c.branch != l.epoch().Branch {
		l.Doubt = doubtCopied
	}
	return l
}

// relabelLocked reports whether every mirror is still present.
func (p *Pool) relabelLocked(labelFor func(*conn) label) bool {
	var saves sync.WaitGroup
	for _, m := range p.present {
		saves.Go(func() { _ = m.conn.setLabel(labelFor(m.conn)) }) // a failure ends the session
	}
	saves.Wait()
	before := len(p.present)
	p.dropLostLocked()
	return len(p.present) == before
}

var errBehind = errors.New("it has missed writes; the next client that writes will catch it up")
