package sim

import (
	"cmp"
	"time"

	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/wait"
)

// aim is where a fault may strike, and for how long. All of it is drawn at random.
type aim struct {
	*run
	node, other *machine
	host        *host
	span        time.Duration
}

// fault is one kind of trouble. Faults strike one after another, from one
// goroutine, and so a fault may sleep. Whatever one leaves behind must end by
// itself, by run.after or in run.heal.
type fault struct {
	name   string
	weight int
	strike func(aim)
	// possible, if not nil, says whether it may strike now.
	possible func(aim) bool
}

var faults = []fault{
	{"a node loses power", 4, func(a aim) { a.crash(a.node) }, nil},
	{"a node is killed", 2, func(a aim) { a.kill(a.node) }, nil},
	{"a host is killed", 4, func(a aim) { a.host.kill() }, nil},
	{"everything loses power", 2, aim.blackOut, nil},
	{"a node is cut off", 2, func(a aim) { a.net.cut(a.node.name, "", a.span) }, nil},
	{"a link is cut", 2, aim.cutLink, nil},
	{"the writer is cut off", 2, func(a aim) { a.net.cut(a.writer(), "", meta.LeaseTime+a.span/2) }, nil},
	{"the writer goes on without etcd", 2, func(a aim) { a.net.cut(a.writer(), etcdName, 2*meta.LeaseTime+a.span/2) }, nil},
	{"the writer idles through a takeover", 2, aim.idleThroughTakeover, nil},
	{"etcd is cut off", 2, func(a aim) { a.net.cut(etcdName, "", a.span) }, nil},
	{"messages are lost, repeated and garbled", 2, aim.shakeNetwork, nil},
	{"syncs change speed", 2, aim.changeSyncTime, nil},
	{"others fill a disk", 2, aim.fillByOthers, nil},
	{"the volume fills disks", 2, aim.fillByVolume, nil},
	{"a node is drained", 2, aim.drain, nil},
	{"bits rot", 3, func(a aim) { a.spoil((*drive).rot) }, aim.holdsSpareCopies},
	{"sectors become unreadable", 2, func(a aim) { a.spoil((*drive).lose) }, aim.holdsSpareCopies},
	{"reads fail for a while", 2, aim.failReads, aim.expendable},
	{"a sync fails", 2, aim.failSync, aim.expendable},
	{"a disk is wiped", 2, aim.wipeDisk, aim.expendable},
	{"a directory is rolled back", 2, aim.rollBack, aim.mayRollBack},
	{"a directory is rolled back for a takeover", 3, aim.rollBackForTakeover, aim.mayRollBackOpen},
	{"etcd is restored from a backup", 1, aim.restoreEtcd, func(a aim) bool { return len(a.etcdBackups) > 0 }},
	{"etcd is lost", 1, aim.loseEtcd, nil},
}

func (a aim) blackOut() {
	a.killHosts()
	a.rebootNodes()
}

func (a aim) rebootNodes() {
	for _, m := range a.nodes {
		m.process.kill()
	}
	for _, m := range a.nodes {
		a.crash(m)
		a.start(m)
	}
}

func (a aim) cutLink() {
	a.net.cut(a.node.name, []string{a.other.name, a.host.machine, etcdName}[a.n(3)], a.span)
}

// writer returns the machine that has the volume, or any host if none has.
func (r *run) writer() (machine string) {
	r.admin.DB.View(func(s *meta.State) { machine = s.Owners[s.Volumes[volumeName].ID].Who })
	return cmp.Or(machine, "host0")
}

// idleThroughTakeover leaves only the fences to stop a writer: it has room in its
// extent, and has heard nothing. They must last through a loss of power.
func (a aim) idleThroughTakeover() {
	writer, idle := a.writer(), meta.LeaseTime+2*time.Second
	a.mu.Lock()
	a.hushed[writer] = time.Now().Add(idle)
	a.mu.Unlock()
	a.net.cut(writer, etcdName, idle+time.Second)
	if a.n(2) == 0 && wait.For(a.ctx, idle-time.Second-a.duration(time.Second)) {
		a.rebootNodes()
	}
}

func (a aim) shakeNetwork() {
	a.net.set(func(n *network) { n.flaky = []int{0, 3, 20}[a.n(3)] })
}

func (a aim) changeSyncTime() {
	a.node.drive.set(func(d *drive) { d.syncTime = []time.Duration{1, 20, 150}[a.n(3)] * time.Millisecond })
}

func (a aim) fillByOthers() {
	full := a.node.drive
	full.set(func(d *drive) { d.taken += d.freeLocked() })
	a.after(a.span, func() { full.set(func(d *drive) { d.taken = 0 }) })
}

// fillByVolume leaves one disk, or all, so little room that the workload soon takes it.
func (a aim) fillByVolume() {
	for _, m := range [][]*machine{{a.node}, a.nodes}[a.n(2)] {
		small := m.drive
		small.set(func(d *drive) {
			used := d.usedLocked()
			d.size = used + int64(a.n(int(used)+1))
		})
		a.after(a.span, func() { small.set(func(d *drive) { d.size = driveSize }) })
	}
}

func (a aim) drain() {
	id := a.node.drive.diskID()
	set := func(draining bool) {
		_ = a.adminDB().ChangeDisk(a.Context(), id, func(d *meta.Disk) { d.Draining = draining }) // it may have been forgotten
	}
	set(true)
	a.after(a.span, func() { set(false) })
}
