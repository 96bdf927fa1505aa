//go:build linux

package shm

import (
	"errors"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/soft"
	"github.com/farwire/farwire/internal/soft/memory"
)

const (
	// Each region that peers can map holds a descriptor. Beyond this many in the
	// process, or a quarter of its limit, regions are private, and slower.
	maxSharedRegions = 4096
	// copyWait bounds the wait for a peer's copy in progress, which takes microseconds.
	copyWait = 2 * time.Second
)

var sharedRegions atomic.Int64

// region is the memory of a region that peers may map.
type region struct {
	mapped []byte
	file   int
	id     uint64 // never reused, unlike a key
	rights rdma.Access
	links  map[*link]struct{} // have been sent the file
}

// mappableRights returns the rights that a mapping of a region can carry. Whoever
// can map can read, and whoever can do atomics on a mapping can write.
func mappableRights(access rdma.Access) rdma.Access {
	switch {
	case access&rdma.RemoteRead == 0:
		return 0
	case access&rdma.RemoteWrite == 0:
		return rdma.RemoteRead
	}
	return access & rdma.RemoteAccess
}

// Share implements soft.Sharer.
func (d *Device) Share(size int, access rdma.Access) soft.Shared {
	r := &region{rights: mappableRights(access)}
	if size == 0 || r.rights == 0 {
		return nil
	}
	shared := r.share(size)
	d.Lock()
	defer d.Unlock()
	if !shared {
		d.counts.regionsNotShared++
		return nil
	}
	r.id = d.newID()
	return r
}

// share puts the region in a file of its own, if the process can spare one.
func (r *region) share(size int) bool {
	var limit unix.Rlimit
	count := sharedRegions.Add(1)
	err := unix.Getrlimit(unix.RLIMIT_NOFILE, &limit)
	if err == nil && uint64(count) <= min(maxSharedRegions, limit.Cur/4) {
		if r.file, r.mapped, err = newShared("farwire-region", size, r.rights&rdma.RemoteWrite != 0); err == nil {
			return true
		}
	}
	sharedRegions.Add(-1)
	return false
}

func (r *region) Bytes() []byte { return r.mapped }

// Withdraw need not wait for peers: once our mapping has gone, a copy that is under
// way reaches only pages that this process will never see again.
func (r *region) Withdraw() {
	for l := range r.links {
		l.withdraw(r)
	}
}

func (r *region) Free() error {
	unmap(r.mapped)
	closeFile(r.file)
	sharedRegions.Add(-1)
	return nil
}

// permit lets the peer of qp use a region by itself, if a mapping gives it nothing
// that the key and the QP do not. The peer has just presented that key.
func (qp *queuePair) permit(l *link, entry *memory.Region) answer {
	r, _ := entry.Owner.(*region)
	if r == nil || !qp.Responds() || r.rights&^qp.Attrs.Access&^rdma.RemoteAtomic != 0 ||
		qp.permitsOn != nil && qp.permitsOn != l || !l.grant(r) {
		return answer{}
	}
	qp.permitsOn = l
	return answer{rights: uint8(r.rights & qp.Attrs.Access), value: l.in.generation.Load(), region: r.id}
}

// grant sends the peer a region's file, once.
func (l *link) grant(r *region) bool {
	if _, sent := l.grants[r]; sent {
		return true
	}
	m := message{kind: messageMap, region: r.id, size: uint64(len(r.mapped)), writable: r.rights&rdma.RemoteWrite != 0}
	if len(l.grants)+l.unmapsOwed >= maxSharedRegions || l.socket.send(m, r.file) != nil {
		return false
	}
	if r.links == nil {
		r.links = map[*link]struct{}{}
	}
	l.grants[r], r.links[l] = struct{}{}, struct{}{}
	l.device.counts.regionsGranted++
	return true
}

// withdraw voids the peer's permits, and asks it to let go of a region's pages.
func (l *link) withdraw(r *region) {
	delete(l.grants, r)
	if l.err != nil {
		return
	}
	l.in.generation.Add(1)
	m := message{kind: messageUnmap, region: r.id}
	if err := l.socket.send(m, noFile); !errors.Is(err, unix.EAGAIN) {
		return
	}
	d := l.device
	l.unmapsOwed++
	d.workers.Go(func() {
		b := m.encode()
		_, _ = l.socket.Write(b[:]) // fails only when the link ends, which unmaps everything
		d.Lock()
		defer d.Unlock()
		l.unmapsOwed--
	})
}

// revokePermits returns when the peer no longer copies through qp. The peer names
// the QP and then reads the generation, and we do the reverse.
func (qp *queuePair) revokePermits() {
	l := qp.permitsOn
	if qp.permitsOn = nil; l == nil || l.err != nil {
		return
	}
	l.in.generation.Add(1)
	for began := time.Now(); l.in.copying.Load() == qp.QPN && !l.socket.hungUp(); time.Sleep(50 * time.Microsecond) {
		if time.Since(began) > copyWait {
			l.fail(errors.New("it stopped in the middle of a copy"))
			return
		}
	}
	raceSync()
}
