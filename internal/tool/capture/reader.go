// Package capture reads pcap and pcapng files, gzipped or not, a frame at a time, and
// writes pcapng.
package capture

import (
	"bufio"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"
)

// A damaged length, or endless metadata, must not use up memory.
const (
	maxRecordBytes = 16 << 20 // read on the way to one frame
	maxMetadata    = 1 << 20  // pcapng interfaces and host names
)

// What can be wrong with a capture.
var (
	ErrFormat  = errors.New("not a pcap or pcapng capture")
	ErrCutOff  = errors.New("the capture is cut off")
	ErrDamaged = errors.New("the capture is damaged")
)

// Frame is one record of a capture.
type Frame struct {
	Time   time.Time
	Link   layers.LinkType
	Data   []byte // valid until the next call of Next
	Length int    // on the wire: more than len(Data) if the snap length cut it
}

// Reader yields the frames of a capture.
type Reader struct {
	input  rationedReader
	pcap   *pcapgo.Reader // either this
	pcapng *pcapgo.NgReader
	frames int
}

// NewReader reads the file's header.
func NewReader(input io.Reader) (*Reader, error) {
	buffered := bufio.NewReaderSize(input, 256<<10)
	if magic, _ := buffered.Peek(2); string(magic) == "\x1f\x8b" {
		unzipped, err := gzip.NewReader(buffered)
		if err != nil {
			return nil, explain(err, "in its gzip header")
		}
		buffered = bufio.NewReaderSize(unzipped, 256<<10)
	}
	r := &Reader{input: rationedReader{buffered, maxRecordBytes}}
	magic, err := buffered.Peek(4)
	switch string(magic) {
	case "\xa1\xb2\xc3\xd4", "\xd4\xc3\xb2\xa1", "\xa1\xb2\x3c\x4d", "\x4d\x3c\xb2\xa1":
		r.pcap, err = pcapgo.NewReader(&r.input)
	case "\x0a\x0d\x0d\x0a":
		r.pcapng, err = pcapgo.NewNgReader(&r.input, pcapgo.NgReaderOptions{WantMixedLinkType: true})
	default:
		return nil, unrecognised(magic, err)
	}
	if err != nil {
		return nil, explain(err, "in its file header")
	}
	return r, nil
}

func unrecognised(magic []byte, err error) error {
	switch {
	case errors.Is(err, io.ErrUnexpectedEOF):
		return explain(err, "in its file header")
	case err != nil && !errors.Is(err, io.EOF):
		return err
	case len(magic) == 0:
		return fmt.Errorf("%w: it is empty", ErrFormat)
	}
	return fmt.Errorf("%w: it starts with %q; 'editcap -F pcapng' converts other capture formats", ErrFormat, magic)
}

// Next returns the next frame, or io.EOF after the last.
func (r *Reader) Next() (Frame, error) {
	var (
		frame Frame
		info  gopacket.CaptureInfo
		err   error
	)
	r.input.left = maxRecordBytes
	if r.pcap != nil {
		frame.Link = r.pcap.LinkType()
		frame.Data, info, err = r.pcap.ZeroCopyReadPacketData()
	} else if frame.Data, info, err = r.pcapng.ZeroCopyReadPacketData(); err == nil {
		frame.Link = info.AncillaryData[0].(layers.LinkType)
		if r.pcapng.NInterfaces()+r.pcapng.NNames() > maxMetadata {
			err = fmt.Errorf("more than %d interfaces and host names", maxMetadata)
		}
	}
	switch {
	case errors.Is(err, io.EOF) && info.CaptureLength == 0:
		return Frame{}, io.EOF
	case err != nil:
		return Frame{}, explain(err, fmt.Sprintf("after %d whole frames", r.frames))
	}
	r.frames++
	frame.Time, frame.Length = info.Timestamp, max(info.Length, len(frame.Data))
	return frame, nil
}

func explain(err error, where string) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return fmt.Errorf("%w %s; is it still being written, or was it copied in part?", ErrCutOff, where)
	}
	return fmt.Errorf("%w %s: %w", ErrDamaged, where, err)
}

// rationedReader is io.LimitedReader with an error that is not an end of file.
type rationedReader struct {
	io.Reader
	left int
}

func (r *rationedReader) Read(b []byte) (int, error) {
	if r.left <= 0 {
		return 0, fmt.Errorf("a record is longer than %d MiB", maxRecordBytes>>20)
	}
	n, err := r.Reader.Read(b)
	r.left -= n
	return n, err
}
