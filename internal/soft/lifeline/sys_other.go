//go:build !linux

package lifeline

import (
	"net"
	"time"
)

func limitSilence(uintptr, time.Duration) {}

// allAcknowledged cannot tell here, so a host that vanishes while a request waits
// passes for a stopped process until the system's own timeout ends the line.
func allAcknowledged(*net.TCPConn) bool { return true }
