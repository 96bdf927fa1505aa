// Package limited plays the most limited NIC that Farwire supports, an iWARP one, on
// top of any other device. Importing it adds a kind "limited-SCHEME" for each kind.
// Such a device reports the limits, and refuses whatever goes beyond them.
package limited

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
	_ "github.com/farwire/farwire/verbs" // registers the real kinds first
)

// Name returns the name of the limited form of a device.
func Name(name string) string { return "limited-" + name }

var largestWritable atomic.Int64

// LargestWritable returns the size of the largest region that has been registered
// with RemoteWrite.
func LargestWritable() int { return int(largestWritable.Load()) }

func init() {
	for _, kind := range device.Kinds() {
		traits := device.Traits{Hardware: true, SameHost: kind.SameHost, UDP: kind.UDP, NeedsManager: true, ReadNeedsRemoteWrite: true}
		device.Register(device.Kind{
			Scheme: Name(kind.Scheme), Traits: traits,
			List: func() []device.Info { return nil }, // so that it is used only by name
			Open: func(config device.Config) (device.Device, error) {
				inner, err := kind.Open(config)
				return &nic{Device: inner, traits: traits}, err
			},
		})
	}
}

func refuse(what string) error {
	return rdma.Errorf(errors.ErrUnsupported, "the limited device has no %s", what)
}

type nic struct {
	device.Device
	traits device.Traits
	access sync.Map // rdma.Access, by local key
}

func (n *nic) Info() device.Info {
	info := n.Device.Info()
	info.Name, info.Traits = Name(info.Name), n.traits
	l := &info.Limits
	l.MaxMWs, l.MaxSRQs, l.MaxRecvSpans = 0, 0, 1
	l.UC, l.UD, l.Atomics, l.Flush, l.Verify = false, false, false, false, false
	return info
}

func (n *nic) NewPD() (device.PD, error) {
	inner, err := n.Device.NewPD()
	return domain{inner, n}, err
}

func (n *nic) Listen(addr device.Addr, datagram bool) (device.Listener, error) {
	inner, err := n.Device.Listen(addr, datagram)
	return listener{inner}, err
}

type domain struct {
	device.PD
	nic *nic
}

func (d domain) Register(buf []byte, base uint64, access rdma.Access) (device.MR, error) {
	mr, err := d.PD.Register(buf, base, access)
	if err == nil {
		d.note(mr, access)
	}
	for size := int64(len(buf)); access&rdma.RemoteWrite != 0; {
		if largest := largestWritable.Load(); size <= largest || largestWritable.CompareAndSwap(largest, size) {
			break
		}
	}
	return mr, err
}

func (d domain) Alloc(size int, access rdma.Access) (device.MR, []byte, error) {
	mr, buf, err := d.PD.Alloc(size, access)
	if err == nil {
		d.note(mr, access)
	}
	return mr, buf, err
}

func (d domain) note(mr device.MR, access rdma.Access) {
	key, _ := mr.Keys()
	d.nic.access.Store(key, access)
}

func (d domain) NewQP(config device.QPConfig) (device.QP, error) {
	inner, err := d.PD.NewQP(config)
	return queuePair{inner, d.nic}, err
}

type queuePair struct {
	device.QP
	nic *nic
}

func (q queuePair) Modify(attr rdma.QPAttr) error {
	if attr.State == rdma.StateRTR {
		return refuse("way to connect but its connection manager")
	}
	return q.QP.Modify(attr)
}

func (q queuePair) PostSend(wrs []rdma.SendWR) (int, error) {
	for _, wr := range wrs {
		if wr.Op == rdma.OpWriteImm || wr.Op == rdma.OpSendImm {
			return 0, refuse("immediate data")
		}
		for _, span := range wr.Spans {
			if access, _ := q.nic.access.Load(span.Key); wr.Op == rdma.OpRead && access.(rdma.Access)&rdma.RemoteWrite == 0 {
				return 0, refuse("Read into a region without RemoteWrite")
			}
		}
	}
	return q.QP.PostSend(wrs)
}

type listener struct{ device.Listener }

func (l listener) Next(ctx context.Context) (device.Request, error) {
	inner, err := l.Listener.Next(ctx)
	return request{inner}, err
}

type request struct{ device.Request }

func (r request) Accept(ctx context.Context, qp device.QP, private []byte) error {
	return r.Request.Accept(ctx, qp.(queuePair).QP, private)
}
