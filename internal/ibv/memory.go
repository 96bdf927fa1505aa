//go:build linux && (amd64 || arm64) && !noibv

package ibv

import (
	"errors"
	"os"
	"runtime"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
)

type domain struct {
	nic *nic
	c   handle
}

func (d *nic) NewPD() (device.PD, error) {
	c, err := lib.allocPD.create(addressOf(d.context))
	if err != nil {
		return nil, failed(err, "creating a PD")
	}
	return &domain{d, c}, nil
}

func (pd *domain) Close() error { return failed(lib.deallocPD.do(pd.c), "closing a PD") }

// release frees a C object that posts may look into. They find it nil meanwhile,
// and do not have to wait for the kernel.
func release[T any](d *nic, object **T, free function) error {
	swap := func(with *T) (old *T) {
		d.handles.Lock()
		defer d.handles.Unlock()
		old, *object = *object, with
		return old
	}
	c := swap(nil)
	if c == nil {
		return nil
	}
	err := free.do(addressOf(c))
	if err != nil {
		swap(c)
	}
	return err
}

// A region of no bytes has no C object, as drivers refuse those.
type region struct {
	nic        *nic
	c          *cMR // guarded by nic.handles
	buf        []byte
	base       uint64
	lkey, rkey uint32
	pinner     runtime.Pinner
	mapped     bool        // buf is ours, from mmap
	everBound  atomic.Bool // a window has been bound to it
}

// Register moves a base of 0 up to buf's offset in its page: the kernel refuses
// an address whose offset differs from that of the memory.
func (pd *domain) Register(buf []byte, base uint64, access rdma.Access) (device.MR, error) {
	r := &region{nic: pd.nic, buf: buf, base: base}
	if len(buf) == 0 {
		return r, nil
	}
	r.pinner.Pin(&buf[0])
	page := uint64(os.Getpagesize())
	offset := uint64(addressOf(&buf[0])) % page
	if base == 0 {
		r.base = offset
	}
	if r.base%page != offset {
		r.pinner.Unpin()
		return nil, rdma.Errorf(rdma.ErrInvalid, "the base address is %#x; allowed on a real NIC: 0, "+
			"or one that lies %d bytes into a page of %d, as the memory does", base, offset, page)
	}
	if err := pd.register(r, access); err != nil {
		r.pinner.Unpin()
		return nil, err
	}
	return r, nil
}

func (pd *domain) Alloc(size int, access rdma.Access) (device.MR, []byte, error) {
	if size == 0 {
		return &region{nic: pd.nic}, []byte{}, nil
	}
	buf, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, nil, failed(err, "allocating %d bytes", size)
	}
	_ = unix.Madvise(buf, unix.MADV_HUGEPAGE) // only a hint: large pages spare the NIC's translation cache
	r := &region{nic: pd.nic, buf: buf, mapped: true}
	if err := pd.register(r, access); err != nil {
		return nil, nil, errors.Join(err, unix.Munmap(buf))
	}
	return r, buf, nil
}

func (pd *domain) register(r *region, access rdma.Access) error {
	d := pd.nic
	c, err := lib.register.create(pd.c, addressOf(&r.buf[0]), uintptr(len(r.buf)), uintptr(r.base), uintptr(d.grantable(access)))
	if err != nil {
		return failedToPin(err, "registering %d bytes", len(r.buf))
	}
	r.c = pointer[cMR](c)
	r.lkey, r.rkey = r.c.lkey, r.c.rkey
	d.handles.Lock()
	defer d.handles.Unlock()
	d.regions[r.lkey] = r
	return nil
}

// grantable leaves out the rights to what the NIC cannot do, which some refuse.
func (d *nic) grantable(access rdma.Access) uint32 {
	if !d.limits.Atomics {
		access &^= rdma.RemoteAtomic
	}
	if d.limits.MaxMWs == 0 {
		access &^= rdma.WindowBind
	}
	return uint32(access)
}

func (r *region) Keys() (local, remote uint32) { return r.lkey, r.rkey }

// Base returns the address of the first byte.
func (r *region) Base() uint64 { return r.base }

func (r *region) Close() error {
	d := r.nic
	switch err := release(d, &r.c, lib.deregister); {
	case err != nil && r.everBound.Load(): // drivers differ in the errno
		return rdma.Errorf(rdma.ErrBusy, "a memory window is still bound to the region; close or invalidate it first (%w)", err)
	case err != nil:
		return failed(err, "deregistering %d bytes", len(r.buf))
	}
	d.handles.Lock()
	if d.regions[r.lkey] == r {
		delete(d.regions, r.lkey)
	}
	d.handles.Unlock()
	r.pinner.Unpin()
	if r.mapped {
		return unix.Munmap(r.buf)
	}
	return nil
}

// readGRH copies the network header from the start of a datagram's buffer.
func (d *nic) readGRH(span rdma.Span, grh *[rdma.GRHSize]byte) []byte {
	d.handles.RLock()
	defer d.handles.RUnlock()
	r := d.regions[span.Key]
	if r == nil || span.Addr-r.base > uint64(len(r.buf)) {
		return nil
	}
	return grh[:copy(grh[:min(span.Length, len(grh))], r.buf[span.Addr-r.base:])]
}

type addressHandle struct {
	nic *nic
	c   *byte // guarded by nic.handles
}

func (pd *domain) NewAH(path rdma.Path) (device.AH, error) {
	if !path.Peer.Addr().IsValid() && path.LID == 0 {
		return nil, rdma.Errorf(rdma.ErrInvalid, "Path.Peer is empty; an address handle needs the peer's address")
	}
	r, err := pd.nic.route(path)
	if err != nil {
		return nil, err
	}
	c, err := lib.createAH.create(pd.c, uintptr(unsafe.Pointer(&r.attr)))
	if err != nil {
		return nil, failed(err, "finding the way from %v (GID %d) to %v", r.Source, r.attr.gidIndex, r.Peer.Addr())
	}
	return &addressHandle{pd.nic, pointer[byte](c)}, nil
}

func (ah *addressHandle) Close() error {
	return failed(release(ah.nic, &ah.c, lib.destroyAH), "closing an address handle")
}
