//go:build dropin

package main

import (
	"cmp"
	"slices"

	"golang.org/x/sys/unix"

	seam "github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/internal/soft/memory"
)

// hole is a part of a region whose own memory the device must not use.
type hole struct {
	span
	lost               bool   // for good; otherwise it is only protected
	serial             uint64 // of the report that made it
	readable, writable bool
	standIn            []byte // nil for a lost hole that swallows Writes
}

func (h hole) part(s span) hole {
	if s = s.within(h.span); !s.empty() && h.standIn != nil {
		h.standIn = h.standIn[s.start-h.start : s.end-h.start]
	}
	h.span = s
	return h
}

// sink takes the Writes to lost memory of which no copy was kept.
var sink = make([]byte, 64<<10)

// unprotect removes the holes in a range that are not lost.
func (r *region) unprotect(s span) {
	var kept []hole
	for _, h := range r.holes {
		if h.lost || h.within(s).empty() {
			kept = append(kept, h)
		} else {
			kept = append(kept, h.part(span{h.start, s.start}), h.part(span{s.end, h.end}))
		}
	}
	r.holes = slices.DeleteFunc(kept, func(h hole) bool { return h.empty() })
}

// pierce makes holes wherever the region still has its own memory in a range.
func (r *region) pierce(s span, newHole func(span) hole) {
	s = s.within(r.memory)
	r.unprotect(s)
	at := s.start
	for _, next := range append(slices.Clone(r.holes), hole{span: span{s.end, s.end}}) {
		if gap := (span{at, next.start}).within(s); !gap.empty() {
			r.holes = append(r.holes, newHole(gap))
		}
		at = max(at, next.end)
	}
	slices.SortFunc(r.holes, func(a, b hole) int { return cmp.Compare(a.start, b.start) })
}

// publishHoles returns once the device keeps out of them.
func (r *region) publishHoles() {
	holes := make([]memory.Hole, len(r.holes))
	for i, h := range r.holes {
		holes[i] = memory.Hole{
			Offset: int(h.start - r.memory.start), Length: int(h.end - h.start), StandIn: h.standIn, Readable: h.readable, Writable: h.writable,
		}
		if h.standIn == nil {
			holes[i].StandIn = sink
		}
	}
	r.pierced.Store(slices.ContainsFunc(r.holes, func(h hole) bool { return h.lost }))
	seam.Behind(r.MR).(seam.Pierceable).SetHoles(holes)
}

// copyOf returns nil for memory that cannot be read.
func copyOf(s span) []byte {
	kept := make([]byte, s.end-s.start)
	to := []unix.Iovec{{Base: &kept[0], Len: uint64(len(kept))}}
	if n, _ := unix.ProcessVMReadv(unix.Gettid(), to, []unix.RemoteIovec{{Base: uintptr(s.start), Len: len(kept)}}, 0); n != len(kept) {
		return nil
	}
	return kept
}
