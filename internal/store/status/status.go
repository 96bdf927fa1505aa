// Package status sums up a cluster. Its JSON is that of `farstore status --json`.
package status

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/command"
	"github.com/farwire/farwire/internal/store/kv"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/peers"
	"github.com/farwire/farwire/internal/store/slot"
)

// States of a node.
const (
	Up       = "up"
	Down     = "down"
	Draining = "draining"
	Drained  = "drained"
	Failed   = "failed"
)

// Bytes splits what one copy of the extents takes, as of the last checkpoints.
type Bytes struct {
	Live     int64 `json:"live_bytes"`     // what volumes hold, with their indexes
	Snapshot int64 `json:"snapshot_bytes"` // kept only because of snapshots
	Garbage  int64 `json:"garbage_bytes"`
}

// Cluster is the whole report.
type Cluster struct {
	ID        string   `json:"cluster"`
	Health    string   `json:"health"`
	Reasons   []string `json:"reasons"`  // why it is not healthy, the gravest first
	Warnings  []string `json:"warnings"` // of what I/O does not meet yet
	EtcdUsed  int64    `json:"etcd_used_bytes"`
	EtcdQuota int64    `json:"etcd_quota_bytes"` // zero if it is unknown
	Bytes
	Extents            int        `json:"extents"`
	DegradedExtents    int        `json:"degraded_extents"`
	UnavailableExtents int        `json:"unavailable_extents"`
	RebuildingExtents  int        `json:"rebuilding_extents"`
	RebuildBytesLeft   int64      `json:"rebuild_bytes_left"`
	Nodes              []Node     `json:"nodes"`
	Volumes            []Volume   `json:"volumes"`
	Snapshots          []Snapshot `json:"snapshots"`

	grave int // how many of the reasons make it unavailable
}

func newCluster() Cluster {
	return Cluster{Health: Healthy, Reasons: []string{}, Warnings: []string{}, Nodes: []Node{}, Volumes: []Volume{}, Snapshots: []Snapshot{}}
}

// Node is a storage node. Its Health is zero unless it was asked, and answered.
type Node struct {
	Name    string `json:"name"`
	Disk    string `json:"disk"`
	Domain  string `json:"domain"`
	Address string `json:"address"`
	State   string `json:"state"`
	Cause   string `json:"cause,omitzero"`
	Extents int    `json:"extents"`
	command.Health
}

// Volume is a volume. Its live bytes include those shared with clones, and the
// rest of its Bytes count the extents that it wrote.
type Volume struct {
	Name        string `json:"name"`
	Size        int64  `json:"size"`
	Health      string `json:"health"`
	Reason      string `json:"reason,omitzero"` // why it is not healthy
	Copies      int    `json:"copies"`
	LeastCopies int    `json:"least_copies"` // of any of its extents, on running nodes in different domains
	AttachedTo  string `json:"attached_to"`
	Allocated   int64  `json:"allocated_bytes"` // what is not zeroes
	Bytes
}

// Snapshot is a snapshot that has been taken.
type Snapshot struct {
	Name      string    `json:"name"`
	Size      int64     `json:"size"`
	Created   time.Time `json:"created"`
	Allocated int64     `json:"allocated_bytes"`
}

// Ask is like Of, but also hears from etcd and each node, and counts one that is silent as down.
func Ask(ctx context.Context, pool *peers.Pool) Cluster {
	h := heard{answers: map[slot.DiskID]answer{}}
	var probing sync.WaitGroup
	probing.Go(func() { h.etcd, h.etcdErr = pool.DB.Probe(ctx) })
	var running []slot.DiskID
	pool.DB.View(func(s *meta.State) {
		for id := range s.Live {
			running = append(running, id)
		}
	})
	all := make([]answer, len(running))
	peers.Each(running, func(i int, id slot.DiskID) {
		reply, err := pool.Ask(ctx, command.Command{Op: command.Report, Disk: id})
		if all[i].err = err; err == nil {
			all[i].err = json.Unmarshal(reply.Body, &all[i].health)
		}
	})
	probing.Wait()
	for i, id := range running {
		h.answers[id] = all[i]
	}
	return summarise(pool.DB, h)
}

// Of sums up the metadata alone.
func Of(db *meta.DB) Cluster { return summarise(db, heard{}) }

type answer struct {
	health command.Health
	err    error
}

// heard is what was learnt by asking.
type heard struct {
	answers map[slot.DiskID]answer
	etcd    kv.Condition
	etcdErr error
	halted  error
}

type summary struct {
	Cluster
	heard
	state   *meta.State
	volumes map[meta.VolumeID]*Volume
	held    map[slot.DiskID]int
}

func summarise(db *meta.DB, h heard) (c Cluster) {
	h.halted = db.Err()
	db.View(func(s *meta.State) { c = sumUp(s, h) })
	return c
}

