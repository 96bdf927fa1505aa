package roce

import (
	"context"
	"errors"

	"github.com/farwire/farwire/internal/device"
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/transport"
)

type connections struct{}

type connection struct{}

func managementOwner([]byte) (slot uint8, service uint64, byService bool) { return 0, 0, false }

func (d *Device) openConnections()                                   {}
func (d *Device) closeConnections()                                  {}
func (d *Device) handleManagement(rdma.Time, transport.Meta, []byte) {}
func (d *Device) connectionDeadlineLocked() rdma.Time                { return rdma.Never }
func (d *Device) connectionTimeoutLocked(rdma.Time)                  {}
func (d *Device) connectionCountersLocked() map[string]uint64        { return nil }
func (q *qp) endConnectionLocked()                                   {}

// Listen implements device.Device.
func (d *Device) Listen(device.Addr, bool) (device.Listener, error) {
	return nil, errors.ErrUnsupported
}

// Resolve implements device.Device.
func (d *Device) Resolve(context.Context, device.Addr, []byte) (rdma.Endpoint, []byte, error) {
	return rdma.Endpoint{}, nil, errors.ErrUnsupported
}

// Dial implements device.QP.
func (q *qp) Dial(context.Context, device.Addr, []byte) ([]byte, error) {
	return nil, errors.ErrUnsupported
}

// Disconnect implements device.QP.
func (q *qp) Disconnect() error {
	q.device.lock()
	defer q.device.sendAndUnlock()
	q.sendLastAckLocked()
	q.inner.Fail(rdma.EventDisconnected, rdma.Errorf(rdma.ErrDisconnected, "the program disconnected"))
	return nil
}
