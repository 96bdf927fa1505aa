//go:build dropin

package main

// #include "calls.h"
import "C"

import (
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// This file acts on the shim's reports of registered memory that goes away: see shim/loss.c.

// maxCopied bounds what one report keeps of the old contents, for late Reads and Sends.
const maxCopied = 16 << 20

// watched holds the regions by their places in shared.ranges.
var watched struct {
	regions []*region
	free    []int
}

func atomic32(field *C.uint32_t) *atomic.Uint32 { return (*atomic.Uint32)(unsafe.Pointer(field)) }
func atomic64(field *C.uint64_t) *atomic.Uint64 { return (*atomic.Uint64)(unsafe.Pointer(field)) }

var startWatching = sync.OnceFunc(func() { go serveLosses() })

func (r *region) shownRange() *C.struct_fw_range {
	return &unsafe.Slice(shared.ranges, C.FW_MAX_REGIONS)[r.slot]
}

// watch shows the shim where a region's memory is.
func (r *region) watch(p placement) {
	startWatching()
	if last := len(watched.free) - 1; last >= 0 {
		r.slot, watched.free = watched.free[last], watched.free[:last]
	} else {
		r.slot, watched.regions = len(watched.regions), append(watched.regions, nil)
	}
	start := uint64(uintptr(unsafe.Pointer(unsafe.SliceData(p.buf))))
	r.memory, r.holes, r.serial = span{start, start + uint64(len(p.buf))}, nil, atomic64(&shared.serial).Add(1)
	r.pierced.Store(false)
	watched.regions[r.slot] = r
	shown := r.shownRange()
	shown.on_demand = r.spec.access & C.IBV_ACCESS_ON_DEMAND
	atomic64(&shown.start).Store(r.memory.start)
	atomic64(&shown.end).Store(r.memory.end)
	atomic32(&shared.range_count).Store(uint32(len(watched.regions)))
}

func (r *region) unwatch() {
	atomic64(&r.shownRange().end).Store(0)
	watched.regions[r.slot], watched.free = nil, append(watched.free, r.slot)
	if len(watched.free) == len(watched.regions) {
		watched.regions, watched.free = watched.regions[:0], watched.free[:0]
		atomic32(&shared.range_count).Store(0)
	}
}

// regionsIn leaves out on-demand regions, which follow whatever is mapped, and those registered after a report began.
func regionsIn(s span, serial uint64) (found []*region) {
	for _, r := range watched.regions {
		if r != nil && !r.memory.within(s).empty() && r.serial <= serial && r.spec.access&C.IBV_ACCESS_ON_DEMAND == 0 {
			found = append(found, r)
		}
	}
	return found
}

func serveLosses() {
	for {
		C.sem_wait(&shared.loss_begun)
		waits := atomic32(&shared.loss_waits).Swap(0) != 0
		mu.Lock()
		undoPatches()
		if report := &shared.loss; waits {
			l := loss{kind: report.kind, span: span{uint64(report.start), uint64(report.end)}, serial: uint64(report.serial), prot: int(report.prot)}
			l.apply()
		}
		mu.Unlock()
		if waits {
			C.sem_post(&shared.loss_done)
		}
	}
}

// loss is a struct fw_loss, being applied.
type loss struct {
	kind uint32
	span
	serial uint64
	prot   int
	copied uint64
}

func (l *loss) apply() {
	mappings := sync.OnceValue(func() []mapping {
		found, err := mappingsIn(l.span)
		if err != nil { // and so the memory is taken for the usual kind
			return []mapping{{span: l.span, readable: true, writable: true}}
		}
		return found
	})
	if l.kind == C.FW_DETACHING {
		l.kind, l.end = C.FW_UNMAPPING, segmentEnd(l.start, mappings())
	}
	for _, r := range regionsIn(l.span, l.serial) {
		l.applyTo(r, mappings)
		r.publishHoles()
	}
}

// segmentEnd returns the end of the shared memory segment that is attached at start.
func segmentEnd(start uint64, mappings []mapping) uint64 {
	for _, m := range mappings {
		if m.start == start && m.shared && m.path == mappings[0].path {
			start = m.end
		}
	}
	return start
}

func (l *loss) applyTo(r *region, mappings func() []mapping) {
	switch l.kind {
	case C.FW_KEPT:
		r.holes = slices.DeleteFunc(r.holes, func(h hole) bool { return h.lost && h.serial == l.serial })
	case C.FW_UNMAPPED:
		r.pierce(l.span, l.swallowing)
	case C.FW_MOVING:
		r.pierce(l.span, l.refusing)
	case C.FW_PROTECTING:
		for _, m := range mappings() {
			r.protect(m.within(l.span), m.readable && l.prot&unix.PROT_READ != 0, m.writable && l.prot&unix.PROT_WRITE != 0)
		}
	case C.FW_PROTECTED:
		r.unprotect(l.span)
		for _, m := range mappings() {
			r.protect(m.within(l.span), m.readable, m.writable)
		}
	default:
		for _, m := range mappings() {
			if !m.shared {
				r.pierce(m.within(l.span), l.copying)
			} else if l.kind != C.FW_DISCARDING { // which leaves shared pages as they are
				r.pierce(m.within(l.span), l.refusing)
			}
		}
	}
}

// refusing is for pages that live on elsewhere, where a Write that was swallowed would be missed.
func (l *loss) refusing(s span) hole { return hole{span: s, lost: true, serial: l.serial} }

func (l *loss) swallowing(s span) hole {
	return hole{span: s, lost: true, serial: l.serial, writable: true}
}

func (l *loss) copying(s span) hole {
	h := l.swallowing(s)
	if size := s.end - s.start; l.copied+size <= maxCopied {
		l.copied, h.standIn = l.copied+size, copyOf(s)
		h.readable = h.standIn != nil
	}
	return h
}

func (r *region) protect(s span, readable, writable bool) {
	if !readable || !writable {
		r.pierce(s, func(s span) hole { return hole{span: s, readable: readable, writable: writable, standIn: s.bytes()} })
	}
}

// undoPatches takes back the pages that the shim lent to the device after its faults.
func undoPatches() {
	size, undone := uint64(os.Getpagesize()), atomic32(&shared.patches_undone)
	touched := map[*region]bool{}
	l := &loss{serial: atomic64(&shared.serial).Add(1)}
	for ; undone.Load() != atomic32(&shared.patches_made).Load(); undone.Add(1) {
		patch := unsafe.Slice(shared.patches, C.FW_MAX_PATCHES)[undone.Load()%C.FW_MAX_PATCHES]
		page, newHole := span{uint64(patch.page), uint64(patch.page) + size}, l.swallowing
		if patch.aside != 0 {
			newHole = l.refusing
		}
		for _, r := range regionsIn(page, l.serial) {
			r.pierce(page, newHole)
			r.publishHoles()
			touched[r] = true
		}
		at := unsafe.Pointer(&page.bytes()[0])
		if patch.aside == 0 {
			report("unmapping a page", unix.MunmapPtr(at, uintptr(size)))
			continue
		}
		_, err := unix.MremapPtr(unsafe.Add(nil, patch.aside), uintptr(size), at, uintptr(size), unix.MREMAP_MAYMOVE|unix.MREMAP_FIXED)
		report("putting a page back", err)
	}
	for r := range touched {
		r.pierceUnmapped(l)
	}
}

// pierceUnmapped spares the device a fault for each of the other pages that have gone.
func (r *region) pierceUnmapped(l *loss) {
	mappings, err := mappingsIn(r.memory)
	if err != nil {
		return
	}
	at := r.memory.start
	for _, m := range append(mappings, mapping{span: span{r.memory.end, r.memory.end}}) {
		r.pierce(span{at, m.start}, l.swallowing)
		at = m.end
	}
	r.publishHoles()
}
