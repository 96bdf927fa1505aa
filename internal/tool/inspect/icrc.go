package inspect

import (
	"fmt"
	"net/netip"

	"github.com/farwire/farwire/internal/roce/wire"
)

// maxPacketLen is the largest MTU with room for any headers.
const maxPacketLen = 4096 + 256

type verdict uint8

const (
	icrcUnchecked verdict = iota // not captured whole, or its connection's secret is unknown
	icrcOK
	icrcBad
	icrcRxeFlush // bad, in the way that Soft-RoCE makes it
)

// checkWhole checks the datagram as one packet.
func (d *datagram) checkWhole() verdict {
	if len(d.data) < d.length {
		return icrcUnchecked
	}
	if _, ok := d.seed.Check(d.data, 0); ok {
		return icrcOK
	}
	if len(d.data) > 0 && wire.Opcode(d.data[0]).Transport() == wire.UD {
		if _, ok := addresslessSeed.Check(d.data, 0); ok { // from a Farwire device that may be behind NAT
			return icrcOK
		}
	}
	if _, ok := d.seed.CheckRxeFlush(d.data, 0); ok {
		return icrcRxeFlush
	}
	return icrcBad
}

func (d *datagram) socketSeed(length int) wire.Seed {
	return wire.NewSeed(netip.AddrPortFrom(d.src.ip, d.srcPort), netip.AddrPortFrom(d.dst.ip, d.dstPort), length)
}

// segment returns what was captured of a batch's packet, and its length.
func (d *datagram) segment(size, index int) (data []byte, length int) {
	length = min(size, d.length-index*size)
	data = d.data[min(index*size, len(d.data)):]
	return data[:min(length, len(data))], length
}

// checkSegment checks one packet of a batch, with the headers that it has on
// the wire. Its IPv4 ID counts up from the batch's, or stays the same.
func (d *datagram) checkSegment(size, index int) verdict {
	data, length := d.segment(size, index)
	if len(data) < length {
		return icrcUnchecked
	}
	counted := d.ipID + uint16(index)
	if id, ok := d.socketSeed(length).Check(data, counted); ok && (id == counted || id == d.ipID) {
		return icrcOK
	}
	return icrcBad
}

// segmentSize returns the size of the packets in a batch, or 0 if d is not one.
// A capture does not record it, so this looks for a second BTH where an ICRC
// confirms the boundary. Two packets are tried, as one may be damaged.
func (d *datagram) segmentSize() int {
	if d.framing != roceV2 {
		return 0
	}
	for size := wire.MinPacketLen; size <= min(maxPacketLen, len(d.data)-4); size += 4 {
		next := d.data[size:]
		samePKey := be.Uint16(next[2:]) == be.Uint16(d.data[2:])
		if samePKey && next[1]&0xf == 0 && (d.checkSegment(size, 0) == icrcOK || d.checkSegment(size, 1) == icrcOK) {
			return size
		}
	}
	return 0
}

// explainBad gives the likely cause of a bad ICRC on a whole datagram, or "".
func (d *datagram) explainBad() string {
	if d.framing != roceV2 || !d.src.ip.Is4() {
		return ""
	}
	if id, ok := d.socketSeed(d.length).Check(d.data, d.ipID); ok && id != d.ipID {
		return fmt.Sprintf("it was made for IPv4 ID %d, but the packet has %d", id, d.ipID)
	}
	return ""
}
