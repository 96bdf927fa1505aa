//go:build linux && (amd64 || arm64) && !noibv

package ibv

import (
	"context"
	"errors"
	"net/netip"
	"unsafe"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
)

// resolveMillis bounds the kernel's search for a neighbour, and for a route.
const resolveMillis = 5000

// hostAddrs returns the IP addresses for the two ends of a dial. On InfiniBand
// they are those of IPoIB, which only the kernel can relate to a port.
func (d *nic) hostAddrs(addr device.Addr, wanted netip.Addr) (from, to netip.Addr, err error) {
	if err := d.checkUDPPort(addr.DevicePort); err != nil || d.fabric == infiniBand {
		return from, addr.IP, err
	}
	r, err := d.route(rdma.Path{Peer: netip.AddrPortFrom(addr.IP, 0), Source: wanted})
	if to = r.Peer.Addr(); to.IsLinkLocalUnicast() && to.Zone() == "" {
		to = to.WithZone(r.Source.Zone())
	}
	return r.Source, to, err
}

// findRoute binds the connection to this NIC, and finds the path to addr.
func (conn *connection) findRoute(ctx context.Context, addr device.Addr, attr *rdma.QPAttr) error {
	from, to, err := conn.manager.nic.hostAddrs(addr, attr.Path.Source)
	if err != nil {
		return err
	}
	var local *cSockaddr
	remote, err := sockaddr(to, addr.Port)
	if err == nil && from.IsValid() {
		local, err = sockaddr(from, 0)
	}
	if err != nil {
		return err
	}
	err = conn.with(func(c handle) error {
		if class := attr.Path.TrafficClass; class != 0 {
			if err := setOption(c, optionTOS, class); err != nil {
				return failed(err, "setting the traffic class to %#x", class)
			}
		}
		return failed(cm.resolveAddr.do(c, uintptr(unsafe.Pointer(local)), uintptr(unsafe.Pointer(remote)), resolveMillis),
			"finding %v from %v", to, from)
	})
	if err == nil {
		_, err = conn.await(ctx, cmAddrResolved)
	}
	if err != nil {
		return err
	}
	err = conn.with(func(c handle) error {
		if err := conn.checkDeviceLocked(); err != nil {
			return err
		}
		// This only sizes the manager's own timers, and old kernels lack it.
		_ = setOption(c, optionACKTimeout, timeoutCode(attr.Timeout))
		return failed(cm.resolveRoute.do(c, resolveMillis), "finding the route to %v", to)
	})
	if err == nil {
		_, err = conn.await(ctx, cmRouteResolved)
	}
	return err
}

// send calls rdma_connect or rdma_accept.
func (conn *connection) send(f function, param cConnParam, private []byte) error {
	param.data, param.length = unsafe.SliceData(private), uint8(len(private))
	return conn.with(func(c handle) error {
		return failed(f.do(c, uintptr(unsafe.Pointer(&param))), "asking the connection manager")
	})
}

func (qp *queuePair) connParam(attr *rdma.QPAttr) cConnParam {
	return cConnParam{
		maxPeerReads: uint8(attr.MaxPeerReads), maxReads: uint8(attr.MaxReads), flowControl: 1,
		retries: uint8(attr.Retries), rnrRetries: uint8(attr.RNRRetries), srq: flag(qp.srq != nil), qpn: qp.number,
	}
}

// adopt ties a connection to the QP, and returns the attributes that it offers.
func (qp *queuePair) adopt(conn *connection) (rdma.QPAttr, error) {
	qp.mu.Lock()
	defer qp.mu.Unlock()
	switch {
	case qp.c == nil:
		return qp.attr, errClosed("QP")
	case qp.attr.State != rdma.StateInit || qp.conn != nil:
		return qp.attr, rdma.Errorf(rdma.ErrInvalid, "the QP is already connecting or connected")
	}
	return qp.attr, conn.with(func(handle) error {
		qp.conn, conn.qp = conn, qp
		return nil
	})
}

// abandon ends a connection that could not be made. The QP can try again if it
// has not left StateInit.
func (qp *queuePair) abandon(conn *connection, why error) {
	conn.close(why)
	qp.mu.Lock()
	defer qp.mu.Unlock()
	if qp.conn != conn {
		return
	}
	qp.conn = nil
	if qp.attr.State != rdma.StateInit {
		qp.failLocked(rdma.EventDisconnected, why)
	}
}

// connectionEnded fails a connected QP. One that is still in StateInit learns
// through its Dial.
func (qp *queuePair) connectionEnded(conn *connection, event *cmEvent) {
	qp.collect() // a request may have failed first
	qp.mu.Lock()
	defer qp.mu.Unlock()
	if qp.conn == conn && (qp.attr.State != rdma.StateInit || event.kind != cmRejected) {
		qp.failLocked(rdma.EventDisconnected, event.failure())
		conn.disconnect()
	}
}

