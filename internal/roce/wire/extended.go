package wire

import (
	"errors"
	"net/netip"
)

// This file and the next two are extended mode's format: docs/formats/extended-mode.md.

// ExtendedVersion is the version of that format.
const ExtendedVersion = 1

// Extended mode's opcodes are in the range that the standard leaves to
// manufacturers, so a standard peer drops them.
const (
	ExtData Opcode = 0xf0 + iota
	ExtHello
	ExtWelcome
	ExtRefusal
	ExtCard // in either mode: see Card
)

// IsExtended reports whether o is one of extended mode's opcodes.
func (o Opcode) IsExtended() bool { return o-ExtData <= ExtCard-ExtData }

// ConnectionSeed returns a checksum seed that depends on id alone, so that it
// holds through address translation. It suits packets of every length.
func ConnectionSeed(id uint32) Seed { return Seed{state: addWord(routePrefix, id)} }

// ExtFlags are the flags of an ExtData packet.
type ExtFlags uint8

// Flags.
const (
	ExtAckNow  ExtFlags = 1 << iota // do not delay the acknowledgement
	ExtUnheard                      // acknowledgements are not arriving; answer by several paths
	ExtBacklog                      // more data is waiting to be sent
)

// ExtHeader starts every packet. It keeps the BTH's size and its place for the QPN.
type ExtHeader struct {
	Opcode  Opcode
	Flags   ExtFlags
	Path    uint8 // the sender's source port, by index; 0 is the one it receives on
	Heard   uint8 // the Path of the newest packet that the sender has received
	Version uint8
	DestQP  uint32
	Number  uint32 // the low bits of the packet number
}

// Put writes BTHLen bytes.
func (h *ExtHeader) Put(b []byte) {
	be.PutUint32(b[8:], h.Number)
	be.PutUint32(b[4:], h.DestQP&low24)
	b[0], b[1], b[2], b[3] = byte(h.Opcode), byte(h.Flags), h.Path&15|h.Heard<<4, h.Version
}

// Parse reads the header of a packet that has at least BTHLen bytes.
func (h *ExtHeader) Parse(b []byte) {
	h.Number, h.DestQP = be.Uint32(b[8:]), be.Uint32(b[4:])&low24
	h.Opcode, h.Flags, h.Path, h.Heard, h.Version = Opcode(b[0]), ExtFlags(b[1]), b[2]&15, b[2]>>4, b[3]
}

// Expand returns the number nearest to near that has these low 32 bits.
func Expand(low uint32, near uint64) uint64 {
	distance := int64(int32(low - uint32(near)))
	if distance < 0 && uint64(-distance) > near {
		return uint64(low)
	}
	return near + uint64(distance)
}

// RefusalReason says why a hello was refused.
type RefusalReason uint8

// Reasons.
const (
	RefusedVersion RefusalReason = iota + 1
	RefusedStandardOnly
	RefusedNoKey
	RefusedKeyRequired
	RefusedWrongKey
)

// HelloLen is the size of a Hello, which every version keeps as it is.
const HelloLen = 40

// Hello is the body of the three handshake packets. With a key, a Noise message
// follows it in ExtHello and ExtWelcome.
type Hello struct {
	Nonce  uint64 // the initiator's; answers echo it
	SrcQP  uint32
	PSN    uint32 // the initiator's first, which only its peer knows
	Keyed  bool
	Forced bool // the sender will not use standard mode, and may be behind NAT
	Reason RefusalReason
	// Target is where the sender believes the receiver is, which shows the
	// receiver whether it is behind NAT.
	Target netip.AddrPort
}

// Put writes HelloLen bytes.
func (h *Hello) Put(b []byte) {
	clear(b[:HelloLen])
	be.PutUint64(b, h.Nonce)
	be.PutUint32(b[8:], h.SrcQP)
	be.PutUint32(b[12:], h.PSN)
	if h.Keyed {
		b[16] |= 1
	}
	if h.Forced {
		b[16] |= 2
	}
	b[17] = byte(h.Reason)
	be.PutUint16(b[18:], h.Target.Port())
	*(*[16]byte)(b[24:]) = h.Target.Addr().As16()
}

// ErrBadFrame is the error for an extended-mode body that cannot be read.
var ErrBadFrame = errors.New("malformed extended-mode packet")

// Parse reads a Hello and returns what follows it.
func (h *Hello) Parse(b []byte) (rest []byte, err error) {
	if len(b) < HelloLen {
		return nil, ErrBadFrame
	}
	*h = Hello{
		Nonce: be.Uint64(b), SrcQP: be.Uint32(b[8:]), PSN: be.Uint32(b[12:]),
		Keyed: b[16]&1 != 0, Forced: b[16]&2 != 0, Reason: RefusalReason(b[17]),
		Target: netip.AddrPortFrom(netip.AddrFrom16([16]byte(b[24:])).Unmap(), be.Uint16(b[18:])),
	}
	return b[HelloLen:], nil
}
