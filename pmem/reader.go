package pmem

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"time"
)

// A ReadOnly pool has no lease, so a writer may leave its source behind at any moment.
// Each batch therefore also asks every mirror whether its label has changed, and counts
// only if enough of them say no.

var errRestless = errors.New("the mirrors' labels keep changing; is a writer dialling again and again?")

func (p *Pool) readLocked(calls []*call) {
	err := p.readCurrentLocked(calls)
	for _, k := range calls {
		if err != nil {
			k.err = err
		} else if k.bounds {
			k.head, k.tail, k.err = p.committedLocked()
		}
	}
}

func (p *Pool) readCurrentLocked(calls []*call) error {
	if !p.mirrored {
		p.exchangeLocked(calls)
		return context.Cause(p.ctx)
	}
	var deadline time.Time
	for {
		var verdict error
		if !p.surveyed {
			verdict = p.surveyLocked()
		}
		batch := append(slices.Clip(calls), witnessCall)
		if verdict != nil {
			batch = witnessOnly // labels that were read at different times may only seem to be at odds
		}
		before := len(p.present)
		p.exchangeLocked(batch)
		steady := len(p.present) == before && !slices.ContainsFunc(p.present, func(m *mirror) bool { return m.conn.relabelled })
		p.surveyed = steady && verdict == nil
		switch err := context.Cause(p.ctx); {
		case err != nil:
			return err
		case steady:
			return verdict
		case deadline.IsZero():
			deadline = time.Now().Add(p.config.Timeout)
		case time.Now().After(deadline) && len(p.present) == before:
			return errRestless
		}
		for _, k := range calls {
			k.summed, k.err = false, nil
		}
	}
}

// surveyLocked finds out which mirrors are current now.
func (p *Pool) surveyLocked() error {
	for _, m := range p.present {
		_ = m.conn.getLabel() // a failure ends the session
	}
	if p.dropLostLocked(); p.ctx.Err() != nil {
		return context.Cause(p.ctx)
	}
	err := p.chooseSourceLocked()
	if err == nil {
		err = p.checkWitnessesLocked(p.witnessesLocked())
	}
	if err == nil {
		err = p.checkSourceLocked()
	}
	return err
}

// committedLocked returns the bounds of the records that no recovery will take back,
// from the headers that the last batch loaded. They include every acknowledged record.
//
// The next writer keeps the longest log among the mirrors that it reaches, so a record
// is safe once it is on enough that one of them is among those.
func (p *Pool) committedLocked() (head, tail int64, err error) {
	var current []*mirror
	trusted := int64(math.MaxInt64) // the shortest log that cannot have come from a backup
	for _, m := range p.present {
		if c := m.conn; !m.behind && !c.seemsRolledBack(p.present[0].conn) {
			if current, head = append(current, m), max(head, c.header.head); c.Label.Doubt == doubtNone {
				trusted = min(trusted, c.header.tail)
			}
		}
	}
	need := p.overlapLocked()
	if len(current) < need {
		return 0, 0, p.tooFewLocked(len(current), need, " to tell which records are committed")
	}
	slices.SortFunc(current, func(a, b *mirror) int { return cmp.Compare(b.conn.header.tail, a.conn.header.tail) })
	if tail = current[need-1].conn.header.tail; trusted <= tail {
		tail = trusted
	} else if trusted != math.MaxInt64 {
		return 0, 0, p.tooFewLocked(need-1, need, " with the whole log; the next client that writes will catch up the others")
	}
	if p.present[0].conn.header.tail < tail {
		p.putFirstLocked(current[0])
	}
	return head, max(head, tail), nil // the headers were loaded at different times
}

// welcome lets a reader use a mirror that has returned.
func (p *Pool) welcome(m *mirror, c *conn) error {
	if err := p.checkSize(c); err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	m.conn, m.err, m.behind, p.surveyed = c, nil, true, false
	p.present = append(p.present, m)
	return nil
}

// committedBounds is for a log's reader. With settle set, the bounds are durable too.
func (p *Pool) committedBounds(settle bool) (head, tail int64, err error) {
	k := call{bounds: true, settle: settle}
	err = p.submit(&k)
	return k.head, k.tail, err
}
