//go:build linux && (amd64 || arm64) && !noibv

package ibv

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/farwire/farwire/internal/estats"
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
)

// pollBatch is the most completions that one call takes from the NIC.
const pollBatch = 32

// A completionQueue is always armed for failures at least. A NIC raises no event
// when a request fails its QP, and QP.Done must not depend on the program polling.
type completionQueue struct {
	nic   *nic
	owner any

	mu  sync.Mutex
	c   *cCQHead
	err error                 // once set, the NIC's queue is left alone
	qps map[uint32]*queuePair // that complete here, by number
	// held are completions that were taken from the NIC early, and come first.
	held rdma.Queue[rdma.Completion]

	wide   bool // armed for every completion
	notify func()
	woken  chan struct{} // closed to wake those in Wait; nil if there are none

	watch  estats.Watch
	given  uint64       // completions that the program has had
	timed  *timedCQ     // nil if the NIC does not stamp this queue's completions
	timers atomic.Int32 // the QPs that want the time of a send
	wished bool         // a QP wants that of a receive

	args [3]uintptr // kept here so that calls do not allocate
	wcs  [pollBatch]cWC
}

func (d *nic) NewCQ(entries int, owner any) (device.CQ, error) {
	vector := d.generation.Add(1) % uint32(max(d.ops.vectors, 1)) // spreads the interrupts
	c, timed := d.clock.newCQ(entries, addressOf(d.channel), vector)
	if timed == nil {
		var err error
		if c, err = lib.createCQ.create(addressOf(d.context), uintptr(entries), 0, addressOf(d.channel), uintptr(vector)); err != nil {
			return nil, failedToPin(err, "creating a CQ of %d entries", entries)
		}
	}
	cq := &completionQueue{nic: d, owner: owner, timed: timed, c: pointer[cCQHead](c), qps: map[uint32]*queuePair{}}
	if err := cq.armLocked(false); err != nil {
		lib.destroyCQ.call(c)
		return nil, err
	}
	d.objects.Store(c, cq)
	return cq, nil
}

func (cq *completionQueue) Poll(out []rdma.Completion) (int, error) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	return cq.pollLocked(out)
}

func (cq *completionQueue) pollLocked(out []rdma.Completion) (int, error) {
	n := 0
	for ; n < len(out) && cq.held.Len() > 0; n++ {
		out[n] = *cq.held.Front()
		cq.held.Pop()
	}
	if n += cq.takeLocked(out[n:]); n > 0 {
		cq.given += uint64(n)
		cq.watch.Polled(cq.given)
		return n, nil
	}
	return 0, cq.err
}

// takeLocked fills out from the NIC's queue.
func (cq *completionQueue) takeLocked(out []rdma.Completion) (n int) {
	for n < len(out) && cq.err == nil {
		want := min(len(out)-n, pollBatch)
		got, ages := cq.readLocked(want)
		if got < 0 {
			cq.err = failed(errnoOf(uintptr(got)), "polling a CQ")
			cq.wakeLocked()
			break
		}
		for i := range got {
			if qp := cq.qps[cq.wcs[i].qpn]; qp != nil && qp.complete(cq, &cq.wcs[i], ages[i], &out[n]) {
				n++
			}
		}
		if got < want {
			break
		}
	}
	return n
}

// readLocked fills wcs with up to so many completions, and returns how many or minus
// an errno. Reading their times is slower, and so is done only while a QP wants one.
func (cq *completionQueue) readLocked(most int) (int, *[pollBatch]nicAge) {
	if cq.timed != nil && (cq.wished || cq.timers.Load() > 0) {
		n := cq.timed.read(cq.wcs[:most])
		cq.wished = cq.wished && n == 0
		return n, &cq.timed.ages
	}
	cq.args = [3]uintptr{addressOf(cq.c), uintptr(most), addressOf(&cq.wcs[0])}
	return int(int32(cq.nic.ops.pollCQ.call(cq.args[:]...))), &noAges
}

// collect takes completions from the NIC before the program asks for them. It
// takes one queue's worth at most: after an overflow, any more follow a gap.
func (cq *completionQueue) collect() {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	cq.collectLocked()
}

func (cq *completionQueue) collectLocked() {
	if cq.err != nil || cq.held.Len() > int(cq.c.entries) {
		return
	}
	var batch [pollBatch]rdma.Completion
	for left := int(cq.c.entries); left > 0; left -= len(batch) {
		n := cq.takeLocked(batch[:min(left, len(batch))])
		for _, c := range batch[:n] {
			*cq.held.Push() = c
		}
		if n < len(batch) {
			return
		}
	}
}

