//go:build linux && (amd64 || arm64) && !noibv

package ibv

import (
	"context"
	"errors"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
)

// backlog is how many requests wait for Next. More are refused.
const backlog = 1024

type listener struct {
	conn     *connection
	addr     device.Addr
	kind     rdma.QPType
	requests chan *request
}

func (d *nic) Listen(addr device.Addr, datagram bool) (device.Listener, error) {
	err := d.checkUDPPort(addr.DevicePort)
	if err == nil && addr.IP.IsLoopback() {
		_, addr.IP, err = d.hostAddrs(addr, netip.Addr{})
	}
	if err != nil {
		return nil, err
	}
	conn, err := d.manager.newConnection(datagram)
	if err != nil {
		return nil, err
	}
	l := &listener{conn: conn, addr: device.Addr{IP: addr.IP}, requests: make(chan *request, backlog)}
	if datagram {
		l.kind = rdma.UD
	}
	err = conn.with(func(c handle) error {
		if err := errors.Join(bind(c, addr), conn.checkDeviceLocked()); err != nil {
			return err
		}
		l.addr.Port, conn.listener = conn.c.local.addrPort().Port(), l
		return failed(cm.listen.do(c, backlog), "listening")
	})
	if err != nil {
		conn.close(err)
		return nil, err
	}
	return l, nil
}

func bind(c handle, addr device.Addr) error {
	try := func(ip netip.Addr) error {
		local, err := sockaddr(ip, addr.Port)
		if err != nil {
			return err
		}
		return failed(cm.bind.do(c, uintptr(unsafe.Pointer(local))), "binding to a port of the kernel's connection manager")
	}
	if addr.IP.IsValid() {
		return try(addr.IP)
	}
	err := errors.Join(setOption(c, optionOneFamily, int32(0)), try(netip.IPv6Unspecified()))
	if err != nil && !errors.Is(err, unix.EADDRINUSE) { // the host may have no IPv6
		return try(netip.IPv4Unspecified())
	}
	return err
}

func (l *listener) Addr() device.Addr { return l.addr }

func (l *listener) Next(ctx context.Context) (device.Request, error) {
	select {
	case r := <-l.requests:
		return r, nil
	case <-l.conn.done:
		return nil, l.conn.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (l *listener) Close() error {
	l.conn.close(errClosed("listener"))
	for {
		select {
		case r := <-l.requests:
			_ = r.Reject(nil) // fails only if the dialler has given up
		default:
			return nil
		}
	}
}

type request struct {
	conn *connection
	info device.RequestInfo
	peer cConnParam
}

// arrive queues a new request with its listener, or refuses it.
func (conn *connection) arrive(parent *connection, event *cmEvent) {
	r := &request{conn: conn, peer: event.conn}
	err := conn.with(func(handle) error {
		local, remote := conn.c.local.addrPort(), conn.c.remote.addrPort()
		r.info = device.RequestInfo{
			Local:  device.Addr{IP: local.Addr(), Port: local.Port()},
			Remote: device.Addr{IP: remote.Addr(), Port: remote.Port()}, PrivateData: event.data,
			Peer: rdma.Endpoint{Addr: netip.AddrPortFrom(remote.Addr(), conn.manager.nic.fabric.udpPort())},
		}
		return conn.checkDeviceLocked() // a listener on every address hears every NIC
	})
	if err == nil && parent == nil {
		err = errClosed("listener")
	}
	if err == nil {
		err = parent.with(func(handle) error { return parent.listener.offer(r) })
	}
	if err != nil {
		conn.manager.nic.log.Info("refused a connection", "from", r.info.Remote, "error", err)
		_ = r.Reject(nil) // fails only if the dialler has given up
	}
}

func (l *listener) offer(r *request) error {
	if r.info.Type = l.kind; l.kind == rdma.RC {
		r.info.Peer.QPN, r.info.Peer.MaxReads, r.info.PeerReads = r.peer.qpn, int(r.peer.maxReads), int(r.peer.maxPeerReads)
	}
	select {
	case l.requests <- r:
		return nil
	default:
		return rdma.Errorf(rdma.ErrLimit, "%d requests are already waiting", backlog)
	}
}

func (r *request) Info() device.RequestInfo { return r.info }

var errAnswered = rdma.Errorf(rdma.ErrInvalid, "the request has been answered already")

// claim takes the right to answer.
func (r *request) claim() error {
	return r.conn.with(func(handle) error {
		if !r.conn.pending {
			return errAnswered
		}
		r.conn.pending = false
		return nil
	})
}

func (r *request) Reject(private []byte) error {
	if err := r.claim(); err != nil {
		return err
	}
	defer r.conn.close(errAnswered)
	return r.conn.with(func(c handle) error {
		return failed(cm.reject.do(c, uintptr(unsafe.Pointer(unsafe.SliceData(private))), uintptr(len(private))), "rejecting")
	})
}

func (r *request) Accept(ctx context.Context, accepting device.QP, private []byte) (err error) {
	qp, conn := accepting.(*queuePair), r.conn
	if r.info.Type == rdma.UD {
		return r.answerLookUp(qp, private)
	}
	if err := r.claim(); err != nil {
		return err
	}
	defer func() {
		if err != nil {
			qp.abandon(conn, err)
		}
	}()
	offer, err := qp.adopt(conn)
	if err != nil {
		return err
	}
	if err := qp.join(conn, &r.peer, false); err != nil {
		return err
	}
	param := qp.connParam(&offer)
	param.maxReads, param.maxPeerReads = min(param.maxReads, r.peer.maxReads), min(param.maxPeerReads, r.peer.maxPeerReads)
	if err := conn.send(cm.accept, param, private); err != nil {
		return err
	}
	_, err = conn.await(ctx, cmEstablished)
	return err
}

// answerLookUp gives a QP without a QKey the one that the kernel always announces.
func (r *request) answerLookUp(qp *queuePair, private []byte) error {
	switch attr := qp.Attr(); attr.QKey {
	case datagramQKey:
	case 0:
		attr.QKey = datagramQKey
		if err := qp.Modify(attr); err != nil {
			return err
		}
	default:
		return rdma.Errorf(rdma.ErrInvalid, "the QP's QKey is %#x; allowed: 0, or %#x, which the kernel's connection manager always announces",
			attr.QKey, datagramQKey)
	}
	if err := r.claim(); err != nil {
		return err
	}
	defer r.conn.close(errAnswered)
	return r.conn.send(cm.accept, cConnParam{qpn: qp.number}, private)
}
