package recovery

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/node"
	"github.com/farwire/farwire/internal/store/slot"
)

// Plan is what a recovery will do. Its JSON is that of `farstore recover --json`.
type Plan struct {
	Cluster   string   `json:"cluster"`
	Source    string   `json:"source"` // whose catalog it goes by
	Heard     []string `json:"heard"`  // nodes
	Absent    []string `json:"absent"`
	Volumes   []Export `json:"volumes"`
	Snapshots []Export `json:"snapshots"`

	config  Config
	began   time.Time
	etcd    meta.Remains
	revival meta.Revival
	absent  []slot.DiskID
	quorate bool
}

// Export is a volume or a snapshot.
type Export struct {
	Name      string `json:"name"`
	Size      int64  `json:"size"`
	Allocated int64  `json:"allocated_bytes"` // as of its last checkpoint
	Change    string `json:"change"`
	// Missing counts its extents of which no disk that was heard has a copy.
	Missing int `json:"missing_extents"`
}

// How the recovery changes what etcd says of an export.
const (
	Restored = "restored" // etcd did not know it
	Updated  = "updated"
	Kept     = "kept"
	Removed  = "removed" // it had been deleted, or its name has gone to another
)

// history is a catalog that a recovery might go by.
type history struct {
	meta.Catalog
	*meta.State
	disk slot.DiskID // zero for etcd's own
}

type witness struct {
	history
	cluster  string
	blank    bool
	position meta.Position
	written  []slot.ExtentID
}

func newWitness(t node.Testimony) (witness, error) {
	state, position, err := t.Decode()
	return witness{history{t.Catalog, state, t.Label.ID}, t.Label.Cluster, err == nil && t.Blank(state), position, t.Written}, err
}

func isLevel(etcd meta.Remains, witnesses []witness) bool {
	ahead := func(w witness) bool { return w.cluster != etcd.Cluster.ID || !etcd.Includes(w.disk, w.position) }
	return etcd.Cluster.ID != "" && etcd.Cluster.Halted == "" && !slices.ContainsFunc(witnesses, ahead)
}

// disowns reports whether the disk holds data that was written outside the history.
func (h history) disowns(w witness) bool {
	return slices.ContainsFunc(w.written, func(id slot.ExtentID) bool {
		_, known := h.Extents[id]
		return !known && id > h.Horizon(w.disk)
	})
}

func (h history) includes(witnesses []witness) (n int) {
	for _, w := range witnesses {
		if h.Includes(w.disk, w.position) {
			n++
		}
	}
	return n
}

func (h history) lastSnapshot() (created int64) {
	for _, s := range h.Snapshots {
		if s.Root != nil {
			created = max(created, s.Created)
		}
	}
	return created
}

var errNoCatalog = errors.New("no node has offered a catalog; start the nodes with this --etcd and --cluster. A directory has none until this release has run it under its own etcd")

// choose returns the history that includes the most disks. Usually one includes
// all. A disk that was away when the backup was made may have followed the old
// etcd for a while, but too few such can have had anything written to them.
func choose(histories []history, witnesses []witness) (history, error) {
	better := func(a, b history) int {
		return cmp.Or(cmp.Compare(a.includes(witnesses), b.includes(witnesses)), cmp.Compare(a.lastSnapshot(), b.lastSnapshot()),
			cmp.Compare(a.Cluster.Era, b.Cluster.Era), cmp.Compare(a.Catalog.Revision, b.Catalog.Revision), cmp.Compare(a.disk, b.disk))
	}
	if !slices.ContainsFunc(witnesses, func(w witness) bool { return w.Cluster.ID != "" }) {
		return history{}, errNoCatalog
	}
	sound := slices.DeleteFunc(slices.Clone(histories), func(h history) bool { return slices.ContainsFunc(witnesses, h.disowns) })
	if len(sound) > 0 {
		return slices.MaxFunc(sound, better), nil
	}
	best := slices.MaxFunc(histories, better)
	var apart []string
	for _, w := range witnesses {
		if best.disowns(w) {
			apart = append(apart, w.DiskName(w.disk))
		}
	}
	return history{}, fmt.Errorf("%s and the other nodes hold writes that each know nothing of; stop the one group, and recover the other with --salvage. To keep both, recover the first under another --cluster", join(apart))
}

