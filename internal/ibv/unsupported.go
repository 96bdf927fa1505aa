//go:build !linux || !(amd64 || arm64) || noibv

package ibv

import (
	"errors"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
)

// Open fails, as this build cannot load libibverbs.
func Open(device.Config) (device.Device, error) {
	return nil, rdma.Errorf(errors.ErrUnsupported,
		`real NICs need Linux on amd64 or arm64, and a build without the tag noibv; "roce:" works everywhere`)
}

// List returns no devices.
func List() []device.Info { return nil }
