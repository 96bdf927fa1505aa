// Package headroom works out the buffer that PFC needs, and what headers cost.
package headroom

import (
	"math"

	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/units"
)

// Port is a switch port and its cable.
type Port struct {
	Speed units.Rate
	Cable units.Length
	MTU   units.Size // its largest frame
}

// Plain returns the headroom of one lossless class as bandwidth times round trip, plus a frame.
func (p Port) Plain() units.Size { return p.Speed.Carries(2*p.Cable.Delay()) + p.MTU }

// Chip is what SONiC's formula knows of a switch and its traffic.
type Chip struct {
	Cell         units.Size
	TrafficMTU   units.Size
	SmallPackets float64    // their share, from 0 to 1
	Gearbox      units.Time // its delay
	SharedPool   bool       // headroom comes from a shared pool
}

// Profile is a lossless BUFFER_PROFILE.
type Profile struct{ Xon, Xoff, Size units.Size }

const (
	pipeline      = 19456 // xon
	macDelay      = 819.2 // bytes
	metresPerByte = 1.584 // of fibre, at 1 Gb/s
	smallPacket   = 64
	quantum       = 64
	// Profiles that few small packets make much smaller get this margin.
	margin = 2048
)

// responseQuanta is how long IEEE 802.3 lets a peer take to obey a pause, by speed.
var responseQuanta = []struct {
	upTo   units.Rate
	quanta float64
}{
	{10 * units.Gbps, 67}, {25 * units.Gbps, 80}, {40 * units.Gbps, 118}, {50 * units.Gbps, 147},
	{100 * units.Gbps, 394}, {200 * units.Gbps, 453}, {math.MaxInt64, 905},
}

// SONiC returns the profile that SONiC computes for Mellanox Spectrum switches
// up to the third generation, for a port of fewer than eight lanes.
func (p Port) SONiC(c Chip) Profile {
	xoff := p.xoff(c, c.SmallPackets)
	if c.SharedPool {
		return Profile{Xon: pipeline, Xoff: xoff, Size: pipeline}
	}
	if xoff+margin < p.xoff(c, 1) {
		xoff += margin
	}
	return Profile{Xon: pipeline, Xoff: xoff, Size: pipeline + xoff}
}

func (p Port) xoff(c Chip, small float64) units.Size {
	worst := 2.0
	if c.Cell > 2*smallPacket {
		worst = math.Ceil(float64(c.Cell) / smallPacket)
	}
	smallBytes := smallPacket / (smallPacket*small + (1-small)*float64(c.TrafficMTU))
	occupancy := 1 - smallBytes + smallBytes*worst
	row := 0
	for p.Speed > responseQuanta[row].upTo {
		row++
	}
	onCable := float64(p.Cable) / float64(units.Metre) * float64(p.Speed) / float64(units.Gbps) / metresPerByte
	flight := float64(p.MTU) + 2*onCable + 2*float64(p.Speed.Carries(c.Gearbox)) + macDelay + quantum*responseQuanta[row].quanta
	return units.Size(math.Ceil((float64(c.TrafficMTU)+flight*occupancy)/1024)) * 1024
}

// Framing is a way of putting messages on a link.
type Framing struct {
	Name   string
	Header units.Size // what it adds to each packet
}

const vlanTag = 4

// Framings lists RoCEv2, with a VLAN tag, beside the alternatives.
var Framings = []Framing{
	{"no header", 0},
	{"InfiniBand", 20},
	{"RoCEv2", model.FrameOverhead + vlanTag + model.RoCEHeaders},
	{"RoCEv2 with preamble and gap", model.FrameOverhead + vlanTag + model.RoCEHeaders + model.FrameGap},
}

// Cost returns the share of a link that is payload, and the packets a second that fill it.
func (f Framing) Cost(speed units.Rate, payload units.Size) (efficiency, packetRate float64) {
	size := float64(payload + f.Header)
	return float64(payload) / size, speed.Bytes() / size
}
