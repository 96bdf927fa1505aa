package roce

import (
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/internal/roce/transport"
)

// qp is a queue pair. Its fields are guarded by the device's lock.
type qp struct {
	device *Device
	inner  *transport.QP
	owner  any
	connection
	membership
}

// NewQP implements device.PD.
func (p *pd) NewQP(config device.QPConfig) (device.QP, error) {
	d := p.device
	q := &qp{device: d, owner: config.Owner, connection: connection{kind: config.Type, srq: config.SRQ != nil}}
	inner := transport.QPConfig{
		QPCaps: config.QPCaps, Domain: p.domain, Owner: q,
		SendCQ: config.SendCQ.(*cq).queue, RecvCQ: config.RecvCQ.(*cq).queue,
	}
	if config.SRQ != nil {
		inner.SRQ = config.SRQ.(*srq).queue
	}
	d.lock()
	defer d.unlock()
	var err error
	if q.inner, err = d.engine.NewQP(inner); err != nil {
		return nil, err
	}
	return q, nil
}

// Number implements device.QP.
func (q *qp) Number() uint32 { return q.inner.Number() }

// Attr implements device.QP.
func (q *qp) Attr() rdma.QPAttr {
	q.device.lock()
	defer q.device.unlock()
	return q.inner.Attr()
}

// Err implements device.QP.
func (q *qp) Err() error {
	q.device.lock()
	defer q.device.unlock()
	return q.inner.Err()
}

// Stats implements device.QP.
func (q *qp) Stats() rdma.QPStats {
	q.device.lock()
	defer q.device.unlock()
	return q.inner.Stats(q.device.now())
}

// Modify implements device.QP.
func (q *qp) Modify(attr rdma.QPAttr) error {
	q.device.lock()
	defer q.device.sendAndUnlock()
	return q.modifyLocked(attr)
}

func (q *qp) modifyLocked(attr rdma.QPAttr) (err error) {
	d := q.device
	var route transport.Route
	if q.inner.NeedsRoute(&attr) {
		if _, route, err = d.resolve(attr.Path); err != nil {
			return err
		}
	}
	if attr.State == rdma.StateReset || attr.State == rdma.StateError {
		q.sendLastAckLocked()
	}
	if attr.State == rdma.StateReset {
		q.endConnectionLocked()
		q.leaveLocked()
	}
	from := q.inner.Attr().State
	if err := q.inner.Modify(d.now(), attr, route); err != nil {
		return err
	}
	q.introduceLocked(from, attr.State)
	return nil
}

// sendLastAckLocked acknowledges all that was delivered, before the QP stops.
func (q *qp) sendLastAckLocked() {
	if d := q.device; !d.closed {
		d.engine.ReleaseAcks()
		d.transmitLocked(d.now())
	}
}

// A polling program that posts small requests one by one would pay a system call
// for each. After the first few, they wait for its next poll, or for a full batch.
const (
	postsSentAtOnce = 2
	maxQueuedPosts  = 64
	smallRequest    = 4096
)

// PostSend implements device.QP.
func (q *qp) PostSend(wrs []rdma.SendWR) (int, error) { return q.post(wrs, false) }

// PostSendAll implements device.WholePoster.
func (q *qp) PostSendAll(wrs []rdma.SendWR) error {
	_, err := q.post(wrs, true)
	return err
}

func (q *qp) post(wrs []rdma.SendWR, whole bool) (int, error) {
	for i := range wrs {
		if wr := &wrs[i]; wr.AH != nil {
			wr.AH = &wr.AH.(*ah).route
		} else if b := wr.Bind; b != nil {
			b.Window = b.Window.(*region).entry
			if b.Region != nil {
				b.Region = b.Region.(*region).entry
			}
		}
	}
	d, s := q.device, &q.device.sender
	d.lock()
	defer d.unlock()
	if whole {
		if _, err := q.inner.Admit(wrs); err != nil {
			return 0, err
		}
	}
	now := d.now()
	n, err := q.inner.PostSend(now, wrs)
	if n == 0 {
		return 0, err
	}
	d.roles.expecting = q.inner.Replies() && d.roles.steps > pollsToDisarm && !d.roles.crowded
	s.posts, s.queued = s.posts+1, s.queued+n
	if s.posts <= postsSentAtOnce || s.queued >= maxQueuedPosts || wrs[0].Length > smallRequest ||
		!d.roles.standing || d.roles.parked || !q.inner.InFlight() {
		d.transmitLocked(now)
		d.alertParkedLocked()
	}
	return n, err
}

// Push implements device.Pusher.
func (q *qp) Push() bool {
	d := q.device
	d.lock()
	defer d.unlock()
	if d.sender.queued > 0 && !d.closed {
		d.transmitLocked(d.now())
		d.alertParkedLocked()
	}
	return q.inner.RequestsSent() && !d.sender.blocked()
}

// PostRecv implements device.QP.
func (q *qp) PostRecv(wrs []rdma.RecvWR) (int, error) {
	q.device.lock()
	n, err := q.inner.PostRecv(wrs)
	q.device.resumeAndUnlock(q.inner.Receives())
	return n, err
}

// Close implements device.QP.
func (q *qp) Close() error {
	q.device.lock()
	defer q.device.sendAndUnlock()
	q.sendLastAckLocked()
	q.endConnectionLocked()
	q.leaveLocked()
	q.inner.Close(q.device.now())
	return nil
}
