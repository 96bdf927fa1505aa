package transport

import (
	"net/netip"

	"github.com/farwire/farwire/internal/roce/wire"
)

// RebuildManagement returns a packet that another engine at to will take as this
// one took mad, given that it seems to come from the reply address from.
func (e *Engine) RebuildManagement(from, to netip.AddrPort, mad []byte) []byte {
	h := wire.Header{
		Opcode: wire.UD | wire.SendOnly, PKey: wire.DefaultPKey, DestQP: managementQP,
		QKey: managementQKey, SrcQP: managementQP, DETHFlags: dethReplyToSource,
	}
	pkt := make([]byte, h.Opcode.PacketLen(madSize))
	seed := wire.NewSeed(from, to, len(pkt))
	if _, translated := e.management.translated[from]; translated {
		h.DETHFlags, seed = dethReplyToSource|dethNoAddresses, addresslessSeed
	}
	seed.SealCopy(pkt, h.Put(pkt), mad, 0)
	return pkt
}
