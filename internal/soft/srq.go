package soft

import (
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/internal/soft/queues"
)

type srq struct {
	device *Device
	only   *Driver // nil if the device has several carriers
	queue  *queues.SRQ
	closed bool
}

var errSRQClosed = rdma.Errorf(rdma.ErrClosed, "the SRQ is closed")

// NewSRQ implements device.PD.
func (p *PD) NewSRQ(maxRecvs, _ int, owner any) (device.SRQ, error) {
	d := p.device
	onLimit := func() { d.onEvent(rdma.Event{Kind: rdma.EventSRQLimit, Owner: owner}) }
	s := &srq{device: d, only: d.only(), queue: queues.NewSRQ(maxRecvs, d.keys.View(), p.domain, onLimit)}
	if s.only == nil {
		s.queue.Share()
	}
	return s, nil
}

// enter takes the queue, and the right to read the keys.
func (s *srq) enter() {
	if s.only != nil {
		s.only.Lock()
		return
	}
	s.device.readers.RLock()
	s.queue.Lock()
}

func (s *srq) leave() {
	if s.only != nil {
		s.only.Unlock()
		return
	}
	s.queue.Unlock()
	s.device.readers.RUnlock()
}

// PostRecv implements device.SRQ. It tells the QPs that lacked a receive, which spares
// their peers a delay.
func (s *srq) PostRecv(wrs []rdma.RecvWR) (int, error) {
	s.enter()
	defer s.leave()
	if s.closed {
		return 0, errSRQClosed
	}
	n, err := s.queue.Post(wrs)
	for told := 0; told < n; {
		waiter := s.queue.NextStarved()
		if waiter == nil {
			break
		}
		if s.leave(); waiter.Invite() {
			told++
		}
		s.enter()
	}
	return n, err
}

// SetLimit implements device.SRQ.
func (s *srq) SetLimit(limit int) error { return s.change(s.queue.SetLimit, limit) }

// Resize implements device.SRQ.
func (s *srq) Resize(maxRecvs int) error { return s.change(s.queue.Resize, maxRecvs) }

func (s *srq) change(set func(int) error, value int) error {
	s.enter()
	defer s.leave()
	if s.closed {
		return errSRQClosed
	}
	return set(value)
}

// Close implements device.SRQ.
func (s *srq) Close() error {
	s.enter()
	defer s.leave()
	s.closed = true
	s.queue.Clear()
	return nil
}
