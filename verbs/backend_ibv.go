package verbs

import (
	"github.com/farwire/farwire/internal/ibv"
	"github.com/farwire/farwire/internal/rdma/device"
)

func init() {
	device.Register(device.Kind{Scheme: "ibv", Traits: device.Traits{Hardware: true}, Open: ibv.Open, List: ibv.List})
}
