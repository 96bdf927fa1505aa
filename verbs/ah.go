package verbs

import (
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
)

// AH is an address handle: a path that UD Sends can take.
type AH struct {
	object
	backend device.AH
}

// NewAH makes an address handle. To answer a datagram, pass its completion's
// From as the path's Peer.
func (pd *PD) NewAH(path Path) (*AH, error) {
	ah := &AH{}
	build := func() (device.AH, error) { return pd.backend.NewAH(rdma.Path(path)) }
	var err error
	if ah.backend, err = create(pd.device, &ah.object, kindAH, build, &pd.object); err != nil {
		return nil, err
	}
	return ah, nil
}

// Close frees the handle. Wait for the Sends that use it to complete first.
func (ah *AH) Close() error { return ah.close() }
