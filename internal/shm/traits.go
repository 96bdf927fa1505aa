//go:build linux

package shm

import "github.com/farwire/farwire/internal/rdma/device"

// Traits are those of every shm: device.
var Traits = device.Traits{SameHost: true, MapsRegions: true, Type2Windows: true, Durable: true}
