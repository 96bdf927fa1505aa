package roce

import (
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/udp"
)

// addressWatch notices that the host's addresses have changed. A sender learns
// that from its socket, but one that only receives would never know.
type addressWatch struct {
	known   []udp.Addr
	checkAt rdma.Time
}

const addressCheckPeriod = 500 * time.Millisecond

func (d *Device) addressDeadlineLocked() rdma.Time {
	if !d.engine.Mobile() || !d.wildcard {
		return rdma.Never
	}
	return d.addresses.checkAt
}

func (d *Device) checkAddressesLocked(now rdma.Time) {
	if now < d.addressDeadlineLocked() {
		return
	}
	w := &d.addresses
	w.checkAt = now.Add(addressCheckPeriod)
	if addrs, err := udp.Addrs(); err == nil && !slices.Equal(addrs, w.known) {
		w.known = addrs
		d.engine.Reroute(now)
	}
}

// reroute implements transport.Router.
func (d *Device) reroute(source, peer netip.Addr) (netip.Addr, int, error) {
	from, mtu, err := udp.Route(peer, source)
	if errors.Is(err, udp.ErrSourceGone) && d.wildcard {
		return udp.Route(peer, netip.Addr{})
	}
	return from, mtu, err
}
