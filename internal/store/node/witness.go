package node

import (
	"context"
	"encoding/json"
	"sync/atomic"
	"time"

	"github.com/farwire/farwire/internal/store/disk"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/wait"
)

// storeEvery paces the storing of changes that nobody waits for.
const storeEvery = time.Second

// witness ties the disk to the cluster's history. The node makes, cuts or
// deletes a file only on the word of a revision that it has witnessed: etcd
// has advanced the disk's mark after it, and the disk has stored the catalog.
// So the newest catalog always fits the disks, and an etcd that has lost the
// revision has lost the mark.
type witness struct {
	node     *Node
	begun    atomic.Int64 // how many rounds
	revision atomic.Int64 // the last one witnessed

	turn     wait.Places // a lock on the rest
	finished int64       // the last round that succeeded
	position meta.Position
	resumes  bool
	journal  *disk.Journal
	stored   meta.Catalog
}

// now witnesses every change made before the call. Callers share a round.
func (w *witness) now(ctx context.Context) error {
	tooEarly := w.begun.Load()
	if err := w.turn.Take(ctx); err != nil {
		return err
	}
	defer w.turn.Leave()
	if w.finished > tooEarly {
		return nil
	}
	round, db := w.begun.Add(1), w.node.DB
	position, revision, err := db.CheckIn(ctx, w.node.ID(), w.position, w.resumes)
	if err != nil {
		return err
	}
	w.position, w.resumes = position, true
	catalog, err := db.Catalog()
	if err == nil {
		err = w.journal.Add(encode(catalog.Since(w.stored)), func() []byte { return encode(catalog) })
	}
	if err != nil {
		return err
	}
	w.stored, w.finished = catalog, round
	w.revision.Store(revision)
	return nil
}

// encode cannot fail, as the records have been decoded once.
func encode(c meta.Catalog) []byte {
	text, _ := json.Marshal(c)
	return text
}

// upTo witnesses a revision that the node's copy of the metadata has reached.
func (w *witness) upTo(ctx context.Context, revision int64) error {
	if revision <= w.revision.Load() {
		return nil
	}
	return w.now(ctx)
}

// shown witnesses all that the copy has shown so far.
func (w *witness) shown(ctx context.Context) error {
	var recorded int64
	w.node.DB.View(func(s *meta.State) { recorded = s.Recorded })
	return w.upTo(ctx, recorded)
}

// pass keeps the catalog fresh.
func (w *witness) pass(ctx context.Context) (time.Duration, error) {
	before := w.begun.Load()
	if w.node.disk.Err() != nil {
		return 0, nil
	}
	err := w.shown(ctx)
	if w.begun.Load() != before {
		wait.For(ctx, storeEvery-settleTime)
	}
	return 0, err
}
