//go:build !linux

package perf

import "runtime"

func yield() { runtime.Gosched() }
