package meta

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"time"
)

// Limits of a volume.
const (
	MaxSize    = 16 << 40
	MaxCopies  = 5
	sectorSize = 512
)

var namePattern = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$`)

// CheckName vets the name of a volume, snapshot or cluster.
func CheckName(name string) error {
	if !namePattern.MatchString(name) {
		return fmt.Errorf("the name %q is %w: use up to 128 letters, digits, dots, dashes and underscores, starting with a letter or digit", name, ErrInvalid)
	}
	return nil
}

// CheckSize vets the size of a volume.
func CheckSize(size int64) error {
	if size <= 0 || size > MaxSize || size%sectorSize != 0 {
		return fmt.Errorf("a size of %d bytes is %w: use a multiple of %d, up to 16TiB", size, ErrInvalid, sectorSize)
	}
	return nil
}

// SplitSnapshot returns the volume's part of VOLUME@NAME.
func SplitSnapshot(name string) (volume string, err error) {
	volume, own, found := strings.Cut(name, "@")
	if !found {
		return "", fmt.Errorf("the name %q is %w: a snapshot is called VOLUME@NAME", name, ErrInvalid)
	}
	return volume, errors.Join(CheckName(volume), CheckName(own))
}

func (t *tx) volume(name string) (v Volume, err error) {
	if !t.get(namedKey(volumes, name), &v) {
		err = fmt.Errorf("volume %q %w; see `farstore volume list`", name, ErrNotFound)
	}
	return v, err
}

func (t *tx) snapshot(name string) (s Snapshot, err error) {
	if !t.get(namedKey(snapshots, name), &s) {
		err = fmt.Errorf("snapshot %q %w; see `farstore snapshot list`", name, ErrNotFound)
	}
	return s, err
}

func (t *tx) createVolume(v Volume, root Root) error {
	if err := errors.Join(CheckName(v.Name), CheckSize(v.Size)); err != nil {
		return err
	}
	if v.Copies < 1 || v.Copies > MaxCopies {
		return fmt.Errorf("keeping %d copies is %w: choose from 1 to %d", v.Copies, ErrInvalid, MaxCopies)
	}
	if t.get(namedKey(volumes, v.Name), new(Volume)) {
		return fmt.Errorf("volume %q %w", v.Name, ErrExists)
	}
	v.ID = VolumeID(t.nextID())
	t.put(namedKey(volumes, v.Name), v)
	t.put(key(roots, v.ID), root)
	return nil
}

// CreateVolume makes a volume of zeroes.
func (db *DB) CreateVolume(ctx context.Context, name string, size int64, copies int) error {
	return db.update(ctx, func(t *tx) error {
		return t.createVolume(Volume{Name: name, Size: size, Copies: copies}, Root{})
	})
}

// Clone makes a volume that starts as a snapshot and shares its extents.
func (db *DB) Clone(ctx context.Context, snapshot, name string) error {
	return db.update(ctx, func(t *tx) error {
		s, err := t.snapshot(snapshot)
		if err != nil {
			return err
		}
		if s.Root == nil {
			return fmt.Errorf("snapshot %q is still being taken", snapshot)
		}
		return t.createVolume(Volume{Name: name, Size: s.Size, Copies: s.Copies}, *s.Root)
	})
}

// Grow makes a volume larger.
func (db *DB) Grow(ctx context.Context, name string, size int64) error {
	return db.update(ctx, func(t *tx) error {
		v, err := t.volume(name)
		if err != nil {
			return err
		}
		if size < v.Size {
			return fmt.Errorf("shrinking is %w: volume %q has %d bytes", ErrInvalid, name, v.Size)
		}
		v.Size = size
		t.put(namedKey(volumes, name), v)
		return CheckSize(size)
	})
}

// awaitLeases gives processes that are dead or leaving time to go.
func (db *DB) awaitLeases(ctx context.Context, gone func(*State) bool) {
	ctx, cancel := context.WithTimeout(ctx, 2*LeaseTime)
	defer cancel()
	_ = db.Await(ctx, gone) // the transaction that follows reports one that has stayed
}

func (db *DB) awaitFree(ctx context.Context, name string) {
	db.awaitLeases(ctx, func(s *State) bool {
		_, owned := s.Owners[s.Volumes[name].ID]
		return !owned
	})
}

// touchVolume goes with every new snapshot or reader, for vetDependants.
func (t *tx) touchVolume(name string) error {
	v, err := t.volume(name)
	t.put(namedKey(volumes, name), v)
	return err
}

// vetDependants lets a transaction depend on a volume's snapshots and their
// readers, which it cannot list: none is added without a change to the volume.
func (db *DB) vetDependants(t *tx, volume string, vet func(*State) error) (err error) {
	t.get(namedKey(volumes, volume), new(Volume))
	if err := db.awaitBriefly(t.ctx, func(s *State) bool { return s.Revision >= t.seen[namedKey(volumes, volume)] }); err != nil {
		return err
	}
	db.View(func(s *State) { err = vet(s) })
	return err
}

func inUse(name string, owner Owner) error {
	return fmt.Errorf("volume %q %w to %s; stop that first", name, ErrInUse, owner.Who)
}

// DeleteVolume removes a volume that has no writer and no snapshots.
func (db *DB) DeleteVolume(ctx context.Context, name string) (err error) {
	noSnapshots := func(s *State) error {
		for _, snapshot := range s.Snapshots {
			if snapshot.Volume == s.Volumes[name].ID {
				return fmt.Errorf("volume %q has snapshots, such as %s; delete them first", name, snapshot.Name)
			}
		}
		return nil
	}
	db.View(func(s *State) { err = noSnapshots(s) })
	if err != nil {
		return err
	}
	db.awaitFree(ctx, name)
	return db.update(ctx, func(t *tx) error {
		v, err := t.volume(name)
		if err != nil {
			return err
		}
		if owner := (Owner{}); t.get(key(owners, v.ID), &owner) {
			return inUse(name, owner)
		}
		t.remove(namedKey(volumes, name))
		t.remove(key(roots, v.ID))
		return db.vetDependants(t, name, noSnapshots)
	})
}

// AskSnapshot asks the volume's writer, present or next, to take a snapshot.
func (db *DB) AskSnapshot(ctx context.Context, name string) error {
	volume, err := SplitSnapshot(name)
	if err != nil {
		return err
	}
	return db.update(ctx, func(t *tx) error {
		v, err := t.volume(volume)
		if err != nil {
			return err
		}
		if t.get(namedKey(snapshots, name), new(Snapshot)) {
			return fmt.Errorf("snapshot %q %w", name, ErrExists)
		}
		t.put(namedKey(snapshots, name), Snapshot{Name: name, Volume: v.ID, Size: v.Size, Copies: v.Copies, Created: time.Now().UnixNano()})
		return t.touchVolume(volume)
	})
}
