//go:build linux

package shm

import (
	"context"

	"github.com/farwire/farwire/internal/soft"
)

// This file is the carrier's part in the scheduler, as a soft.Worker.

// Step implements soft.Worker.
func (d *Device) Step(_ *soft.CQ, armed bool) {
	if armed {
		// This is the look that follows Arm, and the program is about to sleep.
		d.work()
	} else {
		d.poll()
		d.handOver()
	}
}

// Spin implements soft.Worker.
func (d *Device) Spin(ctx context.Context, cq *soft.CQ, again bool) {
	if again || d.spin == 0 {
		return
	}
	if d.poll(); !cq.Ready() && d.spinners < d.maxSpinners {
		if !d.polled {
			d.setPolled(true)
		}
		d.spinners, d.Woke = d.spinners+1, false
		d.spinFor(d.spin, func() bool { return cq.Ready() || ctx.Err() != nil }, new(uint64))
		d.spinners--
	}
	d.handOver()
}

// CanPark implements soft.Worker.
func (d *Device) CanPark() bool { return d.alarm.sentry == nil }

// Unpark implements soft.Worker.
func (d *Device) Unpark() bool {
	if d.alarm.asleep {
		d.Interrupt()
	}
	return d.alarm.asleep
}

// Rest implements soft.Worker.
func (d *Device) Rest(cq *soft.CQ, armed bool) {
	if d.rest(); !armed && !cq.Ready() {
		d.nudgeAll()
	}
}

// Depart implements soft.Worker. Spin and Park have handed over already.
func (d *Device) Depart() {}
