//go:build dropin

package main

// #include "calls.h"
import "C"

import (
	"math"
	"os"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/verbs"
)

const (
	rights = C.IBV_ACCESS_LOCAL_WRITE | remoteRights | flushRights | C.IBV_ACCESS_MW_BIND
	hints  = C.IBV_ACCESS_HUGETLB | C.IBV_ACCESS_OPTIONAL_RANGE

	// Go takes a pointer below this for a bug, and Linux maps nothing there.
	lowestAddress = 4096
)

// bytesAt returns the program's memory, which the garbage collector does not own.
func bytesAt(addr uint64, length int) []byte {
	return unsafe.Slice((*byte)(unsafe.Add(nil, addr)), length)
}

// canPopulate says whether the kernel, from 5.14 on, can check and fault in pages for us.
var canPopulate = sync.OnceValue(func() bool {
	_, _, errno := unix.Syscall(unix.SYS_MADVISE, 0, 0, unix.MADV_POPULATE_READ)
	return errno == 0
})

// canRegisterEverything says whether one region can span the address space. Libraries lie near its top.
func canRegisterEverything() bool { return uint64(uintptr(unsafe.Pointer(&limits))) < limits.MaxRegion }

// populate does what pinning would, short of the pin: it refuses a bad range and faults in a good one.
func populate(addr, length uint64, write bool) error {
	if length == 0 {
		return nil
	}
	call, how := uintptr(unix.SYS_MADVISE), unix.MADV_POPULATE_READ
	switch {
	case !canPopulate():
		call, how = unix.SYS_MSYNC, unix.MS_ASYNC // finds at least what is not mapped
	case write:
		how = unix.MADV_POPULATE_WRITE
	}
	offset := addr % uint64(os.Getpagesize())
	if _, _, errno := unix.Syscall(call, uintptr(addr-offset), uintptr(length+offset), uintptr(how)); errno != 0 {
		return refuse(unix.EFAULT, "the %d bytes at %#x are not all mapped with the rights that access needs (%v)", length, addr, errno)
	}
	return nil
}

// placement is a region's memory, as package verbs takes it.
type placement struct {
	buf    []byte
	base   uint64
	access verbs.Access
}

func place(r *C.struct_fw_region) (p placement, err error) {
	addr, length, iova := uint64(uintptr(r.addr)), uint64(r.length), uint64(r.iova)
	onDemand := r.access&C.IBV_ACCESS_ON_DEMAND != 0
	if r.access&C.IBV_ACCESS_ZERO_BASED != 0 {
		iova = 0
	}
	if onDemand && addr == 0 && length == math.MaxUint64 && canRegisterEverything() {
		addr, length, iova = lowestAddress, limits.MaxRegion-lowestAddress, lowestAddress
	}
	switch {
	case r.access&^(rights|hints|C.IBV_ACCESS_ZERO_BASED|C.IBV_ACCESS_ON_DEMAND) != 0:
		return p, unsupported("access is %#x, which has a flag that the device lacks", r.access)
	case onDemand && !canPopulate():
		return p, unsupported("IBV_ACCESS_ON_DEMAND needs Linux 5.14")
	case length > limits.MaxRegion || addr+length < addr:
		return p, invalid("length is %d; allowed: up to max_mr_size, %d, within the address space", length, limits.MaxRegion)
	case length > 0 && addr < lowestAddress:
		return p, refuse(unix.EFAULT, "addr is %#x", addr)
	}
	p = placement{base: iova, access: verbs.Access(r.access & rights)}
	if length > 0 {
		p.buf = bytesAt(addr, int(length))
	}
	if onDemand {
		p.access |= verbs.OnDemand
		return p, nil
	}
	return p, populate(addr, length, p.access&verbs.LocalWrite != 0)
}

func (p placement) register(pd *verbs.PD, pierced *atomic.Bool) (*verbs.MR, error) {
	switch {
	case len(regionsByKey) == limits.MaxMRs:
		return nil, refuse(unix.ENOMEM, "the process has max_mr regions, %d", limits.MaxMRs)
	case p.access&verbs.RemoteFlushPersistent != 0:
		return p.registerDurable(pd, pierced)
	}
	return pd.RegisterAt(p.buf, p.base, p.access)
}

type region struct {
	object
	*verbs.MR
	spec C.struct_fw_region

	// See loss.go.
	memory  span
	slot    int
	serial  uint64
	holes   []hole
	pierced atomic.Bool // some of its memory is lost
}

// regionsByKey holds every region by its local key.
var regionsByKey = map[uint32]*region{}

func (r *region) localKey() uint32 { return r.Span(0, 0).Key }

func (r *region) release() error {
	err := r.Close()
	if err == nil {
		delete(regionsByKey, r.localKey())
		r.unwatch()
	}
	return err
}

func (r *region) describe(mr *C.struct_ibv_mr) {
	*mr = C.struct_ibv_mr{
		context: r.spec.pd.context, pd: r.spec.pd, addr: r.spec.addr, length: r.spec.length,
		lkey: C.uint32_t(r.localKey()), rkey: C.uint32_t(r.Remote().Key),
	}
}

