//go:build !linux

package verbs

import (
	"errors"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
)

func init() {
	device.Register(device.Kind{
		Scheme: "shm", Traits: device.Traits{SameHost: true},
		Open: func(device.Config) (device.Device, error) {
			return nil, rdma.Errorf(errors.ErrUnsupported, "the shm device needs Linux; use \"roce:\", which also works within one host")
		},
		List: func() []device.Info { return nil },
	})
}
