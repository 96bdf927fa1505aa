package verbs

import (
	"github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/internal/shm"
)

func init() {
	backends["shm"] = backend{open: shm.Open, list: func() []device.Info { return []device.Info{shm.Describe()} }}
}
