package roce

import (
	"context"
	"errors"
	"math/rand/v2"
	"net/netip"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/internal/roce/cm"
	"github.com/farwire/farwire/internal/roce/udp"
	"github.com/farwire/farwire/internal/roce/wire"
)

func portSpace(datagram bool) wire.CMPortSpace {
	if datagram {
		return wire.CMSpaceUDP
	}
	return wire.CMSpaceTCP
}

// Ports that nobody asked for come from the dynamic range.
const firstDynamicPort, dynamicPorts = 49152, 16384

func randomPort() uint16 { return firstDynamicPort + rand.N[uint16](dynamicPorts) }

// claim has a service's requests steered to this device, among those that share
// its UDP port. A request that is being answered keeps the claim after its
// listener has closed, or another process would reject the dialler's repeats.
type claim struct {
	users   int
	release func()
}

func (d *Device) claimLocked(service wire.CMServiceID) (release func(), err error) {
	c := d.connections.claims[service]
	if c == nil {
		c = &claim{}
		if c.release, err = d.conn.Claim(uint64(service)); errors.Is(err, udp.ErrClaimed) {
			return nil, rdma.Errorf(rdma.ErrAddrInUse, "another device on this UDP port listens on CM port %d; choose another, or 0 for any", service.Port())
		} else if err != nil {
			return nil, err
		}
		d.connections.claims[service] = c
	}
	c.users++
	return func() {
		if c.users--; c.users == 0 {
			c.release()
			delete(d.connections.claims, service)
		}
	}, nil
}

type listener struct {
	device  *Device
	addr    device.Addr
	inner   *cm.Listener
	release func()
	ready   chan struct{} // holds a token if there may be a request
	closed  chan struct{}
}

// Listen implements device.Device.
func (d *Device) Listen(addr device.Addr, datagram bool) (device.Listener, error) {
	if err := d.checkListenAddr(addr); err != nil {
		return nil, err
	}
	d.Lock()
	defer d.sendAndUnlock()
	return onPort(addr.Port, func(port uint16) (device.Listener, error) {
		addr.Port = port
		return d.listenLocked(addr, datagram)
	})
}

// onPort takes a port, or for 0 any that is free.
func onPort[T any](port uint16, take func(port uint16) (T, error)) (none T, _ error) {
	if port != 0 {
		return take(port)
	}
	for i, first := uint16(0), randomPort(); i < dynamicPorts; i++ {
		if taken, err := take(firstDynamicPort + (first+i)%dynamicPorts); !errors.Is(err, rdma.ErrAddrInUse) {
			return taken, err
		}
	}
	return none, rdma.Errorf(rdma.ErrAddrInUse, "all %d CM ports from %d up are in use; name a lower one", dynamicPorts, firstDynamicPort)
}

func (d *Device) checkListenAddr(addr device.Addr) error {
	local := d.conn.LocalAddr()
	if addr.DevicePort != 0 && addr.DevicePort != local.Port() {
		return rdma.Errorf(rdma.ErrInvalid, "the UDP port is %d; allowed: the device's, %d, or none", addr.DevicePort, local.Port())
	}
	if !addr.IP.IsValid() || addr.IP.IsUnspecified() {
		return nil
	}
	if _, _, err := d.resolve(rdma.Path{Peer: netip.AddrPortFrom(addr.IP, 0), Source: addr.IP}); err != nil {
		return rdma.Errorf(rdma.ErrInvalid, "%v is not an address of %s; leave the host empty to listen on all that it has", addr.IP, deviceName(local))
	}
	return nil
}

func (d *Device) listenLocked(addr device.Addr, datagram bool) (device.Listener, error) {
	service := portSpace(datagram).Service(addr.Port)
	release, err := d.claimLocked(service)
	if err != nil {
		return nil, err
	}
	inner, err := d.connections.manager.Listen(d.now(), service, addr.IP, 0)
	if err != nil {
		release()
		return nil, err
	}
	local := d.conn.LocalAddr()
	if !local.Addr().IsUnspecified() {
		addr.IP = local.Addr()
	}
	l := &listener{
		device: d, addr: deviceAddr(netip.AddrPortFrom(addr.IP, local.Port()), addr.Port), inner: inner, release: release,
		ready: make(chan struct{}, 1), closed: make(chan struct{}),
	}
	inner.Owner = l
	d.drainConnectionsLocked()
	return l, nil
}

// deviceAddr names a CM port of the device at a UDP address.
func deviceAddr(at netip.AddrPort, port uint16) device.Addr {
	addr := device.Addr{IP: at.Addr(), Port: port}
	if at.Port() != wire.Port {
		addr.DevicePort = at.Port()
	}
	return addr
}

