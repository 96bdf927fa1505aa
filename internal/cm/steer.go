package cm

import "github.com/farwire/farwire/internal/wire"

// Steering says how to find the process that a CM packet is for, when several
// share one UDP port.
type Steering uint8

const (
	// Discard is for a packet that holds no CM message.
	Discard Steering = iota
	// BySlot is for the process whose Config.Slot is Route.Slot.
	BySlot
	// ByService is for the process that listens on Route.Service. If there is
	// none, any Manager will hold the request and then reject it.
	ByService
	// ToAll is for a dialler that withdraws before it has learnt the listener's
	// ID. Managers that it does not concern ignore it.
	ToAll
)

// Route is where a CM packet belongs.
type Route struct {
	Steering Steering
	Slot     uint8
	Service  wire.CMServiceID
}

// Steer routes a whole packet, from its BTH to its ICRC, which it does not check.
func Steer(packet []byte) Route {
	var header wire.Header
	var msg wire.CMMessage
	mad, err := header.Parse(packet)
	if err != nil || header.Opcode != wire.UD|wire.SendOnly || header.DestQP != wire.MADQPN || msg.Parse(mad) != nil {
		return Route{}
	}
	switch {
	case msg.Kind == wire.CMReq, msg.Kind == wire.CMSIDRReq:
		return Route{Steering: ByService, Service: msg.Service}
	case msg.Kind == wire.CMSIDRRep:
		return Route{Steering: BySlot, Slot: uint8(msg.LocalID >> 24)}
	case msg.Kind == wire.CMRej && msg.RemoteID == 0:
		return Route{Steering: ToAll}
	}
	return Route{Steering: BySlot, Slot: uint8(msg.RemoteID >> 24)}
}
