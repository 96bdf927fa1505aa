// Package command encodes what is asked of a storage node, and its replies.
// Numbers are little-endian.
package command

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/internal/store/slot"
)

const version = 1

// Op is what a command does. All are idempotent.
type Op uint8

// The operations.
const (
	Ping    Op = iota + 1 // touches no disk
	Report                // replies with a Health, in JSON
	Open                  // makes the extent of At
	Append                // stores slots at At: their tags are Body, and their blocks the bulk data
	Mend                  // likewise, for slots from another copy, even if the extent is fenced
	Read                  // the spans in Body: their tags are the reply's Body, and their blocks the bulk data
	Scan                  // like Read without the blocks; a slot that is not valid gets a tag of zeroes
	Fence                 // ends appends to the extent of At, and replies with Slots
	Witness               // stores the metadata as it is now, having made sure that etcd is not behind the disk
	Testify               // to a node that waits for a recovery: the bulk data is its testimony, from byte At
)

// MaxForward is how many other disks a command can be passed on to.
const MaxForward = 4

// Command is a version, Op, the number of disks in Forward and 5 zero bytes,
// then Disk, At and Forward in 8 bytes each, then Body.
type Command struct {
	Op      Op
	Disk    slot.DiskID // so that no other disk at the same address answers
	At      slot.Place
	Forward [MaxForward]slot.DiskID // the disks that get an Open or Append too, then zeroes
	Body    []byte
}

// Forwarded returns the disks in Forward.
func (c *Command) Forwarded() []slot.DiskID {
	n := 0
	for n < MaxForward && c.Forward[n] != 0 {
		n++
	}
	return c.Forward[:n]
}

const commandHeader = 24

var errMalformed = errors.New("the message is malformed")

func checkHeader(b []byte, size int) error {
	if len(b) > 0 && b[0] != version {
		return fmt.Errorf("the message has version %d, and this program knows only version %d", b[0], version)
	}
	if len(b) < size {
		return errMalformed
	}
	return nil
}

// Encode appends the command to b.
func (c *Command) Encode(b []byte) []byte {
	b = append(b, version, byte(c.Op), byte(len(c.Forwarded())), 0, 0, 0, 0, 0)
	b = binary.LittleEndian.AppendUint64(b, uint64(c.Disk))
	b = binary.LittleEndian.AppendUint64(b, uint64(c.At))
	for _, disk := range c.Forwarded() {
		b = binary.LittleEndian.AppendUint64(b, uint64(disk))
	}
	return append(b, c.Body...)
}

// Decode reads a command, whose Body is then part of b.
func Decode(b []byte) (c Command, err error) {
	if err := checkHeader(b, commandHeader); err != nil {
		return c, err
	}
	forwarded := int(b[2])
	if forwarded > MaxForward || len(b) < commandHeader+8*forwarded {
		return c, errMalformed
	}
	c.Op, c.Body = Op(b[1]), b[commandHeader+8*forwarded:]
	c.Disk, c.At = slot.DiskID(binary.LittleEndian.Uint64(b[8:])), slot.Place(binary.LittleEndian.Uint64(b[16:]))
	for i := range forwarded {
		c.Forward[i] = slot.DiskID(binary.LittleEndian.Uint64(b[commandHeader+8*i:]))
	}
	return c, nil
}

// A span is a place in 8 bytes and a count in 2.
const spanSize = 10

// Spans is the Body of a Read or Scan.
type Spans []byte

// Add returns the list with one more span.
func (s Spans) Add(span slot.Span) Spans {
	return binary.LittleEndian.AppendUint16(binary.LittleEndian.AppendUint64(s, uint64(span.Place)), uint16(span.Count))
}

// Len returns the number of spans.
func (s Spans) Len() int { return len(s) / spanSize }

// At returns span i.
func (s Spans) At(i int) slot.Span {
	s = s[i*spanSize:]
	return slot.Span{Place: slot.Place(binary.LittleEndian.Uint64(s)), Count: int(binary.LittleEndian.Uint16(s[8:]))}
}