// whose returns the cluster to recover. One that was never used gives way.
func whose(etcd meta.Remains, witnesses []witness) string {
	if i := slices.IndexFunc(witnesses, func(w witness) bool { return !w.blank }); !etcd.Unused() || len(witnesses) == 0 {
		return etcd.Cluster.ID
	} else if i >= 0 {
		return witnesses[i].cluster
	}
	return cmp.Or(etcd.Cluster.ID, witnesses[0].cluster)
}

func decide(etcd meta.Remains, witnesses []witness) (*Plan, error) {
	slices.SortFunc(witnesses, func(a, b witness) int { return cmp.Compare(a.disk, b.disk) })
	cluster := whose(etcd, witnesses)
	witnesses = slices.DeleteFunc(slices.Clone(witnesses), func(w witness) bool { return w.blank && w.cluster != cluster })
	own := history{etcd.Catalog, etcd.State, 0}
	var histories []history
	if etcd.Cluster.ID == cluster && etcd.Cluster.Format == meta.Format && etcd.Cluster.Rewriting == "" {
		histories = append(histories, own)
	}
	for _, w := range witnesses {
		if w.cluster != cluster {
			return nil, fmt.Errorf("node %s belongs to cluster %s, and not to %s; give each cluster a --cluster of its own", w.DiskName(w.disk), w.cluster, cluster)
		}
		if w.Cluster.ID != "" {
			histories = append(histories, w.history)
		}
	}
	base, err := choose(histories, witnesses)
	if err != nil {
		return nil, err
	}
	p := &Plan{Cluster: cluster, Source: "etcd", Absent: []string{}, etcd: etcd, revival: meta.Revival{Base: base.Catalog}}
	if base.disk != 0 {
		p.Source = base.DiskName(base.disk)
	}
	held := p.addDisks(base, witnesses)
	for _, h := range append(histories, own) {
		p.revival.LastID = max(p.revival.LastID, h.Counter, h.Cluster.Era)
		p.adopt(base, h)
	}
	p.addExports(base, held)
	return p, nil
}

// addDisks returns the extents that the disks which were heard hold between them.
func (p *Plan) addDisks(base history, witnesses []witness) map[slot.ExtentID]bool {
	held, heard, knowing := map[slot.ExtentID]bool{}, map[slot.DiskID]bool{}, map[slot.DiskID]bool{}
	for _, w := range witnesses {
		heard[w.disk], knowing[w.disk] = true, w.Cluster.ID != ""
		p.Heard = append(p.Heard, cmp.Or(p.etcd.Stranded[w.disk].Name, base.DiskName(w.disk)))
		if !base.Includes(w.disk, w.position) {
			p.revival.Excused = append(p.revival.Excused, w.disk)
		}
		for _, id := range w.written {
			held[id], p.revival.LastID = true, max(p.revival.LastID, uint64(id))
		}
	}
	running := *base.State
	running.Live = heard // a catalog does not say which nodes run
	all, known := running.Witnesses(), 0
	for _, id := range all {
		if knowing[id] {
			known++
		}
		if !heard[id] {
			p.absent, p.Absent = append(p.absent, id), append(p.Absent, base.DiskName(id))
		}
	}
	p.quorate = 2*known > len(all)
	slices.Sort(p.Heard)
	slices.Sort(p.Absent)
	return held
}

