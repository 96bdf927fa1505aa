//go:build linux && (amd64 || arm64) && !noibv

package ibv

import (
	"github.com/farwire/farwire/internal/estats"
	"github.com/farwire/farwire/internal/rdma"
)

// This file tells a QP's probe what happens to it.

func (qp *queuePair) Inspect() estats.Reading {
	qp.mu.Lock()
	defer qp.mu.Unlock()
	return qp.probe.Read(qp.probe.Now(), qp)
}

// Facts implements estats.Subject.
func (qp *queuePair) Facts(rdma.Time) estats.Facts {
	return estats.Facts{Number: qp.number, Type: qp.caps.Type, Attr: qp.attr, Stats: qp.Stats(), Err: qp.cause, Outstanding: qp.sends.Len()}
}

func (qp *queuePair) observePostLocked(wrs []rdma.SendWR) {
	for i := range wrs {
		qp.probe.Post(qp.sends.Tail()+uint64(i), &wrs[i])
	}
	qp.askForTimesLocked()
}

// observeCompletionLocked needs cq's lock too.
func (qp *queuePair) observeCompletionLocked(cq *completionQueue, c *rdma.Completion, age nicAge) {
	p, w := &qp.probe, &cq.watch
	w.Added, w.Guard = w.Added+1, &qp.mu
	switch index, following := p.Followed(); {
	case c.Op == rdma.OpRecv || c.Op == rdma.OpRecvWriteImm:
		if due := c.Status == rdma.StatusSuccess && p.Receive(c.Length); due && age.known {
			p.TimeEarlierReceive(c, age.Duration, w)
		} else if due {
			cq.wished = true
		}
	case following && index+1 == qp.sends.Head():
		p.CompleteOnNIC(c.Status, age.Duration, age.known, w)
	case following && index < qp.sends.Head():
		p.Reset() // it was unsignalled, so nobody knows when it ended
	}
	qp.askForTimesLocked()
}

// askForTimesLocked tells the send CQ whether the QP wants the time of a completion.
func (qp *queuePair) askForTimesLocked() {
	if wanted := qp.probe.Following(); wanted != qp.timing {
		qp.timing = wanted
		qp.cqs[0].timers.Add(2*int32(flag(wanted)) - 1)
	}
}
