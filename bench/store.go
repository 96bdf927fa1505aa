//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"syscall"
	"time"
)

const (
	smallVolume = 128 << 20
	largeVolume = 10 * smallVolume
)

// A load is a job for fio, and the figure to take from it.
type load struct {
	job    string
	figure func(fioResult) float64
}

func thousands(r fioResult) float64 { return (r.Read.IOPS + r.Write.IOPS) / 1e3 }
func gigabytes(r fioResult) float64 { return r.Read.Bandwidth / 1e9 }
func latency(r fioResult) float64   { return (r.Read.Latency.Mean + r.Write.Latency.Mean) / 1e3 }

// cpuEach is what the server's processes spend on one I/O.
func cpuEach(r fioResult) float64 {
	return r.serverCPU.Seconds() * 1e6 / (r.Read.Count + r.Write.Count)
}

var (
	smallReads  = load{"--rw=randread --bs=4k --iodepth=32", thousands}
	smallWrites = load{"--rw=randwrite --bs=4k --iodepth=32", thousands}
	largeReads  = load{"--rw=read --bs=1m --iodepth=8", gigabytes}
)

func init() {
	ours, large, plain := farstoreDev(smallVolume, ""), farstoreDev(largeVolume, ""), nbdkit(smallVolume)
	synced := load{smallWrites.job + " --fsync=32", thousands}
	register("store",
		row{name: "read-4KiB", unit: "kIO/s", ours: smallReads.on(ours), targets: []target{{name: "nbdkit", baseline: smallReads.on(plain), atLeast: 0.8}}},
		row{name: "write-4KiB", unit: "kIO/s", ours: smallWrites.on(ours), targets: []target{{name: "nbdkit, --fsync=32", baseline: synced.on(plain), atLeast: 0.7}}},
		row{name: "read-1MiB", unit: "GB/s", ours: largeReads.on(ours), targets: []target{{name: "nbdkit", baseline: largeReads.on(plain), atLeast: 0.6}}},
		row{name: "longest-wait-node-killed", unit: "s", ours: once(longestWait), targets: []target{{atMost: 3}}},
	)
	const tenth = "a tenth of the data"
	same := func(name, unit string, l load) row {
		return row{name: name, unit: unit, ours: l.on(large), targets: []target{{name: tenth, baseline: l.lastOn(ours), atLeast: 0.9}}}
	}
	register("store-10x", same("read-4KiB", "kIO/s", smallReads), same("write-4KiB", "kIO/s", smallWrites), same("read-1MiB", "GB/s", largeReads),
		row{name: "attach", unit: "ms", ours: attachTime(large), targets: []target{{name: tenth, baseline: attachTime(ours), atMost: 2}}})

	// Azure's figures bound the default path, which on one host is shm:.
	// Each has a cluster of its own, so that all three have had the same writes.
	shm, udp, tcp := farstoreDev(smallVolume, ""), farstoreDev(smallVolume, "--device roce:"), farstoreDev(smallVolume, "--transport tcp")
	azure := func(name string, l load, bound float64) {
		const against = "--transport tcp"
		register("store-shm", row{name: name, unit: "us", ours: l.on(shm), targets: []target{{name: against, baseline: l.on(tcp), atMost: bound}}})
		register("store-roce", row{name: name, unit: "us", ours: l.on(udp), targets: []target{{name: against, baseline: l.lastOn(tcp)}}})
	}
	azure("cpu-read-8KiB", load{"--rw=randread --bs=8k --iodepth=1", cpuEach}, 0.655)
	azure("cpu-write-8KiB", load{"--rw=randwrite --bs=8k --iodepth=1", cpuEach}, 0.655)
	azure("latency-read-1MiB", load{"--rw=randread --bs=1m --iodepth=1", latency}, 0.762)
	azure("latency-write-1MiB", load{"--rw=randwrite --bs=1m --iodepth=1", latency}, 0.844)
}

// on measures for half of the usual time, as the store has so many rows.
func (l load) on(s *nbdServer) probe {
	volume := readVolume
	if strings.Contains(l.job, "write") {
		volume = writtenVolume
	}
	return func(ctx context.Context, e *env) (float64, error) {
		err := s.fill(ctx, e, volume)
		if err == nil && volume == readVolume {
			err = s.open(volume, s.size>>20) // the kernel may have dropped it from its cache
		}
		if err != nil {
			return 0, err
		}
		result, err := s.fio(ctx, volume, l.job, e.length/2)
		if err == nil {
			s.figures[l.job] = l.figure(result)
		}
		return s.figures[l.job], err
	}
}

// lastOn takes the figure that an earlier row has just measured, if one has.
func (l load) lastOn(s *nbdServer) probe {
	return func(ctx context.Context, e *env) (float64, error) {
		defer delete(s.figures, l.job)
		if figure, ok := s.figures[l.job]; ok {
			return figure, nil
		}
		return l.on(s)(ctx, e)
	}
}

// firstRoundOnly ends a series without failing it, as errMissing does.
type firstRoundOnly struct{}

func (firstRoundOnly) Error() string        { return "measured in the first round only" }
func (firstRoundOnly) Is(target error) bool { return target == errMissing }

func once(p probe) probe {
	done := false
	return func(ctx context.Context, e *env) (float64, error) {
		if done {
			return 0, firstRoundOnly{}
		}
		done = true
		return p(ctx, e)
	}
}

// longestWait kills each node in turn under reads and writes, so that one of them is the primary.
func longestWait(ctx context.Context, e *env) (float64, error) {
	const between = 5 * time.Second // a node is back after three
	s := farstoreDev(smallVolume, "")
	defer s.remove()
	if err := s.fill(ctx, e, writtenVolume); err != nil {
		return 0, err
	}
	var killer sync.WaitGroup
	var killErr error
	killer.Go(func() {
		time.Sleep(time.Second)
		for node := 1; node <= 3 && killErr == nil; node++ {
			var pid int
			if pid, killErr = s.nodePID(node); killErr == nil {
				killErr = syscall.Kill(pid, syscall.SIGKILL)
			}
			time.Sleep(between)
		}
	})
	r, err := s.fio(ctx, writtenVolume, "--rw=randrw --bs=4k --iodepth=32", 3*between)
	if killer.Wait(); killErr != nil {
		return 0, fmt.Errorf("killing a node: %w", killErr)
	}
	return max(r.Read.Latency.Max, r.Write.Latency.Max) / 1e9, err
}

// attachTime starts a cluster afresh, and times the first opening of a volume.
func attachTime(s *nbdServer) probe {
	return func(ctx context.Context, e *env) (float64, error) {
		if err := s.fill(ctx, e, readVolume); err != nil {
			return 0, err
		}
		s.stop()
		if err := s.start(ctx, e); err != nil {
			return 0, err
		}
		began := time.Now()
		err := s.open(readVolume, 0)
		return time.Since(began).Seconds() * 1e3, errors.Join(err, s.settle(ctx))
	}
}
