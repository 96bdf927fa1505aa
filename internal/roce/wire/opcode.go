// Package wire reads and writes RoCE packets: the transport headers, the
// invariant CRC (ICRC) and the connection manager's messages.
//
// A packet, here, is a UDP payload: BTH, extension headers, payload, pad and
// ICRC. Nothing on the per-packet paths allocates or keeps its arguments.
package wire

import "fmt"

// Opcode is the first byte of a packet: a transport in its top three bits and
// an operation in the rest, as in UC|SendFirst.
type Opcode uint8

// Transports.
const (
	RC Opcode = 0x00
	UC Opcode = 0x20
	UD Opcode = 0x60
)

// Operations. Alone, each is the RC opcode.
const (
	SendFirst Opcode = iota
	SendMiddle
	SendLast
	SendLastImm
	SendOnly
	SendOnlyImm
	WriteFirst
	WriteMiddle
	WriteLast
	WriteLastImm
	WriteOnly
	WriteOnlyImm
	ReadRequest
	ReadResponseFirst
	ReadResponseMiddle
	ReadResponseLast
	ReadResponseOnly
	Ack
	AtomicAck
	CompareSwap
	FetchAdd
	SendLastInv Opcode = 0x16
	SendOnlyInv Opcode = 0x17
	Flush       Opcode = 0x1c
	AtomicWrite Opcode = 0x1d
)

// CNP is the congestion notification, which belongs to no transport.
const CNP Opcode = 0x81

// Traits is the set of facts that follow from an opcode.
type Traits uint32

// The members of Traits. A message of one packet is both First and Last.
const (
	Known    Traits = 1 << iota
	First           // opens a message
	Last            // closes a message
	Request         // goes to the responder
	Response        // goes back to the requester
	Send
	Write  // RDMA Write, but not Atomic Write
	Read   // a Read request or response
	Atomic // compare-and-swap, fetch-and-add, or their acknowledgement
	HasPayload
	HasDETH
	HasFETH
	HasRETH
	HasAtomicETH
	HasAETH
	HasAtomicAckETH
	HasImm
	HasIETH
	hasCNPReserved

	hasExtension = HasDETH | HasFETH | HasRETH | HasAtomicETH | HasAETH |
		HasAtomicAckETH | HasImm | HasIETH | hasCNPReserved
)

// Has reports whether t holds any member of want.
func (t Traits) Has(want Traits) bool { return t&want != 0 }

const (
	only         = First | Last
	sendData     = Request | Send | HasPayload
	writeData    = Request | Write | HasPayload
	readResponse = Response | Read | HasPayload
)

var operations = [32]struct {
	name   string
	traits Traits
}{
	SendFirst:          {"Send First", sendData | First},
	SendMiddle:         {"Send Middle", sendData},
	SendLast:           {"Send Last", sendData | Last},
	SendLastImm:        {"Send Last Imm", sendData | Last | HasImm},
	SendOnly:           {"Send Only", sendData | only},
	SendOnlyImm:        {"Send Only Imm", sendData | only | HasImm},
	WriteFirst:         {"Write First", writeData | First | HasRETH},
	WriteMiddle:        {"Write Middle", writeData},
	WriteLast:          {"Write Last", writeData | Last},
	WriteLastImm:       {"Write Last Imm", writeData | Last | HasImm},
	WriteOnly:          {"Write Only", writeData | only | HasRETH},
	WriteOnlyImm:       {"Write Only Imm", writeData | only | HasRETH | HasImm},
	ReadRequest:        {"Read Request", Request | Read | only | HasRETH},
	ReadResponseFirst:  {"Read Response First", readResponse | First | HasAETH},
	ReadResponseMiddle: {"Read Response Middle", readResponse},
	ReadResponseLast:   {"Read Response Last", readResponse | Last | HasAETH},
	ReadResponseOnly:   {"Read Response Only", readResponse | only | HasAETH},
	Ack:                {"Ack", Response | only | HasAETH},
	AtomicAck:          {"Atomic Ack", Response | Atomic | only | HasAETH | HasAtomicAckETH},
	CompareSwap:        {"Compare Swap", Request | Atomic | only | HasAtomicETH},
	FetchAdd:           {"Fetch Add", Request | Atomic | only | HasAtomicETH},
	SendLastInv:        {"Send Last Inv", sendData | Last | HasIETH},
	SendOnlyInv:        {"Send Only Inv", sendData | only | HasIETH},
	Flush:              {"Flush", Request | only | HasFETH | HasRETH},
	AtomicWrite:        {"Atomic Write", Request | only | HasRETH | HasPayload},
}

var opcodeTraits, opcodeHeaderLen = opcodeTables()

func opcodeTables() (traits [256]Traits, headerLen [256]uint8) {
	for op, operation := range operations {
		if operation.traits != 0 {
			traits[op] = operation.traits | Known
		}
	}
	for op := SendFirst; op <= WriteOnlyImm; op++ {
		traits[UC|op] = traits[op]
	}
	traits[UD|SendOnly] = traits[SendOnly] | HasDETH
	traits[UD|SendOnlyImm] = traits[SendOnlyImm] | HasDETH
	traits[CNP] = Known | hasCNPReserved

	extensions := []struct {
		trait Traits
		size  uint8
	}{
		{HasDETH, DETHLen}, {HasFETH, FETHLen}, {HasRETH, RETHLen}, {HasAtomicETH, AtomicETHLen},
		{HasAETH, AETHLen}, {HasAtomicAckETH, AtomicAckETHLen}, {HasImm | HasIETH, ImmLen},
		{hasCNPReserved, cnpReservedLen},
	}
	for op, t := range traits {
		headerLen[op] = BTHLen
		for _, extension := range extensions {
			if t.Has(extension.trait) {
				headerLen[op] += extension.size
			}
		}
	}
	return traits, headerLen
}

// Traits returns what follows from the opcode; nothing, if it is unknown.
func (o Opcode) Traits() Traits { return opcodeTraits[o] }

// HeaderLen returns the size of the BTH and the opcode's extension headers.
func (o Opcode) HeaderLen() int { return int(opcodeHeaderLen[o]) }

// PacketLen returns the size of a whole packet with so many payload bytes.
func (o Opcode) PacketLen(payloadLen int) int {
	return o.HeaderLen() + (payloadLen+3)&^3 + ICRCLen
}

// Transport returns RC, UC or UD for the opcodes of those transports.
func (o Opcode) Transport() Opcode { return o & 0xe0 }

// Operation returns the opcode without its transport.
func (o Opcode) Operation() Opcode { return o & 0x1f }

func (o Opcode) String() string {
	name := operations[o.Operation()].name
	switch {
	case !o.Traits().Has(Known):
		return fmt.Sprintf("opcode 0x%02x", uint8(o))
	case o == CNP:
		return "CNP"
	case o.Transport() == UC:
		return "UC " + name
	case o.Transport() == UD:
		return "UD " + name
	}
	return "RC " + name
}
