package call

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"net"

	"github.com/farwire/farwire/internal/store/socket"
)

// A frame on a connection is a header, a command or reply, and bulk data:
//
//	0  CRC32C of the rest of the header and the command
//	4  version
//	5  the call's number, below Depth
//	6  length of the command
//	8  length of the bulk data
//	12 room for bulk data in the reply
//
// Numbers are little-endian.
const (
	headerSize   = 16
	frameVersion = 1
	readAhead    = 32 << 10
	// A stream takes one part at a time, and each may wake its peer. Up to this
	// size a copy costs less.
	maxJoined = 64 << 10
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

type frame struct {
	number     int
	command    []byte
	bulk, room int
}

// framer reads and writes frames. One goroutine may do each at a time.
type framer struct {
	conn   net.Conn
	socket *socket.Socket // nil if conn has no quicker way
	reader *bufio.Reader
	in     [headerSize + MaxCommand]byte
	out    [headerSize + MaxCommand + maxJoined]byte
	parts  [2][]byte
	unsent net.Buffers
}

func newFramer(conn net.Conn) *framer {
	f, from := &framer{conn: conn, socket: socket.New(conn)}, io.Reader(conn)
	if f.socket != nil {
		from = f.socket
	}
	f.reader = bufio.NewReaderSize(from, readAhead)
	return f
}

func (f *framer) write(number int, command, bulk []byte, room int) error {
	f.begin(number, command, bulk, room)
	return f.flush()
}

// begin writes what it can without waiting, and leaves the rest in f.unsent.
func (f *framer) begin(number int, command, bulk []byte, room int) {
	head := append(f.out[:headerSize], command...)
	head[4], head[5] = frameVersion, byte(number)
	binary.LittleEndian.PutUint16(head[6:], uint16(len(command)))
	binary.LittleEndian.PutUint32(head[8:], uint32(len(bulk)))
	binary.LittleEndian.PutUint32(head[12:], uint32(room))
	binary.LittleEndian.PutUint32(head, crc32.Checksum(head[4:], castagnoli))
	switch {
	case len(bulk) == 0, f.socket == nil && len(bulk) <= maxJoined:
		f.unsent = append(f.parts[:0], append(head, bulk...))
	default:
		f.unsent = append(f.parts[:0], head, bulk)
	}
	if f.socket != nil {
		f.unsent = f.socket.WriteSome(f.unsent)
	}
}

func (f *framer) flush() error {
	if len(f.unsent) == 0 {
		return nil
	}
	_, err := f.unsent.WriteTo(f.conn)
	return err
}

// read returns the next frame, whose command lasts until the next read. The
// caller takes its bulk data from f.reader.
func (f *framer) read() (frame, error) {
	if _, err := io.ReadFull(f.reader, f.in[:headerSize]); err != nil {
		return frame{}, err
	}
	length := int(binary.LittleEndian.Uint16(f.in[6:]))
	bulk, room := binary.LittleEndian.Uint32(f.in[8:]), binary.LittleEndian.Uint32(f.in[12:])
	if f.in[4] != frameVersion {
		return frame{}, fmt.Errorf("the peer sent a frame of version %d, not %d; check its address, key and release", f.in[4], frameVersion)
	}
	if f.in[5] >= Depth || length > MaxCommand || bulk > MaxBulk || room > MaxBulk {
		return frame{}, errors.New("the peer sent a frame beyond the limits")
	}
	whole := f.in[:headerSize+length]
	if _, err := io.ReadFull(f.reader, whole[headerSize:]); err != nil {
		return frame{}, err
	}
	if binary.LittleEndian.Uint32(whole) != crc32.Checksum(whole[4:], castagnoli) {
		return frame{}, errors.New("a frame was damaged on its way")
	}
	return frame{int(whole[5]), whole[headerSize:], int(bulk), int(room)}, nil
}
