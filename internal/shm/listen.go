//go:build linux

package shm

import (
	"context"
	"net"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
)

// backlog is how many requests wait for Next. Further diallers try again.
const backlog = 1024

type listenerKey struct {
	port     uint16
	datagram bool
}

func (k listenerKey) space() string {
	if k.datagram {
		return spaceDatagram
	}
	return spaceConnection
}

// listener owns a socket, which only tells diallers the port of its device.
// Their requests then come over a link, in order with all that follows.
type listener struct {
	device   *Device
	key      listenerKey
	addr     device.Addr
	socket   *net.UnixListener
	requests chan *connectionRequest
	closed   chan struct{}
}

// Listen claims a port throughout the network namespace, whatever the host in addr.
func (d *Device) Listen(addr device.Addr, datagram bool) (device.Listener, error) {
	err := checkLocal(addr.IP, rdma.ErrInvalid)
	if err != nil {
		return nil, err
	}
	if addr.DevicePort != 0 && addr.DevicePort != d.port {
		return nil, rdma.Errorf(rdma.ErrInvalid, "the device's port is %d, not %d; leave out the part from @", d.port, addr.DevicePort)
	}
	ln := &listener{
		device: d, key: listenerKey{datagram: datagram},
		requests: make(chan *connectionRequest, backlog), closed: make(chan struct{}),
	}
	if ln.socket, ln.key.port, err = claimPort(ln.key.space(), addr.Port); err != nil {
		return nil, err
	}
	ln.addr = device.Addr{IP: addr.IP, Port: ln.key.port}
	d.Lock()
	defer d.Unlock()
	d.listeners[ln.key] = ln
	d.workers.Go(func() { acceptAll(ln.socket, d.introduce) })
	return ln, nil
}

func (d *Device) introduce(s *socket) {
	m := message{kind: messageHere, port: d.port}
	if d.users.check(s) != nil {
		m = message{kind: messageRefuse}
	}
	_ = s.send(m, noFile) // fails only if the dialler has gone
	s.Close()
}

func (ln *listener) Addr() device.Addr { return ln.addr }

func (ln *listener) Next(ctx context.Context) (device.Request, error) {
	select {
	case r := <-ln.requests:
		return r, nil
	case <-ln.closed:
		return nil, rdma.Errorf(rdma.ErrClosed, "the listener is closed")
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (ln *listener) Close() error {
	d := ln.device
	d.Lock()
	defer d.Unlock()
	delete(d.listeners, ln.key)
	close(ln.closed)
	for {
		select {
		case r := <-ln.requests:
			r.reject(rdma.RejectNoListener, nil)
		default:
			return ln.socket.Close()
		}
	}
}

func (l *link) handleConnect(id uint64, o offer) verdict {
	ln := l.device.listeners[listenerKey{o.Port, o.Service == rdma.UD}]
	if ln == nil || !isAnyHost(ln.addr.IP) && ln.addr.IP.WithZone("") != o.host() {
		return verdictAbsent
	}
	select {
	case ln.requests <- &connectionRequest{link: l, id: id, offer: o}:
		return verdictDone
	default:
		return verdictBusy
	}
}

type connectionRequest struct {
	link     *link
	id       uint64 // the dialler's number for it
	offer    offer
	answered bool
}

func (r *connectionRequest) checkOpen() error {
	switch {
	case r.answered:
		return rdma.Errorf(rdma.ErrInvalid, "the request has already been answered")
	case r.link.device.closed:
		return errDeviceClosed
	}
	return nil
}

func (r *connectionRequest) Info() device.RequestInfo {
	o, host := &r.offer, r.offer.host()
	return device.RequestInfo{
		Local: device.Addr{IP: host, Port: o.Port}, Remote: device.Addr{IP: host, Port: r.link.port},
		Type: o.Service, Peer: o.endpoint(host, r.link), PeerReads: int(o.MaxReads), PrivateData: o.private,
	}
}

func (r *connectionRequest) Accept(ctx context.Context, backend device.QP, private []byte) error {
	l, qp := r.link, backend.(*queuePair)
	d := l.device
	d.Lock()
	defer d.Unlock()
	if err := r.checkOpen(); err != nil {
		return err
	}
	if l.released {
		return errDiallerGone
	}
	if qp.Type == rdma.UD {
		r.answered = true
		l.sendOffer(frameAccept, r.id, qp.offer(private), nil)
		return nil
	}
	if err := qp.checkUnconnected(); err != nil {
		return err
	}
	if err := qp.join(l, r.offer.host(), &r.offer); err != nil {
		return err
	}
	r.answered = true
	x := d.newExchange(l, qp)
	l.sendOffer(frameAccept, r.id, qp.offer(private), func(a answer) {
		if a.verdict != verdictDone {
			x.finish(errDiallerGone)
		}
		x.finish(nil)
	})
	err := x.wait(ctx)
	if err != nil && qp.Receiving() {
		qp.sayGoodbye()
		qp.Fail(rdma.EventDisconnected, err)
	}
	return err
}

var errDiallerGone = rdma.Errorf(errPeerLost, "the dialler has given up or gone")

func (r *connectionRequest) Reject(private []byte) error {
	d := r.link.device
	d.Lock()
	defer d.Unlock()
	if err := r.checkOpen(); err != nil {
		return err
	}
	r.reject(rdma.RejectByProgram, private)
	return nil
}

func (r *connectionRequest) reject(reason rdma.RejectReason, private []byte) {
	r.answered = true
	o := offer{private: private, terms: terms{Reason: reason, Port: r.offer.Port, MTU: maxMTU}}
	r.link.sendOffer(frameReject, r.id, o, nil)
}
