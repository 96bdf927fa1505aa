package index

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/slot"
)

const (
	version    = 2
	headerSize = 3 // the version, and how many runs or references follow

	longestRun = 5 + 5 + 7 + 2 // bytes
	// pageRuns is about how many runs a page holds at least.
	pageRuns = 200

	referenceSize = 25
	perDirectory  = (block.Size - headerSize) / referenceSize
	maxDepth      = 8
)

// The kinds of stored run.
const (
	mappedRun = iota
	holeRun
	lostRun
	kindBits = 2
)

var errMalformed = errors.New("it is malformed")

// page describes a stored page. Once it has a place it never changes.
type page struct {
	at     slot.Place
	blocks slot.Range // it says nothing of others
	// A patch has the blocks that changed from this place in the log on. A cover has none.
	since slot.Place
	runs  int

	depth    int // above zero it is a directory, which stands for its children
	children []*page
}

func (p *page) isCover() bool { return p.depth == 0 && p.since == 0 }

func header(count int) []byte {
	return binary.LittleEndian.AppendUint16(append(make([]byte, 0, block.Size), version), uint16(count))
}

func readHeader(data []byte) (count int, rest []byte, err error) {
	if len(data) < headerSize {
		return 0, nil, errMalformed
	}
	if data[0] != version {
		return 0, nil, fmt.Errorf("it has version %d, and this program knows only version %d; upgrade farstore", data[0], version)
	}
	return int(binary.LittleEndian.Uint16(data[1:])), data[headerSize:], nil
}

func encodeDirectory(pages []*page) []byte {
	data := header(len(pages))
	for _, p := range pages {
		data = binary.LittleEndian.AppendUint64(data, uint64(p.at))
		data = binary.LittleEndian.AppendUint64(data, uint64(p.since))
		data = binary.LittleEndian.AppendUint64(data, uint64(changeOf(p.blocks)))
		data = append(data, byte(p.depth))
	}
	return data
}

// decodeDirectory reads references to pages of less than some depth.
func decodeDirectory(data []byte, depth int) ([]*page, error) {
	count, data, err := readHeader(data)
	if err != nil {
		return nil, err
	}
	if count*referenceSize > len(data) {
		return nil, errMalformed
	}
	pages := make([]*page, count)
	for i := range pages {
		field := func(n int) uint64 { return binary.LittleEndian.Uint64(data[i*referenceSize+8*n:]) }
		p := &page{at: slot.Place(field(0)), since: slot.Place(field(1)), blocks: change(field(2)).blocks(), depth: int(data[i*referenceSize+24])}
		if pages[i] = p; !possible(p.at, 1) || p.blocks.Count <= 0 || p.depth >= depth {
			return nil, errMalformed
		}
	}
	return pages, nil
}

// possible reports whether an extent could have these slots.
func possible(at slot.Place, count int64) bool {
	return at.Extent() != 0 && at < slot.Lost && int64(at.Slot())+count <= slot.PerExtent
}

// encoder fills one page with runs, which come in order.
type encoder struct {
	data       []byte
	runs       int
	first, end int64
	extent     slot.ExtentID
}

func newEncoder(first int64) *encoder { return &encoder{data: header(0), first: first, end: first} }

func (e *encoder) full() bool { return len(e.data)+longestRun > block.Size }

func (e *encoder) add(r Run) {
	e.data = binary.AppendUvarint(e.data, uint64(r.First-e.end))
	switch count := uint64(r.Count-1) << kindBits; r.Place {
	case 0:
		e.data = binary.AppendUvarint(e.data, count+holeRun)
	case slot.Lost:
		e.data = binary.AppendUvarint(e.data, count+lostRun)
	default:
		e.data = binary.AppendUvarint(e.data, count+mappedRun)
		e.data = binary.AppendVarint(e.data, int64(r.Place.Extent()-e.extent))
		e.data = binary.LittleEndian.AppendUint16(e.data, uint16(r.Place.Slot()))
		e.extent = r.Place.Extent()
	}
	e.end, e.runs = r.End(), e.runs+1
	binary.LittleEndian.PutUint16(e.data[1:], uint16(e.runs))
}

// decodeRuns appends the runs of a page about some blocks.
func decodeRuns(runs []Run, data []byte, blocks slot.Range) ([]Run, error) {
	count, data, err := readHeader(data)
	if err != nil {
		return nil, err
	}
	end, extent := blocks.First, slot.ExtentID(0)
	for range count {
		gap, n := binary.Uvarint(data)
		length, m := binary.Uvarint(data[max(n, 0):])
		if n <= 0 || m <= 0 || gap >= Blocks || length>>kindBits >= Blocks {
			return nil, errMalformed
		}
		data = data[n+m:]
		r := Run{Range: slot.Range{First: end + int64(gap), Count: int64(length>>kindBits) + 1}}
		switch length % (1 << kindBits) {
		case holeRun:
		case lostRun:
			r.Place = slot.Lost
		case mappedRun:
			distance, n := binary.Varint(data)
			if n <= 0 || len(data) < n+2 {
				return nil, errMalformed
			}
			extent += slot.ExtentID(distance)
			r.Place, data = slot.At(extent, int(binary.LittleEndian.Uint16(data[n:]))), data[n+2:]
			if r.Place.Extent() != extent || !possible(r.Place, r.Count) {
				return nil, errMalformed
			}
		default:
			return nil, errMalformed
		}
		if end = r.End(); end > blocks.End() {
			return nil, errMalformed
		}
		runs = append(runs, r)
	}
	return runs, nil
}