//export fw_reg_mr
func fw_reg_mr(mr *C.struct_ibv_mr, spec *C.struct_fw_region) C.int {
	return control("ibv_reg_mr", func() error {
		mu.Unlock() // faulting in a large region takes long
		p, err := place(spec)
		mu.Lock()
		if err != nil {
			return err
		}
		pd, err := domainAt(spec.pd)
		if err != nil {
			return err
		}
		r := &region{spec: *spec}
		if r.MR, err = p.register(pd.PD, &r.pierced); err != nil {
			return err
		}
		r.watch(p)
		r.describe(mr)
		regionsByKey[r.localKey()] = r
		adopt(pd.context, mr, r)
		return nil
	})
}

//export fw_rereg_mr
func fw_rereg_mr(mr *C.struct_ibv_mr, flags C.int, change *C.struct_fw_region) C.int {
	return control("ibv_rereg_mr", func() error {
		r, err := find[region]("mr", mr)
		if err != nil {
			return err
		}
		if flags == 0 || flags&^C.IBV_REREG_MR_FLAGS_SUPPORTED != 0 {
			return invalid("flags is %#x; allowed: the bits of %#x, at least one", flags, C.IBV_REREG_MR_FLAGS_SUPPORTED)
		}
		spec := r.spec
		if flags&C.IBV_REREG_MR_CHANGE_TRANSLATION != 0 {
			spec.addr, spec.length, spec.iova = change.addr, change.length, change.iova
		}
		if flags&C.IBV_REREG_MR_CHANGE_PD != 0 {
			spec.pd = change.pd
		}
		if flags&C.IBV_REREG_MR_CHANGE_ACCESS != 0 {
			spec.access = change.access
		}
		if err := r.move(&spec, flags&C.IBV_REREG_MR_CHANGE_TRANSLATION != 0); err != nil {
			return err
		}
		r.describe(mr)
		return nil
	})
}

func (r *region) move(spec *C.struct_fw_region, readdressed bool) error {
	pd, err := domainAt(spec.pd)
	if err != nil {
		return err
	}
	if pd.context != r.context {
		return invalid("pd belongs to another context")
	}
	if !readdressed && len(r.holes) > 0 {
		return refuse(unix.EFAULT, "some of the region's memory has been unmapped or protected; give it an address too")
	}
	p, err := place(spec)
	if err != nil {
		return err
	}
	if p.access&verbs.RemoteFlushPersistent != 0 {
		return unsupported("IBV_ACCESS_FLUSH_PERSISTENT needs a fresh ibv_reg_mr, which checks the file")
	}
	if err := r.Reregister(pd.PD, p.buf, p.base, p.access); err != nil {
		return err
	}
	r.spec = *spec
	r.unwatch()
	r.watch(p)
	return nil
}

//export fw_advise_mr
func fw_advise_mr(pd *C.struct_ibv_pd, advice C.int, flags C.uint32_t, list *C.struct_ibv_sge, count C.uint32_t) C.int {
	return control("ibv_advise_mr", func() error {
		if advice < 0 || advice > C.IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT {
			return unsupported("advice is %d", advice)
		}
		if flags&^C.IBV_ADVISE_MR_FLAG_FLUSH != 0 || list == nil || count == 0 {
			return invalid("flags is %#x and num_sge is %d; allowed: IBV_ADVISE_MR_FLAG_FLUSH, and at least 1", flags, count)
		}
		for _, sge := range unsafe.Slice(list, count) {
			if err := prefetch(pd, advice, sge); err != nil {
				return err
			}
		}
		return nil
	})
}

func prefetch(pd *C.struct_ibv_pd, advice C.int, sge C.struct_ibv_sge) error {
	r := regionsByKey[uint32(sge.lkey)]
	if r == nil || r.spec.access&C.IBV_ACCESS_ON_DEMAND == 0 {
		return refuse(unix.EFAULT, "lkey %#x is not that of an on-demand region", sge.lkey)
	}
	whole, write := r.Remote(), advice == C.IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE
	offset := uint64(sge.addr) - whole.Addr
	switch {
	case r.spec.pd != pd || write && r.spec.access&C.IBV_ACCESS_LOCAL_WRITE == 0:
		return refuse(unix.EPERM, "the region of lkey %#x is in another PD, or is not writable", sge.lkey)
	case offset >= whole.Length || uint64(sge.length) > whole.Length-offset:
		return refuse(unix.EFAULT, "the %d bytes at %#x are outside the region of lkey %#x", sge.length, sge.addr, sge.lkey)
	case advice == C.IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT:
		return nil // the device has no page table of its own to fill
	}
	return populate(uint64(uintptr(unsafe.Pointer(&r.Bytes()[offset]))), uint64(sge.length), write)
}

//export fw_dereg_mr
func fw_dereg_mr(mr *C.struct_ibv_mr) C.int { return destroy("ibv_dereg_mr", mr, nil) }
