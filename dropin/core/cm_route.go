//go:build dropin

package main

// #include "cm.h"
import "C"

import (
	"encoding/binary"
	"math/rand/v2"
	"net"
	"net/netip"
	"strconv"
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

// specific returns the zero Addr for a wildcard.
func specific(addr netip.Addr) netip.Addr {
	if addr.IsUnspecified() {
		return netip.Addr{}
	}
	return addr
}

// dialAddress returns the ID's destination in the form that package verbs takes.
func (id *cmID) dialAddress() string { return id.remote.String() + "@" + strconv.Itoa(int(udpPort)) }

func (c *cmCall) resolveAddr() error {
	a := decode[C.struct_rdma_ucm_resolve_ip](c)
	source, remote := parseSockaddr(&a.src_addr), parseSockaddr(&a.dst_addr)
	return c.withID(a.id, func(id *cmID) error {
		if err := id.needs(cmIdle, cmBound); err != nil {
			return err
		}
		switch remote.Addr() {
		case netip.Addr{}:
			return invalid("dst_addr is neither IPv4 nor IPv6")
		case netip.IPv4Unspecified():
			remote = netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), remote.Port())
		case netip.IPv6Unspecified():
			remote = netip.AddrPortFrom(netip.IPv6Loopback(), remote.Port())
		}
		if id.state == cmIdle && source.Port() != 0 {
			if err := id.bind(source); err != nil {
				return err
			}
		}
		if id.state == cmBound {
			source = id.local
		}
		id.route(source, remote)
		return nil
	})
}

func (id *cmID) route(source, remote netip.AddrPort) {
	path, mtu, err := device.Route(verbs.Path{Peer: netip.AddrPortFrom(remote.Addr(), udpPort), Source: specific(source.Addr())})
	if err != nil {
		id.emit(C.CM_ADDR_ERROR, -int(report("rdma_resolve_addr", err)))
		return
	}
	port := source.Port()
	if port == 0 {
		port = 0xc000 + rand.N[uint16](0x4000) // only a label: no packet is routed by it
	}
	id.state, id.local, id.remote = cmAddrResolved, netip.AddrPortFrom(path.Source, port), remote
	id.peer.MTU = mtu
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
		if specific(id.local.Addr()).IsValid() {
			r.node_guid, r.port_num = C.__u64(guid), C.FW_PORT
			r.ib_route[0] = C.struct_ib_user_path_rec{
				sgid: kernelGID(id.local.Addr()), dgid: kernelGID(id.remote.Addr()), pkey: defaultPKey,
				mtu: C.__u32(mtuCode(id.peer.MTU)), mtu_selector: exactly, rate: C.IBV_RATE_100_GBPS, rate_selector: exactly,
				reversible: 1, numb_path: 1, hop_limit: hopLimit, traffic_class: C.__u8(id.class),
			}
		}
		if id.state >= cmRouteResolved {
			r.num_paths = 1
		}
		return respond(c, a.response, r)
	})
}

func (id *cmID) addressAttr() C.struct_ib_uverbs_ah_attr {
	return C.struct_ib_uverbs_ah_attr{is_global: 1, port_num: C.FW_PORT, grh: C.struct_ib_uverbs_global_route{
		dgid: kernelGID(id.remote.Addr()), sgid_index: gidIndex(id.local.Addr()), hop_limit: hopLimit, traffic_class: C.__u8(id.class),
	}}
}

// initQPAttr gives the attributes for a move of the connection's QP. For RTR and
// RTS they only reach ibv_query_qp, since Dial and Accept make those moves.
func (c *cmCall) initQPAttr() error {
	a := decode[C.struct_rdma_ucm_init_qp_attr](c)
	return c.withID(a.id, func(id *cmID) error {
		r := &C.struct_ib_uverbs_qp_attr{
			qp_state: a.qp_state, port_num: C.FW_PORT, qkey: C.CM_UDP_QKEY, qp_access_flags: qpRights,
			timeout: C.__u8(id.ackTimeout), retry_cnt: maxRetries, rnr_retry: maxRetries,
			dest_qp_num: C.__u32(id.peer.QPN), rq_psn: C.__u32(id.peer.PSN), path_mtu: C.__u32(mtuCode(id.peer.MTU)),
			max_rd_atomic: C.__u8(min(id.peer.MaxReads, readDepth())), max_dest_rd_atomic: C.__u8(min(id.peerReads, readDepth())),
		}
		switch {
		case id.datagram:
			r.qp_attr_mask = initAttrs &^ C.IBV_QP_ACCESS_FLAGS
		case a.qp_state == C.IBV_QPS_INIT:
			r.qp_attr_mask = initAttrs &^ C.IBV_QP_QKEY
		case id.peer.QPN == 0:
			return invalid("the ID is %v, and does not know its peer's QP", id.state)
		case a.qp_state == C.IBV_QPS_RTR:
			r.qp_attr_mask, r.ah_attr = rtrAttrs, id.addressAttr()
		case a.qp_state == C.IBV_QPS_RTS:
			r.qp_attr_mask = rtsAttrs
		default:
			return invalid("qp_state is %d; allowed: Init, RTR, RTS", a.qp_state)
		}
		if q := id.qp; q != nil && !id.datagram {
			r.qp_attr_mask &^= C.__u32(foreignAttrs[q.kind])
		} else if id.request != nil {
			r.qp_attr_mask &^= C.__u32(foreignAttrs[id.request.Type])
		}
		r.qp_attr_mask |= C.IBV_QP_STATE
		return respond(c, a.response, r)
	})
}
