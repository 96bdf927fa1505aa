//go:build !linux

// Package pages finds out whether this process's memory can be touched.
package pages

// Resident has to assume the best on this system.
func Resident([]byte) bool { return true }

// Populate leaves the work to page faults on this system.
func Populate([]byte, bool) bool { return true }
