//go:build linux && (amd64 || arm64) && !noibv

package ibv

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/internal/rdma"
)

// A manager is a device's channel to the kernel's connection manager. It starts
// on first use, so that programs that connect out of band need no librdmacm.
type manager struct {
	nic *nic

	mu      sync.Mutex
	closed  bool
	channel *cEventChannel
	events  *watcher
	ids     map[*cIDHead]*connection
}

// A cmEvent is a copy of an event, which has been acknowledged.
type cmEvent struct {
	kind, status int32
	data         []byte
	conn         cConnParam
	datagram     cDatagramParam
}

// A connection is an rdma_cm_id: a listener, or one end of a connection or a
// look-up. It never owns a QP. We move our own through its states, with the
// attributes that the connection manager gives.
type connection struct {
	manager *manager
	events  chan cmEvent
	done    chan struct{}
	err     error // why done was closed

	mu       sync.Mutex
	c        *cIDHead
	qp       *queuePair
	listener *listener
	pending  bool // a request that the program has yet to answer
}

func (m *manager) startLocked() error {
	switch {
	case m.closed:
		return errClosed("device")
	case m.channel != nil:
		return nil
	}
	if err := loadCM(); err != nil {
		return err
	}
	c, err := cm.createChannel.create()
	if err != nil {
		return failed(err, "opening /dev/infiniband/rdma_cm (is the module rdma_ucm loaded?)")
	}
	channel := pointer[cEventChannel](c)
	if m.events, err = watch(channel.fd, func() bool { return m.readEvent(channel) }); err != nil {
		cm.destroyChannel.call(c)
		return err
	}
	m.channel, m.ids = channel, map[*cIDHead]*connection{}
	return nil
}

func (m *manager) newConnection(datagram bool) (*connection, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.startLocked(); err != nil {
		return nil, err
	}
	space := uintptr(spaceConnected)
	if datagram {
		space = spaceDatagram
	}
	var c *cIDHead
	if err := cm.createID.do(addressOf(m.channel), uintptr(unsafe.Pointer(&c)), 0, space); err != nil {
		return nil, failed(err, "creating a connection")
	}
	return m.addLocked(c), nil
}

func (m *manager) addLocked(c *cIDHead) *connection {
	const mostEvents = 8 // more than a connection has in its life
	conn := &connection{manager: m, c: c, events: make(chan cmEvent, mostEvents), done: make(chan struct{})}
	m.ids[c] = conn
	return conn
}

func (m *manager) close() {
	m.mu.Lock()
	m.closed = true
	m.mu.Unlock()
	if m.channel == nil {
		return
	}
	m.events.stop()
	m.mu.Lock()
	left := slices.Collect(maps.Values(m.ids))
	m.mu.Unlock()
	for _, conn := range left {
		conn.close(errClosed("device"))
	}
	cm.destroyChannel.call(addressOf(m.channel))
}

// readEvent handles one event, if there is one.
func (m *manager) readEvent(channel *cEventChannel) bool {
	var c *cEventHead
	if int32(cm.getEvent.call(addressOf(channel), uintptr(unsafe.Pointer(&c)))) != 0 {
		return false
	}
	event := cmEvent{kind: c.kind, status: c.status, datagram: c.param, conn: *(*cConnParam)(unsafe.Pointer(&c.param))}
	if event.conn.data != nil {
		event.data = bytes.Clone(unsafe.Slice(event.conn.data, event.conn.length))
		event.conn.data = nil
	}
	m.mu.Lock()
	conn, parent := m.ids[c.id], m.ids[c.listener]
	if event.kind == cmRequest {
		conn = m.addLocked(c.id)
		conn.pending = true
	}
	m.mu.Unlock()
	cm.ackEvent.call(addressOf(c))
	m.nic.log.Debug("connection manager event", "rdma_cm_event_type", event.kind, "status", event.status)
	switch {
	case event.kind == cmRequest:
		conn.arrive(parent, &event)
	case conn != nil && event.kind != cmAddrChange && event.kind != cmTimewaitExit:
		conn.handle(&event)
	}
	return true
}

