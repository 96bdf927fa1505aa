//go:build linux && (amd64 || arm64) && !noibv

package ibv

import (
	"cmp"
	"encoding/binary"
	"net"
	"net/netip"
	"slices"
	"unsafe"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/udp"
)

// A fabric is the kind of network that a port is on.
type fabric uint8

const (
	infiniBand fabric = iota
	roce
	iWARP
)

func (f fabric) String() string { return [...]string{"InfiniBand", "RoCE", "iWARP"}[f] }

const (
	rocePort = 4791
	hopLimit = 64
)

func (f fabric) udpPort() uint16 { return rocePort * uint16(flag(f == roce)) }

// A source is an address that the port can send from.
type source struct {
	addr     netip.Addr
	gidIndex uint8
	v2       bool
}

// sources returns the port's state and its addresses, best first. Both change
// as links and addresses come and go, so neither is kept.
func (d *nic) sources() (cPortAttr, []source, error) {
	d.life.RLock()
	defer d.life.RUnlock()
	if d.context == nil {
		return cPortAttr{}, nil, errClosed("device")
	}
	port, err := d.queryPort(d.port)
	if err != nil {
		return port, nil, err
	}
	table := make([]cGIDEntry, max(int(port.gids), 1)*int(d.attr.ports))
	count := int(lib.queryGIDs.call(addressOf(d.context), uintptr(unsafe.Pointer(&table[0])), uintptr(len(table)), 0, unsafe.Sizeof(table[0])))
	if count < 0 {
		return port, nil, failed(errnoOf(uintptr(count)), "reading the GIDs of %s", d.name)
	}
	var sources []source
	for _, entry := range table[:count] {
		if entry.port != uint32(d.port) || d.gidIndex >= 0 && int(entry.index) != d.gidIndex {
			continue
		}
		for _, addr := range d.addrsOf(&entry) {
			sources = append(sources, source{addr, uint8(entry.index), entry.kind == gidRoCEv2})
		}
	}
	sortSources(sources)
	return port, sources, nil
}

func (d *nic) addrsOf(entry *cGIDEntry) (addrs []netip.Addr) {
	addr := netip.AddrFrom16(entry.gid).Unmap()
	if d.fabric == iWARP { // its one GID is a MAC address
		all, _ := udp.Addrs() // without them, the port has no address
		for _, a := range all {
			if a.Index == int(entry.linkIndex) {
				addrs = append(addrs, a.IP)
			}
		}
		return addrs
	}
	if addr.IsLinkLocalUnicast() && entry.linkIndex != 0 {
		if link, err := net.InterfaceByIndex(int(entry.linkIndex)); err == nil {
			addr = addr.WithZone(link.Name)
		}
	}
	return []netip.Addr{addr}
}

// sortSources puts RoCEv2 before v1, routable before link-local, and IPv4 first.
func sortSources(sources []source) {
	slices.SortStableFunc(sources, func(a, b source) int {
		return cmp.Or(
			cmp.Compare(flag(b.v2), flag(a.v2)),
			cmp.Compare(flag(a.addr.IsLinkLocalUnicast()), flag(b.addr.IsLinkLocalUnicast())),
			cmp.Compare(a.addr.BitLen(), b.addr.BitLen()))
	})
}

// chooseSource returns the source that the routing table gives. Where several
// NICs share a subnet that may be another's, so it falls back on the best of
// the peer's family and scope.
func chooseSource(sources []source, peer, routed netip.Addr) (source, bool) {
	for _, fits := range []func(netip.Addr) bool{
		func(a netip.Addr) bool { return sameAddr(a, routed) },
		func(a netip.Addr) bool {
			return !peer.IsValid() || a.Is4() == peer.Is4() && a.IsLinkLocalUnicast() == peer.IsLinkLocalUnicast()
		},
	} {
		if i := slices.IndexFunc(sources, func(s source) bool { return fits(s.addr) }); i >= 0 {
			return sources[i], true
		}
	}
	return source{}, false
}

func sameAddr(a, b netip.Addr) bool { return a.WithZone("") == b.WithZone("") }

