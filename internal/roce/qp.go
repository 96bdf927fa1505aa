package roce

import (
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/internal/roce/transport"
	"github.com/farwire/farwire/internal/soft/core"
)

// qp is a queue pair. Its fields are guarded by the device's lock.
type qp struct {
	device *Device
	inner  *transport.QP
	owner  any
	connection
	membership
}

// NewQP implements soft.Carrier.
func (d *Device) NewQP(config core.Config) (_ device.QP, err error) {
	q := &qp{device: d, owner: config.Owner, connection: connection{kind: config.Type, srq: config.SRQ != nil}}
	config.Owner = q
	d.Lock()
	defer d.Unlock()
	if q.inner, err = d.engine.NewQP(config); err != nil {
		return nil, err
	}
	return q, nil
}

// Number implements device.QP.
func (q *qp) Number() uint32 { return q.inner.Number() }

// Attr implements device.QP.
func (q *qp) Attr() rdma.QPAttr {
	q.device.Lock()
	defer q.device.Unlock()
	return q.inner.InForce()
}

// Err implements device.QP.
func (q *qp) Err() error {
	q.device.Lock()
	defer q.device.Unlock()
	return q.inner.Cause()
}

// Stats implements device.QP.
func (q *qp) Stats() rdma.QPStats {
	q.device.Lock()
	defer q.device.Unlock()
	return q.inner.Stats(q.device.now())
}

// Modify implements device.QP.
func (q *qp) Modify(attr rdma.QPAttr) error {
	q.device.Lock()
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
	from := q.inner.InForce().State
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
	d, s := q.device, &q.device.sender
	d.Lock()
	defer d.Unlock()
	now := d.now()
	n, err := q.inner.PostSend(now, wrs, whole)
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
	d.Lock()
	defer d.Unlock()
	if d.sender.queued > 0 && !d.closed {
		d.transmitLocked(d.now())
		d.alertParkedLocked()
	}
	return q.inner.RequestsSent() && !d.sender.blocked()
}

// PostRecv implements device.QP.
func (q *qp) PostRecv(wrs []rdma.RecvWR) (int, error) {
	q.device.Lock()
	n, err := q.inner.QueueReceives(wrs)
	if q.inner.Starved() && q.inner.Replenish(q.device.now()) {
		q.device.sendAndUnlock()
	} else {
		q.device.Unlock()
	}
	return n, err
}

// Close implements device.QP.
func (q *qp) Close() error {
	q.device.Lock()
	defer q.device.sendAndUnlock()
	q.sendLastAckLocked()
	q.endConnectionLocked()
	q.leaveLocked()
	q.inner.Close(q.device.now())
	return nil
}