func (conn *connection) handle(event *cmEvent) {
	conn.mu.Lock()
	qp, pending := conn.qp, conn.pending
	conn.mu.Unlock()
	select {
	case conn.events <- *event:
	default:
	}
	switch {
	case pending: // the dialler has given up
		conn.close(event.failure())
	case qp != nil && (event.kind == cmDisconnected || event.kind == cmRejected || event.kind == cmDeviceRemoval):
		qp.connectionEnded(conn, event)
	}
	if event.kind == cmDeviceRemoval { // the kernel waits for this
		conn.close(errDeviceGone)
	}
}

// with runs use, unless the connection is closed.
func (conn *connection) with(use func(c handle) error) error {
	conn.mu.Lock()
	defer conn.mu.Unlock()
	if conn.c == nil {
		return conn.err
	}
	return use(addressOf(conn.c))
}

// await returns the next event, which must be of one of these kinds.
func (conn *connection) await(ctx context.Context, kinds ...int32) (cmEvent, error) {
	select {
	case event := <-conn.events:
		if !slices.Contains(kinds, event.kind) {
			return event, event.failure()
		}
		return event, nil
	case <-conn.done:
		return cmEvent{}, conn.err
	case <-ctx.Done():
		return cmEvent{}, ctx.Err()
	}
}

func setOption[T uint8 | int32](c handle, name uintptr, value T) error {
	return cm.setOption.do(c, optionLevel, name, uintptr(unsafe.Pointer(&value)), unsafe.Sizeof(value))
}

// disconnect asks the peer to disconnect, or answers its asking. It fails only
// if there is nobody to tell.
func (conn *connection) disconnect() {
	_ = conn.with(func(c handle) error { return cm.disconnect.do(c) })
}

// close has the kernel refuse or disconnect the peer, as the state requires.
func (conn *connection) close(why error) {
	conn.mu.Lock()
	defer conn.mu.Unlock()
	if conn.c == nil {
		return
	}
	m := conn.manager
	m.mu.Lock()
	delete(m.ids, conn.c)
	m.mu.Unlock()
	cm.destroyID.call(addressOf(conn.c))
	conn.c, conn.err = nil, why
	close(conn.done)
}

// checkDeviceLocked refuses a connection that the kernel has put on another NIC.
func (conn *connection) checkDeviceLocked() error {
	d, c := conn.manager.nic, conn.c
	if c.context == nil || c.context.device.String() == d.name && c.port == d.port {
		return nil
	}
	return rdma.Errorf(rdma.ErrUnreachable, "the address %v belongs to port %d of %v, not to port %d of %s; open that NIC",
		c.local.addrPort().Addr(), c.port, c.context.device, d.port, d.name)
}

// Both kinds of sockaddr start with the family and the port.
const sockaddrIPv4, sockaddrIPv6, sockaddrScope = 4, 8, 24

func sockaddr(addr netip.Addr, port uint16) (*cSockaddr, error) {
	var s cSockaddr
	binary.BigEndian.PutUint16(s[2:], port)
	if addr.Is4() {
		s[0] = unix.AF_INET
		copy(s[sockaddrIPv4:], addr.AsSlice())
		return &s, nil
	}
	s[0] = unix.AF_INET6
	copy(s[sockaddrIPv6:], addr.AsSlice())
	if addr.Zone() != "" {
		link, err := net.InterfaceByName(addr.Zone())
		if err != nil {
			return nil, rdma.Errorf(rdma.ErrInvalid, "the zone of %v: %w", addr, errors.Unwrap(err))
		}
		binary.NativeEndian.PutUint32(s[sockaddrScope:], uint32(link.Index))
	}
	return &s, nil
}

func (s *cSockaddr) addrPort() netip.AddrPort {
	addr := netip.AddrFrom16([16]byte(s[sockaddrIPv6:])).Unmap()
	if s[0] == unix.AF_INET {
		addr = netip.AddrFrom4([4]byte(s[sockaddrIPv4:]))
	}
	return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(s[2:]))
}
