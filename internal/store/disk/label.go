package disk

import (
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/farwire/farwire/internal/store/slot"
)

// Format is the version of a directory's layout, and of its slots.
const Format = 2

const (
	labelName   = "disk.json"
	maxNoteSize = 64 << 10
)

// ErrRefused means that a directory is not this node's to use. It is left untouched.
var ErrRefused = errors.New("refused")

// Label says whose a directory is.
type Label struct {
	Format  int         `json:"format"`
	Cluster string      `json:"cluster"`
	ID      slot.DiskID `json:"id"`
	Failure string      `json:"failure,omitzero"`
}

func newLabel(cluster string) Label {
	return Label{Format: Format, Cluster: cluster, ID: slot.DiskID(rand.Uint64() | 1<<63)}
}

// Relabel makes a directory that holds no data a new disk of another cluster.
func Relabel(dir Dir, cluster string) error { return WriteNote(dir, labelName, newLabel(cluster)) }

// ReadLabel returns a directory's label, which is zero if it holds nothing yet.
func ReadLabel(dir Dir) (label Label, err error) {
	names, err := dir.List()
	if err != nil {
		return label, err
	}
	if _, labelled := names[labelName]; !labelled {
		for name := range names {
			if name != labelName+".new" && name != "lost+found" {
				return label, fmt.Errorf("%w: it holds %q but no %s; give the node an empty directory", ErrRefused, name, labelName)
			}
		}
		return label, nil
	}
	switch err := ReadNote(dir, labelName, &label); {
	case label.Format > Format:
		return label, fmt.Errorf("%w: it has format %d, and this program knows only up to format %d; upgrade farstore", ErrRefused, label.Format, Format)
	case err != nil:
		return label, fmt.Errorf("%w: %s: %w", ErrRefused, labelName, err)
	case label.Format < 1 || label.ID == 0:
		return label, fmt.Errorf("%w: %s is damaged", ErrRefused, labelName)
	}
	return label, nil
}

// ReadNote reads a small JSON file.
func ReadNote(dir Dir, name string, note any) error {
	f, err := dir.Open(name, false)
	if err != nil {
		return err
	}
	defer f.Close()
	text := make([]byte, maxNoteSize)
	n, err := f.Read([][]byte{text}, 0, true)
	if err != nil {
		return err
	}
	return json.Unmarshal(text[:n], note)
}

// WriteNote replaces a small JSON file, atomically and durably.
func WriteNote(dir Dir, name string, note any) error {
	text, err := json.Marshal(note)
	if err != nil {
		return err
	}
	f, err := dir.Open(name+".new", true)
	if err != nil {
		return err
	}
	if err := errors.Join(f.Truncate(0), f.Write([][]byte{text, {'\n'}}, 0), f.Sync(), f.Close()); err != nil {
		return err
	}
	if err := dir.Rename(name+".new", name); err != nil {
		return err
	}
	return dir.Sync()
}
