package sim

import (
	"bytes"
	"math/bits"
	"unsafe"

	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/cc"
	"github.com/farwire/farwire/internal/roce/wire"
)

type packetKind uint8

const (
	dataPacket    packetKind = iota // from a connection's sender
	replyPacket                     // from its receiver
	trimmedPacket                   // the header of data, on to the receiver and then back
	pauseFrame
	resumeFrame
)

// packet has what switches read in its first cache line, and fills four.
type packet struct {
	next     *packet
	table    *model.Table
	last     *port // from the table's root to the host
	in       *port // by which it came, or is coming, to its present node
	conn     *connection
	tuple    [3]uint32
	size     int32 // of the frame
	kind     packetKind
	class    uint8
	marked   bool // by a switch; a reply echoes the mark of the data
	traced   bool // switches add to hops
	path     uint8
	hopCount uint8
	// With routed set, it follows its end's route, and has crossed so many switches.
	routed  bool
	crossed uint8

	hops   [maxHops]cc.Hop
	sentAt rdma.Time // of the data; a reply echoes it

	// Payloads are zeros, so the two ends of a packet nearly always say it all.
	whole   *[]byte // if they do not
	trailer [wire.ICRCLen]byte
	length  uint16 // of the transport's packet
	head    [74]byte
}

const (
	// maxHops is the switches between two regions of fat trees. On a longer
	// path, the last switch takes the place of the one before.
	maxHops     = 6
	cacheLine   = 64
	packetLines = uint16(unsafe.Sizeof(packet{}) / cacheLine)
	hopsInLine  = uint16(cacheLine / unsafe.Sizeof(cc.Hop{}))
)

// ingress returns the account that a queued packet is charged to.
func (p *packet) ingress() *class { return &p.in.classes[p.class] }

// maxPacket bounds the transport's packets.
const maxPacket = 1 << 14

var zeros [maxPacket]byte

func (p *packet) store(data []byte, hollow bool) {
	p.length = uint16(len(data))
	if n := copy(p.head[:], data); n < len(data) && !hollow {
		end := len(data) - len(p.trailer)
		copy(p.trailer[:], data[end:])
		if end > n && !bytes.Equal(data[n:end], zeros[n:end]) {
			p.whole = new(bytes.Clone(data))
		}
	}
}

// load rebuilds the transport's packet in buf, which is zeros beyond the head.
// The caller clears the trailer afterwards.
func (p *packet) load(buf []byte) []byte {
	if p.whole != nil {
		return *p.whole
	}
	copy(buf, p.head[:])
	if int(p.length) > len(p.head) {
		copy(buf[int(p.length)-len(p.trailer):], p.trailer[:])
	}
	return buf[:p.length]
}

func (s *sim) newPacket(kind packetKind, class uint8, size int) *packet {
	if s.freePackets == nil {
		slab := make([]packet, 256) // large enough to be aligned
		for i := range slab {
			s.free(&slab[i])
		}
	}
	p := s.freePackets
	s.freePackets, p.next = p.next, nil
	p.kind, p.class, p.size, p.marked, p.traced = kind, class, int32(size), false, false
	p.hopCount, p.routed, p.whole, p.sentAt = 0, false, nil, 0
	return p
}

func (s *sim) free(p *packet) { p.next, p.conn, s.freePackets = s.freePackets, nil, p }

type packetQueue struct{ head, tail *packet }

func (q *packetQueue) push(p *packet) {
	if q.head == nil {
		q.head = p
	} else {
		q.tail.next = p
	}
	q.tail = p
}

func (q *packetQueue) pop() *packet {
	p := q.head
	q.head, p.next = p.next, nil
	return p
}

// Address returns a node's IPv4 address, as ns-3 numbers them.
func Address(node int) uint32 { return 0x0b000001 + uint32(node)<<8 }

// choose picks among equal paths by MurmurHash3, as ns-3 does, so that flows
// collide where they do there.
func choose(tuple *[3]uint32, seed uint32, choices int) int {
	if choices == 1 {
		return 0
	}
	h := seed
	for _, k := range tuple {
		h ^= bits.RotateLeft32(k*0xcc9e2d51, 15) * 0x1b873593
		h = bits.RotateLeft32(h, 13)*5 + 0xe6546b64
	}
	h ^= 4 * uint32(len(tuple))
	h = (h ^ h>>16) * 0x85ebca6b
	h = (h ^ h>>13) * 0xc2b2ae35
	return int((h ^ h>>16) % uint32(choices))
}
