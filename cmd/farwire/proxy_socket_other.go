//go:build !linux

package main

import (
	"syscall"
	"time"
)

// undelivered cannot ask the system, and allows output about as long again as this pause.
func undelivered(_ syscall.Conn, pause time.Duration) bool { return pause < 100*time.Millisecond }
