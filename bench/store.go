//go:build linux

package main

import (
	"context"
	"fmt"
	"sync"
	"syscall"
	"time"
)

const (
	smallVolume = 256 << 20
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
		row{name: "longest-wait-node-killed", unit: "s", ours: longestWait, targets: []target{{atMost: 3}}},
	)
	tenth := func(name, unit string, l load) row {
		return row{name: name, unit: unit, ours: l.on(large), targets: []target{{name: "a tenth of the data", baseline: l.on(ours), atLeast: 0.9}}}
	}
	register("store-10x", tenth("read-4KiB", "kIO/s", smallReads), tenth("write-4KiB", "kIO/s", smallWrites), tenth("read-1MiB", "GB/s", largeReads),
		row{name: "start-and-attach", unit: "s", ours: restartTime(large), targets: []target{{name: "a tenth of the data", baseline: restartTime(ours), atMost: 2}}})

	// Azure's figures bound the default path, which on one host is shm:.
	registerAgainstTCP("store-shm", ours, 1)
	registerAgainstTCP("store-roce", farstoreDev(smallVolume, "--device roce:"), 0)
}

// registerAgainstTCP sets no targets if bounded is zero.
func registerAgainstTCP(group string, ours nbdServer, bounded float64) {
	add := func(name, unit string, l load, azure float64) {
		tcp := target{name: "--transport tcp", baseline: l.on(farstoreDev(smallVolume, "--transport tcp")), atMost: azure * bounded}
		register(group, row{name: name, unit: unit, ours: l.on(ours), targets: []target{tcp}})
	}
	add("cpu-read-8KiB", "us", load{"--rw=randread --bs=8k --iodepth=1", cpuEach}, 0.655)
	add("cpu-write-8KiB", "us", load{"--rw=randwrite --bs=8k --iodepth=1", cpuEach}, 0.655)
	add("latency-read-1MiB", "us", load{"--rw=randread --bs=1m --iodepth=1", latency}, 0.762)
	add("latency-write-1MiB", "us", load{"--rw=randwrite --bs=1m --iodepth=1", latency}, 0.844)
}

func (l load) on(server nbdServer) probe {
	return func(ctx context.Context, e *env) (float64, error) {
		return server.prefilled(ctx, e, func(s *running) (float64, error) {
			result, err := s.fio(ctx, l.job, e.length)
			return l.figure(result), err
		})
	}
}

// longestWait kills each node in turn under reads and writes, so that one of them is the primary.
func longestWait(ctx context.Context, e *env) (float64, error) {
	const between = 5 * time.Second // a node is back after three
	return farstoreDev(smallVolume, "").prefilled(ctx, e, func(s *running) (float64, error) {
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
		r, err := s.fio(ctx, "--rw=randrw --bs=4k --iodepth=32", 3*between+time.Second)
		if killer.Wait(); killErr != nil {
			return 0, fmt.Errorf("killing a node: %w", killErr)
		}
		return max(r.Read.Latency.Max, r.Write.Latency.Max) / 1e9, err
	})
}

func restartTime(server nbdServer) probe {
	return func(ctx context.Context, e *env) (float64, error) {
		return server.prefilled(ctx, e, func(s *running) (float64, error) {
			s.stop()
			began := time.Now()
			err := s.start(ctx, e)
			return time.Since(began).Seconds(), err
		})
	}
}