func (cq *completionQueue) Wait(ctx context.Context, out []rdma.Completion) (int, error) {
	for start := time.Now(); time.Since(start) < cq.nic.spin && ctx.Err() == nil; {
		if n, err := cq.Poll(out); n > 0 || err != nil {
			return n, err
		}
	}
	for {
		n, woken, err := cq.pollOrArm(out)
		if woken == nil {
			return n, err
		}
		select {
		case <-woken:
		case <-ctx.Done():
			return 0, ctx.Err()
		}
	}
}

// pollOrArm returns completions, or an error, or else a channel to sleep on.
func (cq *completionQueue) pollOrArm(out []rdma.Completion) (int, <-chan struct{}, error) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	for {
		if n, err := cq.pollLocked(out); n > 0 || err != nil {
			return n, nil, err
		}
		if cq.wide {
			break
		}
		// Arming misses what has come since the poll, so poll again.
		if err := cq.armLocked(true); err != nil {
			return 0, nil, err
		}
	}
	if cq.woken == nil {
		cq.woken = make(chan struct{})
	}
	return 0, cq.woken, nil
}

func (cq *completionQueue) armLocked(wide bool) error {
	cq.args = [3]uintptr{addressOf(cq.c), uintptr(flag(!wide))}
	err := errnoOf(cq.nic.ops.armCQ.call(cq.args[:]...))
	cq.wide = wide && err == nil
	return failed(err, "arming a CQ")
}

func (cq *completionQueue) Arm(solicitedOnly bool, notify func()) error {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if cq.err != nil {
		return cq.err
	}
	cq.notify = notify
	if solicitedOnly || cq.wide {
		return nil
	}
	return cq.armLocked(true)
}

func (cq *completionQueue) wakeLocked() {
	if cq.woken != nil {
		close(cq.woken)
		cq.woken = nil
	}
	if cq.notify != nil {
		cq.notify()
		cq.notify = nil
	}
}

// readCompletionEvent handles one event of the completion channel, if there is one.
func (d *nic) readCompletionEvent() bool {
	var event struct{ cq, context handle }
	if int32(lib.getCQEvent.call(addressOf(d.channel), uintptr(unsafe.Pointer(&event.cq)), uintptr(unsafe.Pointer(&event.context)))) != 0 {
		return false
	}
	object, _ := d.objects.Load(event.cq)
	lib.ackCQEvents.call(event.cq, 1)
	if cq, ok := object.(*completionQueue); ok {
		cq.mu.Lock()
		defer cq.mu.Unlock()
		if cq.err == nil {
			cq.err = cq.armLocked(false)
			cq.collectLocked()
			cq.wakeLocked()
		}
	}
	return true
}

// overflow keeps what the queue held, and fails its QPs.
func (cq *completionQueue) overflow() {
	cq.mu.Lock()
	if cq.err != nil {
		cq.mu.Unlock()
		return
	}
	cq.collectLocked()
	err := rdma.Errorf(rdma.ErrOverflow, "a CQ of %d entries overflowed, and completions were lost; "+
		"give it room for every outstanding request", cq.c.entries)
	cq.err = err
	cq.wakeLocked()
	qps := slices.Collect(maps.Values(cq.qps))
	cq.mu.Unlock()
	cq.nic.onEvent(rdma.Event{Kind: rdma.EventCQOverflow, Owner: cq.owner, Err: err})
	for _, qp := range qps {
		qp.fail(rdma.EventQPFatal, err)
	}
}

func (cq *completionQueue) Resize(entries int) error {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	cq.collectLocked()
	switch {
	case cq.err != nil:
		return cq.err
	case entries < cq.held.Len():
		return rdma.Errorf(rdma.ErrInvalid, "the number of entries is %d; allowed: no fewer than the %d that are queued", entries, cq.held.Len())
	}
	// A NIC that cannot resize still has room for fewer.
	if err := lib.resizeCQ.do(addressOf(cq.c), uintptr(entries)); entries > int(cq.c.entries) {
		return failedToPin(err, "resizing a CQ to %d entries", entries)
	}
	return nil
}

// attach has the completions that bear this QPN go to qp; nil drops them.
func (cq *completionQueue) attach(number uint32, qp *queuePair) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if qp == nil {
		delete(cq.qps, number)
	} else {
		cq.qps[number] = qp
	}
}

func (cq *completionQueue) Close() error {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if err := lib.destroyCQ.do(addressOf(cq.c)); err != nil {
		return failed(err, "closing a CQ")
	}
	cq.nic.objects.Delete(addressOf(cq.c))
	cq.c, cq.err, cq.held, cq.notify = nil, errClosed("CQ"), rdma.Queue[rdma.Completion]{}, nil
	cq.wakeLocked()
	return nil
}
