package capture

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"errors"
	"io"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"
)

// samples returns the same two frames in each format.
func samples(t testing.TB) map[string][]byte {
	var pcap, pcapng, zipped bytes.Buffer
	old := pcapgo.NewWriter(&pcap)
	ng, err := pcapgo.NewNgWriter(&pcapng, layers.LinkTypeEthernet)
	err = errors.Join(err, old.WriteFileHeader(65535, layers.LinkTypeEthernet))
	for _, data := range []string{"first", "second frame"} {
		info := gopacket.CaptureInfo{Timestamp: time.Unix(1e9, 0), CaptureLength: len(data), Length: 60}
		err = errors.Join(err, old.WritePacket(info, []byte(data)), ng.WritePacket(info, []byte(data)))
	}
	zip := gzip.NewWriter(&zipped)
	_, zipErr := zip.Write(pcap.Bytes())
	if err := errors.Join(err, ng.Flush(), zipErr, zip.Close()); err != nil {
		t.Fatal(err)
	}
	return map[string][]byte{"pcap": pcap.Bytes(), "pcapng": pcapng.Bytes(), "gzip": zipped.Bytes()}
}

func readAll(input io.Reader) (frames int, last Frame, err error) {
	r, err := NewReader(input)
	for err == nil {
		var frame Frame
		if frame, err = r.Next(); err == nil {
			frames, last = frames+1, frame
		}
	}
	return frames, last, err
}

func TestEachFormatWholeAndCutAtEveryByte(t *testing.T) {
	boundaries := map[string]int{"pcap": 2, "pcapng": 3, "gzip": 0} // cuts that leave a valid file
	for format, file := range samples(t) {
		frames, last, err := readAll(bytes.NewReader(file))
		if !errors.Is(err, io.EOF) || frames != 2 || string(last.Data) != "second frame" ||
			last.Length != 60 || last.Link != layers.LinkTypeEthernet || last.Time.Unix() != 1e9 {
			t.Errorf("%s: %d frames, the last %+v, then %v", format, frames, last, err)
		}
		unnoticed := 0
		for n := 4; n < len(file); n++ {
			if _, _, err := readAll(bytes.NewReader(file[:n])); !errors.Is(err, ErrCutOff) {
				unnoticed++
			}
		}
		if unnoticed != boundaries[format] {
			t.Errorf("%s: %d cuts went unnoticed, want %d", format, unnoticed, boundaries[format])
		}
	}
}

func TestOtherFilesAreRefused(t *testing.T) {
	for _, file := range []string{"", "x", "10:00:00 IP 10.0.0.1"} {
		if _, _, err := readAll(bytes.NewReader([]byte(file))); !errors.Is(err, ErrFormat) {
			t.Errorf("%q: %v", file, err)
		}
	}
}

func TestHugeRecordIsRefused(t *testing.T) {
	file := append(samples(t)["pcap"][:40], make([]byte, 2*maxRecordBytes)...)
	for _, offset := range []int{16, 32, 36} { // snap length, and the record's lengths
		binary.LittleEndian.PutUint32(file[offset:], 1<<30)
	}
	if _, _, err := readAll(bytes.NewReader(file)); !errors.Is(err, ErrDamaged) {
		t.Error(err)
	}
}

func FuzzReader(f *testing.F) {
	for _, file := range samples(f) {
		f.Add(file)
	}
	f.Fuzz(func(t *testing.T, file []byte) {
		if _, last, _ := readAll(bytes.NewReader(file)); last.Length < len(last.Data) {
			t.Errorf("a frame of %d bytes holds %d", last.Length, len(last.Data))
		}
	})
}