// A route is a path with its defaults filled in, and its form for libibverbs.
type route struct {
	rdma.Path
	mtu  int
	attr cAHAttr
}

func (d *nic) Route(path rdma.Path) (rdma.Path, int, error) {
	r, err := d.route(path)
	return r.Path, r.mtu, err
}

func (d *nic) route(path rdma.Path) (route, error) {
	peer := path.Peer.Addr().Unmap()
	if d.fabric == infiniBand {
		path.LID = cmp.Or(path.LID, path.Peer.Port()) // see sender
	} else if err := d.checkUDPPort(path.Peer.Port()); err != nil {
		return route{}, err
	}
	port, from, err := d.sourceFor(peer, path.Source.Unmap())
	if err != nil {
		return route{}, err
	}
	if peer.IsLoopback() {
		peer, path.LID = from.addr, cmp.Or(path.LID, port.lid)
	}
	path.Peer, path.Source = netip.AddrPortFrom(peer, d.fabric.udpPort()), from.addr
	return route{path, mtuBytes(port.activeMTU), cAHAttr{
		gid: peer.As16(), gidIndex: from.gidIndex, hopLimit: hopLimit, trafficClass: path.TrafficClass,
		lid: path.LID, global: flag(peer.IsValid() && !peer.IsUnspecified()), port: d.port,
	}}, nil
}

func (d *nic) checkUDPPort(port uint16) error {
	if port != 0 && port != rocePort {
		return rdma.Errorf(rdma.ErrInvalid, "the UDP port is %d; allowed: %d, the only one that a real NIC uses", port, rocePort)
	}
	return nil
}

// sourceFor chooses where to reach peer from. A loopback peer is the NIC itself.
func (d *nic) sourceFor(peer, wanted netip.Addr) (cPortAttr, source, error) {
	port, sources, err := d.sources()
	if err != nil {
		return port, source{}, err
	}
	if port.state != portActive {
		return port, source{}, rdma.Errorf(rdma.ErrUnreachable, `port %d of %s is down; see "rdma link"`, d.port, d.name)
	}
	routed := wanted
	if peer.IsLoopback() || d.fabric == infiniBand {
		peer = netip.Addr{}
	} else if !routed.IsValid() {
		routed, _, _ = udp.Route(peer, netip.Addr{}) // a link-local peer has no route, but may be reached
	}
	from, ok := chooseSource(sources, peer, routed)
	if ok && (!wanted.IsValid() || sameAddr(from.addr, wanted)) {
		return port, from, nil
	}
	addrs := make([]netip.Addr, len(sources))
	for i, s := range sources {
		addrs[i] = s.addr
	}
	if wanted.IsValid() {
		return port, from, rdma.Errorf(rdma.ErrInvalid, "Path.Source is %v; allowed: an address of %s, %v", wanted, d.name, addrs)
	}
	return port, from, rdma.Errorf(rdma.ErrUnreachable, "%s has no address that can reach %v; it has %v", d.name, peer, addrs)
}

// sender returns where a datagram came from, given its network header if it has
// one. On InfiniBand the port holds the LID, which a reply needs.
func (f fabric) sender(grh []byte, lid uint16) netip.AddrPort {
	const ipv4Start, ipv4Source, ipv6Source = 20, 32, 8
	addr := netip.IPv6Unspecified()
	switch {
	case len(grh) < rdma.GRHSize:
	case f == roce && (grh[0]>>4 != 6 || isIPv4Header(grh[ipv4Start:rdma.GRHSize])):
		addr = netip.AddrFrom4([4]byte(grh[ipv4Source:]))
	default:
		addr = netip.AddrFrom16([16]byte(grh[ipv6Source:])).Unmap()
	}
	if f == infiniBand {
		return netip.AddrPortFrom(addr, lid)
	}
	return netip.AddrPortFrom(addr, rocePort)
}

// isIPv4Header goes by the checksum. The bytes before an IPv4 header are
// undefined, and may look like the start of an IPv6 one.
func isIPv4Header(header []byte) bool {
	var sum uint32
	for word := range slices.Chunk(header, 2) {
		sum += uint32(binary.BigEndian.Uint16(word))
	}
	return header[0] == 0x45 && sum%0xffff == 0
}
