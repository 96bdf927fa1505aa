package soak

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"syscall"
	"time"
)

// vitals are what a leak would make grow.
type vitals struct {
	Goroutines, Descriptors, Mappings int
	HeapKiB, ResidentKiB              int
}

func takeVitals() (*vitals, error) {
	debug.FreeOSMemory()
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	descriptors, listErr := os.ReadDir("/proc/self/fd")
	mappings, mapsErr := os.ReadFile("/proc/self/maps")
	pages, pagesErr := os.ReadFile("/proc/self/statm")
	var size, resident int
	_, scanErr := fmt.Sscan(string(pages), &size, &resident)
	return &vitals{
		Goroutines: runtime.NumGoroutine(), Descriptors: len(descriptors), Mappings: bytes.Count(mappings, []byte("\n")),
		HeapKiB: int(memory.HeapAlloc >> 10), ResidentKiB: resident * os.Getpagesize() >> 10,
	}, errors.Join(listErr, mapsErr, pagesErr, scanErr)
}

// within allows for queues that reach a new depth, for slabs that a few blocks
// keep, and for the runtime's own growth. It does not depend on the run's length.
// Each spare link costs a goroutine and two descriptors.
func (v *vitals) within(first *vitals, links int) bool {
	return v.Goroutines <= first.Goroutines+1+links && v.Descriptors <= first.Descriptors+1+2*links &&
		v.Mappings <= first.Mappings+24 &&
		v.HeapKiB <= first.HeapKiB+2<<10 && v.ResidentKiB <= first.ResidentKiB+12<<10
}

func processorTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // it fails only for bad arguments
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
