package pmem

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"slices"

	"github.com/farwire/farwire/internal/rdma"
)

// This file chooses among mirrors that their epochs call current. They differ only in writes
// that were never acknowledged, unless one has been rolled back or overwritten. So any
// choice is right after a mere crash, and each rule is there to pass over such a mirror.

// compareSources orders them, best first.
func compareSources(a, b *conn) int {
	x, y := a.Label, b.Label
	if x.Doubt == doubtChanged || y.Doubt == doubtChanged {
		return cmp.Compare(x.Doubt, y.Doubt)
	}
	if a.header.magic == b.header.magic && a.logTail() != b.logTail() {
		return cmp.Compare(b.logTail(), a.logTail()) // a reader may have been given the last records
	}
	return cmp.Or(
		cmp.Compare(y.Progress, x.Progress),
		trueFirst(!x.overdue(), !y.overdue()),
		trueFirst(x.Ended, y.Ended),
		cmp.Compare(x.Doubt, y.Doubt),
		cmp.Compare(x.Late, y.Late), // whatever overwrote a file came after the servers' last writes
	)
}

func trueFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	}
	return 1
}

// checkSourceLocked tests the labels' choice against the mirrors' bytes. It takes the word
// of a file that was changed behind its server's back only if no other mirror says otherwise.
func (p *Pool) checkSourceLocked() error {
	if winner, err := elect(p.votersLocked()); err != nil {
		return err
	} else if winner != nil {
		p.putFirstLocked(winner)
		return nil
	}
	source := p.present[0].conn
	// A crash amid the first write after a pause leaves every mirror overdue, and none ahead.
	matched := slices.ContainsFunc(p.present[1:], func(m *mirror) bool {
		l := m.conn.Label
		return !m.behind && l.Progress >= source.Label.Progress && (l.overdue() || m.conn.logTail() >= source.logTail())
	})
	if source.Label.Doubt != doubtChanged && (!source.Label.overdue() || matched) {
		return nil
	}
	for _, m := range p.present[1:] {
		if m.conn.Label.isBlank() {
			continue
		}
		job := catchUp{target: m.conn, source: source.run}
		if err := job.compare(job.allChunks(), func([]difference) error {
			return about(source.address, rdma.Errorf(ErrDiverged, "its label says that it is the newest, but another program seems to have written or replaced its file, "+
				"and %s has other data; remove the files of those to be overwritten", m.address))
		}); err != nil {
			return err
		}
	}
	return nil
}

// votersLocked returns the source and the mirrors that could take its place, best first.
// It returns none if they are too few to outvote one, or no server of theirs has crashed.
func (p *Pool) votersLocked() []*mirror {
	source := p.present[0].conn
	voters := slices.DeleteFunc(slices.Clone(p.present), func(m *mirror) bool {
		l := m.conn.Label
		return m.behind || l.isBlank() || l.Doubt == doubtChanged || m.conn.logTail() != source.logTail() ||
			l.Progress < source.Label.Progress && !source.Label.overdue()
	})
	if len(voters) < 3 || !slices.ContainsFunc(voters, func(m *mirror) bool { return m.conn.Label.Doubt != doubtNone }) {
		return nil
	}
	slices.SortStableFunc(voters, func(a, b *mirror) int { return compareSources(a.conn, b.conn) })
	return voters
}

// elect returns the first voter that is with the majority in every chunk, if there is one.
func elect(voters []*mirror) (*mirror, error) {
	if len(voters) == 0 {
		return nil, nil
	}
	standing, job := slices.Clone(voters), catchUp{target: voters[0].conn}
	for offsets := range job.allChunks() {
		hashes := map[*mirror][]*call{}
		for _, m := range voters {
			hashes[m] = job.hashCalls(offsets)
			m.conn.begin(hashes[m], true)
		}
		var failure error
		for _, m := range voters {
			if err := m.conn.finish(hashes[m], true); err != nil {
				failure = errors.Join(failure, about(m.address, err))
			}
		}
		for i := range offsets {
			votes := map[[sha256.Size]byte]int{}
			for _, m := range voters {
				votes[hashes[m][i].sum]++
			}
			standing = slices.DeleteFunc(standing, func(m *mirror) bool { return votes[hashes[m][i].sum] <= len(voters)/2 })
		}
		if failure != nil || len(standing) == 0 {
			return nil, failure
		}
	}
	return standing[0], nil
}

// seemsRolledBack reports whether a mirror that no writer holds has both less progress
// and a shorter log than the source, which may then have records that were acknowledged.
func (c *conn) seemsRolledBack(source *conn) bool {
	return (c.Label.Doubt != doubtNone || c.Label.Ended) && c.Label.Progress < source.Label.Progress && c.logTail() < source.logTail()
}
