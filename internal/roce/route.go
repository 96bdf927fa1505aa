package roce

import (
	"cmp"
	"errors"
	"net/netip"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/internal/roce/transport"
	"github.com/farwire/farwire/internal/roce/udp"
	"github.com/farwire/farwire/internal/roce/wire"
)

// Route implements device.Device. With no peer, it routes to the device's own
// best address.
func (d *Device) Route(path rdma.Path) (rdma.Path, int, error) {
	if path.Peer.Addr().IsValid() {
		path, route, err := d.resolve(path)
		return path, route.MTU(), err
	}
	own := path.Source
	if !own.IsValid() {
		addrs := d.Info().Addrs
		if len(addrs) == 0 {
			return path, 0, rdma.Errorf(rdma.ErrUnreachable, "this host has no address; bring an interface up")
		}
		own = addrs[0]
	}
	path.Source = own
	// The route to one's own address is loopback's, so ask the interface.
	route := d.engine.NewRoute(own, netip.AddrPortFrom(own, wire.Port), 0, interfaceMTU(own))
	return path, route.MTU(), nil
}

const minIPv6MTU = 1280

func interfaceMTU(own netip.Addr) int {
	addrs, _ := udp.Addrs() // the fallback serves for an error too
	for _, addr := range addrs {
		if addr.IP == own || addr.IP.IsLoopback() && own.IsLoopback() {
			return addr.MTU
		}
	}
	return minIPv6MTU
}

// resolve fills in a path's defaults and finds its route. It needs no lock.
func (d *Device) resolve(path rdma.Path) (rdma.Path, transport.Route, error) {
	peer, source := path.Peer.Addr().Unmap(), path.Source.Unmap()
	if !peer.IsValid() || peer.IsUnspecified() || peer.IsMulticast() {
		return path, transport.Route{}, rdma.Errorf(rdma.ErrInvalid, "Path.Peer is %v; allowed: the unicast IP address of the peer's device", peer)
	}
	if bound := d.conn.LocalAddr().Addr(); !bound.IsUnspecified() {
		if source.IsValid() && source.WithZone("") != bound.WithZone("") {
			return path, transport.Route{}, rdma.Errorf(rdma.ErrInvalid, "Path.Source is %v; allowed: the device's address, %v", source, bound)
		}
		source = bound
	}
	source, mtu, err := udp.Route(peer, source)
	if errors.Is(err, udp.ErrSourceGone) {
		return path, transport.Route{}, rdma.Errorf(rdma.ErrInvalid, "Path.Source: %w", err)
	} else if err != nil {
		return path, transport.Route{}, rdma.Errorf(rdma.ErrUnreachable, "%w", err)
	}
	if peer.Is6() && peer.IsLinkLocalUnicast() {
		peer = peer.WithZone(source.Zone())
	}
	path.Source, path.Peer = source, netip.AddrPortFrom(peer, cmp.Or(path.Peer.Port(), wire.Port))
	return path, d.engine.NewRoute(source, path.Peer, path.TrafficClass, mtu), nil
}

// NewAH implements soft.Carrier.
func (d *Device) NewAH(path rdma.Path) (device.AH, error) {
	_, route, err := d.resolve(path)
	if err != nil {
		return nil, err
	}
	return &route, nil
}
