//go:build linux && race

package shm

import "sync/atomic"

var raceClock atomic.Uint32

// raceSync shows the race detector the order that shared memory, which it cannot
// see, gives to two devices in one process.
func raceSync() { raceClock.Add(1) }
