package verbs

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
)

// ConnConfig holds the settings of a connection. A zero field leaves the QP's
// attribute of the same name as it is; [QPAttr] describes them.
type ConnConfig struct {
	// PrivateData goes to the peer's program: at most 56 bytes in Dial and 196
	// in Accept (136 for a datagram listener). Zero bytes may follow it on
	// arrival. Connect ignores it.
	PrivateData []byte

	Timeout      time.Duration
	Retries      int
	RNRRetries   int
	RNRDelay     time.Duration
	MTU          int
	MaxReads     int
	TrafficClass uint8

	WaitWhileStopped bool
}

// The room for private data in the standard connection manager's messages.
const (
	maxDialData    = 56
	maxAcceptData  = 196
	maxRejectData  = 148
	maxResolveData = 180
	maxAnswerData  = 136
)

func checkPrivateData(data []byte, limit int) error {
	return rdma.CheckRange("the length of the private data", len(data), 0, limit)
}

func (c *ConnConfig) privateData(limit int) ([]byte, error) {
	if c == nil {
		return nil, nil
	}
	return c.PrivateData, checkPrivateData(c.PrivateData, limit)
}

// offer returns the attributes of an unconnected QP, with c applied.
func (qp *QP) offer(c *ConnConfig) (rdma.QPAttr, error) {
	a := qp.backend.Attr()
	if err := qp.usable(); err != nil {
		return a, err
	}
	if qp.caps.Type == rdma.UD || a.State != rdma.StateInit {
		return a, rdma.Errorf(ErrInvalid, "only an RC or UC QP in state Init can connect; this is %v in %v", qp.caps.Type, a.State)
	}
	if c != nil {
		a.Timeout, a.Retries = cmp.Or(c.Timeout, a.Timeout), cmp.Or(c.Retries, a.Retries)
		a.RNRRetries, a.RNRDelay = cmp.Or(c.RNRRetries, a.RNRRetries), cmp.Or(c.RNRDelay, a.RNRDelay)
		a.MTU, a.MaxReads = cmp.Or(c.MTU, a.MTU), cmp.Or(c.MaxReads, a.MaxReads)
		a.WaitWhileStopped = a.WaitWhileStopped || c.WaitWhileStopped
		a.Path.TrafficClass = cmp.Or(c.TrafficClass, a.Path.TrafficClass)
	}
	return a, nil
}

// prepare applies c to the QP and returns its private data.
func (qp *QP) prepare(c *ConnConfig, maxData int) ([]byte, error) {
	data, err := c.privateData(maxData)
	if err != nil {
		return nil, err
	}
	attr, err := qp.offer(c)
	if err != nil {
		return nil, err
	}
	return data, qp.backend.Modify(attr)
}

// Dial connects an RC or UC QP to a [Listener], through the standard connection
// manager, and returns the listener's private data. config may be nil.
//
// The address is "HOST:PORT". PORT is the listener's, which has nothing to do
// with TCP or UDP ports. If the peer's device is not on UDP port 4791, write
// "HOST:PORT@UDPPORT", as [Listener.Addr] does.
func (qp *QP) Dial(ctx context.Context, address string, config *ConnConfig) ([]byte, error) {
	data, err := qp.prepare(config, maxDialData)
	if err != nil {
		return nil, err
	}
	addr, err := resolvePeer(ctx, address)
	if err != nil {
		return nil, err
	}
	reply, err := qp.backend.Dial(ctx, addr, data)
	if err != nil {
		return nil, fmt.Errorf("dial %v: %w", addr, exportReject(err))
	}
	return reply, nil
}

// Disconnect moves the QP to [StateError], which flushes its requests, and has a
// peer that was connected by Dial or Accept do the same. Requests that are still
// outstanding may or may not have reached the peer.
func (qp *QP) Disconnect() error { return qp.backend.Disconnect() }

// Resolve asks a listener made by [Device.ListenDatagram] which UD QP serves it.
// It sends up to 180 bytes of private data, and returns the listener's. On a
// roce: device it waits 20 s for an answer, unless ctx ends sooner.
func (d *Device) Resolve(ctx context.Context, address string, privateData []byte) (Endpoint, []byte, error) {
	if err := checkPrivateData(privateData, maxResolveData); err != nil {
		return Endpoint{}, nil, err
	}
	addr, err := resolvePeer(ctx, address)
	if err != nil {
		return Endpoint{}, nil, err
	}
	peer, reply, err := d.backend.Resolve(ctx, addr, privateData)
	if err != nil {
		return Endpoint{}, nil, fmt.Errorf("resolve %v: %w", addr, exportReject(err))
	}
	return Endpoint(peer), reply, nil
}

// resolvePeer is like device.ResolveAddr, but as in package net an empty or
// unspecified host means this one.
func resolvePeer(ctx context.Context, address string) (device.Addr, error) {
	addr, err := device.ResolveAddr(ctx, address)
	switch {
	case addr.IP == netip.IPv6Unspecified():
		addr.IP = netip.IPv6Loopback()
	case !addr.IP.IsValid() || addr.IP.IsUnspecified():
		addr.IP = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	return addr, err
}