func sumUp(s *meta.State, h heard) Cluster {
	m := summary{Cluster: newCluster(), heard: h, state: s, volumes: map[meta.VolumeID]*Volume{}, held: map[slot.DiskID]int{}}
	m.ID, m.EtcdUsed, m.EtcdQuota = s.Cluster.ID, h.etcd.Used, h.etcd.Quota
	for _, v := range s.Volumes {
		m.volumes[v.ID] = &Volume{
			Name: v.Name, Size: v.Size, Copies: v.Copies, LeastCopies: v.Copies,
			AttachedTo: s.Owners[v.ID].Who, Allocated: s.Roots[v.ID].Blocks * block.Size,
		}
	}
	m.addExtents()
	m.addVolumes()
	m.addNodes()
	slices.SortFunc(m.Nodes, func(a, b Node) int { return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Disk, b.Disk)) })
	slices.SortFunc(m.Volumes, func(a, b Volume) int { return cmp.Compare(a.Name, b.Name) })
	slices.SortFunc(m.Snapshots, func(a, b Snapshot) int { return cmp.Compare(a.Name, b.Name) })
	m.judge()
	return m.Cluster
}

func (m *summary) running(id slot.DiskID) bool { return m.state.Live[id] && m.answers[id].err == nil }

// copies counts those that are in one failure domain as one.
func (m *summary) copies(e meta.Extent) int {
	domains := make([]string, 0, meta.MaxCopies)
	for _, id := range e.Replicas {
		if domain := m.state.Disks[id].Domain; m.running(id) && !slices.Contains(domains, domain) {
			domains = append(domains, domain)
		}
	}
	return len(domains)
}

func (m *summary) addExtents() {
	live, frozen := map[slot.ExtentID]int{}, map[slot.ExtentID]bool{}
	for _, root := range m.state.Roots {
		for id, slots := range root.Usage {
			live[id] = max(live[id], slots)
		}
	}
	for _, s := range m.state.Snapshots {
		if s.Root != nil {
			m.Snapshots = append(m.Snapshots, Snapshot{s.Name, s.Size, time.Unix(0, s.Created).UTC(), s.Root.Blocks * block.Size})
			for id := range s.Root.Usage {
				frozen[id] = true
			}
		}
	}
	for id, e := range m.state.Extents {
		length := m.state.Settled(e)
		m.add(live[id], length, frozen[id])
		if v := m.volumes[e.Volume]; v != nil {
			v.add(live[id], length, frozen[id])
		}
		for _, disk := range slices.Concat(e.Replicas, e.Filling) {
			m.held[disk]++
		}
		if live[id] > 0 || frozen[id] || m.state.InLog(e) {
			m.addCopies(e)
		}
	}
}

func (b *Bytes) add(live, length int, frozen bool) {
	b.Live += int64(live) * block.Size
	if rest := int64(max(length-live, 0)) * block.Size; frozen {
		b.Snapshot += rest
	} else {
		b.Garbage += rest
	}
}

func (m *summary) addCopies(e meta.Extent) {
	m.Extents++
	if len(e.Filling) > 0 {
		m.RebuildingExtents++
		m.RebuildBytesLeft += int64(len(e.Filling)*e.Length) * block.Size
	}
	copies := m.copies(e)
	if e.Sealed && e.Length == 0 {
		return
	}
	if v := m.volumes[e.Volume]; v != nil {
		v.LeastCopies = min(v.LeastCopies, copies)
	}
	if copies == 0 {
		m.UnavailableExtents++
	} else if copies < e.Copies {
		m.DegradedExtents++
	}
}

func (m *summary) addVolumes() {
	for id, v := range m.volumes {
		v.Live = 0
		for extent, slots := range m.state.Roots[id].Usage {
			v.Live += int64(slots) * block.Size
			v.LeastCopies = min(v.LeastCopies, m.copies(m.state.Extents[extent]))
		}
		m.Volumes = append(m.Volumes, *v)
	}
}

func (m *summary) addNodes() {
	for id, d := range m.state.Disks {
		n := Node{Name: d.Name, Disk: id.String(), Domain: d.Domain, Address: d.Front, State: Up, Extents: m.held[id], Health: m.answers[id].health}
		switch {
		case d.Failure != "":
			n.State, n.Cause = Failed, d.Failure
		case d.Draining && n.Extents == 0:
			n.State = Drained
		case !m.running(id):
			n.State = Down
			if err := m.answers[id].err; err != nil {
				n.Cause = strings.TrimPrefix(err.Error(), "node "+d.Name+": ")
			}
		case d.Draining:
			n.State = Draining
		}
		m.Nodes = append(m.Nodes, n)
	}
}
