package wire

import (
	"encoding/binary"
	"errors"
)

// Sizes of a packet's parts, in bytes.
const (
	BTHLen          = 12
	DETHLen         = 8
	FETHLen         = 4
	RETHLen         = 16
	AtomicETHLen    = 28
	AETHLen         = 4
	AtomicAckETHLen = 8
	ImmLen          = 4 // ImmDt or IETH
	ICRCLen         = 4
	cnpReservedLen  = 16

	MaxHeaderLen = BTHLen + AtomicETHLen
	MinPacketLen = BTHLen + ICRCLen
)

const (
	// Port is RoCEv2's UDP destination port.
	Port = 4791
	// DefaultPKey is full membership of the default partition.
	DefaultPKey = 0xffff
)

// Bits of Header.FETH.
const (
	FlushVisible     = 1 << 0 // placement: global visibility
	FlushPersistent  = 1 << 1 // placement: persistence
	FlushWholeRegion = 1 << 4 // selectivity: the region, not the RETH's range
)

// Bits of the BTH's three words.
const (
	bitSolicited = 1 << 23
	bitMigReq    = 1 << 22
	padShift     = 20
	versionMask  = 0xf << 16
	bitBECN      = 1 << 30
	bitAckReq    = 1 << 31
	low24        = 1<<24 - 1
)

// The ways in which Parse fails.
var (
	ErrTruncated         = errors.New("packet is shorter than its headers")
	ErrUnknownOpcode     = errors.New("unknown opcode")
	ErrBadVersion        = errors.New("unknown transport header version")
	ErrBadPad            = errors.New("payload and pad do not make whole words")
	ErrUnexpectedPayload = errors.New("payload on an opcode that carries none")
)

// Header holds the BTH and every extension header. The opcode's Traits say
// which of the extension fields count.
type Header struct {
	Opcode    Opcode
	Solicited bool
	AckReq    bool
	BECN      bool
	Pad       uint8 // bytes after the payload, 0 to 3: see PadLen
	PKey      uint16
	DestQP    uint32 // 24 bits
	PSN       uint32 // 24 bits

	Addr    uint64 // RETH, AtomicETH
	RKey    uint32 // RETH, AtomicETH
	Length  uint32 // RETH
	SwapAdd uint64 // AtomicETH
	Compare uint64 // AtomicETH

	Original uint64   // AtomicAckETH
	MSN      uint32   // AETH, 24 bits
	Syndrome Syndrome // AETH

	DETHFlags uint8  // the DETH's reserved byte
	QKey      uint32 // DETH
	SrcQP     uint32 // DETH, 24 bits

	Imm  uint32 // immediate data, or the IETH's key to invalidate
	FETH uint32
}

var be = binary.BigEndian

// HasMigReq reports whether a packet that has a BTH sets that bit. NICs do, and
// Soft-RoCE does not.
func HasMigReq(pkt []byte) bool { return be.Uint32(pkt)&bitMigReq != 0 }

// PadLen returns the Pad for a payload of n bytes.
func PadLen(n int) uint8 { return uint8(-n & 3) }

// Parse reads the headers of pkt, which ends with its ICRC, and returns the
// payload within it. It does not check the ICRC, and leaves alone the fields
// that the opcode lacks. The BTH's fields are set even on an error, provided
// that pkt has MinPacketLen bytes.
func (h *Header) Parse(pkt []byte) (payload []byte, err error) {
	if len(pkt) < MinPacketLen {
		return nil, ErrTruncated
	}
	w0, w1, w2 := be.Uint32(pkt), be.Uint32(pkt[4:]), be.Uint32(pkt[8:])
	op, pad := Opcode(w0>>24), int(w0>>padShift&3)
	h.Opcode, h.Solicited, h.Pad, h.PKey = op, w0&bitSolicited != 0, uint8(pad), uint16(w0)
	h.BECN, h.DestQP = w1&bitBECN != 0, w1&low24
	h.AckReq, h.PSN = w2&bitAckReq != 0, w2&low24

	traits, start := op.Traits(), op.HeaderLen()
	padded := len(pkt) - ICRCLen - start
	switch {
	case w0&versionMask != 0:
		return nil, ErrBadVersion
	case !traits.Has(Known):
		return nil, ErrUnknownOpcode
	case padded < 0:
		return nil, ErrTruncated
	case padded&3 != 0 || padded < pad:
		return nil, ErrBadPad
	case padded > 0 && !traits.Has(HasPayload):
		return nil, ErrUnexpectedPayload
	}
	if traits.Has(hasExtension) {
		h.parseExtensions(traits, pkt[BTHLen:])
	}
	end := start + padded - pad
	return pkt[start:end:end], nil
}

