//go:build linux

package shm

import (
	"errors"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/internal/soft/durable"
	"github.com/farwire/farwire/internal/soft/memory"
)

const (
	// Each region that peers can map holds a descriptor. Beyond this many in the
	// process, or a quarter of its limit, regions are private, and slower.
	maxSharedRegions = 4096
	// Private regions up to this size come from the Go heap.
	maxHeapRegion = 64 << 10
	// copyWait bounds the wait for a peer's copy in progress, which takes microseconds.
	copyWait = 2 * time.Second
)

var sharedRegions atomic.Int64

// region is a memory region.
type region struct {
	device  *Device
	entry   *memory.Region
	key     uint32
	mapped  []byte         // ours to unmap, if any
	store   *durable.Store // nil for volatile memory
	backing *memory.Backing

	// Peers may map the region if it has a file.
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

func (pd *protectionDomain) Register(buf []byte, base uint64, access rdma.Access) (device.MR, error) {
	if err := rdma.CheckVolatile(access); err != nil {
		return nil, err
	}
	return pd.add(&region{file: noFile}, buf, base, access), nil
}

func (pd *protectionDomain) RegisterDurable(buf []byte, base uint64, access rdma.Access, durability device.Durability) (device.MR, error) {
	store := durable.New(durability.Sync, durability.Quick)
	return pd.add(&region{file: noFile, store: store, backing: store.Backing(access, durability.Check)}, buf, base, access), nil
}

func (pd *protectionDomain) add(r *region, buf []byte, base uint64, access rdma.Access) *region {
	d := pd.device
	d.lock()
	defer d.unlock()
	r.device, r.id, r.entry = d, d.newID(), d.keys.Register(pd.id, buf, base, access)
	r.key, r.entry.Owner, r.entry.Backing = r.entry.Key(), r, r.backing
	if r.rights != 0 && r.file == noFile {
		d.counts.regionsNotShared++
	}
	return r
}

func (pd *protectionDomain) Alloc(size int, access rdma.Access) (device.MR, []byte, error) {
	if err := rdma.CheckVolatile(access); err != nil {
		return nil, nil, err
	}
	r := &region{file: noFile}
	if size > 0 {
		r.rights = mappableRights(access)
	}
	buf, err := r.allocate(size)
	if err != nil {
		return nil, nil, rdma.Errorf(rdma.ErrLimit, "allocating %d bytes: %w", size, err)
	}
	return pd.add(r, buf, 0, access), buf, nil
}

func (r *region) allocate(size int) (buf []byte, err error) {
	if r.rights != 0 && r.share(size) {
		return r.mapped, nil
	}
	if size <= maxHeapRegion {
		buf = make([]byte, size+cacheLine-1)
		skip := int(-uintptr(unsafe.Pointer(&buf[0])) % cacheLine)
		return buf[skip : skip+size : skip+size], nil
	}
	r.mapped, err = unix.Mmap(-1, 0, size, readWrite, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	return r.mapped, err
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

func (r *region) Keys() (local, remote uint32) { return r.key, r.key }

// Close need not wait for peers: once our mapping has gone, a copy that is under
// way reaches only pages that this process will never see again.
func (r *region) Close() error {
	d := r.device
	d.lock()
	if err := d.keys.Remove(r.entry); err != nil {
		d.unlock()
		return err
	}
	for l := range r.links {
		l.withdraw(r)
	}
	d.unlock()
	if r.store != nil {
		r.store.Wait()
	}
	unmap(r.mapped)
	if r.file != noFile {
		closeFile(r.file)
		sharedRegions.Add(-1)
	}
	return nil
}

// permit lets the peer of qp use a region by itself, if a mapping gives it nothing
// that the key and the QP do not. The peer has just presented that key.
func (qp *queuePair) permit(l *link, entry *memory.Region) answer {
	r, _ := entry.Owner.(*region)
	if r == nil || r.file == noFile || r.rights&^qp.attr.Access&^rdma.RemoteAtomic != 0 ||
		qp.permitsOn != nil && qp.permitsOn != l || !l.grant(r) {
		return answer{}
	}
	qp.permitsOn = l
	return answer{rights: uint8(r.rights & qp.attr.Access), value: l.in.generation.Load(), region: r.id}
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
		d.lock()
		defer d.unlock()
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
	for began := time.Now(); l.in.copying.Load() == qp.number && !l.socket.hungUp(); time.Sleep(50 * time.Microsecond) {
		if time.Since(began) > copyWait {
			l.fail(errors.New("it stopped in the middle of a copy"))
			return
		}
	}
	raceSync()
}
