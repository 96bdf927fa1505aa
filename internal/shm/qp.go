//go:build linux

package shm

import (
	"cmp"
	"errors"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/internal/soft/memory"
	"github.com/farwire/farwire/internal/soft/queues"
)

var errQPClosed = rdma.Errorf(rdma.ErrClosed, "the QP is closed")

// queuePair has no shared memory or descriptor of its own.
type queuePair struct {
	device         *Device
	domain         memory.Domain
	number         uint32
	caps           rdma.QPCaps
	owner          any
	sendCQ, recvCQ *completionQueue
	recvQueue      *receiveQueue
	shared         bool // recvQueue is an SRQ

	attr     rdma.QPAttr
	slots    queues.SendSlots
	closed   bool
	managed  bool      // connected by Dial or Accept, and the peer is yet to hear of its end
	exchange *exchange // a Dial or Accept in progress
	err      error
	flushed  error // what flushed requests report

	epoch             uint32 // frames sent in an earlier one no longer matter
	runnable, watched bool   // in the driver's lists

	sender
	responder
	observer
}

func (pd *protectionDomain) NewQP(config device.QPConfig) (device.QP, error) {
	d := pd.device
	qp := &queuePair{
		device: d, domain: pd.id, caps: config.QPCaps, owner: config.Owner,
		sendCQ: config.SendCQ.(*completionQueue), recvCQ: config.RecvCQ.(*completionQueue),
	}
	if qp.recvQueue, qp.shared = config.SRQ.(*receiveQueue); !qp.shared {
		qp.recvQueue = pd.newReceiveQueue(config.MaxRecvs)
	}
	d.lock()
	defer d.unlock()
	for qp.number < 2 || d.qps[qp.number] != nil { // 0 and 1 are special on every other device
		d.lastQPN++
		qp.number = d.lastQPN & rdma.Max24
	}
	d.qps[qp.number] = qp
	qp.probe.Start(d.monitor, qp)
	qp.attr = rdma.DefaultAttr(&limits, d.random.Uint32())
	return qp, nil
}

func (qp *queuePair) Number() uint32 { return qp.number }

func (qp *queuePair) Stats() rdma.QPStats { return rdma.QPStats{} }

func (qp *queuePair) Attr() rdma.QPAttr {
	qp.device.lock()
	defer qp.device.unlock()
	return qp.shownAttr()
}

func (qp *queuePair) shownAttr() rdma.QPAttr {
	attr := qp.attr
	if attr.State >= rdma.StateRTS {
		attr.Timeout = cmp.Or(attr.Timeout, defaultTimeout)
	}
	return attr
}

func (qp *queuePair) Err() error {
	qp.device.lock()
	defer qp.device.unlock()
	return qp.err
}

func (qp *queuePair) event(kind rdma.EventKind, err error) {
	qp.device.onEvent(rdma.Event{Kind: kind, Owner: qp.owner, Err: err})
}

func (qp *queuePair) PostRecv(wrs []rdma.RecvWR) (int, error) {
	qp.device.lock()
	defer qp.device.unlock()
	if qp.attr.State == rdma.StateReset {
		if qp.closed {
			return 0, errQPClosed
		}
		return 0, rdma.Errorf(rdma.ErrInvalid, "the QP is in state Reset; move it to Init before posting receives")
	}
	n, err := qp.recvQueue.post(wrs)
	if qp.attr.State == rdma.StateError {
		qp.flushReceives()
	}
	return n, err
}

func (qp *queuePair) Modify(attr rdma.QPAttr) error {
	d := qp.device
	d.lock()
	defer d.unlock()
	if qp.closed {
		return errQPClosed
	}
	err := qp.modify(attr)
	d.handOver()
	return err
}

