package roce

import (
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/internal/soft/queues"
)

// cq is a completion queue. Its fields are guarded by the device's lock.
type cq struct {
	device   *Device
	queue    *queues.CQ
	armed    bool
	parked   bool // a waiter of this CQ is the one parked on the socket
	sleepers []chan struct{}

	watched      <-chan struct{}
	stopWatching func() bool
}

// NewCQ implements device.Device.
func (d *Device) NewCQ(entries int, owner any) (device.CQ, error) {
	c := &cq{device: d, queue: queues.NewCQ(entries, owner, d.onEvent)}
	c.queue.OnAdd = c.addedLocked
	return c, nil
}

func (c *cq) addedLocked() {
	c.device.roles.completed = true
	if c.armed && !c.queue.Armed() {
		c.armed = false
		c.device.roles.armed--
	}
	if c.parked || len(c.sleepers) > 0 {
		c.wakeLocked()
	}
}

// Arm implements device.CQ. The program is about to sleep, out of our sight.
func (c *cq) Arm(solicitedOnly bool, notify func()) error {
	d := c.device
	d.lock()
	defer d.sendAndUnlock()
	if err := c.queue.Err(); err != nil {
		return err
	}
	c.queue.Arm(solicitedOnly, notify)
	if !c.armed {
		c.armed = true
		d.roles.armed++
	}
	d.roles.evidence = 0
	d.handOverLocked()
	return nil
}

// Resize implements device.CQ.
func (c *cq) Resize(entries int) error {
	c.device.lock()
	defer c.device.unlock()
	return c.queue.Resize(entries)
}

// Close implements device.CQ. Each waiter that wakes wakes the next.
func (c *cq) Close() error {
	c.device.lock()
	defer c.device.unlock()
	c.queue.Close()
	c.unwatch()
	c.addedLocked()
	return nil
}

// srq is a shared receive queue.
type srq struct {
	device *Device
	queue  *queues.RecvQueue
	closed bool
}

// NewSRQ implements device.PD.
func (p *pd) NewSRQ(maxRecvs, _ int, owner any) (device.SRQ, error) {
	d := p.device
	s := &srq{device: d, queue: queues.NewRecvQueue(maxRecvs, d.engine.Keys, p.domain)}
	s.queue.OnLimit = func() { d.onEvent(rdma.Event{Kind: rdma.EventSRQLimit, Owner: owner}) }
	return s, nil
}

var errSRQClosed = rdma.Errorf(rdma.ErrClosed, "the SRQ is closed")

// PostRecv implements device.SRQ.
func (s *srq) PostRecv(wrs []rdma.RecvWR) (int, error) {
	d := s.device
	d.lock()
	if s.closed {
		d.unlock()
		return 0, errSRQClosed
	}
	n, err := s.queue.Post(wrs)
	d.resumeAndUnlock(s.queue)
	return n, err
}

// resumeAndUnlock ends a call that posted receives.
func (d *Device) resumeAndUnlock(queue *queues.RecvQueue) {
	if d.engine.AwaitsReceives(queue) {
		d.engine.ResumeReceivers(d.now(), queue)
		d.sendAndUnlock()
	} else {
		d.unlock()
	}
}

// SetLimit implements device.SRQ.
func (s *srq) SetLimit(limit int) error { return s.change(s.queue.SetLimit, limit) }

// Resize implements device.SRQ.
func (s *srq) Resize(maxRecvs int) error { return s.change(s.queue.Resize, maxRecvs) }

func (s *srq) change(set func(int) error, value int) error {
	s.device.lock()
	defer s.device.unlock()
	if s.closed {
		return errSRQClosed
	}
	return set(value)
}

// Close implements device.SRQ.
func (s *srq) Close() error {
	s.device.lock()
	defer s.device.unlock()
	s.closed = true
	s.queue.Clear()
	return nil
}
