package roce

import "github.com/farwire/farwire/internal/rdma/device"

// Traits are those of every roce: device.
var Traits = device.Traits{UDP: true, Extended: true, Type2Windows: true, Durable: true}
