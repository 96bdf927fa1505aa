//go:build linux

package shm

import (
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/internal/soft/memory"
	"github.com/farwire/farwire/internal/soft/queues"
)

type protectionDomain struct {
	device *Device
	id     memory.Domain
}

// NewPD makes a protection domain.
func (d *Device) NewPD() (device.PD, error) {
	d.lock()
	defer d.unlock()
	return &protectionDomain{d, memory.Domain(d.newID())}, nil
}

func (pd *protectionDomain) Close() error { return nil }

// window is a memory window. Peers never map one, so revoking it is immediate.
type window struct {
	device   *Device
	entry    *memory.Region
	firstKey uint32
}

func (pd *protectionDomain) NewMW(windowType int) (device.MW, error) {
	d := pd.device
	d.lock()
	defer d.unlock()
	entry := d.keys.NewWindow(pd.id, windowType)
	return &window{d, entry, entry.Key()}, nil
}

func (w *window) Key() uint32 { return w.firstKey }

func (w *window) Close() error {
	w.device.lock()
	defer w.device.unlock()
	return w.device.keys.Remove(w.entry)
}

// addressHandle is the port of a device.
type addressHandle uint16

func (pd *protectionDomain) NewAH(path rdma.Path) (device.AH, error) {
	if !path.Peer.Addr().IsValid() {
		return nil, rdma.Errorf(rdma.ErrInvalid, "Path.Peer is empty; an address handle needs the peer's address")
	}
	path, _, err := pd.device.Route(path)
	return addressHandle(path.Peer.Port()), err
}

func (addressHandle) Close() error { return nil }

// receiveQueue is a QP's own receive queue, or an SRQ.
type receiveQueue struct {
	device  *Device
	queue   *queues.RecvQueue
	starved rdma.Queue[*queuePair] // have refused a message for want of a receive
}

func (pd *protectionDomain) newReceiveQueue(maxRecvs int) *receiveQueue {
	return &receiveQueue{device: pd.device, queue: queues.NewRecvQueue(maxRecvs, pd.device.keys, pd.id)}
}

func (pd *protectionDomain) NewSRQ(maxRecvs, _ int, owner any) (device.SRQ, error) {
	rq := pd.newReceiveQueue(maxRecvs)
	rq.queue.OnLimit = func() { pd.device.onEvent(rdma.Event{Kind: rdma.EventSRQLimit, Owner: owner}) }
	return rq, nil
}

// post also tells refused senders to try again, which spares them their RNR delay.
func (rq *receiveQueue) post(wrs []rdma.RecvWR) (int, error) {
	n, err := rq.queue.Post(wrs)
	for told := 0; told < n && rq.starved.Len() > 0; rq.starved.Pop() {
		qp := *rq.starved.Front()
		*rq.starved.Front() = nil
		if l := qp.starvedOn; l != nil {
			qp.starvedOn = nil
			l.sendControl(header{kind: frameResume, to: qp.attr.PeerQPN, from: qp.number}, nil, nil)
			told++
		}
	}
	return n, err
}

func (rq *receiveQueue) PostRecv(wrs []rdma.RecvWR) (int, error) {
	rq.device.lock()
	defer rq.device.unlock()
	if rq.queue == nil {
		return 0, errSRQClosed
	}
	return rq.post(wrs)
}

var errSRQClosed = rdma.Errorf(rdma.ErrClosed, "the SRQ is closed")

func (rq *receiveQueue) SetLimit(limit int) error {
	return rq.change((*queues.RecvQueue).SetLimit, limit)
}

func (rq *receiveQueue) Resize(maxRecvs int) error {
	return rq.change((*queues.RecvQueue).Resize, maxRecvs)
}

func (rq *receiveQueue) change(set func(*queues.RecvQueue, int) error, value int) error {
	rq.device.lock()
	defer rq.device.unlock()
	if rq.queue == nil {
		return errSRQClosed
	}
	return set(rq.queue, value)
}

func (rq *receiveQueue) Close() error {
	rq.device.lock()
	defer rq.device.unlock()
	rq.queue = nil
	return nil
}
