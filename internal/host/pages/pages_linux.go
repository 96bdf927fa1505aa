// Package pages finds out whether this process's memory can be touched.
package pages

import (
	"errors"
	"os"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// Up to this many bytes, touching each page is cheaper than a system call.
	short = 32 << 10
	// fetchPiece is as much as the kernel surely reads ahead in one call.
	fetchPiece = 128 << 10
)

// survivesFaults is false in a library, whose host may have its own handler for them,
// and under the race detector, whose atomics run outside Go.
var survivesFaults = sync.OnceValue(func() bool {
	info, ok := debug.ReadBuildInfo()
	has := func(key, value string) bool {
		return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: key, Value: value})
	}
	return (has("-buildmode", "exe") || has("-buildmode", "pie")) && !has("-race", "true")
})

// Probe reports whether data is mapped, and writable if need be. It changes no byte.
func Probe(data []byte, write bool) bool {
	return len(data) <= short && survivesFaults() && touch(data, write) || Populate(data, write)
}

// Populate is Probe by system call alone. A goroutine that waits in a page fault
// would hold up the garbage collector, and with it every other goroutine.
func Populate(data []byte, write bool) bool {
	if len(data) > short {
		readAhead(data)
	}
	advice := unix.MADV_POPULATE_READ
	if write {
		advice = unix.MADV_POPULATE_WRITE
	}
	errno := advise(data, advice)
	if errors.Is(errno, unix.EINVAL) && advise(nil, advice) != 0 {
		// Before Linux 5.14 we can tell only whether it is mapped.
		errno = advise(data, unix.MADV_WILLNEED)
	}
	return errno == 0
}

// Resident reports whether data can be read without waiting for a disk.
func Resident(data []byte) bool {
	var states [1024]byte
	page := uintptr(os.Getpagesize())
	for at, end := address(data)&^(page-1), address(data)+uintptr(len(data)); at < end; at += uintptr(len(states)) * page {
		n := min((end-at+page-1)/page, uintptr(len(states)))
		_, _, errno := unix.Syscall(unix.SYS_MINCORE, at, n*page, uintptr(unsafe.Pointer(&states)))
		if errno != 0 || slices.ContainsFunc(states[:n], func(state byte) bool { return state&1 == 0 }) {
			return false
		}
	}
	return true
}

// readAhead starts to read the pages of a mapped file, which faults might otherwise
// read one at a time.
func readAhead(data []byte) {
	for piece := range slices.Chunk(data, fetchPiece) {
		_ = advise(piece, unix.MADV_WILLNEED) // a hint
	}
}

func address(data []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(data))) }

func advise(data []byte, advice int) unix.Errno {
	into := address(data) % uintptr(os.Getpagesize())
	_, _, errno := unix.Syscall(unix.SYS_MADVISE, address(data)-into, into+uintptr(len(data)), uintptr(advice))
	return errno
}

// touch uses a word of data in each page. It returns false after a fault, or if
// data has no whole word in some page.
func touch(data []byte, write bool) (ok bool) {
	const wordSize = 4
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() { _ = recover() }()
	for page := uintptr(os.Getpagesize()); len(data) > 0; {
		n, skip := min(len(data), int(page-address(data)%page)), int(-address(data)%wordSize)
		if skip+wordSize > n {
			return false
		}
		if word := (*uint32)(unsafe.Pointer(&data[skip])); write {
			atomic.AddUint32(word, 0)
		} else {
			atomic.LoadUint32(word)
		}
		data = data[n:]
	}
	return true
}
