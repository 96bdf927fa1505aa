package pmem

import (
	"encoding/binary"
	"hash/crc32"
	"io"
	"math"

	"github.com/farwire/farwire/internal/rdma"
)

// The layout of a log. docs/formats/pmem.md describes it.
const (
	logMagic   = "FWPMLOG"
	logVersion = 1
	headAt     = 8
	tailAt     = 16
	capacityAt = 24
	logFields  = 32
	// The header has a block to itself, so that syncing it writes no record.
	logHeader    = 4096
	recordHeader = 8
	maxRecord    = 1 << 30
)

// logWord is the first of a log.
var logWord = int64(binary.LittleEndian.Uint64(append([]byte(logMagic), logVersion)))

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// ring reads a log by position.
type ring struct {
	bytes    io.ReaderAt
	capacity int64
}

func newRing(bytes io.ReaderAt, size int64) ring {
	return ring{bytes, (size - logHeader) &^ (wordSize - 1)}
}

// locate returns a position's offset, and the room from there to the end.
func (r ring) locate(position int64) (offset, room int64) {
	into := position % r.capacity
	return logHeader + into, r.capacity - into
}

// ReadAt takes no more than the ring's capacity.
func (r ring) ReadAt(b []byte, position int64) (int, error) {
	offset, room := r.locate(position)
	n, err := r.bytes.ReadAt(b[:min(int64(len(b)), room)], offset)
	if err != nil || n == len(b) {
		return n, err
	}
	more, err := r.bytes.ReadAt(b[n:], logHeader)
	return n + more, err
}

func (r ring) bounds() (head, tail int64, err error) {
	var b [logFields]byte
	if _, err := r.bytes.ReadAt(b[:], 0); err != nil {
		return 0, 0, err
	}
	head, tail = int64(binary.LittleEndian.Uint64(b[headAt:])), int64(binary.LittleEndian.Uint64(b[tailAt:]))
	switch version, capacity := b[len(logMagic)], int64(binary.LittleEndian.Uint64(b[capacityAt:])); {
	case [capacityAt]byte(b[:]) == [capacityAt]byte{}:
		err = rdma.Errorf(ErrCorrupt, "the pool holds no log; only a blank pool, dialled as Exclusive, gets a new one")
	case string(b[:len(logMagic)]) != logMagic:
		err = rdma.Errorf(ErrCorrupt, "the pool holds something other than a log")
	case version != logVersion:
		err = unsupported("the log has version %d of the format, and this program knows %d; upgrade it", version, logVersion)
	case capacity != r.capacity:
		err = rdma.Errorf(ErrCorrupt, "the log was made with room for %d bytes, and the pool has room for %d; restore the file's size", capacity, r.capacity)
	default:
		err = r.checkBounds(head, tail)
	}
	return head, tail, err
}

func (r ring) checkBounds(head, tail int64) error {
	if head < 0 || head > tail || tail-head > r.capacity || tail > math.MaxInt64/2 || (head|tail)%wordSize != 0 {
		return rdma.Errorf(ErrCorrupt, "the log's header is damaged: it runs from %d to %d, in %d bytes", head, tail, r.capacity)
	}
	return nil
}

func recordSize(length int) int64 { return recordHeader + (int64(length)+wordSize-1)&^(wordSize-1) }

// checksum covers the position, so that a record from an earlier lap cannot pass.
func checksum(position int64, data []byte) uint32 {
	prefix := binary.LittleEndian.AppendUint64(make([]byte, 0, 12), uint64(position))
	prefix = binary.LittleEndian.AppendUint32(prefix, uint32(len(data)))
	return crc32.Update(crc32.Checksum(prefix, castagnoli), castagnoli, data)
}

func appendRecord(b []byte, position int64, data []byte) []byte {
	b = binary.LittleEndian.AppendUint32(b, uint32(len(data)))
	b = binary.LittleEndian.AppendUint32(b, checksum(position, data))
	return append(append(b, data...), make([]byte, -len(data)&(wordSize-1))...)
}

func readRecord(in io.Reader, position, tail int64) (Record, error) {
	damaged := func() (Record, error) {
		return Record{}, rdma.Errorf(ErrCorrupt, "no intact record starts at position %d", position)
	}
	var header [recordHeader]byte
	if position%wordSize != 0 {
		return damaged()
	}
	if _, err := io.ReadFull(in, header[:]); err != nil {
		return Record{}, err
	}
	length := binary.LittleEndian.Uint32(header[:])
	if length > maxRecord || recordSize(int(length)) > tail-position {
		return damaged()
	}
	size := recordSize(int(length))
	padded := make([]byte, size-recordHeader)
	if _, err := io.ReadFull(in, padded); err != nil {
		return Record{}, err
	}
	if binary.LittleEndian.Uint32(header[4:]) != checksum(position, padded[:length]) {
		return damaged()
	}
	return Record{Position: position, Next: position + size, Data: padded[:length:length]}, nil
}
