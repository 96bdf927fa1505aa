//go:build linux

package shm

import (
	"github.com/farwire/farwire/internal/estats"
	"github.com/farwire/farwire/internal/rdma"
)

func (qp *queuePair) Inspect() estats.Reading {
	qp.device.Lock()
	defer qp.device.Unlock()
	return qp.Probe.Read(qp.Probe.Now(), qp)
}

// Facts implements estats.Subject.
func (qp *queuePair) Facts(rdma.Time) estats.Facts { return qp.CommonFacts() }

func (qp *queuePair) observeTurnStart() {
	if qp.Probe.Following() {
		qp.turnAt = qp.Probe.Now()
	}
}

func (qp *queuePair) observeTurnEnd() {
	if qp.Probe.Occupied() || qp.next != qp.Sends.Tail() {
		qp.noteProgress()
	}
}

func (qp *queuePair) noteProgress() {
	p := &qp.Probe
	if index, ok := p.Followed(); ok && !p.Has(estats.Sent) {
		if index < qp.next {
			p.Stamp(estats.Taken, qp.turnAt)
			p.Stamp(estats.Sent, p.Now())
		} else if index == qp.next && (qp.offset > 0 || qp.Sends.At(index).Moved > 0) {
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
	case qp.next == qp.Sends.Begun && qp.Sends.Fenced():
		return estats.ByFence
	}
	return estats.Unlimited
}

func (qp *queuePair) observeRefusal() {
	qp.Probe.Note(estats.RNRReceived, 1)
	qp.noteProgress()
}

func (qp *queuePair) observeStarving() {
	if qp.Type == rdma.RC {
		qp.Probe.Note(estats.RNRSent, 1)
	} else {
		qp.Probe.Note(estats.NoReceiveDrop, 1)
	}
}

// StampSuccess implements core.Carrier. A direct copy ends in the turn that it began in.
func (qp *queuePair) StampSuccess() { qp.Probe.Stamp(estats.Taken, qp.turnAt) }