func (qp *queuePair) Dial(ctx context.Context, addr device.Addr, private []byte) (reply []byte, err error) {
	if qp.caps.Type != rdma.RC {
		return nil, rdma.Errorf(errors.ErrUnsupported, "the kernel's connection manager has no %v; connect out of band", qp.caps.Type)
	}
	conn, err := qp.nic.manager.newConnection(false)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			qp.abandon(conn, err)
		}
	}()
	offer, err := qp.adopt(conn)
	if err == nil {
		err = conn.findRoute(ctx, addr, &offer)
	}
	if err == nil {
		err = conn.send(cm.connect, qp.connParam(&offer), private)
	}
	if err != nil {
		return nil, err
	}
	event, err := conn.await(ctx, cmResponse, cmEstablished)
	if err != nil {
		return nil, err
	}
	// An iWARP driver has moved the QP itself, and needs no third message.
	moved := event.kind == cmEstablished
	if err = qp.join(conn, &event.conn, moved); err == nil && !moved {
		err = conn.with(func(c handle) error { return failed(cm.establish.do(c), "confirming the connection") })
	}
	return event.data, err
}

// join takes the QP to StateRTS. The peer's parameters are from our point of view.
func (qp *queuePair) join(conn *connection, peer *cConnParam, moved bool) error {
	qp.mu.Lock()
	defer qp.mu.Unlock()
	switch {
	case qp.conn != conn:
		return errClosed("QP")
	case qp.attr.State == rdma.StateError && moved:
		return nil // it connected, and the peer has left already
	case qp.attr.State == rdma.StateError:
		return qp.cause
	}
	return conn.with(func(c handle) error {
		to := qp.attr
		to.MaxReads, to.Timeout = min(to.MaxReads, int(peer.maxReads)), roundTimeout(to.Timeout)
		to.Path.Source = conn.c.local.addrPort().Addr()
		to.Path.Peer = netip.AddrPortFrom(conn.c.remote.addrPort().Addr(), qp.nic.fabric.udpPort())
		for to.State = rdma.StateInit; to.State <= rdma.StateRTS; to.State++ {
			if !moved {
				if err := qp.stepLocked(c, &to); err != nil {
					return err
				}
			}
			qp.attr = to
		}
		return nil
	})
}

// stepLocked moves the QP to a state, on the path that the connection manager
// agreed, and notes what that was.
func (qp *queuePair) stepLocked(c handle, to *rdma.QPAttr) error {
	attr, mask := cQPAttr{state: uint32(to.State)}, uint32(0)
	if err := cm.initQPAttr.do(c, uintptr(unsafe.Pointer(&attr)), uintptr(unsafe.Pointer(&mask))); err != nil {
		return failed(err, "getting the connection's attributes for %v; has the peer given up?", to.State)
	}
	if mask&maskPath != 0 {
		mtu := mtuBytes(attr.mtu)
		if to.MTU != 0 && to.MTU < mtu {
			return rdma.Errorf(errors.ErrUnsupported, "MTU is %d; allowed: 0, or the route's %d, which the kernel's connection manager always uses", to.MTU, mtu)
		}
		to.MTU, to.PeerQPN, to.RecvPSN = mtu, attr.peerQPN, attr.recvPSN
		to.Path.LID, to.Path.TrafficClass = attr.path.lid, attr.path.trafficClass
	}
	if mask&maskSendPSN != 0 {
		to.SendPSN = attr.sendPSN
	}
	own := qp.nic.convertAttr(to)
	attr.state, attr.access, attr.maxReads, attr.maxPeerReads = own.state, own.access, own.maxReads, own.maxPeerReads
	attr.timeout, attr.retries, attr.rnrRetries, attr.rnrDelay = own.timeout, own.retries, own.rnrRetries, own.rnrDelay
	// The kernel sets bits of its own above the last that libibverbs defines.
	return failed(qp.modifyLocked(&attr, mask&(maskPeerQPN<<1-1)), "%s refused to move the QP to %v", qp.nic.name, to.State)
}

func (d *nic) Resolve(ctx context.Context, addr device.Addr, private []byte) (rdma.Endpoint, []byte, error) {
	conn, err := d.manager.newConnection(true)
	if err != nil {
		return rdma.Endpoint{}, nil, err
	}
	defer conn.close(errClosed("look-up"))
	if err = conn.findRoute(ctx, addr, &rdma.QPAttr{}); err == nil {
		err = conn.send(cm.connect, cConnParam{}, private)
	}
	if err != nil {
		return rdma.Endpoint{}, nil, err
	}
	event, err := conn.await(ctx, cmEstablished)
	if err != nil {
		return rdma.Endpoint{}, nil, err
	}
	found := &event.datagram
	return rdma.Endpoint{
		Addr: netip.AddrPortFrom(netip.AddrFrom16(found.path.gid).Unmap(), d.fabric.udpPort()),
		LID:  found.path.lid, QPN: found.qpn, QKey: found.qkey,
	}, event.data, nil
}
