package secure

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"

	"github.com/farwire/farwire/internal/roce/wire"
)

// A tunnel datagram starts like a BTH, so that a shared port can steer it and
// a standard device drops it. It has no ICRC. Integers are big-endian.
//
//	 0  opcode           8  version
//	 1  zero             9  1 if routed by service; in a refusal, the cause
//	 2  P_Key, 0xffff   10  the slot of the destination, for QP 1
//	 4  zero            11  the slot of the sender, for answers
//	 5  destination QPN 12  service (8 bytes)
//	                    20  token (8 bytes)
//
//	hello    token 0; the first Noise message, whose prologue ends with the header
//	welcome  the hello's digest; the second message, holding a session and a slot
//	data     the session; a packet number (8 bytes) and a sealed RoCE packet
//	refusal  the hello's digest, the session, or a CM communication ID
//
// Every later version must keep this header, the digest and the refusal.
const (
	opHello = 0xf8 + iota
	opWelcome
	opData
	opRefusal
)

const (
	tunnelVersion  = 1
	tunnelPrologue = "farwire tunnel"

	headerSize     = 28
	dataHeaderSize = headerSize + 8
	// welcomePayload also pads the hello, so that no answer is larger than it.
	welcomePayload = 8 + 1
	handshakeSize  = headerSize + HandshakeOverhead + welcomePayload

	// TunnelOverhead is how much longer a packet becomes in a tunnel.
	TunnelOverhead = dataHeaderSize + TagSize
)

// Why a peer cannot be reached, besides ErrWrongKey.
var (
	ErrPeerHasNoKey    = errors.New("the peer has no key, and a device with one never goes without; give both ends the same key file")
	ErrPeerRequiresKey = errors.New("the peer requires a key; give this end its key file, with --key-file or FARWIRE_KEY_FILE")
	ErrUnknownVersion  = errors.New("the peer uses an unknown version of the encrypted protocol; run the same release of Farwire at both ends")
	ErrNoAnswer        = errors.New("the peer never answered the key exchange; is UDP blocked, or is the peer not Farwire?")
)

// Causes of refusal.
const (
	causeWrongKey = 1 + iota
	causeNoKey
	causeKeyRequired
	causeUnknownVersion
	causeUnknownSession
)

var helloRefusals = map[uint8]error{
	causeWrongKey: ErrWrongKey, causeNoKey: ErrPeerHasNoKey, causeUnknownVersion: ErrUnknownVersion,
}

// Route says who, among those that share an address, a packet is for.
type Route struct {
	QPN uint32
	// For QP 1 alone: the listener of Service if ByService is set, and else
	// the member in Slot.
	Slot      uint8
	ByService bool
	Service   uint64
}

// member reduces a route to what decides its receiver. Top bytes that differ
// only in their lowest bit belong to one slot.
func (r Route) member() Route {
	switch {
	case r.QPN != wire.MADQPN:
		return Route{Slot: uint8(r.QPN>>16) &^ 1}
	case r.ByService:
		return Route{ByService: true, Service: r.Service}
	}
	return Route{Slot: r.Slot &^ 1}
}

type header struct {
	opcode, version uint8
	route           Route
	cause           uint8
	senderSlot      uint8
	token           uint64
}

func (h header) append(b []byte) []byte {
	detail := h.cause
	if h.route.ByService {
		detail = 1
	}
	b = append(b, h.opcode, 0, 0xff, 0xff)
	b = binary.BigEndian.AppendUint32(b, h.route.QPN&0xffffff)
	b = append(b, tunnelVersion, detail, h.route.Slot, h.senderSlot)
	b = binary.BigEndian.AppendUint64(b, h.route.Service)
	return binary.BigEndian.AppendUint64(b, h.token)
}

func parseHeader(pkt []byte) (h header, ok bool) {
	if len(pkt) < headerSize || !IsTunnel(pkt) {
		return h, false
	}
	return header{
		opcode: pkt[0], version: pkt[8], cause: pkt[9], senderSlot: pkt[11],
		token: binary.BigEndian.Uint64(pkt[20:]),
		route: Route{
			QPN: binary.BigEndian.Uint32(pkt[4:]) & 0xffffff, Slot: pkt[10],
			ByService: pkt[0] != opRefusal && pkt[9] == 1, Service: binary.BigEndian.Uint64(pkt[12:]),
		},
	}, true
}

// answerTo starts an answer, which the kernel steers straight to a slot.
func answerTo(slot, opcode, cause uint8, token uint64) []byte {
	return header{opcode: opcode, route: Route{QPN: uint32(slot) << 16}, cause: cause, token: token}.append(nil)
}

// digest names a hello. An answer to a damaged one therefore matches nothing,
// and cannot be taken for news of a wrong key.
func digest(hello []byte) uint64 {
	sum := sha256.Sum256(hello)
	return binary.BigEndian.Uint64(sum[:])
}

func prologueOf(hello []byte) []byte { return append([]byte(tunnelPrologue), hello[:headerSize]...) }

// IsTunnel reports whether a packet has one of the tunnel's opcodes, 0xf8 to 0xfb.
func IsTunnel(pkt []byte) bool { return len(pkt) > 0 && pkt[0]&^3 == opHello }

// Owner returns the unauthenticated route of a tunnel datagram for QP 1, as
// udp.Config.Owner wants it.
func Owner(pkt []byte) (slot uint8, service uint64, byService bool) {
	h, _ := parseHeader(pkt)
	return h.route.Slot, h.route.Service, h.route.ByService
}

// RefuseUnkeyed returns what a device without a key sends back for a tunnel
// datagram, which is never longer than that, or nil.
func RefuseUnkeyed(pkt []byte) []byte { return refusalOf(pkt, causeNoKey) }

// refusalOf answers a datagram that this device could never accept.
func refusalOf(pkt []byte, cause uint8) []byte {
	switch h, _ := parseHeader(pkt); h.opcode {
	case opHello:
		return answerTo(h.senderSlot, opRefusal, cause, digest(pkt))
	case opData: // from before a restart; the peer will follow with a hello
		return answerTo(h.senderSlot, opRefusal, causeUnknownSession, h.token)
	}
	return nil
}

// KeyRequired reads what Tunnel.RefusePlain sent. If a device without a key is
// still dialling the sender under that ID, it fails with ErrPeerRequiresKey.
func KeyRequired(pkt []byte) (communicationID uint32, ok bool) {
	h, _ := parseHeader(pkt)
	return uint32(h.token), h.opcode == opRefusal && h.cause == causeKeyRequired
}