func (d *Device) handleRequestedLocked(c *cm.Conn) {
	if _, err := d.agreeMode(&c.Remote); err != nil && c.Type != rdma.UD {
		d.log.Warn("rejected a connection", "peer", c.Path.Remote, "cause", err)
		c.Abort(d.now(), wire.CMReasonVendor, err)
		return
	}
	c.Listener.Owner.(interface{ signal() }).signal()
}

func (l *listener) signal() {
	select {
	case l.ready <- struct{}{}:
	default:
	}
}

// Addr implements device.Listener.
func (l *listener) Addr() device.Addr { return l.addr }

// Next implements device.Listener.
func (l *listener) Next(ctx context.Context) (device.Request, error) {
	for {
		if r := l.take(); r != nil {
			l.signal() // there may be more, for another waiter
			return r, nil
		}
		select {
		case <-l.ready:
		case <-l.closed:
			return nil, rdma.Errorf(rdma.ErrClosed, "the listener is closed")
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func (l *listener) take() *request {
	d := l.device
	d.Lock()
	defer d.Unlock()
	c := l.inner.Next()
	if c == nil {
		return nil
	}
	r := &request{device: d, link: newLink(c)}
	r.link.release, _ = d.claimLocked(c.Service) // the listener has it, so this cannot fail
	peer := &c.Remote
	r.info = device.RequestInfo{
		Local:  deviceAddr(netip.AddrPortFrom(c.Path.Local, d.conn.LocalAddr().Port()), l.addr.Port),
		Remote: deviceAddr(c.Path.Remote, c.Source.Port()), Type: c.Type, PrivateData: peer.Private,
		Peer:      rdma.Endpoint{Addr: c.Path.Remote, QPN: peer.QPN, PSN: peer.PSN, MTU: peer.MTU, MaxReads: int(peer.ResponderResources)},
		PeerReads: int(peer.InitiatorDepth),
	}
	return r
}

// Close implements device.Listener.
func (l *listener) Close() error {
	d := l.device
	d.Lock()
	defer d.sendAndUnlock()
	l.inner.Close(d.now())
	l.release()
	close(l.closed)
	d.drainConnectionsLocked()
	return nil
}

type request struct {
	device *Device
	link   *link
	info   device.RequestInfo
}

// Info implements device.Request.
func (r *request) Info() device.RequestInfo { return r.info }

// Accept implements device.Request.
func (r *request) Accept(ctx context.Context, with device.QP, private []byte) error {
	if err := r.reply(with.(*qp), private); err != nil {
		return err
	}
	return r.device.await(ctx, r.link)
}

// reply leaves the request open, for another QP or for Reject, if it fails.
func (r *request) reply(q *qp, private []byte) error {
	d, c := r.device, r.link.conn
	d.Lock()
	defer d.sendAndUnlock()
	defer d.drainConnectionsLocked()
	if err := c.CanAccept(private); err != nil {
		return err
	}
	if c.Type == rdma.UD {
		return c.Accept(d.now(), cm.Params{QPN: q.Number(), QKey: q.inner.InForce().QKey, Private: private})
	}
	attr, err := q.unconnectedLocked()
	if err != nil {
		return err
	}
	if attr.MTU != 0 && attr.MTU < c.Remote.MTU {
		return rdma.Errorf(rdma.ErrInvalid, "MTU is %d; allowed: 0, or at least the dialler's %d, as only the dialler can choose it", attr.MTU, c.Remote.MTU)
	}
	// A standard dialler applies these to its QP, and may fail on more than it offered.
	params := q.params(&attr, private)
	params.ResponderResources = min(params.ResponderResources, c.Remote.InitiatorDepth)
	params.InitiatorDepth = min(params.InitiatorDepth, c.Remote.ResponderResources)
	hint, _ := d.agreeMode(&c.Remote) // checked when the request came
	if err := q.readyLocked(c, &params, hint, c.Remote.MTU); err != nil {
		return err
	}
	r.link.attach(q)
	q.inner.OnFirstPacket = func(rdma.Time) {
		if c.Establish() {
			d.drainConnectionsLocked()
		}
	}
	return c.Accept(d.now(), params)
}

// Reject implements device.Request.
func (r *request) Reject(private []byte) error {
	d := r.device
	d.Lock()
	defer d.sendAndUnlock()
	defer d.drainConnectionsLocked()
	return r.link.conn.Reject(d.now(), private)
}
