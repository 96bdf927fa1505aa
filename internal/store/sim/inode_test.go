package sim

import (
	"hash/crc32"
	"slices"
	"sync/atomic"
	"syscall"

	"github.com/farwire/farwire/internal/store/slot"
)

const (
	sector   = 512
	pageSize = slot.Size // so that an append copies no earlier slot
)

// page never changes once another image may share it. Syncs and backups then copy no data.
type page struct {
	bytes      [pageSize]byte
	unreadable bool
}

var hole = new(page)

// recent lets the copies of a slot share a page: fresh memory is most of what a write costs.
var recent [1 << 10]atomic.Pointer[page]

func pageOf(b *[pageSize]byte) *page {
	last := &recent[int(crc32.Checksum(b[:slot.TagSize], castagnoli))&(len(recent)-1)]
	p := last.Load()
	if p == nil || p.bytes != *b {
		p = &page{bytes: *b}
		last.Store(p)
	}
	return p
}

// image is the content of a file. Its last page has zeroes beyond the size.
type image struct {
	pages []*page
	size  int
}

func (m image) clone() image { return image{slices.Clone(m.pages), m.size} }

// edit replaces a page with a copy, which may be changed.
func (m image) edit(i int) *page {
	p := *m.pages[i]
	m.pages[i] = &p
	return &p
}

func (m *image) resize(size int) {
	count := (size + pageSize - 1) / pageSize
	for len(m.pages) < count {
		m.pages = append(m.pages, hole)
	}
	if m.pages = m.pages[:count]; size < m.size && size%pageSize != 0 {
		clear(m.edit(count - 1).bytes[size%pageSize:])
	}
	m.size = size
}

func (m image) read(b []byte, offset int) (n int, err error) {
	for b = b[:max(min(len(b), m.size-offset), 0)]; n < len(b); {
		p := m.pages[(offset+n)/pageSize]
		if p.unreadable {
			return n, syscall.EIO
		}
		n += copy(b[n:], p.bytes[(offset+n)%pageSize:])
	}
	return n, nil
}

// inode is a file as programs see it, and as the device holds it.
type inode struct {
	data, synced image
	dirty        []int // pages
}

func (f *inode) write(b []byte, offset int) {
	for len(b) > 0 {
		i, at := offset/pageSize, offset%pageSize
		n := min(len(b), pageSize-at)
		if f.data.resize(max(f.data.size, offset+n)); n == pageSize {
			f.data.pages[i] = pageOf((*[pageSize]byte)(b))
		} else {
			copy(f.data.edit(i).bytes[at:], b)
		}
		f.dirty, b, offset = append(f.dirty, i), b[n:], offset+n
	}
}

func (f *inode) truncate(size int) {
	for i := size / pageSize; i < len(f.data.pages); i++ {
		f.dirty = append(f.dirty, i)
	}
	f.data.resize(size)
}

// flush forgets what it fails to write, as Linux does: reads still show it, and later syncs succeed.
func (f *inode) flush(failed bool) {
	if !failed {
		f.synced.resize(f.data.size)
		for _, i := range f.dirty {
			if i < len(f.data.pages) {
				f.synced.pages[i] = f.data.pages[i]
			}
		}
	}
	f.dirty = f.dirty[:0]
}

func (f *inode) powerCut(d *dice) {
	short, long := min(f.data.size, f.synced.size), max(f.data.size, f.synced.size)
	odds := []int{0, 90, 100}[d.n(3)]
	f.synced.resize([]int{short, long, short + d.n(long-short+1)}[d.n(3)])
	slices.Sort(f.dirty)
	last, lands := -1, false // a sector may lie in two pages
	for _, i := range slices.Compact(f.dirty) {
		start, end := i*pageSize, min((i+1)*pageSize, f.synced.size, f.data.size)
		if start >= end {
			break
		}
		p := f.synced.edit(i)
		for s := start / sector; s*sector < end; s++ {
			if s != last {
				last, lands = s, d.n(100) < odds
			}
			if from, to := max(s*sector, start)-start, min((s+1)*sector, end)-start; lands {
				copy(p.bytes[from:to], f.data.pages[i].bytes[from:to])
			}
		}
	}
	f.data, f.dirty = f.synced.clone(), nil
}