func (qp *queuePair) modify(attr rdma.QPAttr) (err error) {
	old := qp.shownAttr()
	if err := rdma.CheckModify(qp.caps.Type, &old, &attr, &limits); err != nil {
		return err
	}
	from := old.State
	if from >= rdma.StateRTS {
		attr.Timeout = qp.attr.Timeout // a default stays one
	}
	switch attr.State {
	case rdma.StateReset:
		qp.reset(rdma.Errorf(rdma.ErrInvalid, "the QP was reset"))
		return nil
	case rdma.StateError:
		qp.enterError(errors.New("the program moved the QP to state Error"))
		return nil
	case rdma.StateRTR:
		if attr.Path, _, err = qp.device.Route(attr.Path); err != nil {
			return err
		}
		attr.MTU, qp.recvPSN = cmp.Or(attr.MTU, maxMTU), attr.RecvPSN
		if qp.caps.Type != rdma.UD {
			qp.device.linkSoon(attr.Path.Peer.Port())
		}
	case rdma.StateRTS:
		if qp.draining = false; from == rdma.StateRTR {
			qp.sendPSN = attr.SendPSN
		}
	case rdma.StateSQD:
		if from == rdma.StateRTS {
			qp.startDraining()
		}
	}
	if attr.Access != qp.attr.Access {
		qp.revokePermits()
	}
	qp.attr = attr
	qp.completeSends()
	qp.schedule()
	return nil
}

func (qp *queuePair) startDraining() {
	qp.draining, qp.begun = true, max(qp.begun, qp.next)
	if qp.next < qp.requests.Tail() && (qp.offset > 0 || qp.requests.At(qp.next).copied > 0) {
		qp.begun = max(qp.begun, qp.next+1)
	}
	qp.awaitAnswers()
}

// fail moves the QP to StateError, and reports that.
func (qp *queuePair) fail(kind rdma.EventKind, err error) {
	if qp.attr.State != rdma.StateError {
		qp.enterError(err)
		qp.probe.Fail(kind)
		qp.event(kind, err)
	}
}

func (qp *queuePair) enterError(err error) {
	if qp.attr.State == rdma.StateError {
		return
	}
	qp.attr.State, qp.err, qp.flushed = rdma.StateError, err, flushError(err)
	qp.stop(err)
	qp.flushSends()
	qp.flushReceives()
	if qp.shared {
		qp.event(rdma.EventLastReceive, nil)
	}
}

// stop cuts the QP off from its peer.
func (qp *queuePair) stop(why error) {
	qp.revokePermits()
	qp.starvedOn = nil
	if qp.exchange != nil {
		qp.exchange.finish(why)
	}
}

func (qp *queuePair) reset(why error) {
	qp.sayGoodbye()
	qp.stop(why)
	qp.probe.Reset()
	qp.slots.Reset()
	qp.epoch++
	qp.sender, qp.responder, qp.err, qp.flushed = sender{}, responder{}, nil, nil
	qp.stalledSince = rdma.Never
	qp.attr = rdma.DefaultAttr(&limits, qp.device.random.Uint32())
	if !qp.shared {
		qp.recvQueue.queue.Clear()
	}
}

func (qp *queuePair) sayGoodbye() {
	if qp.managed {
		qp.managed = false
		qp.link.sendControl(header{kind: frameDisconnect, to: qp.attr.PeerQPN, from: qp.number}, nil, nil)
	}
}

// peerLost tells the QP that the device on a port has gone.
func (qp *queuePair) peerLost(port uint16, err error) {
	switch {
	case qp.caps.Type == rdma.UD:
		if qp.link != nil && qp.link.port == port {
			qp.link, qp.blockedOn = nil, nil
			qp.schedule()
		}
	case !qp.receiving() || qp.attr.Path.Peer.Port() != port:
	case qp.caps.Type == rdma.RC && qp.completed < qp.requests.Tail():
		qp.failRequest(rdma.StatusRetryExceeded, err)
	default:
		qp.fail(rdma.EventDisconnected, err)
	}
}

func (qp *queuePair) Disconnect() error {
	d := qp.device
	d.lock()
	defer d.unlock()
	if qp.closed {
		return errQPClosed
	}
	d.work() // what the peer has already done still counts
	qp.sayGoodbye()
	qp.fail(rdma.EventDisconnected, rdma.Errorf(rdma.ErrDisconnected, "this side disconnected"))
	return nil
}

func (qp *queuePair) Close() error {
	d := qp.device
	d.lock()
	defer d.unlock()
	qp.reset(errQPClosed)
	qp.probe.Close()
	qp.closed = true
	delete(d.qps, qp.number)
	return nil
}
