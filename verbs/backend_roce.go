package verbs

import (
	"github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/internal/roce"
)

func init() {
	device.Register(device.Kind{Scheme: "roce", Traits: roce.Traits, Open: roce.Open, List: roce.List})
}
