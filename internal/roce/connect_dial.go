package roce

import (
	"cmp"
	"context"
	"net/netip"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/internal/roce/cm"
	"github.com/farwire/farwire/internal/roce/wire"
)

// target routes a dial, and returns the largest MTU that the route carries.
func (d *Device) target(kind rdma.QPType, addr device.Addr, source netip.Addr) (cm.Target, int, error) {
	path, route, err := d.resolve(rdma.Path{Peer: netip.AddrPortFrom(addr.IP, addr.DevicePort), Source: source})
	return cm.Target{
		Path: cm.Path{Local: path.Source, Remote: path.Peer}, Type: kind,
		Service: portSpace(kind == rdma.UD).Service(addr.Port), SourcePort: randomPort(),
	}, route.MTU(), err
}

// Dial implements device.QP.
func (q *qp) Dial(ctx context.Context, addr device.Addr, private []byte) ([]byte, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	l, err := q.startDial(addr, private)
	if err == nil {
		err = q.device.await(ctx, l)
	}
	if err != nil {
		return nil, err
	}
	return l.conn.Remote.Private, nil
}

func (q *qp) startDial(addr device.Addr, private []byte) (*link, error) {
	d := q.device
	d.Lock()
	defer d.sendAndUnlock()
	attr, err := q.unconnectedLocked()
	if err != nil {
		return nil, err
	}
	target, mtu, err := d.target(q.kind, addr, attr.Path.Source)
	if err != nil {
		return nil, err
	}
	if mtu < max(attr.MTU, 1) {
		return nil, rdma.Errorf(rdma.ErrInvalid, "MTU is %d; allowed: at most %d, which is all that the path to %v carries", attr.MTU, mtu, addr.IP)
	}
	params := q.params(&attr, private)
	params.MTU = cmp.Or(attr.MTU, mtu)
	l, err := d.dialLocked(target, params)
	if err == nil {
		l.attach(q)
	}
	return l, err
}

func (d *Device) dialLocked(target cm.Target, params cm.Params) (*link, error) {
	if d.connections.closing {
		return nil, errClosed
	}
	conn, err := d.connections.manager.Dial(d.now(), target, params)
	if err != nil {
		return nil, err
	}
	d.drainConnectionsLocked()
	return newLink(conn), nil
}

func (d *Device) handleRepliedLocked(l *link) {
	c, reason := l.conn, wire.CMReasonVendor
	hint, err := d.agreeMode(&c.Remote)
	if err == nil {
		reason, err = wire.CMReasonNoQP, l.qp.readyLocked(c, &c.Local, hint, c.Local.MTU)
	}
	if err == nil {
		err = c.Confirm()
	}
	if err != nil {
		c.Abort(d.now(), reason, err)
	}
}

// Resolve implements device.Device.
func (d *Device) Resolve(ctx context.Context, addr device.Addr, private []byte) (rdma.Endpoint, []byte, error) {
	target, mtu, err := d.target(rdma.UD, addr, netip.Addr{})
	if err = cmp.Or(err, ctx.Err()); err != nil {
		return rdma.Endpoint{}, nil, err
	}
	d.Lock()
	l, err := d.dialLocked(target, cm.Params{Private: private})
	d.sendAndUnlock()
	if err == nil {
		err = d.await(ctx, l)
	}
	if err != nil {
		return rdma.Endpoint{}, nil, err
	}
	found := &l.conn.Remote
	return rdma.Endpoint{Addr: target.Path.Remote, QPN: found.QPN, QKey: found.QKey, MTU: mtu}, found.Private, nil
}
