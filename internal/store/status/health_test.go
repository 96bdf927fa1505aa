package status

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/farwire/farwire/internal/store/command"
	"github.com/farwire/farwire/internal/store/kv"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/slot"
)

// scene starts as three nodes and an attached volume with one open extent.
type scene struct {
	*meta.State
	heard
}

func newScene() *scene {
	s := &scene{State: &meta.State{
		Disks: map[slot.DiskID]meta.Disk{}, Live: map[slot.DiskID]bool{},
		Volumes: map[string]meta.Volume{"v": {ID: 1, Name: "v", Copies: 3, Open: 2}},
		Owners:  map[meta.VolumeID]meta.Owner{1: {Who: "a writer"}},
		Roots:   map[meta.VolumeID]meta.Root{1: {}},
		Extents: map[slot.ExtentID]meta.Extent{2: {ID: 2, Volume: 1, Copies: 3, Replicas: []slot.DiskID{1, 2, 3}}},
	}, heard: heard{answers: map[slot.DiskID]answer{}}}
	return s.add(true, 1, 2, 3)
}

func (s *scene) add(running bool, ids ...slot.DiskID) *scene {
	for _, id := range ids {
		name := fmt.Sprintf("n%d", uint64(id))
		s.Disks[id] = meta.Disk{ID: id, Name: name, Domain: name}
		if delete(s.Live, id); running {
			s.Live[id] = true
		}
	}
	return s
}

func (s *scene) change(how func(*meta.Disk), ids ...slot.DiskID) {
	for _, id := range ids {
		d := s.Disks[id]
		how(&d)
		s.Disks[id] = d
	}
}

func TestHealthIsWhatIOWouldMeet(t *testing.T) {
	together := func(d *meta.Disk) { d.Domain = "rack" }
	full := answer{health: command.Health{Full: true}}
	for name, c := range map[string]struct {
		arrange                 func(*scene)
		health, volume, because string
	}{
		"all is well":   {func(*scene) {}, Healthy, Healthy, ""},
		"no quorum":     {func(s *scene) { s.etcdErr = errors.New("etcd: no answer") }, Unavailable, Unavailable, "etcd: no answer"},
		"halted":        {func(s *scene) { s.halted = errors.New("run recover") }, Unavailable, Unavailable, "run recover"},
		"a node stops":  {func(s *scene) { s.add(false, 3) }, Degraded, Degraded, "node n3 is not running"},
		"out of reach":  {func(s *scene) { s.answers[3] = answer{err: errors.New("refused")} }, Degraded, Degraded, "node n3 does not answer: refused"},
		"all stop":      {func(s *scene) { s.add(false, 1, 2, 3) }, Unavailable, Unavailable, "no node answers"},
		"a failed disk": {func(s *scene) { s.change(func(d *meta.Disk) { d.Failure = "EIO" }, 1) }, Degraded, Degraded, "node n1 has failed: EIO"},
		"lost blocks": {
			func(s *scene) { s.answers[1] = answer{health: command.Health{LostBlocks: 2}} }, Degraded, Healthy, "2 blocks that are damaged",
		},
		"full, with a spare": {func(s *scene) { s.add(true, 4).answers[1] = full }, Degraded, Healthy, "node n1 is full"},
		"full":               {func(s *scene) { s.answers[1] = full }, Unavailable, Unavailable, "volume v: writes fail for lack of space"},
		"no copy runs":       {func(s *scene) { s.add(false, 1, 2, 3).add(true, 4, 5, 6, 7) }, Unavailable, Unavailable, "no copy on a running node"},
		"under half":         {func(s *scene) { s.add(false, 4, 5, 6, 7) }, Unavailable, Unavailable, "3 of the 7 nodes"},
		"half":               {func(s *scene) { s.add(false, 4, 5, 6) }, Degraded, Healthy, "attaching needs more"},
		"half, detached":     {func(s *scene) { clear(s.add(false, 4, 5, 6).Owners) }, Unavailable, Unavailable, "attaching needs more"},
		"drained disks do not count": {
			func(s *scene) { s.add(false, 4, 5, 6, 7).change(func(d *meta.Disk) { d.Draining = true }, 4, 5, 6, 7) }, Healthy, Healthy, "",
		},
		"one copy of the last writes": {
			func(s *scene) { clear(s.add(false, 1, 2).add(true, 4, 5).Owners) }, Unavailable, Unavailable, "attaching needs two",
		},
		"two in a domain":         {func(s *scene) { s.change(together, 1, 2) }, Degraded, Degraded, "nodes n1, n2 share the domain rack"},
		"three in a domain":       {func(s *scene) { s.change(together, 1, 2, 3) }, Unavailable, Unavailable, "nodes n1, n2, n3 share the domain rack"},
		"copies share a domain":   {func(s *scene) { s.add(true, 4).change(together, 1, 2) }, Degraded, Degraded, "in only 2 of 3 failure domains"},
		"a spare shares a domain": {func(s *scene) { s.add(true, 4).change(together, 1, 4) }, Healthy, Healthy, ""},
	} {
		s := newScene()
		c.arrange(s)
		got := sumUp(s.State, s.heard)
		reasons := strings.Join(got.Reasons, "\n")
		if c.health == Unavailable {
			reasons = got.Reasons[0]
		}
		if v := got.Volumes[0]; got.Health != c.health || !strings.Contains(reasons, c.because) || (reasons == "") != (c.health == Healthy) ||
			v.Health != c.volume || (v.Reason == "") != (c.volume == Healthy) {
			t.Errorf("%s: the cluster is %s for %q, and the volume %s for %q", name, got.Health, got.Reasons, v.Health, v.Reason)
		}
	}
}

func TestEtcdIsWarnedOfBeforeIOMeetsIt(t *testing.T) {
	s := newScene()
	for used, warnings := range map[int64]int{49: 1, 50: 2} {
		s.etcd = kv.Condition{Used: used, Quota: 100, Absent: []string{"a member"}}
		if got := sumUp(s.State, s.heard); got.Health != Healthy || len(got.Warnings) != warnings {
			t.Errorf("with %d bytes used: %s, %q", used, got.Health, got.Warnings)
		}
	}
}
