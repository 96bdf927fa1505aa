package meta

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"

	"github.com/farwire/farwire/internal/store/kv"
	"github.com/farwire/farwire/internal/store/slot"
)

// Keys, and the tables whose keys are TABLE/NAME.
const (
	clusterKey = "cluster"
	counterKey = "counter"
	removedKey = "removed" // written with every removal, so that a listing shows when the last one was

	disks     = "disks"
	live      = "live"
	volumes   = "volumes"
	owners    = "owners"
	roots     = "roots"
	snapshots = "snapshots"
	extents   = "extents"
	marks     = "marks"
	readers   = "readers"
	stranded  = "stranded"
)

func key[N ~uint64](table string, id N) string {
	return table + "/" + strconv.FormatUint(uint64(id), 10)
}

func namedKey(table, name string) string { return table + "/" + name }

// State is all the metadata as of one revision. A record is replaced and never
// changed, so it may be kept; the maps may not.
type State struct {
	Revision  int64
	Recorded  int64 // the last revision that nodes should store
	Cluster   Cluster
	Counter   uint64 // the last ID given to a volume or an extent
	Disks     map[slot.DiskID]Disk
	Live      map[slot.DiskID]bool
	Volumes   map[string]Volume
	Owners    map[VolumeID]Owner
	Roots     map[VolumeID]Root // one for every volume
	Snapshots map[string]Snapshot
	Extents   map[slot.ExtentID]Extent
	Marks     map[slot.DiskID]Mark
	Readers   map[string]Reader
	Stranded  map[slot.DiskID]Disk // the nodes that wait for a recovery
}

func newState() *State {
	return &State{
		Disks: map[slot.DiskID]Disk{}, Live: map[slot.DiskID]bool{},
		Volumes: map[string]Volume{}, Owners: map[VolumeID]Owner{}, Roots: map[VolumeID]Root{},
		Snapshots: map[string]Snapshot{}, Extents: map[slot.ExtentID]Extent{},
		Marks: map[slot.DiskID]Mark{}, Readers: map[string]Reader{}, Stranded: map[slot.DiskID]Disk{},
	}
}

func set[K comparable, V any](table map[K]V, k K, value []byte) error {
	if value == nil {
		delete(table, k)
		return nil
	}
	var v V
	err := json.Unmarshal(value, &v)
	table[k] = v
	return err
}

func (s *State) apply(item kv.Item) (err error) {
	s.Revision = max(s.Revision, item.Revision)
	table, name, _ := strings.Cut(item.Key, "/")
	id, _ := strconv.ParseUint(name, 10, 64) // unused if it is a name
	if table != marks && !leased(item.Key) {
		s.Recorded = max(s.Recorded, item.Revision)
	}
	switch table {
	case clusterKey:
		if s.Cluster = (Cluster{}); item.Value != nil {
			err = json.Unmarshal(item.Value, &s.Cluster)
		}
		if s.Cluster.Format > Format {
			err = fmt.Errorf("it has format %d, and this program knows only up to format %d; upgrade farstore", s.Cluster.Format, Format)
		}
	case marks:
		err = set(s.Marks, slot.DiskID(id), item.Value)
		if m, ok := s.Marks[slot.DiskID(id)]; ok {
			m.revision = item.Revision
			s.Marks[slot.DiskID(id)] = m
		}
	case readers:
		err = set(s.Readers, name, item.Value)
	case stranded:
		err = set(s.Stranded, slot.DiskID(id), item.Value)
	case counterKey:
		err = json.Unmarshal(item.Value, &s.Counter)
	case disks:
		err = set(s.Disks, slot.DiskID(id), item.Value)
	case live:
		err = set(s.Live, slot.DiskID(id), item.Value)
	case volumes:
		err = set(s.Volumes, name, item.Value)
	case owners:
		err = set(s.Owners, VolumeID(id), item.Value)
	case roots:
		err = set(s.Roots, VolumeID(id), item.Value)
	case snapshots:
		err = set(s.Snapshots, name, item.Value)
	case extents:
		err = set(s.Extents, slot.ExtentID(id), item.Value)
		if e, ok := s.Extents[slot.ExtentID(id)]; ok {
			e.revision = item.Revision
			s.Extents[slot.ExtentID(id)] = e
		}
	}
	if err != nil {
		return fmt.Errorf("%w: key %q: %w", ErrUnreadable, item.Key, err)
	}
	return nil
}

// InLog reports whether the extent's volume would replay it.
func (s *State) InLog(e Extent) bool {
	root, exists := s.Roots[e.Volume]
	return exists && (!e.Sealed || e.ID >= root.Log.Extent())
}

// Settled returns how many of an extent's slots are known to be on every copy:
// all if it is sealed, and otherwise those that its volume's checkpoint covers.
func (s *State) Settled(e Extent) (slots int) {
	if e.Sealed {
		return e.Length
	}
	root := s.Roots[e.Volume]
	for _, end := range []slot.Place{root.Log, root.Synced, root.Page.Plus(1)} {
		if end.Extent() == e.ID {
			slots = max(slots, min(end.Slot(), slot.PerExtent))
		}
	}
	return slots
}

// Pinned returns the extents that snapshots, and the checkpoints of all
// volumes but one, refer to.
//
// A reference is only ever copied from another or made to an extent in a log.
// So an extent that is neither pinned nor in a log never will be again.
func (s *State) Pinned(except VolumeID) map[slot.ExtentID]bool {
	pinned := map[slot.ExtentID]bool{}
	pin := func(root Root) {
		for id := range root.Usage {
			pinned[id] = true
		}
	}
	for volume, root := range s.Roots {
		if volume != except {
			pin(root)
		}
	}
	for _, snapshot := range s.Snapshots {
		if snapshot.Root != nil {
			pin(*snapshot.Root)
		}
	}
	return pinned
}

// Domains counts the failure domains of the usable disks that pass a test.
func (s *State) Domains(pass func(Disk) bool) int {
	domains := map[string]bool{}
	for _, d := range s.Disks {
		if d.Usable() && pass(d) {
			domains[d.Domain] = true
		}
	}
	return len(domains)
}

// Unused reports whether the cluster has nothing to lose. Such is one that a
// new node founds by accident, in an etcd that has just lost the real one.
func (s *State) Unused() bool { return len(s.Volumes)+len(s.Extents) == 0 && s.Cluster.Era == 0 }

// DiskName returns what people call a disk.
func (s *State) DiskName(id slot.DiskID) string { return cmp.Or(s.Disks[id].Name, id.String()) }

// Replaced reports whether another disk now runs under the name of this one.
func (s *State) Replaced(id slot.DiskID) bool {
	for other := range s.Live {
		if other != id && s.Disks[other].Name == s.Disks[id].Name {
			return true
		}
	}
	return false
}
