package soft

import (
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/internal/soft/core"
	"github.com/farwire/farwire/internal/soft/memory"
)

// PD is a protection domain.
type PD struct {
	device  *Device
	domain  memory.Domain
	carrier Carrier // through which it was made
}

// NewPD implements device.Device.
func (d *Driver) NewPD() (device.PD, error) {
	return &PD{device: d.device, domain: memory.Domain(d.device.domains.Add(1)), carrier: d.carrier}, nil
}

// NewQP implements device.PD.
func (p *PD) NewQP(config device.QPConfig) (device.QP, error) { return p.NewQPOn(p.carrier, config) }

// NewQPOn makes a QP on any carrier of the device.
func (p *PD) NewQPOn(carrier Carrier, config device.QPConfig) (device.QP, error) {
	inner := core.Config{
		QPCaps: config.QPCaps, Domain: p.domain, Owner: config.Owner,
		SendCQ: config.SendCQ.(*CQ).queue, RecvCQ: config.RecvCQ.(*CQ).queue,
	}
	if config.SRQ != nil {
		inner.SRQ = config.SRQ.(*srq).queue
	}
	return carrier.NewQP(inner)
}

// NewAH implements device.PD.
func (p *PD) NewAH(path rdma.Path) (device.AH, error) { return p.carrier.NewAH(path) }

// Close implements device.PD.
func (p *PD) Close() error { return nil }
