package streamproto

import (
	"encoding/binary"

	"github.com/farwire/farwire/internal/host/crc32c"
	"github.com/farwire/farwire/stream/internal/slab"
)

// kind is the type of a frame.
type kind uint8

const (
	kindAck     kind = iota // only the fields that every frame has
	kindData                // a segment, which follows the header
	kindWritten             // a segment, which is in the receiver's ring at where
	kindEnd                 // the end of the stream; it takes one offset
	kindBye                 // the sender has gone

	// On a link only.
	kindRingWanted // the sender has something to Write, and has done with any ring that it had
	kindRing       // the sender's ring has the size length, the address offset and the key where
	kindRingDone   // the sender will Write no more to that ring
	kindCredits    // the sender now has where receives
	kindDoor       // the dialler has lost TCP; or the listener waits for it at the port where

	// On the control connection only. The first three name a link's epoch in offset.
	kindOffer  // the payload describes the dialler's end of a new link
	kindAnswer // the payload describes the listener's end
	kindDown   // the link is given up; the payload says why
	kindInvite // the listener would take an offer now
	kindPing
	kindPong
	kindLost // a frame was damaged: drop the link and send everything again
)

const (
	flagLink      = 1 << iota // the frame travels on a link
	flagAnswer                // the sender waits to hear that it arrived
	flagRefused               // kindDown: this type of link will never work
	flagClean                 // kindBye: the stream ends at offset
	flagStarved               // the frame took the last credit that data may use
	flagHungry                // the sender waits for room
	flagYield                 // changes each time that the sender gives up its window
	flagYieldSeen             // the peer's flagYield, as last heard
)

// Sizes on the wire.
const (
	clearSize  = 12 // the mark and the serial number
	fieldsSize = 44
	crcSize    = 4
	tagSize    = 16
	plainSize  = clearSize + fieldsSize + crcSize
	sealedSize = clearSize + fieldsSize + 2*tagSize

	// FrameSize is the most that a Send on a link holds.
	FrameSize = 512
	// maxSegment is the most data that one frame stands for.
	maxSegment = slab.MaxBlock
	// maxNote is the longest payload of an offer, an answer or a reason.
	maxNote = 256
)

type frame struct {
	serial uint64 // counts all the frames that one end sends
	kind   kind
	flags  uint8
	seen   uint16 // frames taken from this link, modulo 65536: each returns a credit
	length uint32
	offset uint64
	ack    uint64 // everything before this has arrived intact
	limit  uint64 // the peer may send data up to here
	window uint32 // how far that is ahead of the reader
	where  uint32
	crc    uint32        // of the segment or payload, in the clear
	tag    [tagSize]byte // its authentication tag, with a key
}

// hasPayload reports whether length bytes follow the header.
func (f *frame) hasPayload() bool {
	return f.kind == kindData || f.kind >= kindOffer && f.kind <= kindDown
}

// codec writes and checks the frames of one direction.
type codec struct {
	mark   uint32 // random, so that a header can be found among other bytes
	sealer *sealer
}

func (c *codec) headerSize() int {
	if c.sealer != nil {
		return sealedSize
	}
	return plainSize
}

// put writes f's header at the start of b, and returns its size.
func (c *codec) put(b []byte, f *frame) int {
	be := binary.BigEndian
	be.PutUint32(b, c.mark)
	be.PutUint64(b[4:], f.serial)
	fields := b[clearSize : clearSize+fieldsSize]
	fields[0], fields[1] = byte(f.kind), f.flags
	be.PutUint16(fields[2:], f.seen)
	be.PutUint32(fields[4:], f.length)
	be.PutUint64(fields[8:], f.offset)
	be.PutUint64(fields[16:], f.ack)
	be.PutUint64(fields[24:], f.limit)
	be.PutUint32(fields[32:], f.window)
	be.PutUint32(fields[36:], f.where)
	be.PutUint32(fields[40:], f.crc)
	const end = clearSize + fieldsSize
	if c.sealer == nil {
		be.PutUint32(b[end:], crc32c.Sum(b[:end]))
		return plainSize
	}
	copy(b[end:], f.tag[:])
	c.sealer.seal(b[clearSize:sealedSize], b[clearSize:end+tagSize], forHeader, f.serial)
	return sealedSize
}

// get reads the header at the start of b, and reports whether it is intact.
func (c *codec) get(b []byte, f *frame) bool {
	be := binary.BigEndian
	if len(b) < c.headerSize() || be.Uint32(b) != c.mark {
		return false
	}
	const end = clearSize + fieldsSize
	serial, fields := be.Uint64(b[4:]), b[clearSize:end]
	if c.sealer != nil {
		fields = c.sealer.header[:]
		if !c.sealer.open(fields, b[clearSize:sealedSize], forHeader, serial) {
			return false
		}
	} else if be.Uint32(b[end:]) != crc32c.Sum(b[:end]) {
		return false
	}
	*f = frame{
		serial: serial, kind: kind(fields[0]), flags: fields[1], seen: be.Uint16(fields[2:]),
		length: be.Uint32(fields[4:]), offset: be.Uint64(fields[8:]), ack: be.Uint64(fields[16:]),
		limit: be.Uint64(fields[24:]), window: be.Uint32(fields[32:]), where: be.Uint32(fields[36:]),
		crc: be.Uint32(fields[40:]),
	}
	copy(f.tag[:], fields[fieldsSize:])
	return true
}

// protect puts the wire form of data in to, which may be data itself and has
// capacity for a tag after it.
func (c *codec) protect(to, data []byte, use purpose, number uint64) (crc uint32, tag [tagSize]byte) {
	if c.sealer == nil {
		if len(data) > 0 && &to[0] != &data[0] {
			return crc32c.Copy(0, to, data), tag
		}
		return crc32c.Sum(data), tag
	}
	crc = crc32c.Sum(data)
	c.sealer.seal(to, data, use, number)
	return crc, [tagSize]byte(to[len(data) : len(data)+tagSize])
}

// verify undoes protect in place, and reports whether data is what f promised.
func (c *codec) verify(data []byte, f *frame) bool {
	if c.sealer != nil {
		use, number := forSegment, f.offset
		if f.kind >= kindOffer {
			use, number = forNote, f.serial
		}
		if !c.sealer.open(data, append(data, f.tag[:]...), use, number) {
			return false
		}
	}
	return crc32c.Sum(data) == f.crc
}
