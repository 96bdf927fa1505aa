//go:build linux

package shm

import (
	"cmp"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/internal/soft/core"
)

// queuePair has no shared memory or descriptor of its own.
type queuePair struct {
	core.QP
	device *Device

	managed  bool      // connected by Dial or Accept, and the peer is yet to hear of its end
	exchange *exchange // a Dial or Accept in progress

	epoch             uint32    // frames sent in an earlier one no longer matter
	runnable, watched bool      // in the driver's lists
	turnAt            rdma.Time // when the latest turn began, by the probe's clock, while a request is being timed

	sender
	responder
}

// NewQP implements soft.Carrier.
func (d *Device) NewQP(config core.Config) (device.QP, error) {
	d.Lock()
	defer d.Unlock()
	var number uint32
	for number < 2 || d.qps[number] != nil { // 0 and 1 are special on every other device
		d.lastQPN++
		number = d.lastQPN & rdma.Max24
	}
	qp := &queuePair{device: d}
	qp.Init(&d.host, qp, number, config)
	d.qps[number] = qp
	return qp, nil
}

func (qp *queuePair) Stats() rdma.QPStats { return rdma.QPStats{} }

func (qp *queuePair) Attr() rdma.QPAttr {
	qp.device.Lock()
	defer qp.device.Unlock()
	return qp.InForce()
}

// DefaultTimeout implements core.Carrier.
func (qp *queuePair) DefaultTimeout() time.Duration { return defaultTimeout }

func (qp *queuePair) Err() error {
	qp.device.Lock()
	defer qp.device.Unlock()
	return qp.Cause()
}

func (qp *queuePair) PostRecv(wrs []rdma.RecvWR) (int, error) {
	qp.device.Lock()
	n, err := qp.QueueReceives(wrs)
	if qp.Starved() {
		qp.Replenish(0)
	}
	qp.device.Unlock()
	return n, err
}

func (qp *queuePair) Modify(attr rdma.QPAttr) error {
	d := qp.device
	d.Lock()
	defer d.Unlock()
	err := qp.modify(attr)
	d.handOver()
	return err
}

func (qp *queuePair) modify(attr rdma.QPAttr) (err error) {
	if err := qp.CheckMove(&attr); err != nil {
		return err
	}
	switch attr.State {
	case rdma.StateReset:
		qp.reset(rdma.Errorf(rdma.ErrInvalid, "the QP was reset"))
	case rdma.StateRTR:
		if attr.Path, _, err = qp.device.Route(attr.Path); err != nil {
			return err
		}
		attr.MTU, qp.recvPSN = cmp.Or(attr.MTU, maxMTU), attr.RecvPSN
		if qp.Type != rdma.UD {
			qp.device.linkSoon(attr.Path.Peer.Port())
		}
	case rdma.StateRTS:
		if qp.Attrs.State == rdma.StateRTR {
			qp.sendPSN = attr.SendPSN
		}
	case rdma.StateSQD:
		qp.awaitAnswers()
	}
	if attr.Access != qp.Attrs.Access {
		qp.revokePermits()
	}
	qp.Move(attr)
	qp.schedule()
	return nil
}

// Halt implements core.Carrier.
func (qp *queuePair) Halt(cause error) {
	qp.revokePermits()
	if qp.exchange != nil {
		qp.exchange.finish(cause)
	}
}

func (qp *queuePair) reset(why error) {
	qp.sayGoodbye()
	qp.Halt(why)
	qp.epoch++
	qp.sender, qp.responder = sender{}, responder{}
	qp.stalledSince = rdma.Never
}

func (qp *queuePair) sayGoodbye() {
	if qp.managed {
		qp.managed = false
		qp.link.sendControl(header{kind: frameDisconnect, to: qp.Attrs.PeerQPN, from: qp.QPN}, nil, nil)
	}
}

// peerLost tells the QP that the device on a port has gone.
func (qp *queuePair) peerLost(port uint16, err error) {
	switch {
	case qp.Type == rdma.UD:
		if qp.link != nil && qp.link.port == port {
			qp.link, qp.blockedOn = nil, nil
			qp.schedule()
		}
	case qp.Receiving() && qp.Attrs.Path.Peer.Port() == port:
		qp.LosePeer(err)
	}
}

func (qp *queuePair) Disconnect() error {
	d := qp.device
	d.Lock()
	defer d.Unlock()
	if qp.Closed() {
		return core.ErrQPClosed
	}
	d.work() // what the peer has already done still counts
	qp.sayGoodbye()
	qp.Fail(rdma.EventDisconnected, rdma.Errorf(rdma.ErrDisconnected, "this side disconnected"))
	return nil
}

func (qp *queuePair) Close() error {
	d := qp.device
	d.Lock()
	defer d.Unlock()
	qp.reset(core.ErrQPClosed)
	qp.Destroy()
	delete(d.qps, qp.QPN)
	return nil
}
