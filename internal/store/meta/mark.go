package meta

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/farwire/farwire/internal/store/slot"
)

// maxRuns bounds a mark, and so how many restarts back a directory is recognised.
const maxRuns = 16

// ErrForgotten means that a directory is too old to be placed in the history.
var ErrForgotten = fmt.Errorf("it is a copy from over %d restarts ago; move it away, and give the node an empty directory", maxRuns)

// Run is one life of a node's process.
type Run struct {
	Started  int64  `json:"started"` // in nanoseconds since 1970
	CheckIns uint64 `json:"check_ins"`
}

// Mark is how far a disk has followed the cluster's history. Only its node
// advances it, and only from where the disk really is. So nothing that is done
// to an etcd which has gone back can make it pass for current.
type Mark struct {
	Runs    []Run  `json:"runs,omitzero"`
	Counter uint64 `json:"counter"` // the disk has been given no later extent
	// Excused is the era of a recovery that did not go by this disk.
	Excused uint64 `json:"excused,omitzero"`

	revision int64
}

// Position is where a disk itself says that it is. It is zero for a new one.
type Position struct {
	Era    uint64
	Run    Run
	Newest slot.ExtentID // of the extents in which it holds anything
}

// Position returns that of the disk which stored this state.
func (s *State) Position(disk slot.DiskID) Position {
	p := Position{Era: s.Cluster.Era}
	if runs := s.Marks[disk].Runs; len(runs) > 0 {
		p.Run = runs[len(runs)-1]
	}
	return p
}

// Horizon returns the last ID that the disk can have been given in this history.
func (s *State) Horizon(disk slot.DiskID) slot.ExtentID { return s.Marks[disk].horizon(s.Cluster) }

func (m Mark) horizon(c Cluster) slot.ExtentID { return slot.ExtentID(max(m.Counter, c.Upgraded)) }

// Includes reports whether all that the disk has seen is part of this state's history.
func (s *State) Includes(disk slot.DiskID, p Position) bool {
	return s.Marks[disk].admit(s.Cluster, p) == nil
}

func (m Mark) find(r Run) int {
	return slices.IndexFunc(m.Runs, func(other Run) bool { return other.Started == r.Started })
}

func (m Mark) admit(c Cluster, p Position) error {
	switch i := m.find(p.Run); {
	case p.Newest > m.horizon(c):
		return &behindError{fmt.Sprintf("holds extent %d, which etcd has not given it", p.Newest)}
	case p.Run == Run{}, p.Era < m.Excused, i >= 0 && m.Runs[i].CheckIns >= p.Run.CheckIns:
		return nil
	case i < 0 && len(m.Runs) == maxRuns && p.Run.Started < m.Runs[1].Started:
		return ErrForgotten
	}
	return &behindError{"has seen changes that etcd lacks"}
}

// begin adds a run. It keeps the one that the disk is at, in case the node dies
// before it has stored the new one.
func (m *Mark) begin(from Run) {
	started := time.Now().UnixNano()
	if len(m.Runs) > 0 {
		started = max(started, m.Runs[len(m.Runs)-1].Started+1)
	}
	if len(m.Runs) >= maxRuns {
		oldest := 0
		if m.find(from) == 0 {
			oldest = 1
		}
		m.Runs = slices.Delete(m.Runs, oldest, oldest+1)
	}
	m.Runs = append(m.Runs, Run{Started: started})
}

// CheckIn advances a disk's mark from its position, and halts the cluster if
// etcd is behind that. The first of a process must not resume. It returns the
// new position and its revision, which the copy has then reached.
func (db *DB) CheckIn(ctx context.Context, disk slot.DiskID, from Position, resume bool) (Position, int64, error) {
	var cluster Cluster
	var name string
	db.View(func(s *State) { cluster, name = s.Cluster, s.DiskName(disk) })
	to := Position{Era: cluster.Era}
	err := db.update(ctx, func(t *tx) error {
		var m Mark
		t.get(key(marks, disk), &m)
		if err := m.admit(cluster, from); err != nil {
			return err
		}
		if !resume || len(m.Runs) == 0 || m.find(from.Run) != len(m.Runs)-1 {
			m.begin(from.Run)
		}
		m.Runs[len(m.Runs)-1].CheckIns++
		to.Run = m.Runs[len(m.Runs)-1]
		t.get(counterKey, &m.Counter)
		delete(t.seen, counterKey) // that it rises meanwhile does no harm
		t.put(key(marks, disk), m)
		return nil
	})
	if behind, ok := errors.AsType[*behindError](err); ok && db.Err() == nil {
		err = db.halt(ctx, "node "+name+" "+behind.cause)
	}
	if err != nil {
		return from, 0, err
	}
	var revision int64
	// Revisions alone would not tell this etcd from one that the copy came from.
	err = db.awaitBriefly(ctx, func(s *State) bool {
		revision = s.Marks[disk].revision
		return s.Includes(disk, to)
	})
	if err != nil {
		return from, 0, err
	}
	return to, revision, nil
}

// Witnesses lists the disks whose word on the history counts. An extent is
// written only when half of them have stored its record, and a volume attached
// only when over half have vouched for etcd, so one of those knows of any write.
func (s *State) Witnesses() (ids []slot.DiskID) {
	// Of the disks that a stopped node has had, only the last can come back.
	stopped := map[string]slot.DiskID{}
	for id, d := range s.Disks {
		switch other := stopped[d.Name]; {
		case d.Failure != "":
		case s.Live[id]:
			ids = append(ids, id)
		case d.Draining || s.Replaced(id):
		case cmp.Or(cmp.Compare(s.Position(id).Run.Started, s.Position(other).Run.Started), cmp.Compare(id, other)) > 0:
			stopped[d.Name] = id
		}
	}
	ids = slices.AppendSeq(ids, maps.Values(stopped))
	slices.Sort(ids)
	return ids
}

// Vouched returns the last revision after which over half of the witnesses have
// checked in. Up to there, this etcd is known to hold the cluster's own history.
func (s *State) Vouched() int64 {
	var revisions []int64
	for _, id := range s.Witnesses() {
		if m := s.Marks[id]; len(m.Runs) > 0 {
			revisions = append(revisions, m.revision)
		} else {
			revisions = append(revisions, 0)
		}
	}
	if len(revisions) == 0 {
		return 0
	}
	slices.Sort(revisions)
	return revisions[(len(revisions)-1)/2]
}
