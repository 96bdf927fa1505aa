package sim

import (
	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/cc"
	"github.com/farwire/farwire/internal/roce/wire"
)

// control stands between the engine and a sender's algorithm. It keeps the rate
// for the NIC to pace by, and adds what a NIC reads beside the transport's
// headers: echoed marks, timestamps and telemetry.
type control struct {
	cc.Controller
	conn       *connection
	telemetric cc.Telemetric
	echo       *packet // the reply being handled
	rate       float64 // bytes a second; 0 if unpaced
	packetSize int     // as the engine counts a full packet

	engineSeesMarks bool
	windowIsPayload bool
	unpaced         bool
	wasPaced        bool

	path     pathFigures
	routeMTU int
}

const boundlessWindow = 1 << 40

func (e *end) newController(p cc.Params) cc.Controller {
	c, s, nic := &e.conn.control, e.conn.sim, e.host.nic
	if e != &e.conn.sender {
		return cc.None(p)
	}
	// The engine speaks of the MTU that it would have chosen itself.
	if p.PacketSize += s.wire.MTU - c.routeMTU; nic.Extended {
		p.PacketSize = s.wire.MTU + extendedHeaders - wire.IPv4Len - wire.UDPLen
	} else {
		p.MaxWindow = boundlessWindow
	}
	p.LineRate, p.BaseRTT = e.port.link.Rate.Bytes(), c.path.rtt.Duration()
	path := c.path
	if nic.GlobalRTT {
		path = s.longestPath()
	}
	c.Controller, c.packetSize = algorithm(nic, path)(p), p.PacketSize
	c.telemetric, _ = c.Controller.(cc.Telemetric)
	c.windowIsPayload, c.unpaced = nic.Windowed && nic.Control != model.Farwire, nic.Unpaced
	usesCNPs := nic.Control == model.DCQCN || nic.Control == model.Farwire
	c.engineSeesMarks = nic.Extended || usesCNPs && s.wire.Dialect != model.NS3
	return c
}

func algorithm(nic *model.NIC, path pathFigures) cc.Algorithm {
	params := cc.NICParams{MinRate: nic.MinRate.Bytes(), Step: nic.Step.Bytes(), HyperStep: nic.HyperStep.Bytes(), FixedWindow: nic.FixedWindow}
	if nic.Windowed {
		params.Window = max(int(path.bdp), 1)
	}
	switch {
	case nic.Control == model.DCQCN:
		return cc.NICDCQCN(cc.NICDCQCNParams{
			NICParams: params, Gain: nic.Gain, FastStages: nic.FastStages, ClampTarget: nic.ClampTarget,
			AlphaPeriod: nic.AlphaPeriod.Duration(), DecreasePeriod: nic.DecreasePeriod.Duration(), IncreasePeriod: nic.IncreasePeriod.Duration(),
		})
	case nic.Control == model.Timely:
		return cc.Timely(params)
	case nic.Control == model.DCTCP:
		return cc.DCTCP(params, nic.Gain)
	case nic.Control == model.HPCC:
		return cc.HPCC(cc.HPCCParams{
			NICParams: params, BaseRTT: max(path.rtt.Duration(), 1), Target: nic.Target, AdditiveStages: nic.AdditiveStages,
			OncePerRound: nic.OncePerRound, RatePerHop: nic.RatePerHop, SkipEmpty: nic.SkipEmpty,
		})
	case nic.Control == model.NoControl && nic.Windowed:
		return func(p cc.Params) cc.Controller { return cc.None(cc.Params{MaxWindow: params.Window}) }
	case nic.Control == model.NoControl:
		return cc.None
	case nic.Extended:
		return cc.Delay
	}
	return cc.DCQCN
}

func (c *control) OnAck(ack cc.Ack) {
	ack.Limited, c.wasPaced = ack.Limited || c.wasPaced, false
	if e := c.echo; e != nil && e.sentAt != 0 {
		if c.telemetric != nil {
			c.telemetric.OnTelemetry(e.hops[:e.hopCount])
		}
		if !c.engineSeesMarks {
			if ack.SentAt, ack.RTT = e.sentAt, ack.Now.Sub(e.sentAt); e.marked {
				ack.Marked = ack.Bytes
			}
		}
	}
	c.Controller.OnAck(ack)
}

func (c *control) Limits(now rdma.Time) (window int, rate float64) {
	if window, c.rate = c.Controller.Limits(now); c.unpaced {
		c.rate = 0
	}
	if c.windowIsPayload {
		mtu := c.conn.sim.wire.MTU
		window = (window + mtu - 1) / mtu * c.packetSize
	}
	return window, 0
}
