//go:build !amd64 || purego

package wire

func addPacket(state uint32, pkt []byte) uint32 { return addPacketPortable(state, pkt) }

func addPacketCopy(state uint32, pkt []byte, headerLen int, payload []byte) uint32 {
	copy(pkt[headerLen:], payload)
	return addPacketPortable(state, pkt)
}
