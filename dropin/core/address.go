//go:build dropin

package main

// #include "calls.h"
import "C"

import (
	"encoding/binary"
	"net/netip"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/verbs"
)

const hopLimit = 64

func gidAddr(gid *C.union_ibv_gid) netip.Addr { return netip.AddrFrom16(*gid).Unmap() }

//export fw_query_gid
func fw_query_gid(port, index C.uint32_t, out *C.struct_ibv_gid_entry) C.int {
	return control("ibv_query_gid", func() error {
		switch err := checkPort("port_num", int(port)); {
		case err != nil:
			return err
		case int(index) >= gidTableLength():
			return invalid("the GID index is %d; allowed: 0 to %d", index, gidTableLength()-1)
		case !hasGID(int(index)):
			return refuse(unix.ENODATA, "GID %d is empty", index)
		}
		g := gids[index]
		*out = C.struct_ibv_gid_entry{
			gid: g.addr.As16(), gid_index: index, port_num: port, gid_type: C.IBV_GID_TYPE_ROCE_V2, ndev_ifindex: C.uint32_t(g.link.Index),
		}
		return nil
	})
}

// adviseGID speaks without being asked, as this is the first mistake of most users and programs print only an errno.
var adviseGID = sync.OnceFunc(func() {
	logger.Warn("the program addresses its peer by LID, but RoCE needs a GID; tell it to use GID index 0, often with -g 0 or -x 0")
})

func pathOf(a *C.struct_ibv_ah_attr) (path verbs.Path, err error) {
	peer, index := gidAddr(&a.grh.dgid), int(a.grh.sgid_index)
	switch err := checkPort("ah_attr.port_num", int(a.port_num)); {
	case err != nil:
		return path, err
	case a.is_global == 0:
		adviseGID()
		return path, invalid("ah_attr.is_global is 0; want 1, and the peer's GID")
	case !hasGID(index):
		return path, invalid("grh.sgid_index is %d, where the table has no GID", index)
	case peer.IsUnspecified():
		return path, invalid("grh.dgid is zero; want the peer's GID")
	case peer.IsMulticast():
		return path, unsupported("grh.dgid is %v; the device has no multicast", peer)
	case peer.Is4() != gids[index].addr.Is4():
		return path, invalid("grh.dgid is %v but GID %d is %v; both must be IPv4, or both IPv6", peer, index, gids[index].addr)
	}
	source := gids[index].addr
	if peer.IsLinkLocalUnicast() {
		peer = peer.WithZone(gids[index].link.Name)
	}
	return verbs.Path{Peer: netip.AddrPortFrom(peer, udpPort), Source: source, TrafficClass: uint8(a.grh.traffic_class)}, nil
}

type addressHandle struct {
	object
	*verbs.AH
}

func (a *addressHandle) release() error { return a.Close() }

//export fw_create_ah
func fw_create_ah(ah *C.struct_ibv_ah, attr *C.struct_ibv_ah_attr) C.int {
	return control("ibv_create_ah", func() error {
		pd, err := domainAt(ah.pd)
		if err != nil {
			return err
		}
		path, err := pathOf(attr)
		if err != nil {
			return err
		}
		made, err := pd.NewAH(path)
		if err == nil {
			adopt(pd.context, ah, &addressHandle{AH: made})
		}
		return err
	})
}

//export fw_destroy_ah
func fw_destroy_ah(ah *C.struct_ibv_ah) C.int { return destroy("ibv_destroy_ah", ah, nil) }

// parseGRH reads the header at the start of a UD receive: IPv6, or 20 undefined bytes and then IPv4.
func parseGRH(h *[verbs.GRHSize]byte) (from, to netip.Addr, class byte, ok bool) {
	v4, sum := h[20:], 0
	for i := 0; i < len(v4); i += 2 {
		sum += int(binary.BigEndian.Uint16(v4[i:]))
	}
	switch isIPv6 := h[0]>>4 == 6; {
	case v4[0] == 0x45 && (!isIPv6 || sum%0xffff == 0):
		return netip.AddrFrom4([4]byte(v4[12:])), netip.AddrFrom4([4]byte(v4[16:])), v4[1], true
	case isIPv6:
		return netip.AddrFrom16([16]byte(h[8:])).Unmap(), netip.AddrFrom16([16]byte(h[24:])).Unmap(), h[0]<<4 | h[1]>>4, true
	}
	return from, to, 0, false
}

//export fw_init_ah_from_wc
func fw_init_ah_from_wc(port C.uint8_t, wc *C.struct_ibv_wc, grh *C.struct_ibv_grh, out *C.struct_ibv_ah_attr) C.int {
	return control("ibv_init_ah_from_wc", func() error {
		if wc.wc_flags&C.IBV_WC_GRH == 0 || grh == nil {
			return invalid("the completion has no GRH; want that of a UD receive")
		}
		from, to, class, ok := parseGRH((*[verbs.GRHSize]byte)(unsafe.Pointer(grh)))
		if !ok {
			return refuse(unix.EPROTONOSUPPORT, "grh holds neither an IPv4 nor an IPv6 header")
		}
		*out = C.struct_ibv_ah_attr{is_global: 1, port_num: port}
		out.grh = C.struct_ibv_global_route{dgid: from.As16(), sgid_index: gidIndex(to), hop_limit: hopLimit, traffic_class: C.uint8_t(class)}
		return checkPort("port_num", int(port))
	})
}
