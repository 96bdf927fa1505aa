package status

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/slot"
)

// Health of a cluster or a volume.
const (
	Healthy     = "healthy"
	Degraded    = "degraded"    // short of copies or room, and working
	Unavailable = "unavailable" // some data cannot be read, or none can be written
)

// Unreachable is the report on a cluster whose metadata cannot be had.
func Unreachable(cause error) Cluster {
	c := newCluster()
	c.note(Unavailable, cause.Error())
	return c
}

// note worsens the health. The reasons for being unavailable come first.
func (c *Cluster) note(health, reason string) {
	if health == Unavailable {
		c.Health, c.Reasons = health, slices.Insert(c.Reasons, c.grave, reason)
		c.grave++
		return
	}
	if c.Reasons = append(c.Reasons, reason); c.Health == Healthy {
		c.Health = health
	}
}

// judge decides the health of the cluster and of each volume, from what I/O would meet.
func (m *summary) judge() {
	outage := m.outage()
	if outage != "" {
		m.note(Unavailable, outage)
	}
	m.judgeNodes()
	m.judgeVolumes(outage)
	if m.UnavailableExtents > 0 {
		m.note(Unavailable, fmt.Sprintf("%d of %d extents have no copy on a running node", m.UnavailableExtents, m.Extents))
	}
	if m.DegradedExtents > 0 {
		m.note(Degraded, fmt.Sprintf("%d of %d extents are short of copies in different failure domains", m.DegradedExtents, m.Extents))
	}
	if m.EtcdQuota > 0 && m.EtcdUsed >= m.EtcdQuota/2 {
		m.Warnings = append(m.Warnings, fmt.Sprintf("etcd has used %s of its quota of %s, at which writing stops; turn on its auto-compaction, and run `etcdctl defrag`",
			humanize.IBytes(uint64(m.EtcdUsed)), humanize.IBytes(uint64(m.EtcdQuota))))
	}
	if absent := m.etcd.Absent; len(absent) > 0 && m.etcdErr == nil {
		m.Warnings = append(m.Warnings, "some members of etcd are silent or cut off from the rest: "+some(absent))
	}
}

// outage says what stops every volume, if anything does.
func (m *summary) outage() string {
	switch running, all := m.witnesses(); {
	case m.halted != nil:
		return m.halted.Error()
	case m.etcdErr != nil:
		return m.etcdErr.Error()
	case running == 0:
		return "no node answers"
	case 2*running < all:
		return fmt.Sprintf("%d of the %d nodes are running, and writing needs at least half", running, all)
	}
	return ""
}

// witnesses counts the disks that writing and attaching go by.
func (m *summary) witnesses() (running, all int) {
	for _, id := range m.state.Witnesses() {
		if all++; m.running(id) {
			running++
		}
	}
	return running, all
}

func (m *summary) judgeNodes() {
	for _, n := range m.Nodes {
		complain := func(when bool, problem string) {
			if when {
				m.note(Degraded, "node "+n.Name+" "+problem)
			}
		}
		complain(n.State == Failed, "has failed: "+n.Cause)
		complain(n.State == Down && n.Cause == "", "is not running, or cannot reach etcd")
		complain(n.State == Down && n.Cause != "", "does not answer: "+n.Cause)
		complain(n.Full, "is full")
		complain(n.LostBlocks > 0, fmt.Sprintf("has %d blocks that are damaged in every copy, and reading them fails", n.LostBlocks))
		complain(n.ScrubFailure != "", "has damage that it cannot mend yet: "+n.ScrubFailure)
	}
}

// placement is where new data could go.
type placement struct {
	domains, roomy int    // failure domains with a usable node that runs, and with one that has room too
	sharing        string // explains why there are fewer domains than nodes
	mayAttach      bool
}

func (m *summary) placement() (p placement) {
	p.domains = m.state.Domains(func(d meta.Disk) bool { return m.running(d.ID) })
	p.roomy = m.state.Domains(func(d meta.Disk) bool { return m.running(d.ID) && !m.answers[d.ID].health.Full })
	running, all := m.witnesses()
	p.mayAttach = 2*running > all
	names := map[string][]string{}
	for _, n := range m.Nodes {
		if n.State == Up {
			names[n.Domain] = append(names[n.Domain], n.Name)
		}
	}
	for _, domain := range slices.Sorted(maps.Keys(names)) {
		if len(names[domain]) > 1 {
			p.sharing += fmt.Sprintf("; nodes %s share the domain %s", some(names[domain]), domain)
		}
	}
	if p.sharing != "" {
		p.sharing += "; add a node on another machine, or give --domain to nodes that cannot fail together"
	}
	return p
}

func (m *summary) judgeVolumes(outage string) {
	type verdict struct{ health, reason string }
	var verdicts []verdict
	names, p := map[verdict][]string{}, m.placement()
	for i := range m.Volumes {
		v := &m.Volumes[i]
		if v.Health, v.Reason = Unavailable, outage; outage != "" {
			continue
		}
		if v.Health, v.Reason = m.judgeVolume(v, p); v.Health != Healthy {
			this := verdict{v.Health, v.Reason}
			if names[this] = append(names[this], v.Name); len(names[this]) == 1 {
				verdicts = append(verdicts, this)
			}
		}
	}
	for _, v := range verdicts {
		m.note(v.health, fmt.Sprintf("volume %s: %s", some(names[v]), v.reason))
	}
	if outage == "" && !p.mayAttach {
		m.note(Degraded, needsMajority)
	}
}

const needsMajority = "only half of the nodes are running, and attaching needs more"

func (m *summary) judgeVolume(v *Volume, p placement) (health, reason string) {
	record := m.state.Volumes[v.Name]
	_, attached := m.state.Owners[record.ID]
	open := m.state.Extents[record.Open]
	switch least := min(v.Copies, 2); {
	case v.LeastCopies == 0:
		return Unavailable, "some data has no copy on a running node"
	case p.domains < least:
		return Unavailable, fmt.Sprintf("writing needs nodes in %d failure domains, and they run in %d%s", least, p.domains, p.sharing)
	case p.roomy < min(v.Copies, p.domains):
		return Unavailable, "writes fail for lack of space; trim, delete, or add nodes"
	case !attached && !p.mayAttach:
		return Unavailable, needsMajority
	case !attached && !open.Sealed && len(m.holders(open)) < min(len(open.Replicas), 2):
		return Unavailable, "attaching needs two of the nodes that hold the last writes"
	case m.state.Roots[record.ID].Lost > 0:
		return Degraded, fmt.Sprintf("%d blocks are lost, and reading them fails until they are written or trimmed; attaching lists them", m.state.Roots[record.ID].Lost)
	case p.domains < v.Copies:
		return Degraded, fmt.Sprintf("%d copies need as many failure domains, and nodes run in %d%s", v.Copies, p.domains, p.sharing)
	case v.LeastCopies < v.Copies:
		return Degraded, fmt.Sprintf("some data is in only %d of %d failure domains", v.LeastCopies, v.Copies)
	}
	return Healthy, ""
}

// holders returns the running nodes that have a copy.
func (m *summary) holders(e meta.Extent) []slot.DiskID {
	return slices.DeleteFunc(slices.Clone(e.Replicas), func(id slot.DiskID) bool { return !m.running(id) })
}

// some lists the first few names.
func some(names []string) string {
	const most = 5
	if len(names) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:most], ", "), len(names)-most)
	}
	return strings.Join(names, ", ")
}
