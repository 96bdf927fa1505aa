//go:build linux

package shm

import (
	"context"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/internal/soft/queues"
)

type completionQueue struct {
	device *Device
	queue  *queues.CQ
	parked int
	ready  chan struct{} // wakes one parked waiter, which wakes the next
}

// NewCQ makes a completion queue.
func (d *Device) NewCQ(entries int, owner any) (device.CQ, error) {
	cq := &completionQueue{device: d, queue: queues.NewCQ(entries, owner, d.onEvent), ready: make(chan struct{}, 1)}
	cq.queue.OnAdd = cq.wake
	return cq, nil
}

func (cq *completionQueue) wake() {
	d := cq.device
	if d.alarm.sentry == cq && d.alarm.asleep {
		d.alarm.interrupt()
		d.woke = true
	} else if cq.parked > 0 {
		select {
		case cq.ready <- struct{}{}:
			d.woke = true
		default:
		}
	}
}

func (cq *completionQueue) Poll(out []rdma.Completion) (int, error) {
	d := cq.device
	if !d.lockIfFree() {
		d.lockLast()
	}
	if cq.queue.Armed() {
		// This is the look that follows Arm, and the program is about to sleep.
		d.work()
	} else {
		d.poll()
		d.handOver()
	}
	n, err := cq.queue.Poll(out)
	d.unlock()
	return n, err
}

func (cq *completionQueue) Wait(ctx context.Context, out []rdma.Completion) (int, error) {
	d := cq.device
	d.lock()
	defer d.unlock()
	if d.spin > 0 {
		cq.spin(ctx)
	}
	for !cq.queue.Ready() {
		if err := ctx.Err(); err != nil {
			if d.rest(); cq.queue.Ready() {
				break
			}
			return 0, err
		}
		d.parked++
		if d.alarm.sentry != nil || !d.standSentry(ctx, cq) {
			cq.park(ctx)
		}
		d.parked--
	}
	n, err := cq.queue.Poll(out)
	if cq.queue.Ready() {
		cq.wake()
	}
	return n, err
}

func (cq *completionQueue) spin(ctx context.Context) {
	d := cq.device
	if d.poll(); !cq.queue.Ready() && d.spinners < d.maxSpinners {
		if !d.polled {
			d.setPolled(true)
		}
		d.spinners, d.woke = d.spinners+1, false
		d.spinFor(d.spin, func() bool { return cq.queue.Ready() || ctx.Err() != nil }, new(uint64))
		d.spinners--
	}
	d.handOver()
}

func (cq *completionQueue) park(ctx context.Context) {
	if cq.device.rest(); cq.queue.Ready() {
		return
	}
	cq.device.nudgeAll()
	cq.parked++
	cq.device.unlock()
	select {
	case <-cq.ready:
	case <-ctx.Done():
	}
	cq.device.lock()
	cq.parked--
}

func (cq *completionQueue) Arm(solicitedOnly bool, notify func()) error {
	d := cq.device
	d.lock()
	defer d.unlock()
	if err := cq.queue.Err(); err != nil {
		return err
	}
	cq.queue.Arm(solicitedOnly, notify)
	d.rest()
	return nil
}

func (cq *completionQueue) Resize(entries int) error {
	cq.device.lock()
	defer cq.device.unlock()
	return cq.queue.Resize(entries)
}

func (cq *completionQueue) Close() error {
	cq.device.lock()
	defer cq.device.unlock()
	cq.queue.Close()
	cq.wake()
	return nil
}
