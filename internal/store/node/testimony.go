package node

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/farwire/farwire/internal/host/crc32c"
	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/internal/store/command"
	"github.com/farwire/farwire/internal/store/disk"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/slot"
)

// Testimony is what a directory can tell without etcd.
type Testimony struct {
	Label   disk.Label      `json:"label"`
	Catalog meta.Catalog    `json:"catalog"` // empty until its node has first run
	Written []slot.ExtentID `json:"written"`

	generation uint64
}

// Testify reads a directory, and changes nothing.
func Testify(dir disk.Dir) (t Testimony, err error) {
	if t.Label, err = disk.ReadLabel(dir); err != nil {
		return t, err
	}
	if t.Written, err = disk.Written(dir); err != nil {
		return t, err
	}
	var entries [][]byte
	if entries, t.generation, err = disk.ReadJournal(dir); err != nil {
		return t, err
	}
	for _, entry := range entries {
		var changes meta.Catalog
		if err := json.Unmarshal(entry, &changes); err != nil {
			return t, fmt.Errorf("%w: its catalog: %w", disk.ErrRefused, err)
		}
		t.Catalog.Apply(changes)
	}
	return t, nil
}

// encode puts a CRC32C first, as calls leave checking bulk data to their ends.
func (t Testimony) encode() ([]byte, error) {
	text, err := json.Marshal(t)
	return append(binary.LittleEndian.AppendUint32(nil, crc32c.Sum(text)), text...), err
}

// DecodeTestimony reads what the node of a disk has sent.
func DecodeTestimony(b []byte, from slot.DiskID) (t Testimony, err error) {
	if len(b) < 4 || binary.LittleEndian.Uint32(b) != crc32c.Sum(b[4:]) {
		return t, errors.New("its testimony was damaged on the way")
	}
	if err = json.Unmarshal(b[4:], &t); err == nil && t.Label.ID != from {
		err = errors.New("it speaks for another disk")
	}
	return t, err
}

// Decode returns the catalog's state, and the disk's position in the history.
func (t Testimony) Decode() (*meta.State, meta.Position, error) {
	s, err := t.Catalog.State()
	if err != nil {
		return nil, meta.Position{}, err
	}
	if s.Cluster.ID != t.Label.Cluster { // the node stopped just after disk.Relabel
		s, _ = meta.Catalog{}.State()
	}
	p := s.Position(t.Label.ID)
	if len(t.Written) > 0 {
		p.Newest = slices.Max(t.Written)
	}
	return s, p, nil
}

// Blank reports whether the disk, whose state this is, has only ever known a cluster that was not used.
func (t Testimony) Blank(s *meta.State) bool {
	return len(t.Written) == 0 && s.Cluster.ID != "" && s.Unused()
}

// strandedNode answers for a node that waits for a recovery. It serves no data.
type strandedNode struct {
	id        slot.DiskID
	testimony []byte
	cause     error
}

// Handle implements call.Handler.
func (s strandedNode) Handle(_ context.Context, c *call.Call) {
	c.Reply = slices.Grow(c.Reply[:0], call.MaxCommand)
	cmd, err := command.Decode(c.Command)
	if err != nil || cmd.Op != command.Testify || cmd.Disk != s.id {
		c.In, c.Reply = c.In[:0], command.Reply{Status: command.Failed, Body: []byte(s.cause.Error())}.Encode(c.Reply)
		return
	}
	c.In = c.In[:copy(c.In, s.testimony[min(uint64(cmd.At), uint64(len(s.testimony))):])]
	c.Reply = command.Reply{}.Encode(c.Reply)
}
