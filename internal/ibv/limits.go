//go:build linux && (amd64 || arm64) && !noibv

package ibv

import (
	"math"
	"math/bits"
	"sort"
	"sync"
	"unsafe"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
)

// inlineCeiling bounds the search for the inline limit. NICs stop near 1 KiB.
const inlineCeiling = 4096

// probed is what libibverbs has no query for.
type probed struct {
	maxInline    int
	uc, ud       bool
	type2Windows bool
}

// probes saves each NIC's results by name, as a probe makes a dozen QPs.
var probes sync.Map

func mtuBytes(code int32) int { return 256 << max(code-mtu256, 0) }

func mtuCode(bytes int) int32 { return int32(bits.Len(uint(bytes/256))) - 1 + mtu256 }

func (d *nic) findAbilities(port *cPortAttr) error {
	saved, ok := probes.Load(d.name)
	if !ok {
		found, err := d.probe()
		if err != nil {
			return err
		}
		saved, _ = probes.LoadOrStore(d.name, found)
	}
	p, a := saved.(probed), &d.attr
	d.traits = device.Traits{Hardware: true, Type2Windows: p.type2Windows, NeedsManager: d.fabric == iWARP, ReadNeedsRemoteWrite: d.fabric == iWARP}
	d.limits = rdma.Limits{
		MaxQPs: int(a.maxQPs), MaxCQs: int(a.maxCQs), MaxMRs: int(a.maxMRs), MaxPDs: int(a.maxPDs),
		MaxSRQs: int(a.maxSRQs), MaxAHs: int(a.maxAHs), MaxMWs: int(a.maxMWs) * int(flag(d.ops.allocMW != 0)),
		MaxSends: int(a.maxRequests), MaxRecvs: int(a.maxRequests), MaxCQEntries: int(a.maxCQEntries),
		MaxSendSpans: int(a.maxSpans), MaxRecvSpans: int(a.maxSpans), MaxInline: p.maxInline,
		MaxReads: int(min(a.maxReads, a.maxPeerReads, math.MaxUint8-1)), // to librdmacm, 255 means "the most"
		MaxMTU:   mtuBytes(port.maxMTU), MaxMessage: uint64(port.maxMessage), MaxRegion: a.maxRegion,
		UC: p.uc, UD: p.ud, Atomics: a.atomics != 0,
	}
	return nil
}

// probe finds out which QPs the NIC makes by asking for them.
func (d *nic) probe() (probed, error) {
	pd, err := lib.allocPD.create(addressOf(d.context))
	if err != nil {
		return probed{}, failed(err, "creating a PD")
	}
	defer lib.deallocPD.call(pd)
	cq, err := lib.createCQ.create(addressOf(d.context), 2, 0, 0, 0)
	if err != nil {
		return probed{}, failedToPin(err, "creating a CQ of 2 entries")
	}
	defer lib.destroyCQ.call(cq)
	try := func(kind uint32, inline int) error {
		attr := cQPInitAttr{
			sendCQ: pointer[cCQHead](cq), recvCQ: pointer[cCQHead](cq), kind: kind,
			maxSends: 1, maxRecvs: 1, maxSendSpans: 1, maxRecvSpans: 1, maxInline: uint32(inline),
		}
		qp, err := lib.createQP.create(pd, uintptr(unsafe.Pointer(&attr)))
		if err == nil {
			lib.destroyQP.call(qp)
		}
		return err
	}
	if err := try(qpRC, 0); err != nil {
		return probed{}, failedToPin(err, "creating the smallest RC QP")
	}
	return probed{
		maxInline: sort.Search(inlineCeiling, func(n int) bool { return try(qpRC, n+1) != nil }),
		uc:        try(qpUC, 0) == nil, ud: try(qpUD, 0) == nil, type2Windows: d.makesType2Windows(pd),
	}, nil
}

// makesType2Windows asks for one, since some drivers that have them leave out their flag.
func (d *nic) makesType2Windows(pd handle) bool {
	if d.ops.allocMW == 0 || d.attr.maxMWs == 0 {
		return false
	}
	window, err := d.ops.allocMW.create(pd, 2)
	return err == nil && d.ops.deallocMW.do(window) == nil
}
