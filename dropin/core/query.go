//go:build dropin

package main

// #include "calls.h"
import "C"

import (
	"math"
	"math/bits"
	"os"
	"unsafe"

	"github.com/farwire/farwire/verbs"
)

const (
	firmware = "1.0.0"
	noVendor = 0xffffff // what software devices give in place of an IEEE identifier

	// maxDepth keeps clear of 255, which means "the most" to librdmacm.
	maxDepth = 128

	// A software port has no rate, so it claims that of a common NIC: 4 lanes of 25 Gbit/s.
	width4X, speedEDR    = 2, 32
	linkDisabled, linkUp = 3, 5

	// Bits of device_cap_flags_ex that only the kernel's newer headers name.
	flushGlobal, flushPersistent, atomicWrite = 1 << 38, 1 << 39, 1 << 40
)

func readDepth() int { return min(limits.MaxReads, maxDepth) }

func cInt(n int) C.int { return C.int(min(n, math.MaxInt32)) }

// mtuCode and mtuBytes convert between bytes and enum ibv_mtu.
func mtuCode(bytes int) uint32 { return uint32(bits.Len(uint(bytes) >> 8)) }
func mtuBytes(code uint32) int { return 128 << code }

func deviceAttr() C.struct_ibv_device_attr {
	a := C.struct_ibv_device_attr{
		node_guid: C.__be64(guid), sys_image_guid: C.__be64(guid), vendor_id: noVendor,
		max_mr_size: C.uint64_t(limits.MaxRegion), page_size_cap: -C.uint64_t(os.Getpagesize()),
		max_qp: cInt(limits.MaxQPs), max_qp_wr: cInt(min(limits.MaxSends, limits.MaxRecvs)),
		max_sge: cInt(min(limits.MaxSendSpans, limits.MaxRecvSpans)), max_sge_rd: cInt(limits.MaxSendSpans),
		max_cq: cInt(limits.MaxCQs), max_cqe: cInt(limits.MaxCQEntries),
		max_mr: cInt(limits.MaxMRs), max_pd: cInt(limits.MaxPDs), max_mw: cInt(limits.MaxMWs), max_ah: cInt(limits.MaxAHs),
		max_qp_rd_atom: cInt(readDepth()), max_qp_init_rd_atom: cInt(readDepth()), max_res_rd_atom: cInt(readDepth() * limits.MaxQPs),
		max_srq: cInt(limits.MaxSRQs), max_srq_wr: cInt(limits.MaxRecvs), max_srq_sge: cInt(limits.MaxRecvSpans),
		max_pkeys: 1, phys_port_cnt: 1, local_ca_ack_delay: 15,
		device_cap_flags: C.IBV_DEVICE_CURR_QP_STATE_MOD | C.IBV_DEVICE_SYS_IMAGE_GUID | C.IBV_DEVICE_RC_RNR_NAK_GEN |
			C.IBV_DEVICE_SRQ_RESIZE,
	}
	copy(unsafe.Slice((*byte)(unsafe.Pointer(&a.fw_ver)), len(a.fw_ver)), firmware)
	if limits.Atomics {
		a.atomic_cap = C.IBV_ATOMIC_HCA
	}
	if limits.MaxMWs > 0 {
		a.device_cap_flags |= C.IBV_DEVICE_MEM_WINDOW | C.IBV_DEVICE_MEM_WINDOW_TYPE_2B | C.IBV_DEVICE_MEM_MGT_EXTENSIONS
	}
	return a
}

func pagingCaps() (caps C.struct_ibv_odp_caps) {
	const messages = C.IBV_ODP_SUPPORT_SEND | C.IBV_ODP_SUPPORT_RECV | C.IBV_ODP_SUPPORT_SRQ_RECV
	if !canPopulate() {
		return caps
	}
	caps.general_caps = C.IBV_ODP_SUPPORT
	if canRegisterEverything() {
		caps.general_caps |= C.IBV_ODP_SUPPORT_IMPLICIT
	}
	each := &caps.per_transport_caps
	each.ud_odp_caps = messages
	each.uc_odp_caps = messages | C.IBV_ODP_SUPPORT_WRITE
	each.rc_odp_caps = each.uc_odp_caps | C.IBV_ODP_SUPPORT_READ | C.IBV_ODP_SUPPORT_ATOMIC |
		C.FW_ODP_SUPPORT_FLUSH | C.FW_ODP_SUPPORT_ATOMIC_WRITE
	return caps
}

//export fw_query_device
func fw_query_device(out *C.struct_ibv_device_attr_ex) C.int {
	return control("ibv_query_device", func() error {
		out.orig_attr, out.odp_caps, out.phys_port_cnt_ex = deviceAttr(), pagingCaps(), 1
		out.device_cap_flags_ex = C.uint64_t(out.orig_attr.device_cap_flags) | flushGlobal | flushPersistent | atomicWrite
		return nil
	})
}

func checkPort(field string, port int) error {
	if port != C.FW_PORT {
		return invalid("%s is %d; the device's only port is %d", field, port, C.FW_PORT)
	}
	return nil
}

//export fw_query_port
func fw_query_port(port C.uint8_t, out *C.struct_ibv_port_attr) C.int {
	return control("ibv_query_port", func() error {
		*out = C.struct_ibv_port_attr{
			state: C.IBV_PORT_ACTIVE, phys_state: linkUp, link_layer: C.IBV_LINK_LAYER_ETHERNET, flags: C.IBV_QPF_GRH_REQUIRED,
			max_mtu: mtuCode(limits.MaxMTU), active_mtu: C.IBV_MTU_1024, max_msg_sz: C.uint32_t(min(limits.MaxMessage, 1<<31)),
			gid_tbl_len: C.int(gidTableLength()), pkey_tbl_len: 1, max_vl_num: 1, active_width: width4X, active_speed: speedEDR,
			port_cap_flags: C.IBV_PORT_CM_SUP | C.IBV_PORT_IP_BASED_GIDS,
		}
		if portIsDown {
			out.state, out.phys_state = C.IBV_PORT_DOWN, linkDisabled
		}
		if _, mtu, err := device.Route(verbs.Path{}); err == nil {
			out.active_mtu = mtuCode(mtu)
		}
		return checkPort("port_num", int(port))
	})
}
