package pmem

import (
	"os"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

func TestWriteBackCoversEachLine(t *testing.T) {
	memory := must(unix.Mmap(-1, 0, 1<<18, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))
	defer func() { ok(t, unix.Munmap(memory)) }()
	for _, e := range []extent{{0, 0}, {0, 1}, {63, 1}, {63, 2}, {64, 64}, {1, 64}, {7, 200_000}} {
		covered := map[int64]bool{}
		lineWriter(func(first unsafe.Pointer, count int) {
			for i := range int64(count) {
				covered[int64(uintptr(first)-uintptr(unsafe.Pointer(&memory[0])))/cacheLine+i] = true
			}
		}).writeBack(memory[e.offset:e.end()])
		for at := e.offset; at < e.end(); at++ {
			if !covered[at/cacheLine] {
				t.Fatalf("%v: byte %d was left out", e, at)
			}
		}
	}

	// The instructions fault on a page that cannot be read, which shows how far they go.
	page := os.Getpagesize()
	ok(t, unix.Mprotect(memory[page:2*page], unix.PROT_NONE))
	var s storage
	s.start()
	for _, w := range lineWriters() {
		ok(t, s.touch(0, 0, func() error { w.writeBack(memory[5:page]); return nil }))
		fails(t, s.touch(0, 0, func() error { w.writeBack(memory[5 : page+1]); return nil }), ErrStorage, "cannot reach")
	}
}
