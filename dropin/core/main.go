//go:build dropin

// Core is the Go half of the libibverbs replacement. The shim loads it on first
// use, and calls the functions that calls.h lists. It needs cgo and the verbs
// headers, so only the Makefile builds it, with the tag "dropin".
//
// One lock, mu, covers everything but posting and polling.
package main

// #include "calls.h"
import "C"

import (
	"cmp"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/internal/host/env"
	seam "github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/verbs"
)

var (
	mu      sync.Mutex
	device  *verbs.Device // shared by every context, and open until the process exits
	limits  verbs.Limits
	udpPort uint16
	guid    C.uint64_t
	shared  *C.struct_fw_shared
	logger  = newLogger()

	// Once exiting is set, threads that are still running see an idle device
	// rather than a closed one, which they would report as a failure.
	exiting atomic.Bool

	// retryFloor is the least time for which a QP waits on a silent peer. Programs
	// choose theirs for hardware, but this peer is a process that may lack a core.
	retryFloor = 4 * time.Second
)

func main() {}

func newLogger() *slog.Logger {
	level := slog.LevelWarn
	err := level.UnmarshalText([]byte(cmp.Or(os.Getenv("FARWIRE_LOG"), "warn")))
	l := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: level})).With("farwire", os.Getpid())
	if err != nil {
		l.Warn("FARWIRE_LOG must be debug, info, warn or error")
	}
	return l
}

//export fw_init
func fw_init(nodeGUID C.uint64_t, s *C.struct_fw_shared) C.int {
	guid, shared = nodeGUID, s
	go func() {
		for C.sem_wait(&shared.exit_begun) != 0 {
		}
		mu.Lock()
		exiting.Store(true)
		if device != nil {
			report("exit", device.Close())
		}
		mu.Unlock()
		C.sem_post(&shared.exit_done)
	}()
	return 0
}

// control runs a call that needs the device, and returns its errno.
func control(call string, do func() error) C.int {
	mu.Lock()
	defer mu.Unlock()
	if err := openDevice(); err != nil {
		return report(call, err)
	}
	return report(call, do())
}

var lastOpenFailure string

func openDevice() error {
	if device != nil {
		return nil
	}
	opened, err := openConfigured()
	if err != nil {
		// A program prints only the errno, and the way out is in the words.
		if err.Error() != lastOpenFailure {
			fmt.Fprintln(os.Stderr, "farwire:", err)
		}
		lastOpenFailure = err.Error()
		return err
	}
	device, limits = opened, opened.Limits()
	limits.MaxMRs = min(limits.MaxMRs, C.FW_MAX_REGIONS)
	udpPort = seam.Behind(device).(seam.Device).Info().Port // a GID has no room for a port, so peers are taken to be on ours
	shared.udp_port = C.int(udpPort)
	watchLinks()
	switchboard = seam.Behind(device).(seam.Switchboard)
	go dispatchEvents()
	go dispatchCallEvents()
	return nil
}

func openConfigured() (*verbs.Device, error) {
	name := env.Device()
	if named, _ := seam.ParseName(name); !named.UDP {
		return nil, refuse(unix.ENODEV, "FARWIRE_DEVICE is %q; C programs address peers by GID, so it must be a roce: device", name)
	}
	config := verbs.Config{KeyFile: env.KeyFile(), Logger: logger, HoldAcks: true} // fw_init closes it at exit
	if err := env.FillMode(&config.Mode); err != nil {
		return nil, err
	}
	if text := os.Getenv("FARWIRE_RETRY_FLOOR"); text != "" {
		floor, err := time.ParseDuration(text)
		if err != nil || floor < 0 {
			return nil, invalid("FARWIRE_RETRY_FLOOR is %q; want a duration such as 10s, or 0", text)
		}
		retryFloor = floor
	}
	return config.Open(name)
}
