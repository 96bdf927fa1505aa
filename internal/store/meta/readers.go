package meta

import (
	"context"
	"crypto/rand"
	"fmt"

	"github.com/farwire/farwire/internal/store/kv"
)

// Reader is a process that serves a snapshot, for as long as its lease lasts.
type Reader struct {
	Snapshot string `json:"snapshot"`
	Who      string `json:"who"` // for people
}

// Read keeps a snapshot from being deleted until the lease is released.
func (db *DB) Read(ctx context.Context, name, who string) (s Snapshot, l *Lease, err error) {
	of, err := SplitSnapshot(name)
	if err != nil {
		return s, nil, err
	}
	token := rand.Text()
	claim := func(t *tx, lease kv.LeaseID) (Snapshot, error) {
		found, err := t.snapshot(name)
		if err == nil && found.Root == nil {
			err = fmt.Errorf("snapshot %q %w yet", name, ErrNotFound)
		}
		if err == nil {
			err = t.touchVolume(of)
		}
		t.get(namedKey(readers, token), new(Reader)) // so that a late commit cannot undo a newer one
		t.putLeased(namedKey(readers, token), Reader{name, who}, lease)
		return found, err
	}
	first := func(t *tx, lease kv.LeaseID) (err error) {
		s, err = claim(t, lease)
		return err
	}
	again := func(t *tx, lease kv.LeaseID) error {
		if found, err := claim(t, lease); err != nil || found.Created != s.Created {
			return ErrFenced
		}
		return nil
	}
	l, err = db.hold(ctx, first, again, nil)
	return s, l, err
}

func (s *State) readerOf(snapshot string) (Reader, bool) {
	for _, r := range s.Readers {
		if r.Snapshot == snapshot {
			return r, true
		}
	}
	return Reader{}, false
}

// DeleteSnapshot removes a snapshot that nobody serves. Its clones do not need it.
func (db *DB) DeleteSnapshot(ctx context.Context, name string) error {
	of, err := SplitSnapshot(name)
	if err != nil {
		return err
	}
	db.awaitLeases(ctx, func(s *State) bool {
		_, served := s.readerOf(name)
		return !served
	})
	return db.update(ctx, func(t *tx) error {
		if _, err := t.snapshot(name); err != nil {
			return err
		}
		t.remove(namedKey(snapshots, name))
		return db.vetDependants(t, of, func(s *State) error {
			if r, served := s.readerOf(name); served {
				return fmt.Errorf("snapshot %q %w to %s; stop that first", name, ErrInUse, r.Who)
			}
			return nil
		})
	})
}
