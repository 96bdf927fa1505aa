package wire

import (
	"encoding/binary"
	"errors"
	"fmt"
)

// The connection manager (CM) speaks in management datagrams (MADs), each the
// payload of a UD Send to QP 1.
const (
	MADSize = 256
	MADQPN  = 1
	MADQKey = 0x80010000

	madHeaderSize = 24
	// Base version 1, class 7 (CM), class version 2, method 3 (Send).
	madCMPrefix = 0x01070203
)

// Reasons why a payload is not a CM message that we know.
var (
	ErrMADSize  = errors.New("management datagram is not 256 bytes long")
	ErrMADClass = errors.New("management datagram is not a version 2 CM Send")
	ErrMADKind  = errors.New("CM message is of an unknown kind")
)

// CMKind is the attribute ID of a CM message.
type CMKind uint16

// The CM's messages. Those for alternate paths are left out.
const (
	CMReq CMKind = 0x10 + iota
	CMMRA
	CMRej
	CMRep
	CMRTU
	CMDReq
	CMDRep
	CMSIDRReq
	CMSIDRRep
)

var cmKinds = [...]struct {
	name    string
	private int
}{
	{"REQ", 92}, {"MRA", 222}, {"REJ", 148}, {"REP", 196}, {"RTU", 224},
	{"DREQ", 220}, {"DREP", 224}, {"SIDR REQ", 216}, {"SIDR REP", 136},
}

func (k CMKind) known() bool { return k >= CMReq && k <= CMSIDRRep }

func (k CMKind) String() string {
	if !k.known() {
		return fmt.Sprintf("CM attribute %#x", uint16(k))
	}
	return cmKinds[k-CMReq].name
}

// PrivateSize returns how many bytes of private data end a message of this kind.
func (k CMKind) PrivateSize() int {
	if !k.known() {
		return 0
	}
	return cmKinds[k-CMReq].private
}

// CMSubject says which message an MRA or a REJ answers.
type CMSubject uint8

// The subjects of an MRA or a REJ.
const (
	CMAboutReq CMSubject = iota
	CMAboutRep
	CMAboutOther
)

// The transport types in a REQ.
const (
	CMTransportRC = 0
	CMTransportUC = 1
)

// ECE is the enhanced connection establishment field: 32 option bits whose
// meaning belongs to a 24-bit vendor ID. Zero means no extensions.
type ECE struct {
	Vendor, Options uint32
}

// CMPath is the primary path in a REQ, as its sender sees it.
type CMPath struct {
	LocalLID, RemoteLID uint16
	LocalGID, RemoteGID [16]byte
	FlowLabel           uint32
	PacketRate          uint8
	TrafficClass        uint8
	HopLimit            uint8
	ACKTimeout          uint8
}

// CMMessage is any CM message. Each kind uses the fields marked for it, and
// "local" means the sender. A timeout n stands for 4.096 µs × 2^n.
type CMMessage struct {
	Kind        CMKind
	Transaction uint64
	LocalID     uint32 // in SIDR, both ways, the requester's ID
	RemoteID    uint32 // all but REQ and SIDR

	Service CMServiceID // REQ, SIDR
	PKey    uint16      // REQ, SIDR REQ
	ECE     ECE         // REQ, REP, SIDR REP
	QKey    uint32      // REQ, REP, SIDR REP
	QPN     uint32      // the sender's in REQ, REP and SIDR REP; the receiver's in DREQ

	// REQ and REP.
	GUID               uint64
	PSN                uint32 // the first that the sender expects to receive
	ResponderResources uint8
	InitiatorDepth     uint8
	RNRRetries         uint8 // for the receiver's QP
	FlowControl, SRQ   bool

	// REQ.
	Transport     uint8
	ExtendedType  uint8 // not 0 for XRC
	RemoteTimeout uint8 // how soon the receiver must answer
	LocalTimeout  uint8 // how soon the sender will answer
	CMRetries     uint8
	Retries       uint8 // for both QPs
	MTU           uint8 // 128 << MTU bytes
	Path          CMPath

	ACKDelay       uint8        // REP
	Subject        CMSubject    // MRA, REJ
	ServiceTimeout uint8        // MRA
	Reason         CMReason     // REJ
	Status         CMSIDRStatus // SIDR REP
	Info           []byte       // REJ, SIDR REP: up to 72 bytes about the reason

	// Private has no length on the wire: it is sent padded with zeros to
	// Kind.PrivateSize, and received with that padding.
	Private []byte
}

// Parse decodes a MAD. Private and Info then point into it.
func (m *CMMessage) Parse(mad []byte) error {
	if len(mad) != MADSize {
		return ErrMADSize
	}
	if binary.BigEndian.Uint32(mad) != madCMPrefix {
		return ErrMADClass
	}
	kind := CMKind(binary.BigEndian.Uint16(mad[16:]))
	if !kind.known() {
		return ErrMADKind
	}
	*m = CMMessage{Kind: kind, Private: mad[MADSize-kind.PrivateSize():]}
	m.layout(madCodec{b: mad})
	return nil
}

// Put encodes the message. Whatever is too wide for its field is cut short.
func (m *CMMessage) Put(mad *[MADSize]byte) {
	clear(mad[:])
	binary.BigEndian.PutUint32(mad[:], madCMPrefix)
	binary.BigEndian.PutUint16(mad[16:], uint16(m.Kind))
	copy(mad[MADSize-m.Kind.PrivateSize():], m.Private)
	m.layout(madCodec{b: mad[:], encode: true})
}

// String sums the message up in a line.
func (m *CMMessage) String() string {
	text := fmt.Sprintf("%v id=%#x", m.Kind, m.LocalID)
	if m.RemoteID != 0 {
		text += fmt.Sprintf(" to=%#x", m.RemoteID)
	}
	switch m.Kind {
	case CMReq:
		text += fmt.Sprintf(" service=%v qpn=%#x psn=%d mtu=%d", m.Service, m.QPN, m.PSN, 128<<m.MTU)
	case CMRep:
		text += fmt.Sprintf(" qpn=%#x psn=%d", m.QPN, m.PSN)
	case CMRej:
		text += fmt.Sprintf(" reason=%d (%v)", uint16(m.Reason), m.Reason)
	case CMDReq:
		text += fmt.Sprintf(" qpn=%#x", m.QPN)
	case CMSIDRReq:
		text += fmt.Sprintf(" service=%v", m.Service)
	case CMSIDRRep:
		text += fmt.Sprintf(" service=%v status=%d (%v) qpn=%#x qkey=%#x", m.Service, uint8(m.Status), m.Status, m.QPN, m.QKey)
	}
	if m.ECE != (ECE{}) {
		text += fmt.Sprintf(" ece=%06x:%08x", m.ECE.Vendor, m.ECE.Options)
	}
	return text
}
