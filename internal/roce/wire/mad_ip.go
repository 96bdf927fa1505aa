package wire

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
)

// CMServiceID names what a listener serves. With IP addressing it is a port
// space and a port.
type CMServiceID uint64

// CMPortSpace keeps the ports of different transports apart.
type CMPortSpace uint16

// Linux uses the TCP space for RC, the UDP space for UD, and the IB space for
// any type of QP.
const (
	CMSpaceTCP CMPortSpace = 0x0106
	CMSpaceUDP CMPortSpace = 0x0111
	CMSpaceIB  CMPortSpace = 0x013f
)

// Service returns the ID of a port in this space.
func (s CMPortSpace) Service(port uint16) CMServiceID { return CMServiceID(s)<<16 | CMServiceID(port) }

// Port returns the service's port.
func (id CMServiceID) Port() uint16 { return uint16(id) }

func (id CMServiceID) String() string {
	switch id {
	case CMSpaceTCP.Service(id.Port()):
		return fmt.Sprintf("tcp/%d", id.Port())
	case CMSpaceUDP.Service(id.Port()):
		return fmt.Sprintf("udp/%d", id.Port())
	case CMSpaceIB.Service(id.Port()):
		return fmt.Sprintf("ib/%d", id.Port())
	}
	return fmt.Sprintf("%#x", uint64(id))
}

// CMIPHeaderSize is how much of a request's private data a CMIPHeader takes.
const CMIPHeaderSize = 36

// ErrCMIPHeader means that private data does not start with a CMIPHeader.
var ErrCMIPHeader = errors.New("CM request has no version 0 IP addressing header")

// CMIPHeader opens the private data of a REQ or SIDR REQ. The destination port
// is in the service ID. Both addresses are of one family.
type CMIPHeader struct {
	Source      netip.AddrPort
	Destination netip.Addr
}

// Parse decodes the header, and returns the application's private data.
func (h *CMIPHeader) Parse(private []byte) ([]byte, error) {
	if len(private) < CMIPHeaderSize || private[0] != 0 {
		return nil, ErrCMIPHeader
	}
	source, destination := private[4:20], private[20:36]
	switch private[1] >> 4 {
	case 4:
		source, destination = source[12:], destination[12:]
	case 6:
	default:
		return nil, ErrCMIPHeader
	}
	from, _ := netip.AddrFromSlice(source)
	h.Source = netip.AddrPortFrom(from, binary.BigEndian.Uint16(private[2:]))
	h.Destination, _ = netip.AddrFromSlice(destination)
	return private[CMIPHeaderSize:], nil
}

// Append adds the encoded header to b.
func (h CMIPHeader) Append(b []byte) []byte {
	source, destination := h.Source.Addr().As16(), h.Destination.As16()
	version := byte(6)
	if h.Destination.Is4() {
		version = 4
		clear(source[:12])
		clear(destination[:12])
	}
	b = binary.BigEndian.AppendUint16(append(b, 0, version<<4), h.Source.Port())
	return append(append(b, source[:]...), destination[:]...)
}
