//go:build linux && (amd64 || arm64) && !noibv

package ibv

import (
	"errors"
	"sync"
	"unsafe"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
)

// A sharedQueue's receives complete in any order, so they are kept in a table.
type sharedQueue struct {
	nic   *nic
	owner any

	mu       sync.Mutex
	c        handle
	maxRecvs int
	slots    []posted
	free     []uint32
}

func (pd *domain) NewSRQ(maxRecvs, maxSpans int, owner any) (device.SRQ, error) {
	attr := cSRQInitAttr{attr: cSRQAttr{maxRecvs: uint32(maxRecvs), maxSpans: uint32(maxSpans)}}
	c, err := lib.createSRQ.create(pd.c, uintptr(unsafe.Pointer(&attr)))
	if err != nil {
		return nil, failedToPin(err, "creating an SRQ of %d receives of %d spans", maxRecvs, maxSpans)
	}
	q := &sharedQueue{nic: pd.nic, owner: owner, c: c, maxRecvs: maxRecvs}
	pd.nic.objects.Store(c, q)
	return q, nil
}

func (q *sharedQueue) outstanding() int { return len(q.slots) - len(q.free) }

func (q *sharedQueue) remember(request posted) uint64 {
	slot := len(q.slots)
	if last := len(q.free) - 1; last >= 0 {
		slot, q.free = int(q.free[last]), q.free[:last]
		q.slots[slot] = request
	} else {
		q.slots = append(q.slots, request)
	}
	return inSharedQueue.at(uint64(slot))
}

func (q *sharedQueue) forget(id uint64) {
	q.slots[uint32(id)] = posted{}
	q.free = append(q.free, uint32(id))
}

func (q *sharedQueue) take(slot uint32) (posted, bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if int(slot) >= len(q.slots) || q.slots[slot].op != rdma.OpRecv {
		return posted{}, false
	}
	defer q.forget(uint64(slot))
	return q.slots[slot], true
}

func (q *sharedQueue) PostRecv(wrs []rdma.RecvWR) (int, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.c == 0 {
		return 0, errClosed("SRQ")
	}
	return postRecvs(q, q.nic.ops.postSRQRecv, q.c, q.maxRecvs-q.outstanding(), wrs)
}

func (q *sharedQueue) modifyLocked(attr cSRQAttr, mask uintptr) error {
	if q.c == 0 {
		return errClosed("SRQ")
	}
	return lib.modifySRQ.do(q.c, uintptr(unsafe.Pointer(&attr)), mask)
}

func (q *sharedQueue) SetLimit(limit int) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if err := rdma.CheckRange("the limit", limit, 0, q.maxRecvs); err != nil {
		return err
	}
	return failed(q.modifyLocked(cSRQAttr{limit: uint32(limit)}, srqLimit), "setting an SRQ's limit to %d", limit)
}

func (q *sharedQueue) Resize(maxRecvs int) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case maxRecvs < q.outstanding():
		return rdma.Errorf(rdma.ErrInvalid, "MaxRecvs is %d; allowed: no fewer than the %d that are queued", maxRecvs, q.outstanding())
	case q.nic.attr.capabilities&capSRQResize == 0:
		return rdma.Errorf(errors.ErrUnsupported, "%s cannot resize an SRQ", q.nic.name)
	}
	if err := q.modifyLocked(cSRQAttr{maxRecvs: uint32(maxRecvs)}, srqMaxWR); err != nil {
		return failedToPin(err, "resizing an SRQ to %d receives", maxRecvs)
	}
	q.maxRecvs = maxRecvs
	return nil
}

func (q *sharedQueue) Close() error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if err := lib.destroySRQ.do(q.c); err != nil {
		return failed(err, "closing an SRQ")
	}
	q.nic.objects.Delete(q.c)
	q.c = 0
	return nil
}
