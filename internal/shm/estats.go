//go:build linux

package shm

import (
	"github.com/farwire/farwire/internal/estats"
	"github.com/farwire/farwire/internal/rdma"
)

// observer tells a QP's probe what happens to it. Its times are the probe's own.
type observer struct {
	probe  estats.Probe
	turnAt rdma.Time // when the latest turn began, while a request is being timed
}

func (qp *queuePair) Inspect() estats.Reading {
	qp.device.lock()
	defer qp.device.unlock()
	return qp.probe.Read(qp.probe.Now(), qp)
}

// Facts implements estats.Subject.
func (qp *queuePair) Facts(rdma.Time) estats.Facts {
	return estats.Facts{Number: qp.number, Type: qp.caps.Type, Attr: qp.shownAttr(), Err: qp.err, Outstanding: int(qp.requests.Tail() - qp.completed)}
}

func (qp *queuePair) observeTurnStart() {
	if qp.probe.Following() {
		qp.turnAt = qp.probe.Now()
	}
}

func (qp *queuePair) observeTurnEnd() {
	if qp.probe.Occupied() || qp.next != qp.requests.Tail() {
		qp.noteProgress()
	}
}

func (qp *queuePair) noteProgress() {
	p := &qp.probe
	if index, ok := p.Followed(); ok && !p.Has(estats.Sent) {
		if index < qp.next {
			p.Stamp(estats.Taken, qp.turnAt)
			p.Stamp(estats.Sent, p.Now())
		} else if index == qp.next && (qp.offset > 0 || qp.requests.At(index).copied > 0) {
			p.Stamp(estats.Taken, qp.turnAt)
		}
	}
	if limit := qp.limit(); limit != p.Limit() {
		p.SetLimit(p.Now(), limit)
	}
}

func (qp *queuePair) limit() estats.Limit {
	switch {
	case qp.retryAt != 0 && qp.absentSince == 0:
		return estats.ByReceiver
	case qp.next < qp.requests.Tail() && qp.completed < qp.afterRead && qp.requests.At(qp.next).flags&rdma.Fence != 0:
		return estats.ByFence
	}
	return estats.Unlimited
}

func (qp *queuePair) observeRefusal() {
	qp.probe.Note(estats.RNRReceived, 1)
	qp.noteProgress()
}

func (qp *queuePair) observeStarving() {
	if qp.caps.Type == rdma.RC {
		qp.probe.Note(estats.RNRSent, 1)
	} else {
		qp.probe.Note(estats.NoReceiveDrop, 1)
	}
}

// observeEnd follows the end of a request, and its completion if it has one.
func (qp *queuePair) observeEnd(index uint64, status rdma.Status) {
	if qp.probe.Follows(index) {
		qp.endSample(index, status)
	}
}

func (qp *queuePair) endSample(index uint64, status rdma.Status) {
	var c *rdma.Completion
	if qp.requests.At(index).reported {
		c = &rdma.Completion{Status: status}
	}
	if status == rdma.StatusSuccess { // a direct copy ends in the turn that it began in
		qp.probe.Stamp(estats.Taken, qp.turnAt)
	}
	qp.probe.Complete(c, qp.sendCQ.queue.Watch())
}
