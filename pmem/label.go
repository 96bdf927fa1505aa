package pmem

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/farwire/farwire/internal/rdma"
)

// label tells a stale mirror from a current one. A pool begins an epoch before it
// acknowledges a write that some holder of the last epoch lacks. So a mirror whose
// epoch is among another's earlier ones has nothing that the other needs.
type label struct {
	Epochs  []string `json:"epochs,omitempty"`  // newest first; none if never mirrored
	Mirrors int      `json:"mirrors,omitempty"` // how many were given the newest
	// Partial is set while the mirror is being caught up, and so is a mixture.
	Partial bool `json:"partial,omitempty"`
}

const (
	maxEpochs    = 64
	maxLabelSize = maxMessage / 2
	labelVersion = 1
	labelSuffix  = ".mirror"
)

func (l label) next(mirrors int) label {
	return label{Epochs: append([]string{rand.Text()[:16]}, l.Epochs[:min(len(l.Epochs), maxEpochs-1)]...), Mirrors: mirrors}
}

// covers reports whether l is in other's epoch or a later one.
func (l label) covers(other label) bool {
	return len(other.Epochs) == 0 || slices.Contains(l.Epochs, other.Epochs[0])
}

func (l label) equal(other label) bool {
	return l.Partial == other.Partial && slices.Equal(l.Epochs, other.Epochs)
}

// check keeps a label small enough for a grant.
func (l label) check() error {
	if b, _ := json.Marshal(l); len(b) > maxLabelSize {
		return invalid("a mirror's label has %d bytes; allowed: %d", len(b), maxLabelSize)
	}
	return nil
}

type labelFile struct {
	Version int `json:"farwire_pmem_mirror"`
	label
}

func loadLabel(path string) (label, error) {
	b, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return label{}, nil
	} else if err != nil {
		return label{}, err
	}
	return parseLabel(path, b)
}

func parseLabel(path string, b []byte) (label, error) {
	var f labelFile
	if json.Unmarshal(b, &f) != nil || f.Version != labelVersion {
		return label{}, invalid("%s is not a mirror's label of version %d; restore it, or remove the mirror's file to have it rebuilt", path, labelVersion)
	}
	return f.label, f.check()
}

// saveLabel replaces the file durably, and whole or not at all.
func saveLabel(path string, l label) error {
	f, err := os.OpenFile(path+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err == nil {
		err = errors.Join(json.NewEncoder(f).Encode(labelFile{labelVersion, l}), f.Sync(), f.Close())
	}
	if err == nil {
		err = os.Rename(f.Name(), path)
	}
	if err == nil {
		err = syncParent(path)
	}
	if err != nil {
		return rdma.Errorf(ErrStorage, "saving the mirror's label: %w", err)
	}
	return nil
}

func syncParent(path string) error {
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}
