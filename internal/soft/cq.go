package soft

import (
	"github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/internal/soft/queues"
)

// CQ is a completion queue, and those who wait for it.
type CQ struct {
	device *Device
	only   *Driver // nil if the device has several carriers
	queue  *queues.CQ

	// These are guarded as the queue is: see enter.
	counted      bool // among the device's armed CQs
	parked       int  // waiters inside Worker.Park
	sleepers     []chan struct{}
	watched      <-chan struct{}
	stopWatching func() bool
}

// NewCQ implements device.Device.
func (d *Driver) NewCQ(entries int, owner any) (device.CQ, error) {
	c := &CQ{device: d.device, only: d.device.only(), queue: queues.NewCQ(entries, owner, d.device.onEvent)}
	if c.queue.OnAdd = c.added; c.only == nil {
		c.queue.Share()
	}
	return c, nil
}

func (c *CQ) enter() {
	if c.only != nil {
		c.only.Lock()
	}
	c.queue.Lock()
}

func (c *CQ) leave() {
	if c.queue.Unlock(); c.only != nil {
		c.only.Unlock()
	}
}

// Ready tells a Worker whether the CQ has completions or an error to give.
func (c *CQ) Ready() bool {
	c.queue.Lock()
	ready := c.queue.Ready()
	c.queue.Unlock()
	return ready
}

func (c *CQ) added() {
	if c.counted && !c.queue.Armed() {
		c.counted, c.queue.Waiters = false, c.queue.Waiters-1
		c.device.armed.Add(-1)
	}
	c.wake()
}

// Arm implements device.CQ. The program is about to sleep, out of our sight.
func (c *CQ) Arm(solicitedOnly bool, notify func()) error {
	c.enter()
	if err := c.queue.Err(); err != nil {
		c.leave()
		return err
	}
	if c.queue.Arm(solicitedOnly, notify); !c.counted {
		c.counted, c.queue.Waiters = true, c.queue.Waiters+1
		c.device.armed.Add(1)
	}
	c.restAndLeave(true)
	return nil
}

// Resize implements device.CQ.
func (c *CQ) Resize(entries int) error {
	c.enter()
	defer c.leave()
	return c.queue.Resize(entries)
}

// Close implements device.CQ. Each waiter that wakes wakes the next.
func (c *CQ) Close() error {
	c.enter()
	defer c.leave()
	c.queue.Close()
	c.unwatch()
	c.added()
	return nil
}
