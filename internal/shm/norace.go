//go:build linux && !race

package shm

func raceSync() {}
