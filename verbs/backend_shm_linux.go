package verbs

import (
	"github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/internal/shm"
)

func init() {
	device.Register(device.Kind{Scheme: "shm", Traits: shm.Traits, Open: shm.Open, List: func() []device.Info { return []device.Info{shm.Describe()} }})
}
