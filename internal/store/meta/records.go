// Package meta is the cluster's metadata: its records, the transactions that
// change them, and a copy in each process that etcd keeps up to date.
package meta

import (
	"encoding/base64"
	"encoding/binary"
	"errors"
	"maps"
	"slices"

	"github.com/farwire/farwire/internal/store/slot"
)

// Format is the version of the records.
const Format = 2

// Cluster tells one cluster from another. No transaction spans a change in it.
type Cluster struct {
	Format   int    `json:"format"`
	ID       string `json:"id"`
	Era      uint64 `json:"era,omitzero"`      // raised by each recovery
	Upgraded uint64 `json:"upgraded,omitzero"` // the last ID given under format 1
	Halted   string `json:"halted,omitzero"`   // how etcd was found to be behind
	// Rewriting names a recovery in progress. The other records are then a mixture.
	Rewriting string `json:"rewriting,omitzero"`
}

// Disk is a storage node and its directory.
type Disk struct {
	ID       slot.DiskID `json:"id"`
	Name     string      `json:"name"`
	Domain   string      `json:"domain"` // disks that may fail together share one
	Front    string      `json:"front"`  // where volumes call it
	Back     string      `json:"back"`   // where other nodes do
	Draining bool        `json:"draining,omitzero"`
	Failure  string      `json:"failure,omitzero"` // why it was taken out
	Scrubs   int         `json:"scrubs,omitzero"`  // how many have been asked for
	Home     Home        `json:"home,omitzero"`
}

// Home is where a node's directory was found.
type Home struct {
	Host  string `json:"host"`
	Path  string `json:"path"`
	Mount string `json:"mount"` // of the file system that holds it
}

// Usable reports whether the disk may keep copies.
func (d Disk) Usable() bool { return d.ID != 0 && !d.Draining && d.Failure == "" }

// VolumeID names a volume for good, whereas its name may be used again.
type VolumeID uint64

// Volume is a virtual disk.
type Volume struct {
	ID     VolumeID      `json:"id"`
	Name   string        `json:"name"`
	Size   int64         `json:"size"`
	Copies int           `json:"copies"`
	Epoch  uint64        `json:"epoch"`         // raised by each writer
	Open   slot.ExtentID `json:"open,omitzero"` // its one extent that may be unsealed
}

// Owner is the writer of a volume, for as long as its lease lasts.
type Owner struct {
	Who   string `json:"who"` // for people
	Token string `json:"token"`
}

// Root is a checkpoint of a volume's index.
type Root struct {
	Pages  []byte     `json:"pages,omitzero"`  // lists the index's pages
	Page   slot.Place `json:"page,omitzero"`   // the top page of an index of format 1, beneath those
	Log    slot.Place `json:"log"`             // the volume's slots from here on are not in the index
	Synced slot.Place `json:"synced,omitzero"` // those before here, such as the pages, are on every copy
	Blocks int64      `json:"blocks"`          // how many the index maps
	Lost   int64      `json:"lost,omitzero"`   // and how many it has as lost
	Usage  Usage      `json:"usage"`

	// History is how far the index follows the log of each volume whose extents it uses.
	History map[VolumeID]slot.Place `json:"history,omitzero"`
	// Absent lists extents that a salvage could not reach. Reads do not wait for them.
	Absent []slot.ExtentID `json:"absent,omitzero"`
}

// Snapshot is a root that no longer changes.
type Snapshot struct {
	Name    string   `json:"name"` // VOLUME@NAME
	Volume  VolumeID `json:"volume"`
	Size    int64    `json:"size"`
	Copies  int      `json:"copies"`
	Created int64    `json:"created"` // in nanoseconds since 1970
	Root    *Root    `json:"root"`    // nil until the volume's writer has taken it
}

// Extent is a piece of a volume's log.
type Extent struct {
	ID       slot.ExtentID `json:"id"`
	Volume   VolumeID      `json:"volume"`
	Copies   int           `json:"copies"`           // how many it should have
	Replicas []slot.DiskID `json:"replicas"`         // the disks that hold it
	Filling  []slot.DiskID `json:"filling,omitzero"` // those that are to copy it
	Closing  bool          `json:"closing,omitzero"` // no disk may create it any more
	Sealed   bool          `json:"sealed,omitzero"`
	Length   int           `json:"length,omitzero"` // in slots, once sealed
	// Inferred says that the length came from the copies that answered, and not
	// from the writer. No copy is cut to it, as a longer one may be right.
	Inferred bool `json:"inferred,omitzero"`

	revision int64
}

// On reports whether the disk holds the extent or is to copy it.
func (e Extent) On(disk slot.DiskID) bool {
	return slices.Contains(e.Replicas, disk) || slices.Contains(e.Filling, disk)
}

// Usage counts the slots that an index needs in each extent.
type Usage map[slot.ExtentID]int

// MarshalText gives base64 of varints: for each extent in order, its distance
// from the last and its count. As an object, the usage of the largest volume
// would come near to what etcd takes in one request.
func (u Usage) MarshalText() ([]byte, error) {
	var raw []byte
	var last slot.ExtentID
	for _, id := range slices.Sorted(maps.Keys(u)) {
		raw = binary.AppendUvarint(binary.AppendUvarint(raw, uint64(id-last)), uint64(u[id]))
		last = id
	}
	return base64.StdEncoding.AppendEncode(nil, raw), nil
}

// UnmarshalText reads what MarshalText wrote.
func (u *Usage) UnmarshalText(text []byte) error {
	raw, err := base64.StdEncoding.AppendDecode(nil, text)
	if err != nil {
		return err
	}
	*u = Usage{}
	for id := slot.ExtentID(0); len(raw) > 0; {
		distance, n := binary.Uvarint(raw)
		count, m := binary.Uvarint(raw[max(n, 0):])
		if n <= 0 || m <= 0 || count > slot.PerExtent {
			return errors.New("the list of extents is malformed")
		}
		id += slot.ExtentID(distance)
		(*u)[id], raw = int(count), raw[n+m:]
	}
	return nil
}
