//go:build dropin

package main

// #include "cm.h"
import "C"

import (
	"cmp"
	"encoding/binary"
	"net"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/verbs"
)

const defaultPKey = 0xffff

// parseSockaddr returns the zero value for a family other than IPv4 and IPv6.
func parseSockaddr(sa *C.struct_sockaddr_in6) netip.AddrPort {
	b := bytesOf(sa)
	port := binary.BigEndian.Uint16(b[2:])
	switch sa.sin6_family {
	case unix.AF_INET:
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(b[4:])), port)
	case unix.AF_INET6:
		addr := netip.AddrFrom16([16]byte(b[8:])).Unmap()
		if addr.IsLinkLocalUnicast() {
			if link, err := net.InterfaceByIndex(int(sa.sin6_scope_id)); err == nil {
				addr = addr.WithZone(link.Name)
			}
		}
		return netip.AddrPortFrom(addr, port)
	}
	return netip.AddrPort{}
}

func sockaddr(a netip.AddrPort) (sa C.struct_sockaddr_in6) {
	b := bytesOf(&sa)
	binary.BigEndian.PutUint16(b[2:], a.Port())
	switch addr := a.Addr(); {
	case addr.Is4():
		sa.sin6_family = unix.AF_INET
		copy(b[4:], addr.AsSlice())
	case addr.Is6():
		sa.sin6_family = unix.AF_INET6
		copy(b[8:], addr.AsSlice())
		if link, err := net.InterfaceByName(addr.Zone()); err == nil {
			sa.sin6_scope_id = C.uint32_t(link.Index)
		}
	}
	return sa
}

// isWildcard says whether an address stands for all of the host's. To Linux's
// connection manager a loopback address does, since no NIC has one.
func isWildcard(addr netip.Addr) bool { return addr.IsUnspecified() || addr.IsLoopback() }

func checkAddress(field string, addr netip.Addr) error {
	switch {
	case !addr.IsValid():
		return invalid("%s is neither IPv4 nor IPv6", field)
	case addr.Is6() && addr.IsLinkLocalUnicast() && addr.Zone() == "":
		return invalid("%s is link-local, so sin6_scope_id must name an interface", field)
	}
	return nil
}

func (id *cmID) hasDevice() bool {
	return id.state >= cmAddrResolved || id.state != cmIdle && !isWildcard(id.local.Addr())
}

func (c *cmCall) resolveAddr() error {
	a := decode[C.struct_rdma_ucm_resolve_ip](c)
	source, remote := parseSockaddr(&a.src_addr), parseSockaddr(&a.dst_addr)
	return c.withID(a.id, func(id *cmID) error {
		if err := cmp.Or(id.needs(cmIdle, cmBound), checkAddress("dst_addr", remote.Addr())); err != nil {
			return err
		}
		anyAddr, loopback := netip.IPv6Unspecified(), netip.IPv6Loopback()
		if remote.Addr().Is4() {
			anyAddr, loopback = netip.IPv4Unspecified(), netip.AddrFrom4([4]byte{127, 0, 0, 1})
		}
		if remote.Addr() == anyAddr {
			remote = netip.AddrPortFrom(loopback, remote.Port())
		}
		if id.state == cmIdle {
			if err := id.bindCaller(cmp.Or(source, netip.AddrPortFrom(anyAddr, 0))); err != nil {
				return err
			}
		}
		// An IPv4 address may have come mapped into IPv6, which the wildcard covers.
		if own := id.local.Addr(); own.Is4() != remote.Addr().Is4() && (own != netip.IPv6Unspecified() || a.dst_addr.sin6_family != unix.AF_INET6) {
			return invalid("the ID is bound to %v, and dst_addr is %v; both must be IPv4, or both IPv6", own, remote.Addr())
		}
		id.route(remote)
		return nil
	})
}

func (id *cmID) route(remote netip.AddrPort) {
	path := verbs.Path{Peer: netip.AddrPortFrom(remote.Addr(), udpPort)}
	if id.hasDevice() {
		path.Source = id.local.Addr()
	}
	path, mtu, err := device.Route(path)
	if err != nil {
		id.emit(C.CM_ADDR_ERROR, -int(report("rdma_resolve_addr", err)))
		return
	}
	id.state, id.local, id.remote = cmAddrResolved, netip.AddrPortFrom(path.Source, id.local.Port()), remote
	id.peerDevice, id.own.MTU = path.Peer, mtu
	id.emit(C.CM_ADDR_RESOLVED, 0)
}

func (c *cmCall) resolveRoute() error {
	return c.withID(decode[C.struct_rdma_ucm_resolve_route](c).id, func(id *cmID) error {
		if err := id.needs(cmAddrResolved); err != nil {
			return err
		}
		id.state = cmRouteResolved
		id.emit(C.CM_ROUTE_RESOLVED, 0)
		return nil
	})
}

func kernelGID(addr netip.Addr) [16]C.__u8 {
	gid := addr.As16()
	return *(*[16]C.__u8)(unsafe.Pointer(&gid))
}

func (c *cmCall) queryRoute() error {
	a := decode[C.struct_rdma_ucm_query](c)
	return c.withID(a.id, func(id *cmID) error {
		const exactly, noIndex = 2, 1<<32 - 1
		r := &C.struct_rdma_ucm_query_route_resp{src_addr: sockaddr(id.local), dst_addr: sockaddr(id.remote), ibdev_index: noIndex}
		if id.hasDevice() {
			r.node_guid, r.port_num = C.__u64(guid), C.FW_PORT
			r.ib_route[0] = C.struct_ib_user_path_rec{
				sgid: kernelGID(id.local.Addr()), dgid: kernelGID(id.remote.Addr()), pkey: defaultPKey,
				mtu: C.__u32(mtuCode(id.own.MTU)), mtu_selector: exactly, rate: C.IBV_RATE_100_GBPS, rate_selector: exactly,
				reversible: 1, numb_path: 1, hop_limit: hopLimit, traffic_class: C.__u8(id.class),
			}
		}
		if id.state >= cmRouteResolved {
			r.num_paths = 1
		}
		return respond(c, a.response, r)
	})
}
