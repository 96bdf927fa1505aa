package roce

import (
	"net/netip"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/internal/roce/cm"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/soft/lifeline"
)

// This file is the device.Switchboard: connections whose QPs the program moves.

// callBacklog bounds a port's unanswered requests. Linux has a dialler repeat a
// request that finds no room, so programs do not expect a refusal.
const callBacklog = 1 << 14

type port struct {
	device   *Device
	service  wire.CMServiceID
	release  func()
	listener *cm.Listener // nil while nothing listens
	notify   func(device.CallEvent)
}

// Reserve implements device.Switchboard.
func (d *Device) Reserve(space wire.CMPortSpace, number uint16) (device.Port, error) {
	d.Lock()
	defer d.Unlock()
	fresh := number == 0
	return onPort(number, func(number uint16) (device.Port, error) {
		if fresh && d.connections.claims[space.Service(number)] != nil {
			return nil, rdma.ErrAddrInUse
		}
		release, err := d.claimLocked(space.Service(number))
		if err != nil {
			return nil, err
		}
		return &port{device: d, service: space.Service(number), release: release}, nil
	})
}

// Number implements device.Port.
func (p *port) Number() uint16 { return p.service.Port() }

// Listen implements device.Port.
func (p *port) Listen(notify func(device.CallEvent)) (err error) {
	d := p.device
	d.Lock()
	defer d.sendAndUnlock()
	defer d.drainConnectionsLocked()
	switch p.notify = notify; {
	case notify != nil && p.listener == nil:
		if p.listener, err = d.connections.manager.Listen(d.now(), p.service, netip.Addr{}, callBacklog); err == nil {
			p.listener.Owner = p
		}
	case notify == nil && p.listener != nil:
		p.listener.Close(d.now())
		p.listener = nil
	}
	return err
}

// Close implements device.Port.
func (p *port) Close() {
	_ = p.Listen(nil) // stopping cannot fail
	p.device.Lock()
	defer p.device.Unlock()
	p.release()
}

// signal hands out the requests that have come.
func (p *port) signal() {
	for conn := p.listener.Next(); conn != nil; conn = p.listener.Next() {
		c := p.device.newCall(newLink(conn), p.notify)
		c.release, _ = p.device.claimLocked(p.service) // the port has it, so this cannot fail
		c.tell(cm.Requested, nil)
	}
}

type call struct {
	*link
	device *Device
	notify func(device.CallEvent) // nil once it has ended
	line   *lifeline.Peer         // nil unless both sides have agreed to it, and the peer is another Farwire device
}

func (d *Device) newCall(l *link, notify func(device.CallEvent)) *call {
	l.call = &call{link: l, device: d, notify: notify}
	return l.call
}

// Call implements device.Switchboard.
func (d *Device) Call(target cm.Target, local cm.Params, notify func(device.CallEvent)) (device.Call, error) {
	d.Lock()
	defer d.sendAndUnlock()
	if target.Type != rdma.UD {
		local = d.signed(local)
	}
	l, err := d.dialLocked(target, local)
	if err != nil {
		return nil, err
	}
	return d.newCall(l, notify), nil
}

func (c *call) handleLocked(kind cm.EventKind) {
	switch kind {
	case cm.Replied:
		if _, err := c.device.agreeMode(&c.conn.Remote); err != nil {
			c.conn.Abort(c.device.now(), wire.CMReasonVendor, err)
			return
		}
		c.watchLocked()
	case cm.Established, cm.Ended:
		c.settle(c.conn.Err)
	}
	c.tell(kind, c.conn.Err)
}

func (c *call) tell(kind cm.EventKind, err error) {
	if conn := c.conn; c.notify != nil {
		c.notify(device.CallEvent{
			Kind: kind, Call: c, Err: err,
			Path: conn.Path, Type: conn.Type, Source: conn.Source, Local: conn.Local, Remote: conn.Remote,
		})
	}
	if kind == cm.Ended {
		c.notify = nil
		c.detach()
		c.unwatchLocked()
	}
}

func (c *call) do(step func() error) error {
	c.device.Lock()
	defer c.device.sendAndUnlock()
	defer c.device.drainConnectionsLocked()
	return step()
}

// Accept implements device.Call.
func (c *call) Accept(local cm.Params) error {
	return c.do(func() error {
		if c.conn.Type != rdma.UD {
			local = c.device.signed(local)
		}
		err := c.conn.Accept(c.device.now(), local)
		if err == nil {
			c.watchLocked()
		}
		return err
	})
}

// Confirm implements device.Call.
func (c *call) Confirm() error { return c.do(c.conn.Confirm) }

// Establish implements device.Call.
func (c *call) Establish() bool {
	c.device.Lock()
	defer c.device.sendAndUnlock()
	defer c.device.drainConnectionsLocked()
	return c.conn.Establish()
}

// Reject implements device.Call.
func (c *call) Reject(reason wire.CMReason, private []byte) error {
	return c.do(func() error { return c.conn.Withdraw(c.device.now(), reason, private) })
}

// Adopt implements device.Call.
func (c *call) Adopt(adopted device.QP) {
	c.device.Lock()
	defer c.device.Unlock()
	q := adopted.(*qp)
	hint, _ := c.device.agreeMode(&c.conn.Remote) // checked when the peer's message came
	q.inner.SetPeerHint(hint)
	if c.detach(); q.link == nil && c.notify != nil {
		c.attach(q)
	}
}

// Close implements device.Call.
func (c *call) Close() {
	d := c.device
	d.Lock()
	defer d.sendAndUnlock()
	if c.notify = nil; c.qp != nil {
		c.qp.sendLastAckLocked()
	}
	d.closeLinkLocked(c.link, errEnded)
}