// adopt keeps the volumes that were made on the other history after the two
// parted. Nothing has been written to them, but a clone needs its extents.
func (p *Plan) adopt(base, other history) {
	for _, name := range slices.Sorted(maps.Keys(other.Volumes)) {
		v := other.Volumes[name]
		root, keep := other.Roots[v.ID]
		_, taken := base.Volumes[name]
		keep = keep && !taken && uint64(v.ID) > base.Counter && !slices.ContainsFunc(p.revival.Adopted, func(a meta.Adoption) bool { return a.Volume.Name == name })
		for id := range root.Usage {
			_, exists := base.Extents[id]
			keep = keep && exists
		}
		if v.Open = 0; keep {
			p.revival.Adopted = append(p.revival.Adopted, meta.Adoption{Volume: v, Root: root})
		}
	}
}

func (p *Plan) addExports(base history, held map[slot.ExtentID]bool) {
	logs := map[meta.VolumeID][]slot.ExtentID{}
	for id, e := range base.Extents {
		if base.InLog(e) && base.Settled(e) > 0 {
			logs[e.Volume] = append(logs[e.Volume], id)
		}
	}
	export := func(name string, size int64, root meta.Root, log []slot.ExtentID, known, same bool) Export {
		e := Export{Name: name, Size: size, Allocated: root.Blocks * block.Size, Change: Restored}
		if same {
			e.Change = Kept
		} else if known {
			e.Change = Updated
		}
		needed := slices.AppendSeq(slices.Clone(log), maps.Keys(root.Usage))
		slices.Sort(needed)
		e.Missing = len(slices.DeleteFunc(slices.Compact(needed), func(id slot.ExtentID) bool { return held[id] }))
		return e
	}
	p.Volumes, p.Snapshots = []Export{}, []Export{}
	kept := map[meta.VolumeID]bool{}
	volumes := slices.Clone(p.revival.Adopted)
	for _, v := range base.Volumes {
		volumes = append(volumes, meta.Adoption{Volume: v, Root: base.Roots[v.ID]})
	}
	for _, a := range volumes {
		v, was := a.Volume, p.etcd.Volumes[a.Volume.Name]
		kept[v.ID] = true
		same := was == v && p.etcd.Roots[v.ID].Log == a.Root.Log
		p.Volumes = append(p.Volumes, export(v.Name, v.Size, a.Root, logs[v.ID], was.ID == v.ID, same))
	}
	for _, v := range p.etcd.Volumes {
		if !kept[v.ID] {
			p.Volumes = append(p.Volumes, Export{Name: v.Name, Size: v.Size, Change: Removed})
		}
	}
	for name, s := range base.Snapshots {
		if s.Root != nil {
			p.Snapshots = append(p.Snapshots, export(name, s.Size, *s.Root, nil, false, p.etcd.Snapshots[name].Created == s.Created))
		}
	}
	for name, s := range p.etcd.Snapshots {
		if s.Root != nil && base.Snapshots[name].Created != s.Created {
			p.Snapshots = append(p.Snapshots, Export{Name: name, Size: s.Size, Change: Removed})
		}
	}
	byName := func(a, b Export) int { return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Change, b.Change)) }
	slices.SortFunc(p.Volumes, byName)
	slices.SortFunc(p.Snapshots, byName)
}

// allowAbsent decides whether to go on without some disks. Over half of the
// disks know of every write between them, so the rest may then join as they
// are. After a salvage, one that turns out to know more halts the cluster again.
func (p *Plan) allowAbsent(salvage bool) error {
	incomplete := slices.ContainsFunc(slices.Concat(p.Volumes, p.Snapshots), func(e Export) bool { return e.Missing > 0 })
	switch {
	case p.quorate && !incomplete:
		p.revival.Excused = append(p.revival.Excused, p.absent...)
	case salvage:
	case incomplete:
		return fmt.Errorf("some extents are only on %s; start those nodes, or if they are lost give --salvage", join(p.Absent))
	default:
		return fmt.Errorf("too few disks were heard to be sure of the last writes; start %s, or if they are lost give --salvage", join(p.Absent))
	}
	return nil
}

func join(names []string) string { return strings.Join(names, ", ") }
