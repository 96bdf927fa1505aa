package cm

import (
	"encoding/binary"

	"github.com/farwire/farwire/internal/roce/wire"
)

// Steer says which of the processes that share a UDP port a CM packet is for:
// the one that listens on service, if byService is set and there is one, or
// else the one whose Config.Slot is slot. It takes any bytes from the BTH to
// the ICRC, which it does not check, and gives slot 0 if anyone will do.
func Steer(packet []byte) (slot uint8, service uint64, byService bool) {
	var header wire.Header
	var msg wire.CMMessage
	mad, err := header.Parse(packet)
	switch {
	case err != nil || msg.Parse(mad) != nil:
		return 0, 0, false
	case msg.Kind == wire.CMReq, msg.Kind == wire.CMSIDRReq:
		return 0, uint64(msg.Service), true
	case msg.Kind == wire.CMSIDRRep:
		return uint8(msg.LocalID >> 24), 0, false
	case msg.Kind == wire.CMRej && msg.RemoteID == 0 && len(msg.Info) == 16: // see giveUp
		return 0, binary.BigEndian.Uint64(msg.Info[8:]), true
	}
	return uint8(msg.RemoteID >> 24), 0, false
}