// Slots checks the spans, and returns how many slots they have in all.
func (s Spans) Slots() (total int, err error) {
	for i := range s.Len() {
		if err := CheckSpan(s.At(i)); err != nil {
			return 0, err
		}
		total += s.At(i).Count
	}
	if len(s)%spanSize != 0 || total > slot.PerCall {
		return 0, errMalformed
	}
	return total, nil
}

// CheckSpan refuses a span that fits no call or no extent.
func CheckSpan(s slot.Span) error {
	if s.Count < 1 || s.Count > slot.PerCall || s.Place.Slot()+s.Count > slot.PerExtent {
		return fmt.Errorf("%d slots from %v are beyond the limits", s.Count, s.Place)
	}
	return nil
}

// Status is how a command went.
type Status uint8

// The statuses. With any but Done, the reply's Body gives the cause in words.
const (
	Done    Status = iota
	Failed         // for any cause but these
	Missing        // the disk has no copy of the extent
	Fenced
	Full
)

// Reply is a version, Status, Low and a zero byte, then Slots in 4 bytes, then
// Disk and Free in 8 each, then Body.
type Reply struct {
	Status Status
	Low    bool        // a disk that took part is down to its reserve
	Slots  int         // Fence: the extent's length. Ping: the longest extent that suits the disk
	Disk   slot.DiskID // the one that failed
	Free   int64       // Ping: bytes, beyond the reserve
	Body   []byte
}

// ReplyHeader is the size of a reply without its Body.
const ReplyHeader = 24

// Encode writes the reply over b, which has room for call.MaxCommand bytes.
// Body may lie in its place there already, and is cut to fit.
func (r Reply) Encode(b []byte) []byte {
	var low byte
	if r.Low {
		low = 1
	}
	b = append(b[:0], version, byte(r.Status), low, 0)
	b = binary.LittleEndian.AppendUint32(b, uint32(r.Slots))
	b = binary.LittleEndian.AppendUint64(b, uint64(r.Disk))
	b = binary.LittleEndian.AppendUint64(b, uint64(r.Free))
	return append(b, r.Body[:min(len(r.Body), call.MaxCommand-ReplyHeader)]...)
}

// DecodeReply reads a reply, whose Body is then part of b.
func DecodeReply(b []byte) (Reply, error) {
	if err := checkHeader(b, ReplyHeader); err != nil {
		return Reply{}, err
	}
	r := Reply{
		Status: Status(b[1]), Low: b[2] != 0, Slots: int(binary.LittleEndian.Uint32(b[4:])),
		Disk: slot.DiskID(binary.LittleEndian.Uint64(b[8:])), Free: int64(binary.LittleEndian.Uint64(b[16:])),
		Body: b[ReplyHeader:],
	}
	if r.Slots < 0 || r.Slots > slot.PerExtent || r.Free < 0 {
		return Reply{}, errMalformed
	}
	return r, nil
}

// Health is what a node says of itself. Counts start when its process does.
type Health struct {
	TotalBytes    int64 `json:"total_bytes"`
	FreeBytes     int64 `json:"free_bytes"`
	UsedBytes     int64 `json:"used_bytes"`
	Full          bool  `json:"full"`
	ReadBytes     int64 `json:"read_bytes"`
	WrittenBytes  int64 `json:"written_bytes"`
	RebuiltBytes  int64 `json:"rebuilt_bytes"`
	ScrubbedBytes int64 `json:"scrubbed_bytes"`
	MendedBlocks  int64 `json:"mended_blocks"`
	LostBlocks    int64 `json:"lost_blocks"` // damaged in every copy, when last looked at
	Scrubs        int   `json:"scrubs"`      // how many of those asked for are done
	// ScrubFailure is why the last could not mend all that it found. It goes on trying.
	ScrubFailure string `json:"scrub_failure,omitzero"`
}
