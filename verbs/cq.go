package verbs

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
)

// CQ is a completion queue. Give it room for every request that can be
// outstanding on its QPs: if it overflows, it yields what it held and then
// [ErrOverflow], and the QPs whose completions were lost fail.
type CQ struct {
	object
	backend device.CQ
	target  atomic.Pointer[notifyTarget]
}

// NewCQ makes a queue that holds this many completions.
func (d *Device) NewCQ(entries int) (*CQ, error) {
	err := d.checkCQEntries(entries)
	if err != nil {
		return nil, err
	}
	cq := &CQ{}
	build := func() (device.CQ, error) { return d.backend.NewCQ(entries, cq) }
	if cq.backend, err = create(d, &cq.object, kindCQ, build); err != nil {
		return nil, err
	}
	return cq, nil
}

func (d *Device) checkCQEntries(entries int) error {
	return rdma.CheckRange("the number of entries (see MaxCQEntries)", entries, 1, d.limits.MaxCQEntries)
}

// Poll moves completions into out, oldest first, and returns how many. It never
// waits. On a software device it also does the device's work, so a loop around
// it gives the lowest latency.
func (cq *CQ) Poll(out []Completion) (int, error) {
	b := batches.Get().(*batch)
	n, err := cq.backend.Poll(b.completions[:min(len(out), batchSize)])
	exportCompletions(out, b.completions[:n])
	batches.Put(b)
	return n, err
}

// Wait is like Poll, but waits until there is a completion or ctx ends. It polls
// for [Config.Spin], then sleeps.
func (cq *CQ) Wait(ctx context.Context, out []Completion) (int, error) {
	if len(out) == 0 {
		return 0, rdma.Errorf(ErrInvalid, "Wait needs room for at least one completion")
	}
	// A waiter may sleep for long, so it borrows something smaller than a batch.
	buffer := waitBuffers.Get().(*waitBuffer)
	n, err := cq.backend.Wait(ctx, buffer[:min(len(out), len(buffer))])
	exportCompletions(out, buffer[:n])
	waitBuffers.Put(buffer)
	return n, err
}

type waitBuffer [32]rdma.Completion

var waitBuffers = sync.Pool{New: func() any { return new(waitBuffer) }}

func exportCompletions(out []Completion, in []rdma.Completion) {
	for i := range in {
		from, to := &in[i], &out[i]
		to.ID, to.Op, to.Status, to.Flags = from.ID, Op(from.Op), Status(from.Status), CompletionFlags(from.Flags)
		to.QPN, to.Err, to.Length, to.From, to.FromQPN = from.QPN, from.Err, int(from.Length), from.From, from.FromQPN
		to.Imm, to.InvalidatedKey = from.Imm, 0
		if from.Flags&rdma.HasInvalidated != 0 {
			to.Imm, to.InvalidatedKey = 0, from.Imm
		}
	}
}

// Notify has cq sent on ch, once, when its next completion is added. With
// solicitedOnly, only a failure or a receive marked [Solicited] counts.
// Completions already queued do not, so Poll after each call. The send does not
// block: give ch room for each CQ that uses it.
func (cq *CQ) Notify(ch chan<- *CQ, solicitedOnly bool) error {
	target := cq.target.Load()
	if target == nil || target.ch != ch {
		target = &notifyTarget{ch, func() {
			select {
			case ch <- cq:
			default:
			}
		}}
		cq.target.Store(target)
	}
	return cq.backend.Arm(solicitedOnly, target.notify)
}

// notifyTarget is kept between calls so that arming does not allocate.
type notifyTarget struct {
	ch     chan<- *CQ
	notify func()
}

// Resize changes how many completions the queue holds. It fails if more are queued.
func (cq *CQ) Resize(entries int) error {
	if err := cq.device.checkCQEntries(entries); err != nil {
		return err
	}
	return cq.backend.Resize(entries)
}

// Close wakes waiters with [ErrClosed]. It fails with [ErrBusy] while a QP uses the CQ.
func (cq *CQ) Close() error { return cq.close() }