func (h *Header) parseExtensions(traits Traits, b []byte) {
	if traits.Has(HasDETH) {
		h.QKey, h.DETHFlags, h.SrcQP = be.Uint32(b), b[4], be.Uint32(b[4:])&low24
		b = b[DETHLen:]
	}
	if traits.Has(HasFETH) {
		h.FETH = be.Uint32(b)
		b = b[FETHLen:]
	}
	switch {
	case traits.Has(HasRETH):
		h.Length, h.RKey, h.Addr = be.Uint32(b[12:]), be.Uint32(b[8:]), be.Uint64(b)
		b = b[RETHLen:]
	case traits.Has(HasAETH):
		h.MSN, h.Syndrome = be.Uint32(b)&low24, Syndrome(b[0])
		if traits.Has(HasAtomicAckETH) {
			h.Original = be.Uint64(b[AETHLen:])
		}
	case traits.Has(HasAtomicETH):
		h.Compare, h.SwapAdd = be.Uint64(b[20:]), be.Uint64(b[12:])
		h.RKey, h.Addr = be.Uint32(b[8:]), be.Uint64(b)
	}
	if traits.Has(HasImm | HasIETH) {
		h.Imm = be.Uint32(b)
	}
}

// Put writes the headers to b and returns their size, h.Opcode.HeaderLen().
// Fields of 24 bits lose any higher ones. Like a NIC, it sets MigReq on all but
// a CNP, which says that no alternate path is armed.
func (h *Header) Put(b []byte) int {
	w0 := uint32(h.Opcode)<<24 | uint32(h.Pad&3)<<padShift | uint32(h.PKey)
	w1, w2 := h.DestQP&low24, h.PSN&low24
	if h.Opcode != CNP {
		w0 |= bitMigReq
	}
	if h.Solicited {
		w0 |= bitSolicited
	}
	if h.BECN {
		w1 |= bitBECN
	}
	if h.AckReq {
		w2 |= bitAckReq
	}
	be.PutUint32(b[8:], w2)
	be.PutUint64(b, uint64(w0)<<32|uint64(w1))
	if traits := h.Opcode.Traits(); traits.Has(hasExtension) {
		h.putExtensions(traits, b[BTHLen:])
	}
	return h.Opcode.HeaderLen()
}

func (h *Header) putExtensions(traits Traits, b []byte) {
	if traits.Has(HasDETH) {
		be.PutUint32(b, h.QKey)
		be.PutUint32(b[4:], uint32(h.DETHFlags)<<24|h.SrcQP&low24)
		b = b[DETHLen:]
	}
	if traits.Has(HasFETH) {
		be.PutUint32(b, h.FETH)
		b = b[FETHLen:]
	}
	switch {
	case traits.Has(HasRETH):
		be.PutUint64(b[8:], uint64(h.RKey)<<32|uint64(h.Length))
		be.PutUint64(b, h.Addr)
		b = b[RETHLen:]
	case traits.Has(HasAETH):
		be.PutUint32(b, uint32(h.Syndrome)<<24|h.MSN&low24)
		if traits.Has(HasAtomicAckETH) {
			be.PutUint64(b[AETHLen:], h.Original)
		}
	case traits.Has(HasAtomicETH):
		be.PutUint64(b[20:], h.Compare)
		be.PutUint64(b[12:], h.SwapAdd)
		be.PutUint32(b[8:], h.RKey)
		be.PutUint64(b, h.Addr)
	case traits.Has(hasCNPReserved):
		clear(b[:cnpReservedLen])
	}
	if traits.Has(HasImm | HasIETH) {
		be.PutUint32(b, h.Imm)
	}
}
