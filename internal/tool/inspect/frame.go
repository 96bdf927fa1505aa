package inspect

import (
	"encoding/binary"
	"net/netip"
	"strconv"

	"github.com/gopacket/gopacket/layers"

	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/tool/capture"
)

var be = binary.BigEndian

const (
	etherIPv4       = 0x0800
	etherIPv6       = 0x86dd
	etherRoCEv1     = 0x8915
	etherMACControl = 0x8808
	protocolUDP     = 17
	protocolBTH     = 0x1b
	linkERF         = 197
)

// framing is what carries a packet.
type framing uint8

const (
	roceV2 framing = iota
	roceV1
	infiniBand
)

var framingNames = [...]string{roceV2: "RoCEv2", roceV1: "RoCEv1", infiniBand: "InfiniBand"}

// host is an IP address or GID or, failing those, an InfiniBand LID.
type host struct {
	ip  netip.Addr
	lid uint16
}

func (h host) String() string {
	if h.ip.IsValid() {
		return h.ip.Unmap().String()
	}
	return "lid:" + strconv.Itoa(int(h.lid))
}

// datagram is the content of a frame that may hold RoCE: one packet, or a batch
// that the kernel had not yet split or had merged.
type datagram struct {
	framing          framing
	src, dst         host
	srcPort, dstPort uint16
	vlans            []uint16
	congested        bool // marked by a switch (ECN CE)
	fragment         bool
	ipID             uint16
	seed             wire.Seed // from the headers as captured
	data             []byte    // as much as was captured
	length           int       // as the headers declare it
}

// link is a frame with its link layer taken off.
type link struct {
	etherType uint16
	source    []byte // a MAC address, if the frame has one
	vlans     []uint16
	data      []byte
}

// parseLink reports whether the frame's link type is known. A frame too short
// for its link layer gets an etherType of 0.
func parseLink(frame capture.Frame, vlans []uint16) (l link, known bool) {
	b := frame.Data
	switch frame.Link {
	case layers.LinkTypeEthernet:
		if len(b) >= 14 {
			l = link{etherType: be.Uint16(b[12:]), source: b[6:12], data: b[14:]}
		}
	case layers.LinkTypeLinuxSLL:
		if len(b) >= 16 {
			l = link{etherType: be.Uint16(b[14:]), source: b[6:12], data: b[16:]}
		}
	case layers.LinkTypeLinuxSLL2:
		if len(b) >= 20 {
			l = link{etherType: be.Uint16(b), source: b[12:18], data: b[20:]}
		}
	case layers.LinkTypeNull, layers.LinkTypeLoop:
		l = bareIP(b[min(4, len(b)):])
	case layers.LinkTypeRaw, layers.LinkTypeIPv4, layers.LinkTypeIPv6, 12, 14: // the last two are raw IP on BSD
		l = bareIP(b)
	default:
		return l, false
	}
	l.vlans = vlans[:0]
	for (l.etherType == 0x8100 || l.etherType == 0x88a8 || l.etherType == 0x9100) && len(l.data) >= 4 {
		l.vlans = append(l.vlans, be.Uint16(l.data)&0xfff)
		l.etherType, l.data = be.Uint16(l.data[2:]), l.data[4:]
	}
	return l, true
}

func bareIP(b []byte) link {
	if len(b) > 0 && b[0]>>4 == 6 {
		return link{etherType: etherIPv6, data: b}
	}
	return link{etherType: etherIPv4, data: b}
}

// parseNetwork reports whether l holds UDP or RoCEv1.
func (d *datagram) parseNetwork(l link) bool {
	*d = datagram{vlans: l.vlans}
	b := l.data
	switch l.etherType {
	case etherIPv4:
		if len(b) < wire.IPv4Len || b[0]>>4 != 4 || b[9] != protocolUDP {
			return false
		}
		const moreFragments, fragmentOffset = 0x2000, 0x1fff
		headerLen, fragment := int(b[0]&0xf)*4, be.Uint16(b[6:])
		d.src.ip, d.dst.ip = netip.AddrFrom4([4]byte(b[12:])), netip.AddrFrom4([4]byte(b[16:]))
		d.ipID, d.congested, d.fragment = be.Uint16(b[4:]), b[1]&3 == 3, fragment&moreFragments != 0
		return headerLen >= wire.IPv4Len && fragment&fragmentOffset == 0 && d.parseUDP(b, headerLen)
	case etherIPv6:
		return d.parseGRH(b, protocolUDP) && d.parseUDP(b, wire.GRHLen)
	case etherRoCEv1:
		d.framing = roceV1
		return d.parseGRH(b, protocolBTH)
	}
	return false
}

// parseGRH reads a GRH or an IPv6 header, which are laid out alike.
func (d *datagram) parseGRH(b []byte, next byte) bool {
	if len(b) < wire.GRHLen || b[0]>>4 != 6 || b[6] != next {
		return false
	}
	d.src.ip, d.dst.ip = netip.AddrFrom16([16]byte(b[8:])), netip.AddrFrom16([16]byte(b[24:]))
	d.congested = b[1]>>4&3 == 3
	if next == protocolBTH {
		d.seed = wire.CapturedSeed(b[:wire.GRHLen], nil)
		d.setContent(b[wire.GRHLen:], int(be.Uint16(b[4:])))
	}
	return true
}

func (d *datagram) parseUDP(b []byte, offset int) bool {
	if len(b) < offset+wire.UDPLen {
		return false
	}
	udp := b[offset:][:wire.UDPLen]
	d.srcPort, d.dstPort = be.Uint16(udp), be.Uint16(udp[2:])
	d.seed = wire.CapturedSeed(b[:offset], udp)
	d.setContent(b[offset+wire.UDPLen:], int(be.Uint16(udp[4:]))-wire.UDPLen)
	return true
}

// setContent drops what follows the declared length, such as Ethernet's
// padding and checksum.
func (d *datagram) setContent(b []byte, length int) {
	d.length = max(length, 0)
	d.data = b[:min(len(b), d.length)]
}

// parseERF reads native InfiniBand, in the records that ibdump writes.
func (d *datagram) parseERF(b []byte) bool {
	const erfLen, erfInfiniBand, lrhLen, nextBTH, nextGRH = 16, 21, 8, 2, 3
	if len(b) < erfLen+lrhLen || b[8] != erfInfiniBand {
		return false
	}
	lrh, rest := b[erfLen:][:lrhLen], b[erfLen+lrhLen:]
	*d = datagram{framing: infiniBand}
	if lrh[1]&3 == nextGRH {
		return d.parseGRH(rest, protocolBTH)
	}
	d.src.lid, d.dst.lid = be.Uint16(lrh[6:]), be.Uint16(lrh[2:])
	d.seed = wire.LocalRouteSeed(lrh)
	d.setContent(rest, int(be.Uint16(lrh[4:])&0x7ff)*4-lrhLen)
	return lrh[1]&3 == nextBTH
}
